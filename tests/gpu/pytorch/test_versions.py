"""Releases of PyTorch and drivers other than the ones that these tests run on."""

import pytest
import torch
from helpers import kinds, later_torch
from helpers.pytorch import network, randn

import graphreplay as gr
from graphreplay.driver import api
from graphreplay.frameworks.torch import private
from graphreplay.frameworks.torch.cuda import self_test, stream_capture

pytestmark = pytest.mark.gpu


@torch.library.custom_op("graphreplay_versions::noisy", mutates_args=())
def noisy(x: torch.Tensor) -> torch.Tensor:
    return x + torch.rand_like(x)


@pytest.fixture(params=[None, *later_torch.RELEASES])
def release(request, monkeypatch):
    if request.param and not request.config.getoption("--as-torch"):
        later_torch.imitate(monkeypatch, request.param)


@pytest.mark.parametrize("warmup", [0, 2])
def test_a_custom_op_draws_new_numbers(pair, release, warmup, assert_healthy):
    pair(lambda x: noisy(x) * 2, warmup=warmup).replays()
    assert_healthy()


def test_a_manual_graph_draws_new_numbers_in_a_custom_op(release):
    x, graph = torch.zeros(8, device="cuda"), gr.Graph()
    with gr.capture(graph):
        y = noisy(x)
    torch.manual_seed(1)
    want = [noisy(x).tolist() for _ in range(3)]
    torch.manual_seed(1)
    assert [(graph.replay(), y.tolist())[1] for _ in range(3)] == want


def test_a_graph_that_draws_nothing_is_not_seeded(release, monkeypatch):
    x, graph = torch.zeros(8, device="cuda"), gr.Graph()
    with gr.capture(graph):
        y = x + 1
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        x.fill_(2), graph.replay()
    assert [each.name for each in profile.events() if each.name.startswith("aten::")] == ["aten::fill_"]
    assert y.tolist() == [3] * 8


def test_products_outlive_another_graph(pair, release):
    weights = [randn("cuda", 4096, 16) for _ in range(4)]
    kept, dropped = (pair(lambda x: [x @ each for each in weights] + [torch.rand_like(x)]) for _ in range(2))
    for each in (kept, dropped):
        each.replays(lambda: (randn("cuda", 8, 4096),))
    gr.release(dropped.fast)
    torch.cuda.empty_cache()
    kept.replays(lambda: (randn("cuda", 8, 4096),))


@pytest.mark.parametrize("step", ["capture_begin", "fork"])
def test_a_capture_that_fails_to_begin_breaks_nothing(monkeypatch, assert_healthy, step):
    begin = torch.cuda.CUDAGraph.capture_begin

    def fail(*args, **kwargs):
        if step == "capture_begin":
            begin(*args, **kwargs)
        raise RuntimeError("injected")

    with monkeypatch.context() as patch, pytest.raises(RuntimeError, match="injected"):
        self_test.faults(0)
        patch.setattr(
            *((torch.cuda.CUDAGraph, step) if step != "fork" else (stream_capture.streams, "is_blocking")), fail
        )
        gr.Graph().begin()
    assert_healthy()


@pytest.fixture
def untested(monkeypatch):
    monkeypatch.setattr(private, "IS_TESTED_ON_GPU", False)
    self_test.run.cache_clear()
    yield
    self_test.run.cache_clear()


def test_the_self_test_passes_once_and_leaves_the_generator_alone(pair, release, untested):
    before = torch.cuda.get_rng_state()
    assert self_test.faults(0) == self_test.Faults()
    assert torch.equal(torch.cuda.get_rng_state(), before)
    pair(lambda x: x + torch.rand_like(x)).replays()
    assert self_test.run.cache_info().misses == 1


def test_a_release_whose_graphs_do_not_replay(pair, untested, monkeypatch):
    monkeypatch.setattr(stream_capture.SeededCapture, "instantiate", lambda self: lambda stream: None)
    assert "self-test" in pair(lambda x: x + 1).falls_back("version", blamed=False).message
    with pytest.raises(gr.UnsupportedError, match="self-test"):
        gr.Graph().begin()


def test_a_release_whose_draws_go_unnoticed(pair, untested, monkeypatch):
    monkeypatch.setattr(stream_capture.SeededCapture, "_would_seed", lambda self: False)
    for function in (noisy, torch.rand_like):
        assert "self-test" in pair(lambda x, f=function: f(x)).falls_back("version", blamed=False).message
    pair(lambda x: x + 1).replays()
    with pytest.raises(gr.CaptureError, match="self-test"), gr.capture(gr.Graph()):
        torch.rand(4, device="cuda")


def test_a_release_whose_allocator_has_no_labels(pair, untested, monkeypatch):
    monkeypatch.setattr(private, "label_allocations", lambda label: None)
    twins = pair(lambda x: x.sin() + x.cos())
    twins.replays()
    assert "launched as captured: PyTorch" in str(twins.report)


class OldDriver:
    """The real driver, less what came after CUDA 12.0."""

    MISSING = (
        *("cuFuncGetName", "cuFuncGetParamInfo", "cuGraphAddNode", "cuGraphConditionalHandleCreate"),
        *("cuStreamBeginCaptureToGraph", "cuGraphGetEdges_v2", "cuStreamGetCaptureInfo_v3"),
    )

    def __init__(self, real):
        self._real = real

    def __getattr__(self, name):
        def missing(*_):
            raise RuntimeError(f'Function "{name}" not found')

        found = getattr(self._real, name)
        return missing if name in self.MISSING else found

    def cuDriverGetVersion(self):
        return 0, 12000


@pytest.fixture
def old_driver(monkeypatch):
    driver = OldDriver(api.bindings())
    monkeypatch.setattr(api, "_load", lambda: (driver, None))


def test_an_old_driver_replays_and_reports(pair, old_driver):
    model = network("cuda")
    twins = pair(lambda x: model(x) + x.sin() + torch.rand_like(x))
    twins.replays()
    assert "<svg" in twins.report.to_html()


def test_an_old_driver_has_no_conditional_nodes(pair, old_driver):
    twins = pair(lambda x: gr.cond(x[0, 0] > 0, torch.sin, torch.cos, x))
    assert "is for 12.0" in twins.falls_back("conditional", blamed=False).message


def test_an_old_driver_cannot_check_foreign_kernels(old_driver):
    cupy = pytest.importorskip("cupy")
    fast = gr.graphed(lambda x: x + 1)
    with pytest.warns(gr.FallbackWarning, match="is for 12.0"):
        assert [fast(cupy.full(2, step)).tolist() for step in range(5)] == [[step] * 2 for step in range(1, 6)]
    assert kinds(fast) == ["version"]
