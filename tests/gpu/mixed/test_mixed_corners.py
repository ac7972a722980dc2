"""Programs beside CuPy and Triton that are easy to get wrong."""

import dataclasses
import gc
import importlib
import sys

import numpy as np
import pytest
import torch
from helpers.twins import Twins, assert_same, threads

import graphreplay as gr
from graphreplay.graph import adapters

triton, tl = pytest.importorskip("triton"), pytest.importorskip("triton.language")
cp = pytest.importorskip("cupy")
pytestmark = pytest.mark.gpu

BUMP = cp.RawKernel('extern "C" __global__ void bump(float* x) { x[threadIdx.x] += 1; }', "bump")


@triton.jit
def scale(out, x, GAIN: tl.constexpr):
    at = tl.arange(0, 32)
    tl.store(out + at, tl.load(x + at) * GAIN)


@pytest.fixture(autouse=True)
def _clean():
    yield
    cp.cuda.Stream.null.use()
    torch.cuda.synchronize()


def tensor(generator, size=32):
    return torch.from_numpy(generator.standard_normal(size, np.float32)).cuda()


def one(generator):
    return (tensor(generator),)


@pytest.mark.parametrize("how", ["graphed", "manual"])
def test_pytorch_beside_a_cupy_that_cannot_start(how, monkeypatch):
    """What cupy-cuda13x does on a CUDA 12 driver: it imports, and each runtime call raises."""

    def broken(*arguments):
        raise cp.cuda.runtime.CUDARuntimeError(35)

    x = torch.ones(4, device="cuda")
    with monkeypatch.context() as patch:
        patch.setattr(adapters, "active", list(adapters.present()))
        for name in ("get_current_stream", "get_device_id"):
            patch.setattr(cp.cuda, name, broken)
        if how == "graphed":
            Twins.of(lambda x: x.sin() + 1, one).replays()
        else:
            with gr.capture(graph := gr.Graph()):
                y = x + 1
            graph.replay()
            assert y.tolist() == [2] * 4


def test_a_manual_graph_of_pytorch_leaves_cupys_stream():
    x, stream = torch.ones(4, device="cuda"), cp.cuda.Stream().use()
    with gr.capture(gr.Graph()):
        x + 1
    assert cp.cuda.get_current_stream().ptr == stream.ptr


def test_a_folder_of_the_users_named_cuda(tmp_path, monkeypatch):
    """`cuda` is a namespace package, so a project's cuda/ops.py is `cuda.ops`."""
    import cuda

    (tmp_path / "ops.py").write_text("GAIN = 1.0\n\n\ndef scaled(x):\n    return x * GAIN\n")
    monkeypatch.setattr(cuda, "__path__", [*cuda.__path__, str(tmp_path)])
    ops = importlib.import_module("cuda.ops")
    try:
        twins = Twins.of(lambda x: ops.scaled(x), one)
        twins.stays_right()
        ops.GAIN = 2.0
        twins.stays_right()
    finally:
        del sys.modules["cuda.ops"]


def either(x):
    return torch.as_tensor(x, device="cuda") if isinstance(x, cp.ndarray) else x


@pytest.mark.parametrize("flow", ["cond", "if"])
def test_control_flow_in_code_that_only_mentions_cupy(flow):
    def with_cond(x):
        x = either(x)
        return gr.cond(x.abs().sum() > 0, lambda: x + 1, lambda: x - 1)

    def with_if(x):
        x = either(x)
        return x + 1 if x.abs().sum() > 0 else x - 1

    Twins.of(with_cond if flow == "cond" else with_if, one).replays(12)


def test_a_global_that_an_installed_packages_heuristic_reads():
    package = {"triton": triton, "scale": scale, "__name__": "kernels"}
    text = "GAIN = 2\nkernel = triton.heuristics({'GAIN': lambda args: GAIN})(scale)\n"
    exec(compile(text, "/nowhere/site-packages/kernels.py", "exec"), package)
    kernel = package["kernel"]
    twins = Twins.of(lambda x: (kernel[(1,)](y := torch.empty_like(x), x), y)[1], one)
    twins.stays_right()
    package["GAIN"] = 3
    twins.stays_right()


def test_a_global_that_the_users_heuristic_reads():
    settings = {"gain": 2}
    kernel = triton.heuristics({"GAIN": lambda args: settings["gain"]})(scale)
    twins = Twins.of(lambda x: (kernel[(1,)](y := torch.empty_like(x), x), y)[1], one)
    twins.replays()
    settings["gain"] = 3
    twins.replays()


def test_a_cupy_kernel_given_the_null_stream_beside_pytorch():
    def build():
        total = cp.zeros(32, cp.float32)

        def step(x):
            y = cp.asarray(x + 1) * 2
            BUMP((1,), (32,), (total,), stream=cp.cuda.Stream.null)
            return torch.as_tensor(y + total, device="cuda")

        return step, total

    with threads(2):
        Twins(build, one).stays_right()


def test_overlapping_cupy_arguments_beside_a_tensor():
    def make(generator):
        whole = cp.asarray(generator.standard_normal(1 << 21, np.float32))
        return tensor(generator), whole[1:], whole[:-1]

    Twins.of(lambda x, a, b: (a.__iadd__(b), x + 1)[1], make).stays_right(5)


def test_a_borrowed_result_goes_to_another_mixed_function_of_the_pool():
    def combine(x, a, b, c):
        return cp.asarray(x + 1) + a + b + c

    def double(x, a):
        return cp.asarray(x + 0) * 2

    pool, generator = gr.Pool(), np.random.default_rng(0)
    second = gr.graphed(lambda x, a, b, c: combine(x, a, b, c), pool=pool, strict=True)
    first = gr.graphed(double, pool=pool, outputs="borrowed", strict=True)

    def array():
        return cp.asarray(tensor(generator)).copy()

    for _ in range(4):
        second(tensor(generator), array(), array(), array())
    gc.collect()
    for _ in range(6):
        x, a, b = tensor(generator), array(), array()
        assert_same(second(x, a, b, first(x, a)), combine(x, a, b, double(x, a)))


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
            lambda generator: (cp.asarray(tensor(generator)).copy(),),
        )
        twins.replays()


def test_a_tensor_that_cupy_only_reads_can_still_be_differentiated():
    fast = gr.graphed(lambda x, a: cp.asarray(x) + a + cp.asarray(x * 2), strict=True)
    weight = torch.ones(32, device="cuda", requires_grad=True)
    for _ in range(6):
        x = torch.ones(32, device="cuda")
        loss = (weight * x).sum()
        fast(x, cp.ones(32, cp.float32))
        loss.backward()
    assert weight.grad.tolist() == [6] * 32
