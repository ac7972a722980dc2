"""Triton's kernels, and functions that use PyTorch, CuPy and Triton on shared memory."""

import threading

import numpy as np
import pytest
import torch
from helpers.twins import Twins, assert_same, threads

import graphreplay as gr

triton, tl = pytest.importorskip("triton"), pytest.importorskip("triton.language")
cp = pytest.importorskip("cupy")
pytestmark = pytest.mark.gpu

SETTINGS = {"blocks": 1}


@triton.jit
def add_into(total, x, count, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(total + at, tl.load(total + at, at < count) + tl.load(x + at, at < count), at < count)


def add(total, x):
    add_into[(1,)](total, x, x.numel(), BLOCK=32)
    return total


def tensor(generator, size=32):
    return torch.from_numpy(generator.standard_normal(size, np.float32)).cuda()


def one(generator):
    return (tensor(generator),)


def one_of_each(generator):
    return tensor(generator), cp.asarray(tensor(generator)).copy()


def as_tensor(array):
    return torch.as_tensor(array, device="cuda")


@pytest.mark.parametrize("warmup", [0, 1, 2])
def test_an_autotuned_kernel_replays_for_each_size(warmup):
    configs = [triton.Config({"BLOCK": size}) for size in (32, 64)]
    quickly = lambda call, quantiles: triton.testing.do_bench(call, 1, 1, quantiles=quantiles)  # noqa: E731
    tuned = triton.autotune(configs, key=["count"], restore_value=["total"], do_bench=quickly)(add_into)

    def step(total, x):
        tuned[lambda meta: (triton.cdiv(x.numel(), meta["BLOCK"]),)](total, x, x.numel())
        return total * 2

    fast = gr.graphed(step, warmup=warmup, strict=True)
    for size in (100, 300):
        for _ in range(6):
            total, x = torch.randn(2, size, device="cuda")
            want = total + x
            assert torch.equal(fast(total, x), want * 2) and torch.equal(total, want)
    assert gr.report(fast).captures == 2 and gr.report(fast).replays >= 8, gr.report(fast)


def test_state_that_a_grid_function_reads(monkeypatch):
    def step(x):
        add_into[lambda meta: (SETTINGS["blocks"],)](y := x.clone(), x, 32, BLOCK=16)
        return y

    twins = Twins.of(step, one)
    twins.replays()
    monkeypatch.setitem(SETTINGS, "blocks", 2)
    twins.replays()


def test_triton_on_a_stream_that_is_not_captured_acts_once():
    side = torch.cuda.Stream()

    def build():
        total, ones = torch.zeros(32, device="cuda"), torch.ones(32, device="cuda")

        def step(x):
            with torch.cuda.stream(side):
                add_into[(1,)](total, ones, 32, BLOCK=32)
            return x + 1

        return step, total

    step, total = build()
    fast = gr.graphed(step)
    torch.cuda.synchronize()
    with pytest.warns(gr.FallbackWarning, match="Triton kernel on a stream"):
        for _ in range(6):
            fast(torch.ones(32, device="cuda"))
    torch.cuda.synchronize()
    assert total.tolist() == [6] * 32


@pytest.mark.parametrize("write", [add, lambda total, x: cp.asarray(total).__iadd__(cp.asarray(x))])
def test_check_and_precapture_undo_writes_that_are_no_ops(write):
    total, x = torch.zeros(32, device="cuda"), torch.ones(32, device="cuda")
    fast = gr.graphed(lambda x: (write(total, x), total * 2)[1], strict=True)
    assert gr.precapture(fast, [(x,)]).captures == 1 and not total.any()
    report = gr.check(fast, [(x,)])
    assert report.replays and total.tolist() == [report.replays + report.eager_calls] * 32


def test_a_dry_run_undoes_writes_from_before_and_after_cupy_came_in():
    total = torch.zeros(32, device="cuda")

    def increment():
        cp.asarray(total).__iadd__(1)

    def step(x):
        total.add_(x)
        increment()
        return total.add_(x) * 2

    assert gr.precapture(gr.graphed(step, strict=True), [(torch.ones_like(total),)]).captures == 1
    assert not total.any()


def test_a_borrowed_result_can_come_back_to_a_triton_kernel():
    fast, x = gr.graphed(lambda x: add(x.clone(), x), outputs="borrowed", strict=True), torch.ones(32, device="cuda")
    for _ in range(7):
        x = fast(x)
    assert x.tolist() == [128] * 32 and gr.report(fast).replays == 5


@pytest.mark.parametrize("count", [1, 2], ids=["alone", "threads"])
@pytest.mark.parametrize("dlpack", [True, False])
def test_three_libraries_give_one_graph(count, dlpack):
    to_cupy, to_torch = (cp.from_dlpack, torch.from_dlpack) if dlpack else (cp.asarray, as_tensor)

    def build():
        state = {"weight": torch.eye(32, device="cuda") * 2, "bias": cp.arange(32, dtype=cp.float32)}

        def step(x):
            hidden = to_cupy(state["weight"] @ x)
            state["bias"] += 1
            to_torch(state["bias"]).mul_(0.5)
            return add(to_torch(cp.roll(hidden, 1) + state["bias"]), x)

        return step, state

    with threads(count):
        twins = Twins(build, one)
        twins.replays()
    (graph,) = twins.report.graphs
    names = [node.op or node.kernel for node in graph._picture]
    assert "mv" in names and "add_into" in names and any(name.startswith("cupy_") for name in names), names
    assert all(node.source.file == __file__ for node in graph._picture), graph._picture
    twins.change(lambda state: state.update(bias=cp.ones(32, cp.float32)))
    twins.replays()


@pytest.mark.parametrize("warmup", [0, 2])
def test_arrays_of_both_kinds_go_in_and_out(warmup):
    def step(x, y):
        cp.asarray(x)[:4] = 0
        as_tensor(y).add_(x)
        made = x.sin()
        return made, cp.asarray(made), as_tensor(y * 2), as_tensor(y)[4:], cp.asarray(x)[::-1], x[1:], x.mul_(2)

    (made, same_memory, _, of_y, of_x, part, _), (x, y) = Twins.of(step, one_of_each, warmup=warmup).replays()
    assert made.data_ptr() == same_memory.data.ptr and of_y.data_ptr() == y[4:].data.ptr
    assert cp.shares_memory(of_x, cp.asarray(x)) and part._base is x and x._version > 0


def test_a_result_that_is_an_argument_by_another_name():
    result, (x,) = Twins.of(lambda x: as_tensor(cp.asarray(x.add_(1)))[2:], one).replays()
    assert result.data_ptr() == x[2:].data_ptr()


def test_two_arguments_of_different_libraries_on_the_same_memory():
    def make(generator):
        return (x := tensor(generator)), cp.asarray(x)

    Twins.of(lambda x, y: (x.add_(1), y * 2)[1], make).replays()


def test_an_argument_on_the_memory_of_the_other_librarys_state():
    state = cp.zeros(32, cp.float32)
    fast = gr.graphed(lambda x: (state.__iadd__(1), x * 1)[1], strict=True)
    for _ in range(4):
        fast(torch.ones(32, device="cuda"))
    assert [fast(as_tensor(state))[0].item() for _ in range(5)] == [5, 6, 7, 8, 9]
    assert gr.report(fast).replays >= 5


def test_random_ops_follow_the_seed():
    def step(x, y):
        return cp.asarray(torch.rand_like(x)) + y

    fast, runs = gr.graphed(step, strict=True), []
    for function in (step, fast):
        torch.manual_seed(0)
        runs.append([function(*one_of_each(np.random.default_rng(seed))) for seed in range(6)])
    assert_same(*runs)
    assert gr.report(fast).replays == 4


class Square(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        context.save_for_backward(x)
        return as_tensor(cp.square(cp.asarray(x.detach())))

    @staticmethod
    def backward(context, gradient):
        (x,) = context.saved_tensors
        return as_tensor(2 * cp.asarray(x.detach()) * cp.asarray(gradient.detach().contiguous()))


@pytest.mark.parametrize("whole_step", [True, False])
def test_a_cupy_kernel_under_autograd(whole_step):
    runs = []
    for wrap in (lambda function: function, gr.graphed):
        weight = torch.full((32,), 0.5, device="cuda", requires_grad=True)
        optimizer = torch.optim.SGD([weight], 0.01)
        loss_of = lambda x, weight=weight: Square.apply(Square.apply(weight * x) - 1).sum()  # noqa: E731
        inner = loss_of if whole_step else wrap(loss_of)

        def step(x, optimizer=optimizer, inner=inner):
            optimizer.zero_grad()
            inner(x).backward()
            optimizer.step()

        outer = wrap(step) if whole_step else step
        for seed in range(9):
            outer(tensor(np.random.default_rng(seed)))
        runs.append(weight.detach())
    assert_same(*runs)
    assert gr.report(outer if whole_step else inner).replays >= 5


class SquareByTorch(Square):
    @staticmethod
    def forward(context, x):
        context.save_for_backward(x)
        return x * x


@pytest.mark.parametrize("create_graph", [False, True])
@pytest.mark.parametrize("function", [Square, SquareByTorch])
def test_a_cupy_kernel_in_a_backward_pass_that_is_on_another_stream(function, create_graph):
    """The forward pass is captured by a lone thread, and so on another stream than a later capture may be."""
    weight, done = torch.full((32,), 0.5, device="cuda", requires_grad=True), threading.Event()

    def loss_of(x):
        return function.apply((weight * x).sin() - 1).cos().sum()

    fast, thread = gr.graphed(loss_of), threading.Thread(target=done.wait)
    try:
        for seed in range(7):
            x = tensor(np.random.default_rng(seed))
            losses = fast(x), loss_of(x)
            if seed == 2 and function is Square:
                thread.start()
            got, want = (torch.autograd.grad(each, weight, create_graph=create_graph)[0].detach() for each in losses)
            assert_same(got, want)
    finally:
        done.set()
    assert gr.report(fast).replays == 5


def test_each_librarys_current_stream_is_respected():
    fast = gr.graphed(lambda x, y: cp.asarray(x + 1) + y, strict=True)
    for seed in range(3):
        fast(*one_of_each(np.random.default_rng(seed)))
    x, y = one_of_each(np.random.default_rng(3))
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()), cp.cuda.Stream(non_blocking=True):
        torch.cuda._sleep(20_000_000)
        x.fill_(1), y.fill(2)
        assert fast(x, y).tolist() == [4] * 32
    assert gr.report(fast).replays == 2


def test_control_flow_beside_cupy_falls_back():
    def build():
        total = cp.zeros(32, cp.float32)
        return lambda x: gr.cond(x[0] > 0, lambda: (total.__iadd__(1), x + 1)[1], lambda: x - 1), total

    Twins(build, one).falls_back("conditional", blamed=False)


def test_a_manual_graph_of_three_libraries():
    def step(x):
        return add(as_tensor(cp.sin(cp.asarray(x * 2))), x)

    x, graph = torch.zeros(32, device="cuda"), gr.Graph()
    step(x)
    with gr.capture(graph):
        y = step(x)
    x.normal_()
    graph.replay()
    assert torch.equal(y, step(x))


def test_the_profiler_shows_the_kernels_under_the_functions_name():
    @gr.graphed
    def wave(x):
        return x.sin().cos()

    x = torch.ones(4, device="cuda")
    [wave(x) for _ in range(4)]
    with torch.profiler.profile() as profile:
        wave(x)
        torch.cuda.synchronize()
    events = profile.events()
    assert any(event.name == "wave" for event in events) and gr.report(wave).replays == 3
    assert any(event.name == "wave" and event.device_type.name == "CUDA" for event in events)
