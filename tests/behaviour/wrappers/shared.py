"""Callables to wrap, and to compare wrappers with."""

import torch


def affine(x: torch.Tensor, scale: float = 2.0, *, shift: float = 1.0) -> torch.Tensor:
    """Scale and shift."""
    return x * scale + shift


class Scaler:
    def __init__(self, scale):
        self.scale = scale

    def __call__(self, x):
        return x * self.scale
