"""Derivatives of a graphed module beyond the first, and derivatives taken inside one."""

import torch
from helpers.loops import STEPS, falls_back, gradients, replays, replays_both_passes
from helpers.pytorch import trainable


def test_a_vectorized_jacobian(graphed, device, rand):
    def loop(wrap):
        fast = wrap(trainable(device))
        for _ in range(STEPS):
            yield torch.autograd.functional.jacobian(fast, rand(), vectorize=True)

    replays(graphed, loop)


def test_higher_derivatives(graphed, device, rand):
    def loop(wrap):
        model = trainable(device)
        fast = wrap(model)
        for _ in range(STEPS):
            model.zero_grad()
            x = rand().requires_grad_()
            y = fast(x)
            (slope,) = torch.autograd.grad(y.square().sum(), x, create_graph=True)
            (bend,) = torch.autograd.grad(slope.square().sum(), x, create_graph=True)
            (fast(x * 2).sum() + y.sum() + slope.sin().sum() + bend.square().sum()).backward()
            yield slope, bend, x.grad, gradients(model)

    replays_both_passes(graphed, loop, tolerance=1e-4)


def test_a_derivative_inside_it(graphed, device, rand):
    def loop(wrap):
        model = trainable(device)

        def residual(x, t):
            (slope,) = torch.autograd.grad(model(x * t).sum(), x, create_graph=True)
            return (slope - t).square().mean()

        fast = wrap(residual)
        for _ in range(STEPS):
            fast(rand().requires_grad_(), rand().requires_grad_()).backward()
            yield gradients(model)

    replays_both_passes(graphed, loop)


def test_a_derivative_through_an_arguments_history(graphed, device, rand):
    def loop(wrap):
        fast = wrap(lambda x, y: torch.autograd.grad((x * y).sum(), x))
        for step in range(2 * STEPS):
            x = rand().requires_grad_()
            yield fast(x, rand().requires_grad_() if step < STEPS else x.sin())

    assert falls_back(graphed, loop, "gradients").replays == STEPS - 2
