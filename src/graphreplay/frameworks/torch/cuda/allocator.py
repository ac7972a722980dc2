"""Questions to PyTorch's allocator: whether it can keep a graph's memory, and how much a function needs."""

import functools
from collections.abc import Callable
from typing import TypeVar

import torch

from graphreplay.driver import streams
from graphreplay.frameworks.torch import private
from graphreplay.graph.framework import PeakMemory
from graphreplay.reasons import Reason, reason_here

_NATIVE = "Use PyTorch's native allocator: take backend out of PYTORCH_ALLOC_CONF, and plug in no other."
_CACHE = "Unset PYTORCH_NO_CUDA_MEMORY_CACHING, and leave torch.cuda.caching_allocator_enable() on."


def is_native() -> bool:
    return torch.cuda.get_allocator_backend() == "native"


@functools.cache
def _sample(device: int) -> tuple[torch.Tensor, bool]:
    """A tensor with no memory, and whether the cache was on when it was made. PyTorch has no call that says so."""
    with streams.relaxed(), private.untraced():
        before = private.allocation_count(device)
        torch.empty(1, device=torch.device("cuda", device))
        return torch.empty(0, device=torch.device("cuda", device)), private.allocation_count(device) != before


def keeps_memory(device: int) -> bool:
    """If not, a relaxed capture lets it free memory that the graph goes on to use."""
    if not is_native():
        return torch.cuda.get_allocator_backend() == "cudaMallocAsync"
    sample, was_caching = _sample(device)
    return private.has_present_deleter(sample) == was_caching


def obstacle(device: int) -> Reason | None:
    """A graphed function also needs private pools that it can look into."""
    if not is_native():
        message = f"PyTorch's allocator is {torch.cuda.get_allocator_backend()}, which has no private pools for graphs"
        return reason_here("ambient", message, _NATIVE)
    if not keeps_memory(device):
        return reason_here("ambient", "the allocator's cache is off, so a graph would run on freed memory", _CACHE)
    return None


T = TypeVar("T")


class PeakMemoryFromHistory(PeakMemory):
    """For use while the allocator keeps a history."""

    def __init__(self, device: int) -> None:
        self._device = device
        self._known_entries = len(private.history_entries(device))
        self._labels: list[str] = []

    def measure(self, function: Callable[[], T]) -> T:
        self._labels.append(f"graphreplay run {id(self)} {len(self._labels)}")
        private.label_allocations(self._labels[-1])
        try:
            return function()
        finally:
            private.label_allocations("")

    def peaks(self) -> list[int]:
        entries = private.history_entries(self._device)[self._known_entries :]
        peaks = []
        for label in self._labels:
            live: dict[int, int] = {}
            total = peak = 0
            for entry in (each for each in entries if each.get("user_metadata") == label):
                if entry["action"] == "alloc":
                    live[entry["addr"]] = entry["size"]
                    total += entry["size"]
                    peak = max(peak, total)
                elif entry["action"] == "free_requested":
                    total -= live.pop(entry["addr"], 0)
            peaks.append(peak)
        return peaks
