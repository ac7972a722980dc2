"""Copies between the host and the GPU, in unusual programs."""

import contextlib
import copy
import gc
import math
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from helpers import assert_same, counts
from torch import nn

import graphreplay as gr

pytestmark = pytest.mark.gpu


def rand(*shape):
    return torch.randn(*shape or (4, 8), device="cuda")


def array(*shape):
    return np.random.randn(*shape or (4, 8)).astype(np.float32)


def there(values):
    return torch.as_tensor(values, device="cuda")


def new_stream():
    return torch.cuda.stream(torch.cuda.Stream())


def keep_busy():
    torch.cuda._sleep(2_000_000)


def agrees(function, make, calls=16, **options):
    """All results are compared at the end, so one that a later call overwrites shows."""
    fast, inputs = gr.graphed(function, **options), [make(n) for n in range(calls)]
    results = [(keep_busy(), fast(*each))[1] for each in inputs]
    for got, each in zip(results, inputs, strict=True):
        assert_same(got, function(*each))
    assert counts(fast)[1] >= 4, gr.report(fast)
    return fast


def test_one_value_read_in_every_way_and_returned():
    def function(x):
        y = x * 2
        return y, y.cpu(), (y + 0).cpu().numpy(), y.tolist(), y[1, 2].item(), y.cpu(), y[1]

    agrees(function, lambda n: (rand(),))


def test_reads_of_arguments_state_and_constants():
    weight = rand()

    def function(x, y):
        constant = torch.arange(5.0, device="cuda") * 2
        return x.tolist(), y.tolist(), weight.tolist(), constant.tolist(), x[0, 0].item(), x + constant[1]

    fast = gr.graphed(function)
    for _ in range(16):
        weight.add_(1)
        assert_same(fast(x := rand(), y := rand(8, 8)[1::2, 1:]), function(x, y))
    assert counts(fast)[1] >= 4


def test_reads_between_writes_in_place():
    def function(x):
        y = x * 2
        first = y.tolist()
        y.add_(1)
        second = y.tolist()
        y.mul_(y)
        return first, second, y.tolist()

    agrees(function, lambda n: (rand(),))


def test_a_running_total_in_the_state_is_read():
    total, want, books = torch.zeros(8, device="cuda"), torch.zeros(8, device="cuda"), SimpleNamespace(log=[])

    def function(x):
        total.add_(x)
        books.log.append((total * 1).cpu().numpy())
        return total[0].item()

    fast, wanted = gr.graphed(function), []
    for _ in range(16):
        want += (x := rand(8))
        assert fast(x) == want[0].item()
        wanted.append(want.cpu().numpy().copy())
    assert_same(books.log, wanted)
    assert counts(fast)[1] >= 4


def test_many_reads_beside_results_that_are_copied_together():
    def function(x):
        return [(x * n).sum().item() for n in range(40)], [x + n for n in range(8)], [(x - n).cpu() for n in range(8)]

    agrees(function, lambda n: (rand().round(),))


@pytest.mark.parametrize("optimize", [False, True, "fast"])
def test_a_value_that_is_read_is_also_an_operand(optimize):
    weight = rand(64, 64).round().half()

    def function(x):
        hidden = there(x).half() @ weight
        return hidden.cpu(), (hidden.sign() @ weight).float().cpu().numpy(), hidden.argmax(1).tolist()

    agrees(function, lambda n: (array(64, 64).round(),), optimize=optimize)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64, torch.int32], ids=str)
def test_atomic_sums_of_an_odd_size_are_read(dtype):
    def function(index, values):
        return (values[:7] * 0).scatter_add_(0, index, values).cpu(), values.cumsum(0).cpu()

    agrees(function, lambda n: (torch.randint(7, (64,), device="cuda"), rand(64).round().to(dtype)))


def test_rare_dtypes_and_flags():
    def function(x):
        small, z = [torch.int8, torch.int16, torch.uint8, torch.bool], torch.complex(x, x + 1)
        arrays = [x.abs().to(each).cpu().numpy() for each in small]
        return arrays, (z * 2).cpu(), z.conj().imag.tolist(), x[:1, :1].T.tolist(), x.bfloat16()[0, 0].item()

    agrees(function, lambda n: (rand(3, 5) * 3,))


@pytest.mark.parametrize("size", [1, 63, 65, 16383, 16384, 16385])
def test_sizes_around_the_limits(size):
    agrees(lambda x: (there(x) * 2).cpu().numpy(), lambda n: (array(size),))


def test_paths_that_diverge_after_a_read_and_an_upload():
    def function(x):
        y = there(x) * 2
        before = (y + 1).cpu().numpy()
        y = y.sin() if y.sum().item() > 0 else y.cos()
        y = y + there(x + 1) if y[0, 0] > 0.5 else y - 1
        return before, y.cpu().numpy()

    agrees(function, lambda n: (array(),), calls=80)


def test_a_read_that_goes_back_to_the_device():
    def function(x):
        host = (x * 2).cpu().numpy()
        return (there(host * 3 + 1) + x).cpu().numpy(), host

    agrees(function, lambda n: (rand(),))


def test_an_error_after_a_read_leaves_later_calls_right():
    def function(x):
        return math.log(there(x).sum().item()), (there(x) * 2).cpu()

    fast = gr.graphed(function)
    for n in range(30):
        x = np.abs(array())
        if n in (15, 20):
            with pytest.raises(ValueError, match=r"domain|positive"):
                fast(-x)
        assert_same(fast(x), function(x))
    assert counts(fast)[1] >= 8


def test_reads_around_an_eager_call_that_replays_another_graph():
    inner = gr.graphed(lambda x: (x * 3).sum().item())
    seen = []

    @gr.eager
    def note(y):
        seen.append(inner(y))

    def function(x):
        first = (x * 2).sum().item()
        note(x + 1)
        return first, (x * 4).sum().item()

    agrees(function, lambda n: (rand().round(),))
    assert seen[:16] == seen[16:]


def test_a_read_beside_a_result_that_needs_a_gradient():
    model = nn.Linear(8, 8).to("cuda")

    def function(x):
        y = model(there(x)).tanh()
        return y.square().sum(), y.sum().item(), (y.detach() * 2).cpu().numpy()

    fast = gr.graphed(function)
    for _ in range(12):
        inputs = array(), array()
        got, want = [fast(each) for each in inputs], [function(each) for each in inputs]
        assert_same(got, want)
        gradients = [torch.autograd.grad(a[0] + b[0], model.weight) for a, b in (got, want)]
        assert_same(*gradients)
    assert counts(fast)[1] >= 4


def test_a_training_step_under_autocast_from_a_pinned_batch():
    def stepper(model):
        optimizer = torch.optim.SGD(model.parameters(), 0.01)

        def step(x):
            optimizer.zero_grad()
            with torch.autocast("cuda", torch.bfloat16):
                loss = model(x.to("cuda", non_blocking=True)).float().square().mean()
            loss.backward()
            optimizer.step()
            return loss.item()

        return step

    model, batch = nn.Linear(8, 8).to("cuda"), torch.zeros(4, 8).pin_memory()
    plain, fast = stepper(copy.deepcopy(model)), gr.graphed(stepper(model))
    for _ in range(16):
        keep_busy()
        got = fast(batch.copy_(x := torch.randn(4, 8)))
        batch.fill_(math.nan)
        assert got == pytest.approx(plain(x), rel=1e-3)
    assert counts(fast)[1] >= 4


@pytest.mark.parametrize("is_inside", [False, True])
def test_inference_mode(is_inside):
    def function(x):
        y = there(x) * 2
        return y.cpu(), (y + 1).cpu().numpy(), y.sum().item()

    with torch.inference_mode(not is_inside):
        agrees(torch.inference_mode()(function) if is_inside else function, lambda n: (array().round(),))


def test_a_default_device_a_default_dtype_and_deterministic_algorithms():
    with contextlib.ExitStack() as exits:
        exits.callback(torch.set_default_dtype, torch.float32)
        exits.callback(torch.use_deterministic_algorithms, False)
        torch.set_default_dtype(torch.float64)
        torch.use_deterministic_algorithms(True)
        exits.enter_context(torch.device("cuda"))
        agrees(lambda x: ((y := torch.tensor(x) * 2).cpu(), (y + 1).cpu().numpy()), lambda n: (array(),))


def test_threads_with_streams_of_their_own():
    def function(x):
        return (there(x) * 2).cpu().numpy()

    def work(number):
        with new_stream() if number % 2 else contextlib.nullcontext():
            for _ in range(100):
                np.testing.assert_array_equal(fast(x := array()), x * 2)

    fast = agrees(function, lambda n: (array(),))
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(work, range(4)))
    assert counts(fast)[1] >= 300


def test_a_new_stream_for_each_call():
    fast = gr.graphed(lambda x: (there(x) * 2).cpu().numpy())
    for _ in range(24):
        with new_stream():
            keep_busy()
            assert_same(fast(x := array()), x * 2)
    assert counts(fast)[1] >= 4


def test_a_read_on_a_side_stream_inside_the_call():
    side = torch.cuda.Stream()

    def function(x):
        y = x * 2
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            read = (y + 1).cpu()
        torch.cuda.current_stream().wait_stream(side)
        return read, y.sin()

    agrees(function, lambda n: (rand(),))


def test_a_launch_that_the_guards_reject_never_writes_to_freed_pinned_memory():
    state = SimpleNamespace(reads=True)

    def function(x):
        return (x * 2).cpu() if state.reads else x

    for _ in range(3):
        state.reads = True
        fast = agrees(function, lambda n: (rand(64),))
        state.reads, x = False, rand(64)
        keep_busy()
        torch.cuda._sleep(400_000_000)
        fast(x)
        gr.release(fast)
        others = [torch.zeros(64).pin_memory() for _ in range(64)]
        x.sum().item()
        assert not any(each.any() for each in others)


def test_results_outlive_their_graphs_and_pinned_memory_is_given_back():
    def function(x):
        return (there(x) * 2).cpu().numpy(), (there(x) + 1).cpu()

    def in_use():
        gc.collect()
        return torch.cuda.host_memory_stats().get("allocated_bytes.current", 0)

    fast, kept, used = gr.graphed(function), [], []
    for _ in range(6):
        kept += [(x := array(16384), fast(x)) for _ in range(8)]
        assert gr.report(fast).graphs
        gr.release(fast)
        used.append(in_use())
    for x, got in kept:
        assert_same(got, function(x))
    assert used[-1] <= used[1]


def test_borrowed_results_in_a_shared_pool():
    pool = gr.Pool()
    functions = [lambda x: (x * 2, (x + 1).cpu()), lambda x: (x * 3, x.sum().item())]
    first, second = (gr.graphed(each, pool=pool, outputs="borrowed") for each in functions)
    for _ in range(12):
        y, read = first(x := rand().round())
        z, total = second(y)
        assert_same((z, total, read), (x * 6, (x * 2).sum().item(), (x + 1).cpu()))
    assert counts(first)[1] >= 4 and counts(second)[1] >= 4


def test_one_array_uploaded_twice_and_computed_arrays():
    state = SimpleNamespace(mean=array())

    def function(x, y):
        given = torch.from_numpy(x)
        parts = given.to("cuda"), given.to("cuda", torch.float64), there((x - state.mean) / 2), there(np.stack([x, y]))
        return sum(parts).cpu().numpy()

    fast = gr.graphed(function)
    for _ in range(20):
        state.mean += 1
        assert_same(fast(x := array(), y := array()), function(x, y))
    assert counts(fast)[1] >= 4


def read_only(values):
    values.flags.writeable = False
    return values


OTHER_ARRAYS = {
    "integers": lambda x: x.astype(np.int32),
    "another shape": lambda x: x.reshape(2, 8),
    "transposed": lambda x: x.T,
    "read-only": read_only,
    "broadcast": lambda x: np.broadcast_to(x[0], x.shape),
    "reversed": lambda x: x[::-1],
    "big-endian": lambda x: x.astype(">f4"),
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("is_state", [False, True])
@pytest.mark.parametrize("change", OTHER_ARRAYS.values(), ids=OTHER_ARRAYS)
def test_an_array_of_the_same_size_that_is_otherwise_unlike_the_example(change, is_state):
    state = SimpleNamespace()

    def function(x):
        return (there(state.x if is_state else x) * 2).cpu().numpy()

    def outcome(call, x):
        state.x = x
        try:
            result = call(None if is_state else x)
        except ValueError as error:
            return str(error)
        return result, result.strides

    fast = gr.graphed(function)
    for _ in range(12):
        assert_same(outcome(fast, x := array(4, 4)), outcome(function, x))
    assert counts(fast)[1] >= 4
    assert_same(outcome(fast, x := change(array(4, 4) * 9)), outcome(function, x))


def test_a_read_that_only_some_calls_make_leaves_a_pinned_argument_safe():
    def function(x, flag):
        y = x.to("cuda") * 2
        return y, y.sum().item() if flag > 0 else None

    fast, batch, results = gr.graphed(function), torch.zeros(1 << 14).pin_memory(), []
    for n in range(30):
        flag = torch.tensor(n % 2, device="cuda")
        keep_busy()
        results.append(fast(batch.fill_(n), flag)[0])
        batch.fill_(math.nan)
    assert [each.unique().tolist() for each in results] == [[2 * n] for n in range(30)] and counts(fast)[1] >= 4


def test_a_read_whose_result_is_changed_on_the_host():
    def function(x):
        first, second = (x * 2).cpu(), (x * 3).cpu()
        first += 1
        return first.numpy(), second[1:].numpy(), second.sum().item()

    agrees(function, lambda n: (rand().round(),))
