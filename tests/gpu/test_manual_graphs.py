import gc

import pytest
import torch

import graphreplay as gr
from graphreplay.driver import memory, streams

pytestmark = pytest.mark.gpu


def assert_healthy():
    assert not torch.cuda.is_current_stream_capturing()
    assert torch.cuda.current_stream() == torch.cuda.default_stream()
    assert gc.isenabled()
    assert not torch.equal(torch.rand(8, device="cuda"), torch.rand(8, device="cuda"))
    x, graph = torch.zeros(4, device="cuda"), gr.Graph()
    with gr.capture(graph):
        y = x + 1
    x.fill_(2)
    graph.replay()
    assert y.tolist() == [3] * 4


@pytest.mark.parametrize("mode", ["global", "thread_local", "relaxed"])
def test_capture_records_and_replay_runs(mode):
    x, graph = torch.zeros(4, device="cuda"), gr.Graph(mode=mode)
    with gr.capture(graph):
        x.add_(1)
        y = x * 2
    assert x.tolist() == [0] * 4
    for value in (3, 7):
        x.fill_(value)
        graph.replay()
        assert y.tolist() == [2 * value + 2] * 4


def test_random_ops_follow_the_seed():
    graph = gr.Graph()
    with gr.capture(graph):
        noise = torch.rand(16, device="cuda")
    torch.manual_seed(3)
    want = [torch.rand(16, device="cuda") for _ in range(3)]
    torch.manual_seed(3)
    for expected in want:
        graph.replay()
        assert torch.equal(noise, expected)


def test_raw_launches_on_a_stream_handle():
    x, graph, stream = torch.ones(8, device="cuda"), gr.Graph(), torch.cuda.Stream()
    with gr.capture(graph, stream=stream.cuda_stream) as handle:
        memory.clear(x.data_ptr(), 16, handle)
    assert handle == stream.cuda_stream
    x.fill_(5)
    torch.cuda.synchronize()
    graph.replay(stream)
    stream.synchronize()
    assert x.tolist() == [0] * 4 + [5] * 4


def test_graphs_in_one_pool_share_memory_which_goes_with_them():
    x, pool = torch.ones(1 << 23, device="cuda"), gr.Pool()
    torch.cuda.empty_cache()
    before, graphs, sums = torch.cuda.memory_reserved(), [gr.Graph() for _ in range(4)], []
    for number, graph in enumerate(graphs):
        with gr.capture(graph, pool):
            sums.append((x * number).max())
    assert torch.cuda.memory_reserved() - before < 2 * x.nbytes
    x.fill_(2)
    for graph in graphs:
        graph.replay()
    assert [each.item() for each in sums] == [0, 2, 4, 6]
    del graph, graphs, pool, sums
    assert torch.cuda.memory_reserved() - before < x.nbytes / 4


def test_a_pool_outlives_its_graphs():
    x, pool = torch.ones(4, device="cuda"), gr.Pool()
    for value in (2, 3):
        graph = gr.Graph()
        with gr.capture(graph, pool):
            y = x * 2
        x.fill_(value)
        graph.replay()
        assert y.tolist() == [2 * value] * 4
        graph.reset()


def test_the_bodys_exception_survives_and_no_graph_is_kept():
    graph = gr.Graph()
    with pytest.raises(KeyError, match="mine"), gr.capture(graph):
        torch.rand(4, device="cuda")
        raise KeyError("mine")
    with pytest.raises(gr.GraphError, match="nothing to replay"):
        graph.replay()
    assert_healthy()


def test_an_invalidated_capture_leaves_everything_usable():
    with pytest.raises(RuntimeError, match="captur"), gr.capture(gr.Graph()):
        torch.rand(4, device="cuda").sum().item()
    assert_healthy()
    with pytest.raises(gr.CaptureError), gr.capture(gr.Graph()) as stream:
        torch.rand(4, device="cuda")
        with pytest.raises(gr.GraphError, match="CAPTURE_UNSUPPORTED"):
            streams.synchronize(stream)
    assert_healthy()


def test_an_unjoined_stream_fails_cleanly():
    side = torch.cuda.Stream()
    with pytest.raises(gr.CaptureError), gr.capture(gr.Graph()):
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            torch.rand(4, device="cuda")
    assert_healthy()


def test_misuse_is_named():
    graph, x = gr.Graph("cuda:0"), torch.ones(4, device="cuda")
    with pytest.raises(gr.InputError, match="device"):
        gr.Graph(99)
    with pytest.raises(gr.InputError, match="default stream"), gr.capture(graph, stream=0):
        pass
    with gr.capture(graph):
        x.add_(1)
        with pytest.raises(gr.GraphError, match="already being captured"), gr.capture(graph):
            pass
        with pytest.raises(gr.CaptureError, match="already being captured"), gr.capture(gr.Graph()):
            pass
    with pytest.raises(gr.GraphError, match="reset"), gr.capture(graph):
        pass
    graph.replay()
    assert x.tolist() == [2] * 4
