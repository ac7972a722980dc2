"""A graph made by interpreting a program has the bits and random numbers of the graph that the call itself made."""

import gc

import pytest
import torch
from helpers import assert_same
from helpers.loops import gradients, whole_step
from helpers.pytorch import executables, inputs, randn, recapturing
from torch import nn

import graphreplay as gr
from graphreplay.frameworks.torch.cuda import captured
from graphreplay.frameworks.torch.cuda.recapture import Recapture
from graphreplay.frameworks.torch.rewrites import rewrite
from graphreplay.tuning import TUNING

pytestmark = pytest.mark.gpu
CALLS = 10


@pytest.fixture(autouse=True)
def _only_where_asked(monkeypatch, _timing_decides_nothing):
    monkeypatch.setattr(TUNING, "always_recapture", False)


def same_as_first_capture(loop):
    """`loop(wrap)` is a generator that wraps one function."""
    outcomes = []
    for is_recaptured in (False, True):
        wrappers = []

        def wrap(function, wrappers=wrappers):
            wrappers.append(gr.graphed(function, optimize=False, strict=True))
            return wrappers[0]

        torch.manual_seed(0)
        inputs.manual_seed(1)
        with recapturing(is_recaptured), torch.backends.cudnn.flags(enabled=True, deterministic=True):
            values = [[each.detach().clone() for each in step] for step in loop(wrap)]
        outcomes.append((values, torch.rand(4, device="cuda")))
        assert {each.is_recaptured for each in executables(wrappers[0])} == {is_recaptured}
        assert gr.report(wrappers[0]).replays >= CALLS // 2
    assert_same(*outcomes, tolerance=0)


def convolutional():
    layers = nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(2), nn.Dropout(0.3), nn.Flatten()
    return nn.Sequential(*layers, nn.Linear(72, 4)).cuda(), (5, 3, 8, 8)


def transformer():
    return nn.TransformerEncoderLayer(32, 4, 64, dropout=0.2, batch_first=True).cuda(), (3, 8, 32)


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("build", [convolutional, transformer])
def test_a_training_step_with_dropout(build, autocast):
    def loop(wrap):
        model, shape = build()
        forward = torch.autocast("cuda", torch.bfloat16, enabled=autocast)(lambda x: model(x).float().square().mean())
        step = wrap(whole_step(model, gr.capturable(torch.optim.AdamW(model.parameters())), forward))
        for _ in range(CALLS):
            yield step(randn("cuda", *shape)), *model.state_dict().values()

    same_as_first_capture(loop)


@pytest.mark.parametrize("build", [convolutional, transformer])
def test_the_backward_pass_finds_the_activations_of_the_second_graph(build):
    def loop(wrap):
        model, shape = build()
        fast = wrap(model)
        for _ in range(CALLS):
            model.zero_grad()
            (result := fast(randn("cuda", *shape))).square().sum().backward()
            yield result, *gradients(model)

    same_as_first_capture(loop)


def test_a_generator_of_the_users():
    def loop(wrap):
        generator = torch.Generator("cuda").manual_seed(3)
        fast = wrap(lambda x: x * torch.rand(x.shape, device="cuda", generator=generator) + torch.randn_like(x))
        for _ in range(CALLS):
            yield fast(randn("cuda")), generator.get_state()

    same_as_first_capture(loop)


def test_breaks_on_each_path():
    @gr.eager
    def doubled(x):
        return x.mul_(2) + 1

    def step(x):
        y = (x + torch.rand_like(x)).sin()
        z = y.cos() if x[0, 0] > 0 else y.exp()
        return doubled(z) * z + y

    def loop(wrap):
        fast = wrap(step)
        for call in range(4 * CALLS):
            yield (fast(randn("cuda").abs() * (-1) ** call),)

    same_as_first_capture(loop)


def test_nested_conditional_nodes():
    def step(x):
        def body(y):
            return (gr.cond(y[0, 0] > 3, lambda y: y * 3, lambda y: y.tanh() + y + 1, y),)

        return gr.while_loop(lambda y: y.sum() < 500, body, (x.abs(),))[0].sqrt()

    def loop(wrap):
        fast = wrap(step)
        for _ in range(CALLS):
            yield (fast(randn("cuda")),)

    same_as_first_capture(loop)


def test_a_setting_that_the_call_changes_for_a_while_keeps_the_first_graph():
    def step(x):
        torch.set_float32_matmul_precision("high")
        coarse = x @ x
        torch.set_float32_matmul_precision("highest")
        return coarse + torch.ones(256, device="cuda").cumsum(0), x @ x

    fast = gr.graphed(step, strict=True)
    for _ in range(CALLS):
        x = randn("cuda", 256, 256)
        assert_same(fast(x), step(x), tolerance=0)
    (graph,) = gr.report(fast).graphs
    assert graph.passes[0] == "not folded: in a second capture, mm launched other kernels" and graph.replays > 5


@pytest.mark.parametrize("dropout", [0.0, 0.1])
def test_a_second_capture_that_cudnn_invalidates_leaves_pytorch_working(dropout):
    """Only the second capture benchmarks. cuDNN's search fails there, and leaves its error with the CUDA runtime."""

    def step(x):
        with torch.backends.cudnn.flags(enabled=True, benchmark=False, deterministic=True):
            return nn.functional.dropout(convolution(x), dropout) + torch.ones(1, device="cuda").cumsum(0)

    convolution = nn.Conv2d(3, 7 + bool(dropout), 3).cuda().requires_grad_(False)
    fast = gr.graphed(step, strict=True)
    with torch.backends.cudnn.flags(enabled=True, benchmark=True):
        for call in range(CALLS):
            x, results = randn("cuda", 2, 3, 13, 17), []
            for function in (fast, step):
                torch.manual_seed(call)
                results.append(function(x))
            assert torch.equal(*results)
    (graph,) = gr.report(fast).graphs
    assert graph.passes[0].startswith("not folded: in a second capture") and graph.replays > 5


def test_deterministic_algorithms_leave_the_passes_on():
    """Under them `torch.empty` launches a kernel, which must not come between the call's ops."""
    model, shape = convolutional()
    fast = gr.graphed(whole_step(model, torch.optim.SGD(model.parameters()), lambda x: model(x).sum()), strict=True)
    torch.use_deterministic_algorithms(True)
    try:
        for _ in range(CALLS):
            fast(randn("cuda", *shape))
    finally:
        torch.use_deterministic_algorithms(False)
    (graph,) = gr.report(fast).graphs
    assert any(each.startswith("rewired") for each in graph.passes) and graph.replays > 5


def test_a_second_capture_that_runs_out_of_memory_leaves_the_first(monkeypatch, unfused):
    def call(self, op, *arguments):
        if op.name == "cos":
            raise torch.OutOfMemoryError("out of memory")
        original(self, op, *arguments)

    def step(x):
        return (x * torch.arange(x.shape[-1], device="cuda")).cos()

    original = Recapture.call
    monkeypatch.setattr(Recapture, "call", call)
    fast = gr.graphed(step, strict=True)
    for _ in range(CALLS):
        x = randn("cuda")
        assert torch.equal(fast(x), step(x))
    (graph,) = gr.report(fast).graphs
    assert graph.passes[0] == "not folded: in a second capture, out of memory" and graph.replays == 8


def test_saved_activations_are_not_held_twice():
    def held(is_recaptured):
        weight = torch.ones(8 << 20, device="cuda", requires_grad=True)
        fast = gr.graphed(lambda x: (x * weight).sin().cos().sin().sum(), optimize=False, strict=True)
        with recapturing(is_recaptured):
            for _ in range(3):
                fast(randn("cuda", 1))
        (executable,) = executables(fast)
        assert executable.is_recaptured == is_recaptured
        return sum(executable.holdings().values())

    assert 96 << 20 <= held(True) <= held(False)


def test_a_temporary_that_only_a_cycle_holds(monkeypatch):
    def step(x):
        y = x * torch.ones(4, device="cuda")

        def again(count):
            return again(count - 1) + 1 if count else y

        return again(3)

    def collect_first(*arguments, **keywords):
        gc.collect()
        return rewrite(*arguments, **keywords)

    monkeypatch.setattr(captured, "rewrite", collect_first)
    fast = gr.graphed(step, strict=True)
    for x in torch.randn(CALLS, 4, device="cuda"):
        assert torch.equal(fast(x), step(x))
    assert [each.is_recaptured for each in executables(fast)] == [True] and gr.report(fast).replays == CALLS - 2
