"""CuPy programs that are easy to get wrong. These also run in a process that cannot import PyTorch."""

import ctypes
import dataclasses
import functools
import gc
import warnings
from types import SimpleNamespace

import numpy as np
import pytest
from helpers.twins import Twins, assert_same, threads

import graphreplay as gr

cp = pytest.importorskip("cupy")
jit, driver = pytest.importorskip("cupyx.jit"), pytest.importorskip("cuda.bindings.driver")

pytestmark = pytest.mark.gpu

SOURCE = r"""
extern "C" __global__ void bump(float* x, float by) { x[threadIdx.x] += by; }
extern "C" __global__ void spin(long long ticks) { for (long long t = clock64(); clock64() - t < ticks;); }
extern "C" __global__ void late_copy(float* to, const float* x) {
    for (long long t = clock64(); clock64() - t < 2e7;);
    to[threadIdx.x] = ((const volatile float*)x)[threadIdx.x];
}
"""
BUMP, SPIN, LATE_COPY = (cp.RawKernel(SOURCE, name) for name in ("bump", "spin", "late_copy"))
INCREMENT = cp.ElementwiseKernel("", "float32 y", "y += 1", "increment")
GAIN = 1.0
launch_kernel = driver.cuLaunchKernel  # as `from cuda.bindings.driver import cuLaunchKernel as launch_kernel`


@jit.rawkernel()
def jit_bump(x):
    x[jit.threadIdx.x] += 1


@pytest.fixture(autouse=True)
def _clean():
    yield
    cp.cuda.Stream.null.use()
    cp.cuda.Device().synchronize()


def field(generator, *shape, dtype=np.float32):
    return cp.asarray(generator.standard_normal(shape or (4, 8)).astype(dtype))


def one(generator):
    return (field(generator),)


def nothing(generator):
    return ()


def zeros(count=32):
    return cp.zeros(count, cp.float32)


@pytest.mark.parametrize(
    "step", [lambda a, b: a.__iadd__(b), lambda a, b: cp.multiply(b, 2, out=a)], ids=["iadd", "out"]
)
def test_overlapping_arguments_in_one_ufunc(step):
    def make(generator):
        whole = field(generator, 1 << 21)
        return whole[1:], whole[:-1]

    Twins.of(step, make).stays_right(5)


def test_overlapping_arguments_are_known_to_overlap():
    def make(generator):
        whole = field(generator, 33)
        return whole[1:], whole[:-1]

    Twins.of(lambda a, b: (a + b, bool(cp.may_share_memory(a, b))), make).stays_right()


@pytest.mark.parametrize("how", ["graphed", "manual"])
def test_a_stream_set_with_use_stays_current(how):
    stream, x = cp.cuda.Stream(non_blocking=True), zeros()
    x + 1
    cp.cuda.Device().synchronize()
    stream.use()
    if how == "graphed":
        fast = gr.graphed(lambda x: x + 1)
        [fast(x) for _ in range(4)]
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
        Twins(build, one).stays_right()


def test_an_installed_package_that_switches_streams():
    package = {"cp": cp, "__name__": "solver"}
    text = "def advance(total):\n    with cp.cuda.Stream():\n        total += 1\n"
    exec(compile(text, "/nowhere/site-packages/solver.py", "exec"), package)
    advance = package["advance"]

    def build():
        total = zeros()
        return lambda x: (advance(total), x + 1)[1], total

    Twins(build, one).stays_right()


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
        Twins(build, one).stays_right()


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
        Twins(build, one).stays_right()


def test_a_borrowed_result_goes_to_another_function_of_the_pool():
    def combine(a, b, c, d):
        return a + b + c + d

    pool, generator = gr.Pool(), np.random.default_rng(0)
    second = gr.graphed(combine, pool=pool, strict=True)
    first = gr.graphed(lambda x: x * 2, pool=pool, outputs="borrowed", strict=True)
    for _ in range(4):
        second(*(field(generator) for _ in range(4)))
    gc.collect()
    for _ in range(6):
        a, b, c, x = (field(generator) for _ in range(4))
        assert_same(second(a, b, c, first(x)), combine(a, b, c, x * 2))


def test_a_memoized_array_made_in_a_capture_that_fails():
    @cp.memoize(for_each_device=True)
    def weights():
        return cp.full(8, 3.25, cp.float32)

    def step(x):
        y = x * weights()
        return y * float(y[0, 0])

    fast, x = gr.graphed(step, warmup=0), cp.ones((4, 8), cp.float32)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        assert [float(fast(x)[0, 0]) for _ in range(4)] == [3.25**2] * 4


def test_a_global_that_a_vectorized_function_reads(monkeypatch):
    def step(x):
        def scale(value):
            return value * GAIN

        return cp.vectorize(scale)(x)

    twins = Twins.of(step, one)
    twins.stays_right(5)
    monkeypatch.setitem(globals(), "GAIN", 2.0)
    twins.stays_right(2)


def test_trials_do_not_repeat_writes_through_a_memory_pointer():
    def build():
        chunk = cp.cuda.Memory(4096)  # as when the pool splits one cached block
        start, pointer = cp.cuda.MemoryPointer(chunk, 0), cp.cuda.MemoryPointer(chunk, 2048)
        start.memset(0, 4096)
        bias = cp.ndarray((8,), cp.float32, start)

        def step(x):
            counts = cp.ndarray((32,), cp.float32, pointer)
            counts += 1
            return x + bias, x * 2

        return step, SimpleNamespace(get=lambda: cp.ndarray((32,), cp.float32, pointer).get())

    Twins(build, one).stays_right()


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


@dataclasses.dataclass
class Particles:
    position: object
    velocity: object


def test_dynamic_beside_a_dataclass_of_doubles():
    def step(p, dt):
        return p.position + p.velocity * dt

    def make(generator):
        return Particles(*(field(generator, dtype=np.float64) for _ in range(2))), generator.random()

    fast = gr.graphed(step, dynamic=("dt",))
    for seed in range(6):
        p, dt = make(np.random.default_rng(seed))
        assert_same(fast(p, dt), step(p, dt))
    assert gr.report(fast).replays


def test_dynamic_beside_doubles_two_attributes_away():
    class Simulation:
        def __init__(self):
            self.grid = SimpleNamespace(u=cp.ones((4, 8)))

        def step(self, dt):
            return self.grid.u * dt

    simulation = Simulation()
    fast = gr.graphed(simulation.step, dynamic=("dt",))
    for number in range(6):
        assert_same(fast(0.1 + number), simulation.step(0.1 + number))


def test_a_class_with_a_graphed_method_and_several_instances():
    class Wave:
        def __init__(self, gain):
            self.u, self.v, self.gain = cp.ones((4, 8), cp.float32), cp.zeros((4, 8), cp.float32), gain

        def plain(self):
            self.v[1:-1] += self.gain * (self.u[2:] + self.u[:-2] - self.u[1:-1])
            self.u = self.u + self.v

        fast = gr.graphed(plain, strict=True)

    pairs = [(Wave(gain), Wave(gain)) for gain in (0.1, 0.2)]
    for _ in range(10):
        for got, want in pairs:
            got.fast(), want.plain()
            assert_same([got.u, got.v], [want.u, want.v])


def test_a_dataclass_updated_in_place_and_returned():
    def step(p):
        p.velocity -= 0.1 * p.position
        p.position = p.position + p.velocity
        return p

    fast, (got, want) = gr.graphed(step, strict=True), (Particles(zeros() + 1, zeros()) for _ in range(2))
    for _ in range(8):
        assert fast(got) is got
        assert_same(vars(got), vars(step(want)))
    assert gr.report(fast).replays >= 5


def test_views_of_state_held_beside_it():
    def build():
        grid = SimpleNamespace(u=cp.ones((4, 8), cp.float32))
        grid.inner = grid.u[1:-1]

        def step():
            grid.inner += 0.1 * grid.u[2:]
            grid.u[0] = grid.u[-2]

        return step, vars(grid)

    Twins(build, nothing).replays()


def test_a_raw_module_and_its_constant():
    text = '__constant__ float gain; extern "C" __global__ void scale(float* x) { x[threadIdx.x] *= gain; }'
    module = cp.RawModule(code=text)
    gain = cp.ndarray((), cp.float32, module.get_global("gain"))
    twins = Twins.of(lambda x: module.get_function("scale")((1,), (32,), (x,)), one)
    for value in (2, 3):
        gain.fill(value)
        twins.replays()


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
    [fast(x) for _ in range(8)]
    assert float(x[0]) == 256 and gr.report(fast).replays >= 4, gr.report(fast)


def test_a_cached_table():
    hidden, seen = (cache(lambda: cp.full(8, 2, cp.float32)) for cache in (cp.memoize(), functools.cache))
    Twins.of(lambda x: x * hidden(), one).falls_back("unreachable_tensor", blamed=False)
    Twins.of(lambda x: x * seen(), one).replays()


def test_a_wrapper_class_with_the_array_interface():
    class Field:
        def __init__(self):
            self.values = cp.ones((4, 8), cp.float32)

        @property
        def __cuda_array_interface__(self):
            return self.values.__cuda_array_interface__

    held = Field()
    Twins.of(lambda x: x + held.values, one).replays()


def test_ndimage():
    from cupyx.scipy import ndimage

    weights = cp.ones((3, 3), cp.float32)
    Twins.of(lambda x: ndimage.convolve(x, weights, mode="wrap"), one).replays()


@pytest.mark.parametrize("name", ["laplace", "gaussian_filter"])
def test_ndimage_filters_that_upload_their_weights(name):
    from cupyx.scipy import ndimage

    function, arguments = getattr(ndimage, name), (0.5,) * (name == "gaussian_filter")
    Twins.of(lambda x: function(x, *arguments), one).stays_right()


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
        (twins := Twins.of(step, one)).stays_right()
    assert [each.kind for each in twins.report.reasons] == ["host_read"], twins.report
