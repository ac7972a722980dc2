"""CuPy's functions and each kind of kernel replay."""

import numpy as np
import pytest
from helpers import Twins, expect_fallbacks
from helpers.cupy_arrays import bump, cp, one, zeros
from helpers.threads import threads

import graphreplay as gr

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize(
    "function",
    [
        lambda x: cp.sin(x) * 2 + 1,
        lambda x: (x.sum(), x.max(axis=0), cp.sort(x.ravel()), cp.cumsum(x)),
        lambda x: {"real": cp.fft.irfft2(cp.fft.rfft2(x) * 2), "complex": cp.fft.fft(x)},
        lambda x: [cp.zeros(3), cp.empty((0, 2)), x.T * 2, (x + 1)[::-1, 1::2], cp.broadcast_to(x.sum(), (2, 2))],
        lambda x: (bump(y := x.copy()), y)[1],
        cp.fuse(kernel_name="fused")(lambda x: x * x + 1),
        lambda x: cp.where(x > 0, x, 0).astype(cp.float16),
    ],
)
@pytest.mark.parametrize("count", [1, 2], ids=["alone", "threads"])
def test_functions_replay(function, count):
    with threads(count):
        Twins.of(function, one, strict=True).replays()


@pytest.mark.parametrize("warmup", [0, 1, 2])
def test_the_capture_comes_after_the_warm_up(warmup):
    twins = Twins.of(lambda x: cp.tanh(x) + warmup, one, warmup=warmup)
    twins.replays()
    assert twins.report.eager_calls == warmup


def test_a_kernel_that_is_compiled_during_the_observed_warm_up():
    name = f"add_{np.random.default_rng().integers(1 << 60)}"
    kernel = cp.ElementwiseKernel("T x", "T y", "y = x + 1", name)
    fast = gr.graphed(lambda x: kernel(x), warmup=1, strict=True)
    assert [fast(cp.full(2, step, cp.float32)).tolist() for step in range(5)] == [[n, n] for n in range(1, 6)]
    assert gr.report(fast).replays >= 3


jit = pytest.importorskip("cupyx.jit")


def test_a_reduction_kernel():
    norm = cp.ReductionKernel("T x", "T y", "x * x", "a + b", "y = sqrt(a)", "0", "row_norm")
    Twins.of(lambda x: x / norm(x, axis=1, keepdims=True), one).replays()


@pytest.mark.parametrize("warmup", [0, 2])
def test_cupyx_jit(warmup):
    @jit.rawkernel()
    def twice(x):
        x[jit.threadIdx.x] *= 2

    fast = gr.graphed(lambda x: twice[1, 32](x), warmup=warmup)
    x = zeros() + 1
    # With no warm-up, the first capture meets the compiler, which reads the kernel's source and fills its cache.
    with expect_fallbacks(maybe=() if warmup else ("io", "result")):
        [fast(x) for _ in range(8)]
    assert float(x[0]) == 256 and gr.report(fast).replays >= 4, gr.report(fast)


def test_ndimage():
    from cupyx.scipy import ndimage

    weights = cp.ones((3, 3), cp.float32)
    Twins.of(lambda x: ndimage.convolve(x, weights, mode="wrap"), one).replays()


@pytest.mark.parametrize(
    "function",
    [
        lambda x: cp.pad(x, 1, mode="edge"),
        lambda x: cp.stack([x, x + 1]),
        lambda x: np.roll(np.add(x, 1), 1) + cp.get_array_module(x).asarray(2, cp.float32),
    ],
    ids=["pad", "stack", "numpy dispatch"],
)
def test_everyday_calls(function):
    Twins.of(function, one).replays()
