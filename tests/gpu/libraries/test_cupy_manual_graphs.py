"""CuPy under Graph, StaticGraph and UpdatingGraph."""

import pytest
from helpers import assert_same
from helpers.cupy_arrays import cp, laplacian, ramp

import graphreplay as gr

pytestmark = pytest.mark.gpu


def test_a_manual_graph_keeps_its_temporaries():
    x, graph = ramp(), gr.Graph()
    laplacian(x)
    with gr.capture(graph):
        y = laplacian(x * 2)
    cp.get_default_memory_pool().free_all_blocks()
    litter = [cp.full((4, 8), 7, cp.float32) for _ in range(30)]
    for stream in (cp.cuda.Stream.null, cp.cuda.Stream(non_blocking=True)):
        with stream:
            x[...] = x**2 % 11
            graph.replay()
            assert_same(y, laplacian(x * 2))
    assert all((each == 7).all() for each in litter)
    graph.close()
    assert_same(y, laplacian(x * 2))


def test_a_failed_manual_capture_gives_cupy_its_stream_and_allocator_back():
    x, allocator = ramp(), cp.cuda.get_allocator()
    with pytest.raises(RuntimeError, match="capturing"), gr.capture(gr.Graph()):
        float((x + 1)[0, 0])
    assert cp.cuda.get_allocator() == allocator and cp.cuda.get_current_stream().ptr == 0


def test_static_and_updating_graphs():
    static = gr.StaticGraph(lambda: [ramp()], lambda inputs: laplacian(inputs[0]))
    updating, stream = gr.UpdatingGraph(), cp.cuda.Stream()
    for step in range(4):
        x = ramp() ** 2 + step
        assert_same(static(x), laplacian(x))
        with stream:
            with updating.capture_guard(stream):
                y = laplacian(x) * step
            assert_same(y, laplacian(x) * step)
    assert (updating.instantiations, updating.updates) == (1, 3)
