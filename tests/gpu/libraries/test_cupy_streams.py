"""CuPy's streams and threads, and launches that miss the captured stream."""

import ctypes
import sys
import threading

import numpy as np
import pytest
from helpers import Twins, counts
from helpers.cupy_arrays import BUMP, back_to_the_null_stream, bump, cp, laplacian, one, ramp, zeros  # noqa: F401
from helpers.threads import threads

import graphreplay as gr

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("count", [1, 2], ids=["alone", "threads"])
@pytest.mark.parametrize("kind", ["held", "made", "null"])
@pytest.mark.parametrize("monitored", [True, False])
def test_work_on_another_stream_acts_once(kind, count, monitored, monkeypatch):
    def build():
        total, held = cp.zeros(32, cp.float32), cp.cuda.Stream()

        def on_held(x):
            with held:
                bump(total)
            return x + 1

        def on_another(x):
            with cp.cuda.Stream() if kind == "made" else cp.cuda.Stream.null:
                bump(total)
            return x + 1

        return on_held if kind == "held" else on_another, total

    if not monitored:
        monkeypatch.delattr(sys, "monitoring", raising=False)
    with threads(count):
        Twins(build, one).falls_back("other_stream", blamed=False)
    assert cp.cuda.get_current_stream().ptr == 0


def test_the_current_stream_is_respected():
    fast, streams = (
        gr.graphed(lambda x: laplacian(x), strict=True),
        [cp.cuda.Stream(non_blocking=True) for _ in range(2)],
    )
    spin = cp.RawKernel(
        'extern "C" __global__ void spin() { for (long long t = clock64(); clock64() - t < 1e7;); }', "spin"
    )
    results = []
    for step in range(10):
        with streams[step % 2]:
            x = cp.zeros((4, 8), cp.float32)
            spin((1,), (1,), ())
            x[0, 0] = step
            results.append(fast(x) + 0)
    cp.cuda.Device().synchronize()
    assert [float(each[0, 0]) for each in results] == [-4 * step for step in range(10)]
    assert gr.report(fast).replays == 8


def test_threads_share_a_function():
    fast, wrong = gr.graphed(lambda x: laplacian(x)), []
    for _ in range(3):
        fast(ramp())

    def work(number):
        with cp.cuda.Stream(non_blocking=True):
            for step in range(50):
                x = ramp() ** 2 * number + step
                wrong.extend([number] * (not (fast(x) == laplacian(x)).all()))

    workers = [threading.Thread(target=work, args=(number,)) for number in range(4)]
    [each.start() for each in workers], [each.join() for each in workers]
    assert not wrong and gr.report(fast).replays == 201


jit, driver = pytest.importorskip("cupyx.jit"), pytest.importorskip("cuda.bindings.driver")

SOURCE = r"""
extern "C" __global__ void spin(long long ticks) { for (long long t = clock64(); clock64() - t < ticks;); }
extern "C" __global__ void late_copy(float* to, const float* x) {
    for (long long t = clock64(); clock64() - t < 2e7;);
    to[threadIdx.x] = ((const volatile float*)x)[threadIdx.x];
}
"""
SPIN, LATE_COPY = (cp.RawKernel(SOURCE, name) for name in ("spin", "late_copy"))
INCREMENT = cp.ElementwiseKernel("", "float32 y", "y += 1", "increment")
launch_kernel = driver.cuLaunchKernel  # as `from cuda.bindings.driver import cuLaunchKernel as launch_kernel`


@jit.rawkernel()
def jit_bump(x):
    x[jit.threadIdx.x] += 1


@pytest.mark.parametrize("how", ["graphed", "manual"])
def test_a_stream_set_with_use_stays_current(how):
    stream, x = cp.cuda.Stream(non_blocking=True), zeros()
    x + 1
    cp.cuda.Device().synchronize()
    stream.use()
    if how == "graphed":
        fast = gr.graphed(lambda x: x + 1)
        [fast(x) for _ in range(4)]
        assert counts(fast) == (1, 2, 2)
    else:
        with gr.capture(gr.Graph()):
            x + 1
    assert cp.cuda.get_current_stream().ptr == stream.ptr


def test_results_under_a_stream_set_with_use():
    def step(x):
        return x + 1

    fast, results = gr.graphed(step, optimize=False), []
    SPIN((1,), (1,), (np.int64(1),)), step(zeros()).fill(1), cp.cuda.Device().synchronize()
    stream = cp.cuda.Stream(non_blocking=True).use()
    for number in range(5):
        x = zeros()
        SPIN((1,), (1,), (np.int64(4e8),))
        x.fill(number + 1)
        results.append((fast(x), x))
    cp.cuda.Device().synchronize()
    assert [float(y[0]) for y, _ in results] == [2, 3, 4, 5, 6], stream
    assert counts(fast) == (1, 3, 2)


LAUNCHES = {
    "raw": lambda total, stream: BUMP((1,), (32,), (total, np.float32(1)), stream=stream),
    "elementwise": lambda total, stream: INCREMENT(total, stream=stream),
    "jit": lambda total, stream: jit_bump((1,), (32,), (total,), stream=stream),
}


@pytest.mark.parametrize("kind", LAUNCHES)
@pytest.mark.parametrize(("which", "count"), [("null", 2), ("ptds", 1), ("new", 1)])
def test_a_kernel_given_a_stream_keyword(kind, which, count):
    launch = LAUNCHES[kind]

    def build():
        total = zeros()

        def step(x):
            launch(total, cp.cuda.Stream() if which == "new" else getattr(cp.cuda.Stream, which))
            return x + 1

        return step, total

    with threads(count):
        Twins(build, one).falls_back("other_stream", blamed=False)


def test_an_installed_package_that_switches_streams():
    package = {"cp": cp, "__name__": "solver"}
    text = "def advance(total):\n    with cp.cuda.Stream():\n        total += 1\n"
    exec(compile(text, "/nowhere/site-packages/solver.py", "exec"), package)
    advance = package["advance"]

    def build():
        total = zeros()
        return lambda x: (advance(total), x + 1)[1], total

    Twins(build, one).falls_back("other_stream", blamed=False)


@pytest.mark.parametrize("through", ["ctypes", "cupy.cuda.runtime"])
def test_native_code_on_the_default_stream_beside_cupy(through):
    """A C library that launches on stream 0, in a process with a second thread, as in Jupyter."""
    memset = ctypes.CDLL("libcuda.so.1").cuMemsetD8Async
    memset.argtypes = ctypes.c_uint64, ctypes.c_ubyte, ctypes.c_size_t, ctypes.c_void_p

    def build():
        total = zeros()

        def by_ctypes(x):
            memset(total.data.ptr, 0, 128, None)
            return total.__iadd__(1) + x.ravel()

        def by_runtime(x):
            cp.cuda.runtime.memsetAsync(total.data.ptr, 0, 128, 0)
            return total.__iadd__(1) + x.ravel()

        return by_ctypes if through == "ctypes" else by_runtime, total

    with threads(2):
        Twins(build, one).falls_back("other_stream", blamed=False)


def test_a_raw_launch_under_another_name_acts_once():
    handle = driver.CUfunction(BUMP.kernel.ptr)

    def build():
        total = zeros()

        def step(x):
            launch_kernel(
                handle, 1, 1, 1, 32, 1, 1, 0, 0, ((total.data.ptr, 1.0), (ctypes.c_void_p, ctypes.c_float)), 0
            )
            return x + 1

        return step, total

    with threads(2):
        Twins(build, one).falls_back("other_stream", blamed=False)


def test_a_new_stream_for_each_call():
    """A destroyed stream's handle can come back while its work still runs."""

    def step(x):
        LATE_COPY((1,), (32,), (y := cp.empty_like(x), x))
        return y

    fast, inputs, results, handles = gr.graphed(step, strict=True), [zeros() + n for n in range(8)], [], []
    [fast(inputs[0]) for _ in range(4)]
    cp.cuda.Device().synchronize()
    for x in inputs:
        with cp.cuda.Stream(non_blocking=True):
            handles.append(cp.cuda.get_current_stream().ptr)
            results.append(fast(x))
    cp.cuda.Device().synchronize()
    assert [float(each[0]) for each in results + inputs] == [*range(8)] * 2, handles
    assert counts(fast) == (1, 10, 2)


def test_the_per_thread_stream_and_a_device_block():
    def step(x):
        with cp.cuda.Device(0):
            return x * 2 + 1

    with cp.cuda.Stream.ptds:
        Twins.of(step, one).replays()
        assert cp.cuda.get_current_stream().ptr == 2


def test_a_fork_and_join_inside_the_function():
    def step(x):
        main, side = cp.cuda.get_current_stream(), cp.cuda.Stream(non_blocking=True)
        side.wait_event(main.record())
        with side:
            y = x * 2
        z = x + 1
        main.wait_event(side.record())
        return y + z

    Twins.of(step, one).replays()


@pytest.mark.parametrize("count", [1, 2])
def test_the_usual_synchronize_is_named(count):
    def step(x):
        y = x + 1
        cp.cuda.Stream.null.synchronize()
        return y

    with threads(count):
        Twins.of(step, one).falls_back("host_read", blamed=False)
