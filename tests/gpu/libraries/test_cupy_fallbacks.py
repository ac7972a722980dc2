"""What CuPy cannot do during a capture falls back, and takes effect once."""

import numpy as np
import pytest
from helpers import Twins, assert_same, expect_fallbacks, kinds
from helpers.cupy_arrays import cp, one, ramp
from helpers.skips import needs_monitoring

import graphreplay as gr

pytestmark = pytest.mark.gpu


HOST = np.ones((4, 8), np.float32)


def multiplies(x):
    return x @ x.T  # blamed


def solves(x):
    return cp.linalg.solve(x[:, :4], x)  # blamed


def reads(x):
    return x * float(x[0, 0])  # blamed


def masks(x):
    return x[x > 0]  # blamed


def uploads(x):
    return x + cp.asarray(HOST)  # blamed


def waits(x):
    cp.cuda.Device().synchronize()  # blamed
    return x + 1


@pytest.mark.parametrize(
    ("function", "kind", "words"),
    [
        (multiplies, "foreign_code", ["matmul", "cuBLAS"]),
        (solves, "foreign_code", ["solve", "cuSOLVER"]),
        (reads, "host_read", ["float"]),
        (masks, "host_read", ["getitem"]),
        (uploads, "host_array", ["asarray"]),
        (waits, "host_read", ["synchronize"]),
    ],
)
def test_what_cupy_cannot_capture_is_named_and_acts_once(function, kind, words):
    def build():
        count = cp.zeros(1)
        return lambda x: (count.__iadd__(1), function(x))[1], count

    Twins(build, one).falls_back(kind, saying=words)
    Twins.of(cp.exp, one).replays()


@pytest.mark.parametrize("name", ["rand", "standard_gamma", "permutation"])
@pytest.mark.parametrize("warmup", [0, 2])
def test_random_numbers_follow_the_seed(name, warmup):
    def draws(x):
        return x[0] + getattr(cp.random, name)(*{"standard_gamma": (2.0, 8)}.get(name, (8,)))

    fast, runs = gr.graphed(draws, warmup=warmup), []
    with pytest.warns(gr.FallbackWarning, match=f"cupy.random.{name}"):
        for function in (draws, fast):
            cp.random.seed(0)
            runs.append([function(ramp()) for _ in range(6)])
    assert_same(*runs)
    assert kinds(fast) == ["host_random"]


def test_a_generator_object_falls_back():
    def build():
        generator = cp.random.default_rng(0)
        return lambda x: x + generator.random(8), ()

    Twins(build, one).falls_back("host_random", saying=["Generator"], blamed=False)


@needs_monitoring
def test_an_error_that_the_function_catches():
    def careful(x):
        try:
            return x @ x.T
        except NotImplementedError:
            return x

    Twins.of(careful, one).falls_back("capture_failed", saying=["catches"], blamed=False)


def test_an_array_that_no_guard_can_see():
    hidden = cp.poly1d(ramp()[1])
    Twins.of(lambda x: x + hidden._coeffs, one).falls_back("unreachable_tensor", blamed=False)


def test_a_counter_that_reaches_an_array_falls_back():
    def build():
        state = {"calls": 0}

        def step(x):
            state["calls"] += 1
            return x * state["calls"]

        return step, state

    Twins(build, one).falls_back("changing_state", calls=16, blamed=False)


def test_an_exception_reaches_the_caller_and_leaves_cupy_usable():
    def step(x, rows):
        return (x + 1).reshape(rows, -1)

    fast, allocator = gr.graphed(step, warmup=0), cp.cuda.get_allocator()
    for _ in range(4):
        with pytest.raises(ValueError, match="reshape"):
            fast(ramp(), 5)
    assert cp.cuda.get_allocator() == allocator and cp.cuda.get_current_stream().ptr == 0
    assert_same(fast(ramp(), 2), step(ramp(), 2))
    assert gr.report(fast).replays == 1


def test_an_eager_function_falls_back():
    def build():
        seen = []
        note = gr.eager(lambda y: seen.append(float(y.sum())))
        return lambda x: (note(y := x + 1), y)[1], seen

    Twins(build, one).falls_back("eager_call", blamed=False)


def test_a_memoized_array_made_in_a_capture_that_fails():
    @cp.memoize(for_each_device=True)
    def weights():
        return cp.full(8, 3.25, cp.float32)

    def step(x):
        y = x * weights()
        return y * float(y[0, 0])

    fast, x = gr.graphed(step, warmup=0), cp.ones((4, 8), cp.float32)
    with expect_fallbacks("host_read"):
        assert [float(fast(x)[0, 0]) for _ in range(4)] == [3.25**2] * 4


@pytest.mark.parametrize("name", ["laplace", "gaussian_filter"])
def test_ndimage_filters_that_upload_their_weights(name):
    from cupyx.scipy import ndimage

    function, arguments = getattr(ndimage, name), (0.5,) * (name == "gaussian_filter")
    Twins.of(lambda x: function(x, *arguments), one).falls_back("host_array", blamed=False)


@pytest.mark.parametrize(
    "ask",
    [
        lambda cupy: cupy.get_default_memory_pool().used_bytes(),
        lambda cupy: cupy.cuda.runtime.memGetInfo()[0],
        lambda cupy: cupy.cuda.Device().mem_info[0],
    ],
    ids=["pool", "runtime", "device"],
)
def test_memory_statistics(ask):
    fast = gr.graphed(lambda x: (x + 1, ask(cp)))
    with pytest.warns(gr.FallbackWarning, match="memory"):
        for _ in range(6):
            fast(cp.ones(4))
    assert not gr.report(fast).replays
    assert kinds(fast) == ["opaque_state"]
