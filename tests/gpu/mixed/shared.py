"""Tensors that other libraries' kernels work on."""

import torch
from helpers.generators import normal


def tensor():
    return torch.from_numpy(normal(32)).cuda()


def one():
    return (tensor(),)


def as_tensor(array):
    return torch.as_tensor(array, device="cuda")
