"""A plain backward pass after a captured attention with dropout, whose seed a capture keeps on the device."""

import pytest
import torch
from helpers import expect_fallbacks
from torch import nn

import graphreplay as gr


def with_clipping(model, x):
    h = model(x)
    h.register_hook(lambda gradient: gradient / max(gradient.norm().item(), 1.0))
    return h * 2


def step_with_a_branch(model, x):
    h = model(x)
    (h.sin() if x[0, 0, 0] > 0 else h.cos()).mean().backward()
    return h.detach()


def backward(model, y):
    y.sin().mean().backward()


def with_create_graph(model, y):
    parameters = list(model.parameters())
    for parameter, gradient in zip(
        parameters, torch.autograd.grad(y.sin().mean(), parameters, create_graph=True), strict=True
    ):
        parameter.grad = gradient.detach()


WAYS = {
    "replayed": (nn.Module.__call__, backward),
    "hook": (with_clipping, backward),
    "create_graph": (nn.Module.__call__, with_create_graph),
    "new branch": (step_with_a_branch, lambda model, y: None),
}


@pytest.mark.parametrize("way", WAYS)
def test_the_gradients_are_the_plain_ones(graphed, device, way):
    forward, finish = WAYS[way]

    def run(wrap):
        torch.manual_seed(0)
        model = nn.TransformerEncoderLayer(64, 2, 64, dropout=0.1, batch_first=True).to(device)
        function, found = wrap(lambda x: forward(model, x)), []
        for step, x in enumerate(torch.randn(12, 2, 16, 64).to(device)):
            x[0, 0, 0] = 1 if step < 8 else -1
            model.zero_grad()
            finish(model, function(x))
            found.append([each.grad.clone() for each in model.parameters()])
        return found, function

    with expect_fallbacks(*["host_read"] if way == "hook" else []):
        (want, _), (got, fast) = run(lambda function: function), run(graphed)
    torch.testing.assert_close(got, want, rtol=1e-4, atol=1e-5)
    assert gr.report(fast).replays


@pytest.mark.falls_back("foreign_code")
@pytest.mark.gpu
@pytest.mark.parametrize("warmup", [0, 2])
def test_a_custom_op_that_returns_the_seeds(warmup):
    aten, schema = torch.ops.aten, "(Tensor h) -> (Tensor, Tensor, Tensor, Tensor)"

    @torch.library.custom_op(f"graphreplay_attention::attend{warmup}", mutates_args=(), schema=schema)
    def attend(h):
        return tuple(aten._scaled_dot_product_efficient_attention(h, h, h, None, True, 0.3))

    def differentiate(ctx, gradient, *_):
        h, *results = ctx.saved_tensors
        wanted = [True, True, True, False]
        return sum(
            aten._scaled_dot_product_efficient_attention_backward(gradient, h, h, h, None, *results, 0.3, wanted)[:3]
        )

    attend.register_autograd(
        differentiate, setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs, *output)
    )
    weight = (torch.randn(32, 32, device="cuda") / 8).requires_grad_()

    def forward(x):
        return attend(x @ weight)[0] * 2

    def run(function):
        torch.manual_seed(0)
        return [torch.autograd.grad(function(x).sin().sum(), weight) for x in torch.randn(6, 2, 2, 32, 32).cuda()]

    fast = gr.graphed(forward, warmup=warmup)
    torch.testing.assert_close(run(fast), run(forward), rtol=1e-4, atol=1e-4)
    assert "seed" in gr.report(fast).reasons[0].message
