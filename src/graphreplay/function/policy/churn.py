"""Noticing arguments that are a new object on every call, such as a batch, and treating those as data."""

import sys
import weakref
from collections import deque
from collections.abc import Callable
from typing import Any

from graphreplay.function.state.places import reference
from graphreplay.function.values.signature import FlatArgs, owner_of

# Objects that die between calls are surely data. Those that live on may be caches, taking turns.
_RUN_OF_DEAD, _RUN_OF_LIVING = 2, 6


class FreshObjects:
    """Follows a run of calls whose signatures are new. Holding their objects also keeps ids from coming back."""

    def __init__(self) -> None:
        self._earlier: deque[object] = deque(maxlen=_RUN_OF_DEAD + 1)
        self.reset()

    def reset(self) -> None:
        self._previous: list[tuple[type, Callable[[], Any]]] = []
        self._earlier.clear()
        self._run = self._run_of_dead = 0

    def note(self, flat: FlatArgs) -> None:
        pairs = zip(flat.states, self._previous, strict=False)
        new = [(cls, old) for state, (cls, old) in pairs if type(state) is cls and old() is not owner_of(state)]
        self._run = self._run + 1 if new else 0
        self._run_of_dead = self._run_of_dead + 1 if any(_is_dead(old) for _, old in new) else 0
        if self._run_of_dead >= _RUN_OF_DEAD or self._run >= _RUN_OF_LIVING:
            for cls, _ in new:
                flat.roles.treat_as_data(cls)
        self._earlier.append(self._previous)
        self._previous = [(type(state), reference(owner_of(state))) for state in flat.states]


def _is_dead(held: Callable[[], Any]) -> bool:
    if type(held) is weakref.ref:
        return held() is None
    # How many references the counting itself makes differs between versions of Python.
    return _count_references(held) <= _count_references(reference(object()))


def _count_references(held: Callable[[], Any]) -> int:
    return sys.getrefcount(held())
