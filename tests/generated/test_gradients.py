"""Random webs of ops, with several results and shared weights, give the plain call's gradients."""

import random

import pytest
import torch
from helpers.loops import replays
from helpers.pytorch import randn

from graphreplay.frameworks.torch.training import deferral

OPS = (
    lambda a, b: a * b.tanh(),
    lambda a, b: a + b,
    lambda a, b: (a @ b).sin(),
    lambda a, b: a.detach() - b.cos(),
    lambda a, b: a.t(),
    lambda a, b: a[1].expand(3, 3),
    lambda a, b: torch.cat([a, b]).unbind()[2].sigmoid() * b,
    lambda a, b: torch.nn.functional.dropout(a, 0.3).relu_(),
)


def web(choices, weights):
    """A function of one tensor. The values are the weights, the argument, and then each op's result."""
    first = len(weights) + 1
    steps = [(choices.choice(OPS), choices.randrange(at), choices.randrange(at)) for at in range(first, first + 8)]
    returned = choices.sample(range(first, first + 8), 3)

    def function(x):
        values = [*weights, x]
        for op, left, right in steps:
            values.append(op(values[left], values[right]))
        return [*(values[each] for each in returned), x.cos() * values[-1]]

    return function


@pytest.mark.parametrize("seed", range(25))
@pytest.mark.parametrize("deferred", [False, True])
def test_any_results_in_any_order(graphed, device, monkeypatch, seed, deferred):
    if deferred:
        monkeypatch.setattr(deferral, "_FEW_STAGES", 0)
        monkeypatch.setattr(deferral, "_MOST_BATCHES", 32)

    def loop(wrap):
        choices, weights = random.Random(seed), [randn(device, 3, 3).requires_grad_() for _ in range(3)]
        fast, pending = wrap(web(choices, weights)), []
        for _ in range(10):
            x = randn(device, 3, 3).requires_grad_()
            pending.append((x, fast(x)))
            while pending and choices.random() < 0.6:
                x, results = pending.pop(choices.randrange(len(pending)))
                tracked = [each for each in results if each.requires_grad]
                choices.choice(tracked).retain_grad()
                used = choices.sample(tracked, choices.randint(1, min(2, len(tracked))))
                sum(each.square().mean() for each in used).backward()
                yield results, [each.grad for each in (x, *weights, *(each for each in tracked if each.retains_grad))]
                for weight in weights:
                    weight.grad = None

    replays(graphed, loop, tolerance=1e-4)
