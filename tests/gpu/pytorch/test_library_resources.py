"""What libraries keep for themselves, and may free while a graph still uses it."""

import gc
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from helpers.pytorch import randn
from torch import nn

import graphreplay as gr
from graphreplay.frameworks.torch.cuda.builder import GraphBuilder
from graphreplay.graph import cleanup

pytestmark = pytest.mark.gpu


def signal():
    return (randn("cuda", 2, 10007),)  # a prime, whose plan has tables


def spectrum(x):
    return torch.fft.rfft(x).abs() / 100


@torch.library.custom_op("graphreplay_resources::spectrum", mutates_args=())
def hidden_spectrum(x: torch.Tensor) -> torch.Tensor:
    return spectrum(x)


def reuse_freed_memory():
    gc.collect()
    torch.cuda.empty_cache()
    for size in (10009, 9973, 10037):
        torch.fft.rfft(torch.ones(2, size, device="cuda"))


@pytest.fixture
def plans():
    cache = torch.backends.cuda.cufft_plan_cache
    limit = cache.max_size
    cache.clear()
    yield cache
    cache.clear()
    cache.max_size = limit


def shrink(cache):
    cache.max_size = 0
    cache.max_size = 100


@pytest.mark.parametrize("function", [spectrum, lambda x: hidden_spectrum(x)], ids=["op", "custom op"])
@pytest.mark.parametrize("free", [lambda cache: cache.clear(), shrink], ids=["cleared", "shrunk"])
def test_a_graph_is_replaced_once_its_fft_plan_is_freed(pair, plans, function, free):
    twins = pair(function)
    twins.replays(signal)
    free(plans), reuse_freed_memory()
    twins.replays(signal)
    assert twins.report.captures == 2 and "cuFFT" in twins.report.graphs[1].cause


def test_an_eager_function_frees_the_plans_in_mid_replay(plans):
    clears = iter([False] * 7 + [True] + [False] * 6)

    @gr.eager
    def maintain(x):
        if next(clears):
            plans.clear(), reuse_freed_memory()

    fast = gr.graphed(lambda x: (maintain(x), spectrum(x))[1])
    for _ in range(14):
        (x,) = signal()
        torch.testing.assert_close(fast(x), spectrum(x))
    assert gr.report(fast).captures == 2


def test_a_full_cache_of_fft_plans_stops_the_replays(pair, plans):
    plans.max_size = 3
    twins = pair(spectrum)
    twins.replays(signal)
    reuse_freed_memory()
    assert "max_size" in twins.falls_back("ambient", signal, blamed=False).fix


def test_a_manual_graph_says_that_its_fft_plan_is_gone(plans):
    (x,), graph, other = signal(), gr.Graph(), gr.Graph()
    spectrum(x)
    with gr.capture(graph):
        y = spectrum(x)
    with gr.capture(other):
        z = x + 1
    plans.max_size += 1
    x.normal_(), graph.replay()
    assert torch.equal(y, spectrum(x))
    plans.clear()
    with pytest.raises(gr.GraphError, match="cuFFT"):
        graph.replay()
    with pytest.raises(gr.GraphError, match="cuFFT"):
        graph.to_dot()
    other.replay()
    assert torch.equal(z, x + 1)


def test_a_graph_outlives_the_thread_that_captured_it(pair):
    """The plans of cuDNN, and the handles of cuBLAS, belong to a thread."""
    model = nn.Sequential(nn.Conv2d(8, 16, 3), nn.Flatten(2)).cuda().half().requires_grad_(False)

    def step(x):
        h = model(x).transpose(1, 2)[:, None].contiguous()
        with nn.attention.sdpa_kernel([nn.attention.SDPBackend.CUDNN_ATTENTION, nn.attention.SDPBackend.MATH]):
            return nn.functional.scaled_dot_product_attention(h, h, h) @ h.mT

    twins, images = pair(step), lambda: (randn("cuda", 2, 8, 10, 10).half(),)
    with ThreadPoolExecutor(1) as thread:
        thread.submit(twins.replays, images).result()
    reuse_freed_memory()
    twins.replays(images)
    assert twins.report.captures == 1


def test_a_graph_outlives_the_workspaces_of_cublas(pair):
    weight = randn("cuda", 8192, 16)
    twins, rows = pair(lambda x: x @ weight), lambda: (randn("cuda", 8, 8192),)
    twins.replays(rows)
    torch._C._cuda_clearCublasWorkspaces(), reuse_freed_memory()
    twins.replays(rows)


def test_a_graph_that_is_freed_as_a_capture_begins_leaves_it_its_workspace(pair, monkeypatch):
    begin = GraphBuilder.begin

    def after_a_teardown(builder, exits):
        cleanup.after_all_captures(0, torch._C._cuda_clearCublasWorkspaces)
        begin(builder, exits)

    monkeypatch.setattr(GraphBuilder, "begin", after_a_teardown)
    weight = randn("cuda", 64, 16)
    twins = pair(lambda x: (x @ weight).sin() * 2)
    twins.replays(lambda: (randn("cuda", 8, 64),))
    (graph,) = twins.report.graphs
    assert any(each.startswith("rebound") for each in graph.passes), graph.passes


def test_a_graph_outlives_the_compilers_caches(pair):
    compiled = torch.compile(lambda x: (x.sin() * 2).softmax(-1))
    twins = pair(lambda x: compiled(x) + 1)
    twins.replays()
    torch.compiler.reset()
    torch._inductor.utils.clear_caches(), reuse_freed_memory()
    x = randn("cuda")
    torch.testing.assert_close(twins.fast(x), (x.sin() * 2).softmax(-1) + 1)
    twins.replays()


def test_a_graph_outlives_cupys_memo():
    cupy = pytest.importorskip("cupy")

    def step(x):
        return cupy.cumsum(cupy.sin(x) * 2) + x.sum()

    def loaded():
        return sum(type(each) is cupy.cuda.Function for each in gc.get_objects())

    fast, fields = gr.graphed(step), [cupy.full(64, number, cupy.float32) for number in range(8)]
    want = [step(x).tolist() for x in fields]
    assert [fast(x).tolist() for x in fields[:4]] == want[:4]
    gc.collect()
    before = loaded()
    cupy.clear_memo(), reuse_freed_memory()
    assert loaded() == before > 0
    assert [fast(x).tolist() for x in fields[4:]] == want[4:] and gr.report(fast).replays == 6
