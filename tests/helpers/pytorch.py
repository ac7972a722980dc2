"""Small tensors and models."""

import pytest
import torch
from torch import nn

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
