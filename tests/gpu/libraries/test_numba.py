"""Numba's kernels. These also run in a process that cannot import PyTorch."""

import numpy as np
import pytest
from helpers.twins import Twins, numba_cuda, threads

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

    return Twins(build, lambda generator: (to_device(generator.standard_normal(32, np.float32)),), **options)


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
def test_a_kernel_that_is_compiled_in_a_studied_call(warmup):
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
        twins_of(to_device, body).falls_back("other_stream", "default stream")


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
