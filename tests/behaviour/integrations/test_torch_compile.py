"""On top of torch.compile, whose rewritten code hides the Python that reads state."""

import numpy as np
import pytest
import torch
from helpers import counts, expect_fallbacks
from helpers.pytorch import network
from torch import nn

import graphreplay as gr

GAIN = 2.0


def scaled(x):
    return x * GAIN


def make_model(device):
    shift = 1.0

    def shifted(x):
        return x + shift

    def set_shift(value):
        nonlocal shift
        shift = value

    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer, self.powers = nn.Linear(4, 4), [1]

        def forward(self, x):
            return shifted(scaled(self.layer(x)).sin() ** self.powers[0]).cos()

    return Model().to(device).requires_grad_(False), set_shift


def test_guards_see_through_compiled_code(device, graphed, monkeypatch):
    model, set_shift = make_model(device)
    fast = graphed(torch.compile(model, backend="aot_eager", dynamic=False), strict=True)
    changes = [
        lambda: None,
        lambda: monkeypatch.setitem(globals(), "GAIN", 3.0),
        lambda: set_shift(2.0),
        lambda: model.powers.__setitem__(0, 2),
        lambda: setattr(model.layer, "bias", nn.Parameter(torch.ones(4, device=device), False)),
    ]
    for number, change in enumerate(changes, 1):
        change()
        for _ in range(5):
            x = torch.randn(3, 4, device=device)
            torch.testing.assert_close(fast(x), model(x))
        assert gr.report(fast).captures == number
    assert gr.report(fast).replays >= 3 * len(changes)


def test_a_compiled_stock_module_is_guarded(device, graphed):
    model = nn.Sequential(nn.Linear(4, 4), nn.LeakyReLU(0.1)).to(device).requires_grad_(False)
    fast = graphed(torch.compile(model, backend="aot_eager", dynamic=False), strict=True)
    for number, slope in enumerate((0.1, 0.5), 1):
        model[1].negative_slope = slope
        for _ in range(6):
            x = torch.randn(3, 4, device=device)
            torch.testing.assert_close(fast(x), model(x))
        assert gr.report(fast).captures == number
    assert gr.report(fast).replays >= 6


def test_shapes_that_the_compiler_makes_dynamic(device, graphed):
    model = network(device)
    fast = graphed(torch.compile(model, backend="aot_eager", dynamic=True), strict=True)
    after = graphed(torch.sin, strict=True)
    for rows in [2] * 6 + [3] * 6:
        x = torch.randn(rows, 4, device=device)
        torch.testing.assert_close(after(fast(x)), model(x).sin())
    assert gr.report(fast).captures == gr.report(after).captures == 2


def test_a_module_compiled_in_place(device, graphed):
    model, _ = make_model(device)
    model.compile(backend="aot_eager", dynamic=False)
    fast = graphed(model, strict=True)
    for _ in range(8):
        x = torch.randn(3, 4, device=device)
        torch.testing.assert_close(fast(x), model.forward(x))
    assert gr.report(fast).replays >= 5


def test_a_numpy_constant_leaves_no_mode_behind(device, graphed):
    scale = np.sqrt(2.0)
    fast = graphed(torch.compile(lambda x: x * scale, backend="aot_eager"))
    # The compiled code reads the constant from a CPU tensor, which only rehearsal takes for a device value.
    with expect_fallbacks(*["host_read"] if device == "cpu" else []):
        for _ in range(6):
            x = torch.randn(3, device=device)
            torch.testing.assert_close(fast(x), x * scale)
    assert not torch.overrides.has_torch_function((x,))
    assert "host_random" not in [reason.kind for reason in gr.report(fast).reasons]


def test_a_wrapper_inside_compiled_code_is_compiled_away(device, graphed):
    layer = nn.Tanh()
    inner, module = graphed(scaled), graphed(layer)
    outer = torch.compile(lambda x: inner(x) + module(x), backend="aot_eager", fullgraph=True)
    for _ in range(5):
        x = torch.randn(3, device=device)
        torch.testing.assert_close(outer(x), scaled(x) + layer(x))
    assert counts(inner) == counts(module) == (0, 0, 0)


@pytest.mark.gpu
def test_the_fused_kernels_are_captured():
    model, _ = make_model("cuda")
    compiled = torch.compile(model)
    fast, unfused = gr.graphed(compiled, strict=True), gr.graphed(model, strict=True, optimize=False)
    for _ in range(8):
        x = torch.randn(3, 4, device="cuda")
        assert torch.equal(fast(x), compiled(x))
        torch.testing.assert_close(fast(x), unfused(x))
        model.layer.weight.mul_(0.9)
    (graph,) = gr.report(fast).graphs
    assert graph.nodes <= 3 < gr.report(unfused).graphs[0].nodes
    assert graph.replays >= 13


@pytest.mark.gpu
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_the_writes_of_fused_kernels_happen_once(mode):
    @torch.compile
    def step(x):
        total.add_(x.mul_(2).sum(0))
        return total.sin()

    with mode():
        total, want, fast = torch.zeros(4, device="cuda"), torch.zeros(4, device="cuda"), gr.graphed(step, strict=True)
        for _ in range(8):
            x = torch.randn(3, 4, device="cuda")
            doubled = x * 2
            want += doubled.sum(0)
            torch.testing.assert_close((fast(x), x, total), (want.sin(), doubled, want))
    (graph,) = gr.report(fast).graphs
    assert graph.replays >= 5 and any("rebound" in note for note in graph.passes)
