"""What only a GPU shows about conditional nodes and graph breaks."""

import gc
import subprocess
import sys

import pytest
import torch
from helpers import counts, expect_fallbacks, falls_back

import graphreplay as gr
from graphreplay.driver import conditionals

pytestmark = pytest.mark.gpu


def settle(x):
    x = gr.cond(x.sum() > 0, lambda y: y @ y.t() @ y, torch.exp, x)
    return gr.while_loop(lambda y: y.abs().max() > 0.1, lambda y: (y * 0.5,), (x,), 50)[0]


def rand():
    return torch.randn(3, 4, device="cuda")


def agrees(fast, plain, calls=12):
    for _ in range(calls):
        x = rand()
        torch.testing.assert_close(fast(x), plain(x))


def test_the_host_does_not_wait_for_a_decision():
    fast = gr.graphed(settle, strict=True)
    agrees(fast, settle)
    x, done = rand(), torch.cuda.Event()
    torch.cuda._sleep(500_000_000)
    done.record()
    result = fast(x)
    assert not done.query()
    torch.testing.assert_close(result, settle(x))
    assert counts(fast) == (1, 11, 2)


def test_under_manual_capture():
    static, graph = rand(), gr.Graph()
    with gr.capture(graph):
        result = settle(static)
    assert "conditional" in graph.to_dot().lower()

    def replay(x):
        static.copy_(x)
        graph.replay()
        return result

    agrees(replay, settle)


@pytest.mark.parametrize(
    ("work", "text"),
    [
        (lambda x: gr.cond(x.sum() > 0, torch.rand_like, torch.sin, x), "random numbers"),
        (gr.eager(torch.sin), "eager function"),
    ],
)
def test_what_a_manual_capture_cannot_hold(work, text):
    x = rand()
    with pytest.raises(gr.CaptureError, match=text), gr.capture(gr.Graph()):
        work(x)
    agrees(gr.graphed(settle, strict=True), settle)


def test_an_older_driver(monkeypatch):
    monkeypatch.setattr(conditionals, "driver_version", lambda: 12020)
    fast = gr.graphed(settle)
    with falls_back(fast, "conditional", blamed=False):
        agrees(fast, settle)
    assert "CUDA 12.8" in gr.report(fast).reasons[0].message


def test_a_branch_that_the_warm_up_never_took():
    layer = torch.nn.Conv1d(3, 3, 3, padding=1).cuda().requires_grad_(False)

    def step(x):
        return gr.cond(x.sum() > 0, torch.sin, layer, x)

    fast = gr.graphed(step, strict=True)
    for _ in range(3):
        fast(rand().abs())
    agrees(fast, step)
    assert counts(fast) == (1, 13, 2)


def test_a_body_that_invalidates_the_capture():
    script = """
import gc, warnings, torch, graphreplay as gr
warnings.simplefilter("ignore")
def waits(x):
    return gr.cond(x.sum() > 0, lambda y: y.index_fill(0, y.new_zeros(1, dtype=torch.long), y.mean()), torch.sin, x)
def healthy(x):
    return gr.cond(x.sum() > 0, torch.cos, torch.sin, x)
def draws_and_waits(x):
    return waits(x + torch.rand_like(x) * 0)
for plain in (waits, draws_and_waits, healthy):
    fast = gr.graphed(plain)
    for _ in range(8):
        x = torch.randn(3, 4, device="cuda")
        torch.testing.assert_close(fast(x), plain(x))
    print(gr.report(fast).replays, *(reason.kind for reason in gr.report(fast).reasons))
    del fast
    gc.collect()
"""
    done = subprocess.run(
        [sys.executable, "-uXfaulthandler", "-c", script], capture_output=True, text=True, timeout=100
    )
    assert (done.returncode, done.stdout.splitlines()) == (0, ["0 capture_failed"] * 2 + ["6"]), (
        done.stdout + done.stderr
    )


def test_an_eager_function_may_launch_on_any_stream_and_wait(pair):
    side = torch.cuda.Stream()

    @gr.eager
    def elsewhere(y):
        torch.cuda.synchronize()
        with torch.cuda.stream(side):
            y.mul_(3)
        side.synchronize()

    def step(x):
        y = x + 1
        elsewhere(y)
        return y * 2 if y.sum() > 12 else y - x

    with torch.cuda.stream(torch.cuda.Stream()):
        pair(step).replays(calls=24)


def test_a_graph_break_after_compiled_kernels_falls_back():
    fused = torch.compile(lambda x: x.sin() * 2 + 1)

    def step(x):
        return x + 1 if fused(x).sum() > 12 else x - 1  # blamed

    fast = gr.graphed(step)
    with falls_back(fast, "host_read"):
        agrees(fast, step)


def test_release_returns_the_memory_of_pieces_and_bodies():
    def step(x):
        wide = gr.cond(x.sum() > 0, lambda: x.repeat(999, 999).sum(), lambda: x.sum()) + torch.rand_like(x) * 0
        return x.repeat(999, 999).sum() if x[0, 0] > 0 else wide

    def reserved_after_use():
        fast = gr.graphed(step, strict=True)
        for _ in range(30):
            fast(rand())
        assert counts(fast)[0] == 2
        assert gr.report(fast).bytes_held > 80 << 20
        gr.release(fast)
        torch.cuda.empty_cache()
        return torch.cuda.memory_reserved()

    gc.collect()
    assert reserved_after_use() == reserved_after_use()


@torch.library.custom_op("graphreplay_flow::waiting", mutates_args=())
def waiting(x: torch.Tensor) -> torch.Tensor:
    torch.cuda.current_stream().synchronize()
    return x.clone()


def waits_in_a_body(x):
    return gr.cond(x.sum() > 99, waiting, torch.sin, x)


def waits_in_a_nested_body(x):
    return gr.cond(x.sum() > 0, lambda y: waits_in_a_body(y + 1) * 2, torch.cos, x)


@pytest.mark.parametrize("function", [waits_in_a_body, waits_in_a_nested_body])
def test_a_body_whose_capture_is_invalidated(function, assert_healthy):
    with expect_fallbacks("host_read"):
        agrees(fast := gr.graphed(function), function)
    assert gr.report(fast).reasons and not gr.report(fast).replays
    x = rand()
    with pytest.raises(RuntimeError), gr.capture(gr.Graph()):
        function(x)
    assert_healthy()
    agrees(gr.graphed(settle, strict=True), settle)
