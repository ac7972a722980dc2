"""`torch.func` and forward-mode AD inside a graphed function."""

import pytest
import torch
from helpers.loops import STEPS, gradients, replays, replays_both_passes, whole_step
from helpers.pytorch import network, trainable
from torch import func
from torch.autograd import forward_ad
from torch.nn.attention.flex_attention import create_block_mask


def tangent_of(model, x):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(model(forward_ad.make_dual(x, x.cos()))).tangent


TRANSFORMS = {
    "grad": lambda model, x: func.grad(lambda x: model(x).square().sum())(x),
    "vjp": lambda model, x: func.vjp(model, x)[1](x.cos())[0],
    "jvp": lambda model, x: func.jvp(model, (x,), (x.cos(),))[1],
    "jacrev": lambda model, x: func.vmap(func.jacrev(model))(x),
    "jacfwd": lambda model, x: func.vmap(func.jacfwd(model))(x),
    "hessian": lambda model, x: func.vmap(func.hessian(model))(x),
    "jacrev twice": lambda model, x: func.jacrev(func.jacrev(model))(x[0]),
    "dual tensors": tangent_of,
}


@pytest.mark.parametrize("name", TRANSFORMS)
def test_on_a_frozen_model(graphed, device, rand, name):
    def loop(wrap):
        model = network(device)
        fast = wrap(lambda x: TRANSFORMS[name](model, x))
        return (fast(rand()) for _ in range(STEPS))

    replays(graphed, loop, 1e-4)


@pytest.mark.parametrize("name", TRANSFORMS)
def test_training_through_its_result(graphed, device, rand, name):
    def loop(wrap):
        model = trainable(device)
        fast, optimizer = wrap(lambda x: TRANSFORMS[name](model, x)), torch.optim.SGD(model.parameters(), 0.1)
        for _ in range(STEPS):
            optimizer.zero_grad()
            first, second = fast(rand()), fast(rand())
            (first * second).sum().backward()
            optimizer.step()
            yield first, gradients(model)

    replays_both_passes(graphed, loop, 1e-4)


@pytest.mark.parametrize("name", TRANSFORMS)
def test_in_a_whole_step(graphed, device, rand, name):
    def loop(wrap):
        model = trainable(device)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        step = wrap(whole_step(model, optimizer, lambda x: TRANSFORMS[name](model, x).square().sum()))
        return ((step(rand()), gradients(model)) for _ in range(STEPS))

    replays(graphed, loop, 1e-4)


def test_a_step_of_meta_learning(graphed, device, rand):
    def loop(wrap):
        model = trainable(device)

        def loss_of(weights, x):
            return func.functional_call(model, weights, (x,)).square().mean()

        def adapted_loss(x):
            weights = dict(model.named_parameters())
            steps = func.grad(loss_of)(weights, x)
            return loss_of({name: weights[name] - 0.5 * steps[name] for name in weights}, x.flip(1))

        fast, optimizer = wrap(adapted_loss), torch.optim.SGD(model.parameters(), 0.1)
        for _ in range(STEPS):
            optimizer.zero_grad()
            fast(rand()).backward()
            optimizer.step()
            yield gradients(model)

    replays_both_passes(graphed, loop, 1e-4)


def test_an_autograd_function_that_the_call_defines(pair):
    def doubled(x):
        class Double(torch.autograd.Function):
            @staticmethod
            def forward(ctx, x):
                return x * 2

        return Double.apply(x)

    pair(doubled).replays()


def test_a_block_mask(pair, device, rand):
    def blocks(x):
        document = (x > 1).cumsum(0)
        mask = create_block_mask(lambda b, h, q, k: document[q] == document[k], 1, 1, 32, 32, device, BLOCK_SIZE=4)
        return mask.to_dense()

    pair(blocks).replays(lambda: (rand(32),))
