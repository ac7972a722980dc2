"""Small tensors and models."""

from unittest import mock

import pytest
import torch
from torch import nn

from graphreplay.function.wrapper import engine_of
from graphreplay.tuning import TUNING

needs_torchscript = pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this PyTorch has no TorchScript")

inputs = torch.Generator()


def randn(device, *shape):
    """New values on each call, drawn without touching the generators that programs use."""
    return torch.randn(shape or (3, 4), generator=inputs).to(device)


def network(device, *middle):
    """A small model whose calls need no gradients."""
    return nn.Sequential(nn.Linear(4, 4), *middle, nn.Tanh(), nn.Linear(4, 4)).to(device).requires_grad_(False)


def trainable(device, *middle):
    return network(device, *middle).requires_grad_()


def executables(wrapper):
    return [entry.executable for _, entry in engine_of(wrapper).table.graphs()]


def recapturing(is_on=True):
    """On a GPU, graphs that are captured in the block come from the interpreter, even with no pass applied."""
    return mock.patch.object(TUNING, "always_recapture", is_on)
