"""Hooks and custom functions in a graphed module's backward pass."""

import types

import torch
from helpers.loops import STEPS, falls_back, gradients, replays_both_passes
from helpers.pytorch import trainable


def test_hooks_on_parameters_and_arguments_run_once(graphed, device, rand):
    def loop(wrap):
        model, seen = trainable(device), [[], [], []]
        fast = wrap(model)
        model[0].weight.register_hook(lambda gradient: seen[0].append("weight") or gradient * 2)
        model[2].bias.register_post_accumulate_grad_hook(lambda bias: seen[1].append(bias.grad.clone()))
        for step in range(STEPS):
            if step == 6:
                model[0].bias.register_hook(torch.neg)
            x = rand().requires_grad_()
            x.register_hook(seen[2].append)
            fast(x).square().sum().backward()
            yield seen, gradients(model)

    assert replays_both_passes(graphed, loop).captures == 1


def test_a_result_that_another_is_made_from_gets_its_whole_gradient(graphed, device, rand):
    def loop(wrap):
        first, second = trainable(device), trainable(device)

        def features_and_scores(x):
            early = first(x)
            features = early.relu()
            return features, second(features) + early, first(features).sum()

        fast, seen = wrap(features_and_scores), []
        for _ in range(STEPS):
            features, scores, total = fast(rand())
            features.retain_grad()
            features.register_hook(lambda gradient: seen.append(gradient) or gradient * 0.5)
            loss = scores.square().sum() + features.sum() + total
            yield torch.autograd.grad(loss, [features, first[0].bias], retain_graph=True)
            loss.backward()
            yield features.grad, seen, gradients(first), gradients(second)

    replays_both_passes(graphed, loop, tolerance=1e-4)


def test_python_in_the_backward_pass_reads_its_state_then(graphed, device, rand):
    class Reverse(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, settings):
            ctx.mask, ctx.settings = x > 0, settings
            return x.clone()

        @staticmethod
        def backward(ctx, gradient):
            mask = ctx.mask
            del ctx.mask
            return gradient * mask * ctx.settings.gain, None

    def loop(wrap):
        model, settings = trainable(device), types.SimpleNamespace(gain=-1.0, clip=0.5)

        def forward(x):
            hidden = model(x)
            hidden.register_hook(lambda gradient: gradient.clamp(max=settings.clip))
            return Reverse.apply(hidden, settings).sin()

        fast = wrap(forward)
        for step in range(2 * STEPS):
            settings.gain, settings.clip = -1.0, 0.5
            loss = fast(rand()).sum() + fast(rand()).sum()
            settings.gain, settings.clip = (-1.0, 0.5) if step < STEPS else (2.0, 0.1)
            loss.backward()
            yield gradients(model)

    replays_both_passes(graphed, loop)


def test_a_backward_pass_with_effects_runs_plainly(graphed, device, rand):
    def loop(wrap):
        model, norms = trainable(device), []
        model[1].register_full_backward_hook(lambda module, below, above: norms.append(above[0].norm().item()))
        fast = wrap(model)
        for _ in range(STEPS):
            (fast(rand()) * fast(rand())).sum().backward()
            yield gradients(model), torch.tensor(norms)

    report = falls_back(graphed, loop, "host_read")
    assert "the backward pass of" in report.reasons[0].message
    assert not report.graphs


def test_an_activation_that_the_backward_pass_stores_is_not_overwritten(graphed, device, rand):
    def loop(wrap):
        model, last, kept = trainable(device), types.SimpleNamespace(hidden=None), []

        def forward(x):
            hidden = model(x)
            hidden.register_hook(lambda gradient: setattr(last, "hidden", hidden.detach()))
            return hidden.sin()

        fast = wrap(forward)
        for _ in range(STEPS):
            fast(rand()).sum().backward()
            kept.append(last.hidden)
        yield kept

    falls_back(graphed, loop, "gradients")


def test_a_backward_pass_that_writes_to_a_constant(graphed, device, rand):
    class Twice(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.factor = torch.full(x.shape, 2.0, device=x.device)
            return x * 2

        @staticmethod
        def backward(ctx, gradient):
            return ctx.factor.mul_(gradient)

    def loop(wrap):
        model = trainable(device)
        fast = wrap(lambda x: Twice.apply(model(x)))
        for _ in range(STEPS):
            fast(rand()).square().sum().backward()
            yield gradients(model)

    replays_both_passes(graphed, loop)
