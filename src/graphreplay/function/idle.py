"""The gradients that a step only drops. While they are those that its last replay left, they need no closer look."""

from graphreplay.function.cache.entries import CacheEntry
from graphreplay.function.state.places import Linked
from graphreplay.memory_words import indices_of, memory


class UnusedGradients:
    def __init__(self, stages: list[list[int]]) -> None:
        self._memory = memory()
        *ways, self._pointers = map(indices_of, stages)
        self._ways = [(indices, self._memory[indices].tobytes()) for indices in ways]
        self._left: bytes | None = None

    def _can_be_read(self) -> bool:
        return all(self._memory[indices].tobytes() == expected for indices, expected in self._ways)

    def remember(self) -> None:
        self._left = self._memory[self._pointers].tobytes() if self._can_be_read() else None

    def are_as_left(self) -> bool:
        return self._can_be_read() and self._memory[self._pointers].tobytes() == self._left


def unused_gradients(graph: CacheEntry) -> UnusedGradients | None:
    """None unless all its carried state is gradients that it never uses, and replaces with others like them."""
    if not graph.drops_its_slots or not all(isinstance(slot.place, Linked) for slot in graph.slots):
        return None
    found = [slot.place.words() for slot in graph.slots]
    if not found or None in found:
        return None
    return UnusedGradients([[word for words in stage for word in words] for stage in zip(*found, strict=True)])
