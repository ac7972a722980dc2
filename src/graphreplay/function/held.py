"""Objects of the user's that have graphs of their own, such as instances with graphed methods.

Guards keep such an object alive, so it is let go when nothing else does: that is looked for before each full
collection, and as the objects add up.
"""

import gc
import sys
import threading
import weakref

from graphreplay.function.state.observer import this_thread
from graphreplay.function.state.unreachable import Holder, unreachable

_FULL_COLLECTION = 2
_MOST_COLLECTIONS_UNCHECKED = 16


class Held(Holder):
    def __init__(self, instance: object) -> None:
        self.instance, self.identities = instance, {id(instance)}
        self._counts_when_in_use: set[tuple[int, ...]] = set()
        self._sweeps = 0
        super().__init__()
        _held[id(self)] = self
        if _on_collection not in gc.callbacks:
            gc.callbacks.append(_on_collection)

    def counts(self) -> tuple[int, ...]:
        """Those that, besides the instance's reference count, may change as it becomes unreachable."""
        raise NotImplementedError

    def let_go(self) -> None:
        raise NotImplementedError

    def may_be_unreachable(self) -> bool:
        """The search takes as long as the instance is large, so it is seldom repeated for the same counts."""
        counts = (sys.getrefcount(self.instance), *self.counts())
        self._sweeps += 1
        if self._sweeps % _MOST_COLLECTIONS_UNCHECKED == 0:
            self._counts_when_in_use.clear()
        is_new = counts not in self._counts_when_in_use
        self._counts_when_in_use.add(counts)
        return is_new


_held: weakref.WeakValueDictionary[int, Held] = weakref.WeakValueDictionary()
_sweeping = threading.Lock()


def _on_collection(phase: str, info: dict[str, int]) -> None:
    if phase == "start" and info["generation"] == _FULL_COLLECTION and _held and not sys.is_finalizing():
        sweep()


def sweep() -> bool:
    """False if it cannot be done now."""
    if this_thread.observer or not _sweeping.acquire(blocking=False):
        return False
    try:
        held = [each for reference in _held.valuerefs() if (each := reference()) is not None]
        suspects = [each.may_be_unreachable() for each in held]
        # One instance may be all that holds another, so all are searched together.
        gone = unreachable({id(each.instance) for each in held}) if any(suspects) else set()
        for each in held:
            if id(each.instance) in gone:
                each.let_go()
        return True
    finally:
        _sweeping.release()
