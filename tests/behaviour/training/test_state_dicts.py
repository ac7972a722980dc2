"""`state_dict()` and `load_state_dict()` inside a graphed function."""

import pytest
import torch
from helpers.loops import STEPS, falls_back, replays, whole_step
from helpers.pytorch import trainable
from torch import nn


def average(target, model):
    for old, new in zip(target.state_dict().values(), model.state_dict().values(), strict=True):
        old.lerp_(new, 0.1) if old.is_floating_point() else old.copy_(new)


def following(device, rand, follow):
    def loop(wrap):
        model, target = (trainable(device, nn.BatchNorm1d(4)) for _ in range(2))
        train = whole_step(model, torch.optim.SGD(model.parameters(), 0.1))
        step = wrap(lambda x: (train(x), follow(target, model)))
        for _ in range(STEPS):
            yield step(rand()), target.state_dict()

    return loop


FOLLOWERS = {
    "average": average,
    "load": lambda target, model: tuple(target.load_state_dict(model.state_dict())),
    "return": lambda target, model: model.state_dict(),
    "snapshot": lambda target, model: {name: each.clone() for name, each in model.state_dict().items()},
}


@pytest.mark.parametrize("name", FOLLOWERS)
def test_after_a_step(graphed, device, rand, name):
    replays(graphed, following(device, rand, FOLLOWERS[name]), 1e-4)


def test_reading_a_tensors_version_beside_it_falls_back(graphed, device, rand):
    loop = following(device, rand, lambda target, model: (average(target, model), target[0].bias._version))
    falls_back(graphed, loop, "changing_state", tolerance=1e-4)
