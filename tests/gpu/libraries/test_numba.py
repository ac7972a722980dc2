"""Numba's kernels."""

from types import SimpleNamespace

import numpy as np
import pytest
from helpers import Twins, expect_fallbacks
from helpers.generators import normal
from helpers.skips import numba_cuda
from helpers.threads import threads

import graphreplay as gr

cuda = numba_cuda()
pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("ignore:Grid size", "ignore:Host array")]


@cuda.jit
def accumulate(total, x, gain):
    total[cuda.grid(1)] += gain * x[cuda.grid(1)]


@pytest.fixture(params=["numba", "cupy", "torch"])
def to_device(request):
    module = pytest.importorskip(request.param)
    if request.param == "torch":
        return lambda values: module.from_numpy(values).cuda()
    return cuda.to_device if request.param == "numba" else module.asarray


def ours():
    return cuda.external_stream(gr.current_stream())


def twins_of(to_device, body, **options):
    def build():
        state = {"total": to_device(np.zeros(32, np.float32)), "gain": 2.0}
        return lambda x: body(state["total"], x, state["gain"]), state

    return Twins(build, lambda: (to_device(normal(32)),), **options)


@pytest.mark.parametrize("count", [1, 2], ids=["alone", "threads"])
def test_kernels_replay_write_their_arguments_and_follow_state(to_device, count):
    def body(total, x, gain):
        accumulate[1, 32, ours()](total, x, gain)
        accumulate[1, 16, ours()](x[16:], total, 1.0)
        return x[8:]

    with threads(count):
        twins = twins_of(to_device, body)
        twins.replays()
        twins.change(lambda state: state.update(gain=3.0))
        twins.replays()
        twins.change(lambda state: state.update(total=to_device(np.ones(32, np.float32))))
        twins.replays()


@pytest.mark.parametrize("warmup", [0, 1])
def test_a_kernel_that_is_compiled_in_an_observed_call(warmup):
    @cuda.jit
    def increment(x):
        x[cuda.grid(1)] += 1

    x = cuda.to_device(np.zeros(4, np.float32))
    fast = gr.graphed(lambda x: increment[1, 4, ours()](x), warmup=warmup, strict=True)
    for _ in range(6):
        fast(x)
    assert x.copy_to_host().tolist() == [6] * 4 and gr.report(fast).replays >= 4


@pytest.mark.parametrize("count", [1, 2], ids=["alone", "threads"])
def test_a_launch_that_misses_our_stream_acts_once(to_device, count):
    def body(total, x, gain):
        accumulate[1, 32, ours()](total, x, gain)
        accumulate[1, 32](total, x, gain)  # blamed

    with threads(count):
        twins_of(to_device, body).falls_back("other_stream", saying=["default stream"])


def test_a_stream_of_its_own_falls_back():
    stream = cuda.stream()
    twins_of(cuda.to_device, lambda *given: accumulate[1, 32, stream](*given)).falls_back("other_stream", blamed=False)


def reads(total, x, gain):
    accumulate[1, 32, ours()](total, x, float(x[0]))  # blamed


def allocates(total, x, gain):
    accumulate[1, 32, ours()](cuda.device_array(32, np.float32), x, gain)  # blamed


def uploads(total, x, gain):
    accumulate[1, 32, ours()](total, np.ones(32, np.float32), gain)  # blamed


@pytest.mark.parametrize(("body", "kind"), [(reads, "host_read"), (allocates, "foreign_code"), (uploads, "host_array")])
def test_the_host_cannot_take_part(body, kind):
    with threads(2):
        twins_of(cuda.to_device, body).falls_back(kind)


def test_a_manual_graph():
    total, x, graph = cuda.to_device(np.zeros(32)), cuda.to_device(np.zeros(32)), gr.Graph()
    with gr.capture(graph):
        accumulate[1, 32, ours()](total, x, 2.0)
    for number in range(4):
        x.copy_to_device(np.full(32, float(number)))
        graph.replay()
    assert total.copy_to_host().tolist() == [12] * 32


GAIN = 2.0


def ones(**keywords):
    return cuda.to_device(np.ones(32, np.float32), **keywords)


def one():
    return (cuda.to_device(normal(32)),)


@pytest.mark.parametrize("how", ["the array's own stream", "default", "ours"])
def test_a_copy_between_device_arrays(how):
    stream = cuda.stream()

    def build():
        total, previous = ones(), ones(stream=stream if how == "the array's own stream" else 0)
        cuda.synchronize()

        def step(x):
            accumulate[1, 32, ours()](total, previous, 1.0)
            previous.copy_to_device(x, ours() if how == "ours" else 0)

        return step, [total, previous]

    with threads(2):
        twins = Twins(build, one)
        twins.replays() if how == "ours" else twins.falls_back("other_stream", blamed=False)
    assert not any("torch" in each.fix for each in twins.report.reasons), twins.report


def test_a_global_of_a_kernel_that_is_defined_in_the_function(monkeypatch):
    def step(x):
        @cuda.jit
        def scale(x):
            x[cuda.grid(1)] *= GAIN

        scale[1, 32, ours()](x)

    twins = Twins.of(step, one)
    twins.falls_back("foreign_code", calls=4, blamed=False, saying=["defines a kernel"])
    monkeypatch.setitem(globals(), "GAIN", 3.0)
    twins.stays_eager(calls=1)


def test_swapped_buffers_and_forall():
    def build():
        grid = SimpleNamespace(old=ones(), new=ones())

        def step():
            accumulate.forall(grid.old.size, 32, ours())(grid.new, grid.old, 1.0)
            grid.old, grid.new = grid.new, grid.old

        return step, vars(grid)

    Twins(build, tuple).replays(calls=14)


@pytest.mark.parametrize("warmup", [0, 1])
def test_state_arrays_that_are_first_used_in_an_observed_call(warmup):
    def build():
        total = ones()
        return lambda x: accumulate[1, 32, ours()](total, x, 1.0), total

    Twins(build, one, warmup=warmup).replays()


def test_random_states_as_an_argument():
    from numba.cuda.random import create_xoroshiro128p_states, xoroshiro128p_uniform_float32

    @cuda.jit
    def draw(states, out):
        out[cuda.grid(1)] += xoroshiro128p_uniform_float32(states, cuda.grid(1))

    def step(states, out):
        draw[1, 32, ours()](states, out)

    fast, runs = gr.graphed(step, strict=True), []
    for function in (step, fast):
        states, out = create_xoroshiro128p_states(32, seed=1), ones()
        [function(states, out) for _ in range(6)]
        runs.append(out.copy_to_host().tolist())
    assert runs[0] == runs[1] and gr.report(fast).replays == 4


def test_precapture_leaves_an_array_that_a_kernel_closes_over():
    total = ones()

    @cuda.jit
    def tally(x):
        total[cuda.grid(1)] += x[cuda.grid(1)]

    x = ones()
    tally[1, 32](x)
    before = total.copy_to_host().tolist()
    with expect_fallbacks(maybe=["unreachable_tensor"]):
        gr.precapture(gr.graphed(lambda x: tally[1, 32, ours()](x)), [(x,)])
    assert total.copy_to_host().tolist() == before
