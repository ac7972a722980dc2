"""Functions that use PyTorch and CuPy on shared memory."""

import dataclasses
import gc

import numpy as np
import pytest
import torch
from helpers import Twins, assert_same, counts
from helpers.cupy_arrays import BUMP, cp
from helpers.generators import normal, seed_host_inputs
from helpers.threads import threads

import graphreplay as gr

from .shared import as_tensor, one, tensor
from .triton_kernels import add

pytestmark = pytest.mark.gpu


def one_of_each():
    return tensor(), cp.asarray(tensor()).copy()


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
    assert {node.source.file for node in graph._picture} <= {__file__, add.__code__.co_filename}, graph._picture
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
    def make():
        return (x := tensor()), cp.asarray(x)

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
        seed_host_inputs(0)
        runs.append([function(*one_of_each()) for _ in range(6)])
    assert_same(*runs)
    assert gr.report(fast).replays == 4


def test_each_librarys_current_stream_is_respected():
    fast = gr.graphed(lambda x, y: cp.asarray(x + 1) + y, strict=True)
    for _ in range(3):
        fast(*one_of_each())
    x, y = one_of_each()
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


def test_a_cupy_kernel_given_the_null_stream_beside_pytorch():
    def build():
        total = cp.zeros(32, cp.float32)

        def step(x):
            y = cp.asarray(x + 1) * 2
            BUMP((1,), (32,), (total, np.float32(1)), stream=cp.cuda.Stream.null)
            return torch.as_tensor(y + total, device="cuda")

        return step, total

    with threads(2):
        Twins(build, one).falls_back("other_stream", blamed=False)


def test_overlapping_cupy_arguments_beside_a_tensor():
    def make():
        whole = cp.asarray(normal(1 << 21))
        return tensor(), whole[1:], whole[:-1]

    Twins.of(lambda x, a, b: (a.__iadd__(b), x + 1)[1], make).replays(calls=6)


def test_a_borrowed_result_goes_to_another_mixed_function_of_the_pool():
    def combine(x, a, b, c):
        return cp.asarray(x + 1) + a + b + c

    def double(x, a):
        return cp.asarray(x + 0) * 2

    pool = gr.Pool()
    second = gr.graphed(lambda x, a, b, c: combine(x, a, b, c), pool=pool, strict=True)
    first = gr.graphed(double, pool=pool, outputs="borrowed", strict=True)

    def array():
        return cp.asarray(tensor()).copy()

    for _ in range(4):
        second(tensor(), array(), array(), array())
    gc.collect()
    for _ in range(6):
        x, a, b = tensor(), array(), array()
        assert_same(second(x, a, b, first(x, a)), combine(x, a, b, double(x, a)))
    assert counts(first)[1] == 4 and counts(second)[1] > 2


@dataclasses.dataclass
class Grid:
    u: object


def test_dynamic_beside_a_dataclass_of_cupy_arrays():
    def step(grid, dt):
        return cp.exp(-dt) * grid.u

    fast, grid = gr.graphed(step, dynamic=("dt",)), Grid(cp.ones(32))
    for number in range(6):
        assert_same(fast(grid, 0.1 + number), step(grid, 0.1 + number))
    assert gr.report(fast).replays


def test_the_usual_external_stream_idiom():
    def step(x):
        with cp.cuda.Stream.from_external(torch.cuda.current_stream()):
            y = cp.asarray(x * 2) + 1
        return torch.as_tensor(y, device="cuda") * 3

    Twins.of(step, one).replays()


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_module_that_takes_and_returns_cupy_arrays(mode):
    layer = torch.nn.Linear(32, 32).cuda()
    with mode():
        twins = Twins.of(
            lambda a: cp.asarray(layer(torch.as_tensor(a, device="cuda"))) + 1,
            lambda: (cp.asarray(tensor()).copy(),),
        )
        twins.replays()
