"""Random ops inside an activation checkpoint, whose recomputation must get the numbers of the first run."""

import pytest
import torch
from helpers.loops import STEPS, falls_back, gradients, replays, replays_both_passes, whole_step
from helpers.pytorch import trainable
from torch import nn
from torch.utils.checkpoint import checkpoint, checkpoint_sequential, create_selective_checkpoint_contexts

BLOCKS = {
    "dropout": lambda model, x: nn.functional.dropout(model(x), 0.3).sin(),
    "dropout's kernel": lambda model, x: torch.native_dropout(model(x), 0.3, True)[0].sin(),
    "transposed": lambda model, x: torch.native_dropout(model(x).t(), 0.3, True)[0].t().sin(),
    "written noise": lambda model, x: (model(x) * torch.rand_like(x).add_(1) + torch.empty_like(x).normal_()).sin(),
    "sequential": lambda model, x: checkpoint_sequential(model, 2, x, use_reentrant=False).sin(),
    "nested": lambda model, x: checkpoint(model, model(x), use_reentrant=False).sin(),
}


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("name", BLOCKS)
def test_in_a_whole_step(graphed, device, rand, name, reentrant):
    def loop(wrap):
        model = trainable(device, nn.Dropout(0.2))

        def loss_of(x):
            for _ in range(2):
                x = checkpoint(lambda x: BLOCKS[name](model, x), model(x), use_reentrant=reentrant)
            return x.sum()

        step = wrap(whole_step(model, torch.optim.SGD(model.parameters(), 0.1), loss_of))
        for _ in range(STEPS):
            yield step(rand()), gradients(model), torch.rand(2, device=device)

    replays(graphed, loop, 1e-4)


@pytest.mark.parametrize("name", BLOCKS)
def test_with_the_backward_pass_left_to_the_caller(graphed, device, rand, name):
    def loop(wrap):
        model = trainable(device, nn.Dropout(0.2))
        fast = wrap(lambda x: checkpoint(lambda x: BLOCKS[name](model, x), model(x), use_reentrant=False))
        for _ in range(STEPS):
            model.zero_grad()
            loss = (fast(rand()) * fast(rand())).sum()
            loss.backward(retain_graph=True)
            loss.backward()
            yield loss, gradients(model), torch.rand(2, device=device)

    replays_both_passes(graphed, loop, 1e-4)


@pytest.mark.parametrize(("whole", "reentrant"), [(False, False), (True, False), (True, True)])
def test_attention_with_dropout(graphed, device, rand, whole, reentrant):
    def loop(wrap):
        layer = nn.TransformerEncoderLayer(16, 2, 16, 0.2, batch_first=True).to(device)

        def run(x):
            loss = checkpoint(layer, x.clone().requires_grad_(reentrant), use_reentrant=reentrant).sin().sum()
            return loss.backward() if whole else loss

        fast = wrap(run)
        for _ in range(STEPS):
            layer.zero_grad()
            loss = fast(rand(2, 8, 16))
            whole or loss.backward()
            yield gradients(layer)

    replays(graphed, loop, 1e-3)


@pytest.mark.parametrize("options", [{"preserve_rng_state": False}, {}], ids=["not preserved", "own generator"])
def test_numbers_that_are_drawn_anew(graphed, device, rand, options):
    def loop(wrap):
        model, generator = trainable(device), None if options else torch.Generator(device).manual_seed(3)

        def noisy(x):
            return (model(x) * torch.rand(x.shape, device=device, generator=generator)).sin()

        def loss_of(x):
            return checkpoint(noisy, checkpoint(model, x, use_reentrant=False), use_reentrant=False, **options).sum()

        step = wrap(whole_step(model, torch.optim.SGD(model.parameters(), 0.1), loss_of))
        for _ in range(STEPS):
            yield step(rand()), gradients(model)

    replays(graphed, loop, 1e-4)


def test_a_recomputation_that_draws_in_another_way_falls_back(graphed, device, rand):
    def loop(wrap):
        model = trainable(device)

        def noisy(x):
            return (model(x) * torch.rand(x.shape if torch.is_grad_enabled() else 4, device=device)).sin()

        fast = wrap(lambda x: checkpoint(noisy, model(x), use_reentrant=True).sum().backward())
        for _ in range(STEPS):
            model.zero_grad()
            yield fast(rand()), gradients(model)

    falls_back(graphed, loop, "generator_state", "dropout")


def test_a_selective_checkpoint_falls_back(graphed, device, rand):
    def contexts():
        return create_selective_checkpoint_contexts([])

    def loop(wrap):
        model = trainable(device, nn.Dropout(0.3))
        fast = wrap(lambda x: checkpoint(model, x, use_reentrant=False, context_fn=contexts))
        for _ in range(STEPS):
            fast(rand()).sum().backward()
            yield gradients(model)

    falls_back(graphed, loop, "generator_state", "dropout")


def test_a_checkpoint_made_by_hooks_falls_back(graphed, device, rand):
    composable = pytest.importorskip("torch.distributed._composable")

    def loop(wrap):
        model = composable.checkpoint(trainable(device, nn.Dropout(0.3)))
        fast = wrap(lambda x: model(x))
        for _ in range(STEPS):
            fast(rand()).sum().backward()
            yield gradients(model)

    falls_back(graphed, loop, "generator_state", "dropout")


def test_beside_a_graph_break_it_falls_back(graphed, device, rand):
    def loop(wrap):
        model = trainable(device, nn.Dropout(0.3))

        def loss_of(x):
            loss = checkpoint(model, x, use_reentrant=False).sum()
            return loss if loss < 1000 else -loss

        step = wrap(whole_step(model, torch.optim.SGD(model.parameters(), 0.1), loss_of))
        for _ in range(STEPS):
            yield step(rand()), gradients(model)

    falls_back(graphed, loop, "generator_state", "dropout")
