"""Activation checkpointing around a graphed module, and inside one."""

import pytest
import torch
from helpers.loops import STEPS, falls_back, gradients, replays, replays_both_passes
from helpers.pytorch import trainable
from torch import nn
from torch.utils.checkpoint import checkpoint

import graphreplay as gr


def test_a_recomputation_goes_the_way_its_first_call_went(graphed, device, rand):
    def loop(wrap):
        model = trainable(device)
        fast = wrap(model)
        for step in range(STEPS):
            y = checkpoint(fast, rand(), use_reentrant=False)
            model.train(step != 5)
            if step == STEPS - 1 and fast is not model:
                gr.release(fast)
            y.square().sum().backward()
            model.train()
            yield gradients(model)

    replays(graphed, loop)


@pytest.mark.parametrize("reentrant", [True, False])
def test_a_checkpoint_around_it(graphed, device, rand, reentrant):
    def loop(wrap):
        model = trainable(device, nn.BatchNorm1d(4), nn.Dropout(0.3))
        fast = wrap(model)
        for _ in range(STEPS):
            x = rand().requires_grad_()
            y = checkpoint(lambda x: fast(fast(x)), x, use_reentrant=reentrant)
            checkpoint(fast, y, use_reentrant=reentrant).square().sum().backward()
            yield x.grad, gradients(model), model.state_dict()

    replays_both_passes(graphed, loop, tolerance=1e-4)


def test_a_checkpoint_inside_it(graphed, device, rand):
    def loop(wrap):
        model = trainable(device)
        fast = wrap(lambda x: checkpoint(model, model(x), use_reentrant=False).sin())
        for _ in range(STEPS):
            x = rand().requires_grad_()
            (fast(x) * fast(x * 2)).sum().backward()
            with torch.no_grad():
                model[0].weight.mul_(0.9)
            yield x.grad, gradients(model)

    replays_both_passes(graphed, loop)


def test_a_reentrant_checkpoint_inside_it_falls_back(graphed, device, rand):
    def loop(wrap):
        model = trainable(device)
        fast = wrap(lambda x: checkpoint(model, model(x), use_reentrant=True))
        for _ in range(STEPS):
            fast(rand()).sum().backward()
            yield gradients(model)

    falls_back(graphed, loop, "gradients")


def test_saved_tensor_hooks_see_every_tensor(graphed, device, rand):
    def loop(wrap):
        model = trainable(device)
        fast = wrap(model)
        for _ in range(STEPS):
            with torch.autograd.graph.saved_tensors_hooks(torch.round, torch.clone):
                y = fast(rand())
            y.sum().backward()
            yield gradients(model)

    falls_back(graphed, loop, "gradients")
