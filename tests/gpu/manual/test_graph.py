"""`Graph` and `capture`, and their spellings in other libraries."""

import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

import graphreplay as gr
from graphreplay import compat
from graphreplay.driver import api, device_memory, devices, streams

pytestmark = pytest.mark.gpu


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
        device_memory.clear(x.data_ptr(), 16, handle)
    assert handle == stream.cuda_stream
    x.fill_(5)
    torch.cuda.synchronize()
    graph.replay(stream)
    stream.synchronize()
    assert x.tolist() == [0] * 4 + [5] * 4


def test_graphs_in_one_pool_share_memory_which_goes_with_them():
    x, pool, first = torch.ones(1 << 23, device="cuda"), gr.Pool(), gr.Graph()
    # After PyTorch 2.11, the first capture on a stream gives it a cuBLAS workspace.
    with gr.capture(first):
        x.add_(1)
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


def test_the_bodys_exception_survives_and_no_graph_is_kept(assert_healthy):
    graph = gr.Graph()
    with pytest.raises(KeyError, match="mine"), gr.capture(graph):
        torch.rand(4, device="cuda")
        raise KeyError("mine")
    with pytest.raises(gr.GraphError, match="nothing to replay"):
        graph.replay()
    assert_healthy()


def test_an_invalidated_capture_leaves_everything_usable(assert_healthy):
    with pytest.raises(RuntimeError, match="captur"), gr.capture(gr.Graph()):
        torch.rand(4, device="cuda").sum().item()
    assert_healthy()
    with pytest.raises(gr.CaptureError), gr.capture(gr.Graph()) as stream:
        torch.rand(4, device="cuda")
        with pytest.raises(gr.GraphError, match="CAPTURE_UNSUPPORTED"):
            streams.synchronize(stream)
    assert_healthy()


def test_an_unjoined_stream_fails_cleanly(assert_healthy):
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


@pytest.mark.parametrize(
    ("own", "given", "this_thread_may", "other_threads_may"),
    [
        ("global", None, False, False),
        ("thread_local", None, False, True),
        ("relaxed", None, True, True),
        ("global", "relaxed", True, True),
    ],
)
def test_the_mode_decides_who_may_allocate(assert_healthy, own, given, this_thread_may, other_threads_may):
    def allocate():
        devices.ensure_context(0)
        with contextlib.suppress(gr.GraphError):
            addresses.append(api.call("cuMemAlloc", 1024))

    def allocate_in_a_thread():
        thread = threading.Thread(target=allocate)
        thread.start()
        thread.join()

    for attempt, allowed in ((allocate, this_thread_may), (allocate_in_a_thread, other_threads_may)):
        addresses = []
        with contextlib.suppress(gr.CaptureError), gr.capture(gr.Graph(mode=own), mode=given):
            attempt()
        assert len(addresses) == allowed
        for address in addresses:
            api.call("cuMemFree", address)
    assert_healthy()


def test_begin_end_reset_and_close(assert_healthy):
    graph, x = gr.Graph(), torch.zeros(4, device="cuda")
    with pytest.raises(gr.GraphError, match="nothing to end"):
        graph.end()
    graph.begin()
    x.add_(100)
    assert gr.current_capture() is graph
    graph.reset()
    assert_healthy()
    graph.begin()
    x.add_(1)
    with ThreadPoolExecutor(1) as other, pytest.raises(gr.GraphError, match="thread that began it"):
        other.submit(graph.end).result()
    graph.end()
    graph.replay()
    graph.replay()
    with ThreadPoolExecutor(1) as other:
        other.submit(graph.replay).result()
    graph.close()
    graph.close()
    assert x.tolist() == [3] * 4
    for use in (graph.replay, graph.begin, graph.end, graph.reset, graph.to_dot, lambda: graph.pool):
        with pytest.raises(gr.GraphError, match="closed"):
            use()


def test_the_dot_dump(tmp_path):
    graph, x = gr.Graph(), torch.zeros(4, device="cuda")
    with gr.capture(graph):
        x.sin().cos()
    text = graph.to_dot(tmp_path / "graph.dot")
    assert text.startswith("digraph") and "sin" in text and "->" in text
    assert (tmp_path / "graph.dot").read_text() == text
    with pytest.raises(FileNotFoundError):
        graph.to_dot(tmp_path / "missing" / "graph.dot")


def test_no_stream_means_the_current_one_or_a_private_one():
    stream, x = torch.cuda.Stream(), torch.zeros(4, device="cuda")
    with torch.cuda.stream(stream):
        with gr.capture(gr.Graph()) as handle:
            x.add_(1)
        assert handle == stream.cuda_stream and torch.cuda.current_stream() == stream
    with gr.capture(gr.Graph()) as handle:
        assert handle == torch.cuda.current_stream().cuda_stream != 0


def test_work_queued_before_the_capture_comes_first():
    stream, graph, x = torch.cuda.Stream(), gr.Graph(), torch.zeros(4, device="cuda")
    torch.cuda._sleep(200_000_000)
    x.fill_(5)
    with gr.capture(graph, stream=stream):
        y = x + 1
    graph.replay(stream)
    stream.synchronize()
    assert y.tolist() == [6] * 4


def test_the_graphs_device_counts():
    last = torch.cuda.device_count() - 1
    graph, x = gr.Graph(torch.device("cuda", last)), torch.zeros(4, device=last)
    with gr.capture(graph):
        y = x + torch.ones(4, device="cuda")
    x.fill_(2)
    graph.replay()
    assert (y.device.index, y.tolist(), torch.cuda.current_device()) == (last, [3] * 4, 0)


def test_a_begin_that_fails_restores_the_stream(assert_healthy, monkeypatch):
    def fail(*args, **kwargs):
        raise KeyError("mine")

    graph = gr.Graph()
    with monkeypatch.context() as patch, pytest.raises(KeyError, match="mine"):
        patch.setattr(torch.cuda.CUDAGraph, "capture_begin", fail)
        graph.begin()
    assert_healthy()
    with gr.capture(graph):
        pass
    graph.replay()


def test_a_capture_neither_waits_for_the_device_nor_empties_the_cache():
    stream, x = torch.cuda.Stream(), torch.zeros(4, device="cuda")
    pool, graphs = gr.Pool(), [gr.Graph(), gr.Graph()]
    with gr.capture(graphs[0], pool):
        x.add_(1)
    torch.empty(1 << 26, device="cuda")
    reserved = torch.cuda.memory_reserved()
    with torch.cuda.stream(stream):
        torch.cuda._sleep(1_000_000_000)
    with gr.capture(graphs[1], pool):
        x.add_(1)
    assert not stream.query() and torch.cuda.memory_reserved() >= reserved


def test_everything_works_without_pytorch(run_python):
    run_python(Path(__file__).with_name("without_pytorch.py"))


def test_paddles_spellings():
    assert compat.is_cuda_graph_supported()
    x, first, second, pool = (
        torch.zeros(4, device="cuda"),
        compat.CUDAGraph(),
        compat.CUDAGraph(),
        compat.graph_pool_handle(),
    )
    first.capture_begin(pool=pool, capture_error_mode="global")
    y = x + 1
    first.capture_end()
    with compat.graph(second, pool=first.pool(), stream=torch.cuda.Stream(), capture_error_mode="relaxed"):
        z = y * 2
    x.fill_(2)
    first.replay()
    second.replay()
    assert z.tolist() == [6] * 4 and second.pool() is pool
    first.reset()
    with pytest.raises(gr.GraphError, match="nothing to replay"):
        first.replay()


def test_hidets_capture(assert_healthy):
    x, stream, capturing = torch.zeros(4, device="cuda"), torch.cuda.Stream(), compat.CudaGraphCapture()
    with pytest.raises(KeyError), capturing:
        raise KeyError
    with pytest.raises(compat.CudaGraphCreationError):
        capturing.instantiate()
    with torch.cuda.stream(stream), capturing:
        assert capturing.stream == torch.cuda.current_stream().cuda_stream != stream.cuda_stream
        y = x + 1
    x.fill_(2)
    capturing.instantiate().replay()
    assert y.tolist() == [3] * 4
    assert_healthy()
