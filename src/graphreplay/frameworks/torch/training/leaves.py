"""Giving a capture autograd leaves of its own."""

import functools
import threading
from collections.abc import Iterable
from typing import Any

import torch

from graphreplay.frameworks.torch import private, private_autograd
from graphreplay.frameworks.torch.tensors import has_memory

_LOCK_SECONDS = 30
# Functions share parameters.
_swap_lock = threading.Lock()


class PrivateLeaves:
    """Inside the block, each tensor that needs a gradient is a new leaf on the same memory.

    The history that a capture builds then ends there. It runs none of the user's gradient hooks, and ties none of
    their accumulators to the capturing stream.
    """

    def __init__(self, tensors: Iterable[torch.Tensor]) -> None:
        with private.unobserved():
            self.real = list({id(each): each for each in tensors if each.requires_grad and has_memory(each)}.values())
        self.with_history: set[int] = set()
        self.private: list[torch.Tensor] = []  # while the block is open, these objects hold the real tensors
        self._swapped: list[tuple[torch.Tensor, torch.Tensor]] = []

    def __enter__(self) -> None:
        if self.real and not _swap_lock.acquire(timeout=_LOCK_SECONDS):
            raise RuntimeError("another thread's capture did not end")
        try:
            for real in self.real:
                with private.unobserved():
                    other = real.detach().requires_grad_()
                    if real.grad_fn is None:
                        other.grad = real.grad
                    else:
                        self.with_history.add(id(real))
                other.register_post_accumulate_grad_hook(functools.partial(_pass_gradient_on, real))
                self.private.append(other)
                private_autograd.swap_tensors(real, other)
                self._swapped.append((real, other))
        except BaseException:
            self.__exit__()
            raise

    def __exit__(self, *error: Any) -> None:
        # Its weak references to the weights would forbid the swap.
        torch.clear_autocast_cache()
        while self._swapped:
            real, other = self._swapped.pop()
            private_autograd.swap_tensors(real, other)
            # Whoever undoes or repeats the call's effects looks at the real tensor.
            if id(real) not in self.with_history:
                real.grad = other.grad
                real.requires_grad_(other.requires_grad)
                if not real.is_set_to(other):
                    real.data = other.data
            other.grad = None
        if self.real:
            _swap_lock.release()


def _pass_gradient_on(real: torch.Tensor, leaf: torch.Tensor) -> None:
    """Only history that another thread built during the swap accumulates here."""
    if leaf is not real:
        gradient, leaf.grad = leaf.grad, None
        torch.autograd.backward(real, gradient)
