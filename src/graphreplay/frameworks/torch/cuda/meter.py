"""Measuring the memory that a function needs, from the allocator's history."""

from collections.abc import Callable
from typing import TypeVar

from graphreplay.frameworks.torch import private

T = TypeVar("T")


class HistoryMeter:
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
