"""Triton's kernels: autotuning, heuristics, streams, and writes that PyTorch does not see."""

import pytest
import torch
from helpers import Twins, kinds
from helpers.pytorch import randn

import graphreplay as gr

from .shared import one, tensor
from .triton_kernels import add, add_into, tl, triton

pytestmark = pytest.mark.gpu

SETTINGS = {"blocks": 1}


@pytest.mark.parametrize("warmup", [0, 1, 2])
def test_an_autotuned_kernel_replays_for_each_size(warmup):
    configs = [triton.Config({"BLOCK": size}) for size in (32, 64)]
    quickly = lambda call, quantiles: triton.testing.do_bench(call, 1, 1, quantiles=quantiles)  # noqa: E731
    tuned = triton.autotune(configs, key=["count"], restore_value=["total"], do_bench=quickly)(add_into)

    def step(total, x):
        tuned[lambda meta: (triton.cdiv(x.numel(), meta["BLOCK"]),)](total, x, x.numel())
        return total * 2

    fast = gr.graphed(step, warmup=warmup, strict=True)
    for size in (100, 300):
        for _ in range(6):
            total, x = torch.randn(2, size, device="cuda")
            want = total + x
            assert torch.equal(fast(total, x), want * 2) and torch.equal(total, want)
    assert gr.report(fast).captures == 2 and gr.report(fast).replays >= 8, gr.report(fast)


def test_state_that_a_grid_function_reads(monkeypatch):
    def step(x):
        add_into[lambda meta: (SETTINGS["blocks"],)](y := x.clone(), x, 32, BLOCK=16)
        return y

    twins = Twins.of(step, one)
    twins.replays()
    monkeypatch.setitem(SETTINGS, "blocks", 2)
    twins.replays()


def test_triton_on_a_stream_that_is_not_captured_acts_once():
    side = torch.cuda.Stream()

    def build():
        total, ones = torch.zeros(32, device="cuda"), torch.ones(32, device="cuda")

        def step(x):
            with torch.cuda.stream(side):
                add_into[(1,)](total, ones, 32, BLOCK=32)
            return x + 1

        return step, total

    step, total = build()
    fast = gr.graphed(step)
    torch.cuda.synchronize()
    with pytest.warns(gr.FallbackWarning, match="Triton kernel on a stream"):
        for _ in range(6):
            fast(torch.ones(32, device="cuda"))
    torch.cuda.synchronize()
    assert total.tolist() == [6] * 32
    assert kinds(fast) == ["other_stream"]


def test_a_borrowed_result_can_come_back_to_a_triton_kernel():
    fast, x = gr.graphed(lambda x: add(x.clone(), x), outputs="borrowed", strict=True), torch.ones(32, device="cuda")
    for _ in range(7):
        x = fast(x)
    assert x.tolist() == [128] * 32 and gr.report(fast).replays == 5


@triton.jit
def scale(out, x, GAIN: tl.constexpr):
    at = tl.arange(0, 32)
    tl.store(out + at, tl.load(x + at) * GAIN)


def test_a_global_that_an_installed_packages_heuristic_reads():
    package = {"triton": triton, "scale": scale, "__name__": "kernels"}
    text = "GAIN = 2\nkernel = triton.heuristics({'GAIN': lambda args: GAIN})(scale)\n"
    exec(compile(text, "/nowhere/site-packages/kernels.py", "exec"), package)
    kernel = package["kernel"]
    twins = Twins.of(lambda x: (kernel[(1,)](y := torch.empty_like(x), x), y)[1], one)
    twins.replays()
    package["GAIN"] = 3
    twins.replays()


def test_a_global_that_the_users_heuristic_reads():
    settings = {"gain": 2}
    kernel = triton.heuristics({"GAIN": lambda args: settings["gain"]})(scale)
    twins = Twins.of(lambda x: (kernel[(1,)](y := torch.empty_like(x), x), y)[1], one)
    twins.replays()
    settings["gain"] = 3
    twins.replays()


@triton.jit
def add_to(total, x):
    offsets = tl.arange(0, 8)
    tl.store(total + offsets, tl.load(total + offsets) + tl.load(x + offsets))


@pytest.fixture(scope="module")
def compiled():
    return add_to[(1,)](*torch.zeros(2, 8, device="cuda"))


def test_a_compiled_triton_kernel_replays(with_total, compiled):
    with_total(lambda total, x: (compiled[1, 1, 1](total, x), total * 2)[1]).replays()


@pytest.mark.parametrize("how", ["current", "argument"])
def test_a_compiled_triton_kernel_on_a_side_stream_acts_once(compiled, how):
    side, ones = torch.cuda.Stream(), torch.ones(8, device="cuda")

    def step(total, x):
        if how == "argument":
            compiled[1, 1, 1](total, ones, stream=side.cuda_stream)
        else:
            with torch.cuda.stream(side):
                compiled[1, 1, 1](total, ones)
        return x + 1

    total = torch.zeros(8, device="cuda")
    fast = gr.graphed(lambda x: step(total, x))
    torch.cuda.synchronize()
    with pytest.warns(gr.FallbackWarning, match="Triton kernel on a stream"):
        for _ in range(8):
            fast(ones)
    torch.cuda.synchronize()
    assert total.tolist() == [8] * 8
    assert kinds(fast) == ["other_stream"]


def test_a_graph_keeps_its_triton_kernel(with_total):
    kernel = triton.jit(add_to.fn)
    twins = with_total(lambda total, x: (kernel[(1,)](total, x), total * 2)[1])
    twins.replays()
    kernel.device_caches.clear()
    twins.replays()


def test_an_argument_that_triton_only_reads_keeps_its_version(with_total):
    twins = with_total(lambda total, x: (add_to[(1,)](total, x), total * 2)[1])
    _, (x,) = twins.replays(lambda: (randn("cuda", 32).as_strided((2, 8), (16, 1)),))
    assert x._version == 0


@pytest.mark.parametrize("writes", [False, True])
def test_a_kernel_can_be_given_a_padded_argument(writes):
    def step(total, x):
        return add(total if writes else total.clone(), x) * 2

    buckets = gr.Buckets({"n": (32,)}, {"total": "n", "x": "n"}, "n")
    Twins.of(step, lambda: (tensor()[:20], tensor()[:20]), buckets=buckets).replays(calls=12)
