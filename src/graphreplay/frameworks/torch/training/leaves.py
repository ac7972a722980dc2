"""Giving a capture autograd leaves of its own."""

from collections.abc import Iterable
from typing import Any

import torch

from graphreplay.frameworks.torch import private
from graphreplay.frameworks.torch.arrays import is_dense


class PrivateLeaves:
    """Inside the block, each tensor that needs a gradient is a new leaf on the same memory.

    The history that a capture builds then ends there. It runs none of the user's gradient hooks, and ties none of
    their accumulators to the capturing stream.
    """

    def __init__(self, tensors: Iterable[torch.Tensor]) -> None:
        with private.unobserved():
            trained = {id(each): each for each in tensors if each.requires_grad and is_dense(each)}
            self.real = list(trained.values())
            self.with_history = {id(each) for each in self.real if each.grad_fn is not None}
            # While the block is open, these objects hold the real tensors.
            self.private = [each.detach().requires_grad_() for each in self.real]
        self._swapped: list[tuple[torch.Tensor, torch.Tensor]] = []

    def __enter__(self) -> None:
        try:
            for real, other in zip(self.real, self.private, strict=True):
                if id(real) not in self.with_history:
                    other.grad = real.grad
                private.swap_tensors(real, other)
                self._swapped.append((real, other))
        except BaseException:
            self.__exit__()
            raise

    def __exit__(self, *error: Any) -> None:
        # Its weak references to the weights would forbid the swap.
        torch.clear_autocast_cache()
        while self._swapped:
            real, other = self._swapped.pop()
            private.swap_tensors(real, other)
            # Whoever undoes or repeats the call's effects looks at the real tensor.
            if id(real) not in self.with_history:
                real.grad = other.grad
                real.requires_grad_(other.requires_grad)
                if not real.is_set_to(other):
                    real.data = other.data
            other.grad = None
