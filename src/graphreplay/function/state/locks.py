"""Telling whether a call holds a lock. A replay takes none, so it must not repeat what a lock protects."""

import itertools
import threading
from typing import Any

from graphreplay.function.state.walk import Walk

_LOCK, _RLOCK = type(threading.Lock()), type(threading.RLock())


class Locks:
    """Those that a walk has reached. Made before the call."""

    def __init__(self, walk: Walk) -> None:
        self._walk, self._searched = walk, 0
        self._locks: list[Any] = []
        self._callers = self._held()

    def _held(self) -> set[int]:
        reached = self._walk.reached
        if self._searched < len(reached):
            new = itertools.islice(reached.values(), self._searched, None)
            self._locks += [each for each in new if type(each) is _LOCK or type(each) is _RLOCK]
            self._searched = len(reached)
        return {id(x) for x in self._locks if (x.locked() if type(x) is _LOCK else "owner=0 " not in repr(x))}

    def is_any_taken(self) -> bool:
        """By the call, as opposed to its caller."""
        return not self._held() <= self._callers
