"""Each instance's own wrappers of its graphed methods.

They are kept here, so that the instance's attributes stay the user's. Their guards keep the instance alive, so it is
let go when nothing else does: that is looked for before each full collection, and as instances add up.
"""

import gc
import sys
import threading
from typing import Any

from graphreplay.function.engine import Engine
from graphreplay.function.state.observer import this_thread
from graphreplay.function.state.unreachable import Holder, unreachable

_FULL_COLLECTION = 2
_MOST_COLLECTIONS_UNCHECKED = 16
# A search costs less than a warm-up, but more than a plain call. So instances that never warmed up may add up.
_MOST_UNOBSERVED = 32


class _InstanceMethods(Holder):
    def __init__(self, instance: object) -> None:
        self._instance, self.identities = instance, {id(instance)}
        self.wrappers: dict[Engine, Any] = {}  # by the engine of the class's wrapper
        self._counts_when_in_use: set[tuple[int, ...]] = set()
        self._sweeps = 0
        super().__init__()

    def may_be_unreachable(self) -> bool:
        """The search takes as long as the instance is large, so it is seldom repeated for the same counts."""
        references = map(sys.getrefcount, [self._instance, *self.wrappers.values()])
        counts = (*references, *(each._engine.observed_calls for each in list(self.wrappers.values())))
        self._sweeps += 1
        if self._sweeps % _MOST_COLLECTIONS_UNCHECKED == 0:
            self._counts_when_in_use.clear()
        is_new = counts not in self._counts_when_in_use
        self._counts_when_in_use.add(counts)
        return is_new


_instances: dict[int, _InstanceMethods] = {}
_sweeping = threading.Lock()
_sweep_at = 2


def wrappers_of(instance: object) -> dict[Engine, Any]:
    known = _instances.get(id(instance))
    return {} if known is None else known.wrappers


def add(instance: object, method: Engine, wrapper: Any) -> Any:
    """Returns the instance's wrapper of this method: the given one, unless another thread came first."""
    if (extra := len(_instances) - _sweep_at) >= 0 and (extra >= _MOST_UNOBSERVED or _any_was_observed()):
        _sweep()
    if _on_collection not in gc.callbacks:
        gc.callbacks.append(_on_collection)
    known = _instances.get(id(instance)) or _instances.setdefault(id(instance), _InstanceMethods(instance))
    return known.wrappers.setdefault(method, wrapper)


def _any_was_observed() -> bool:
    """Whether any instance that was added since the last search has warmed up. They are the newer half."""
    newer = list(_instances.values())[_sweep_at // 2 - 1 :]
    return any(wrapper._engine.observed_calls for each in newer for wrapper in list(each.wrappers.values()))


def bound_wrappers(method: Engine) -> list[Any]:
    """Those of all its instances."""
    return [each.wrappers[method] for each in list(_instances.values()) if method in each.wrappers]


def _on_collection(phase: str, info: dict[str, int]) -> None:
    if phase == "start" and info["generation"] == _FULL_COLLECTION and _instances and not sys.is_finalizing():
        _sweep()


def _sweep() -> None:
    global _sweep_at
    if this_thread.observer or not _sweeping.acquire(blocking=False):
        return
    try:
        suspects = [each.may_be_unreachable() for each in list(_instances.values())]
        # One instance may be all that holds another, so all are searched together.
        for identity in unreachable(set(_instances)) if any(suspects) else ():
            for method, wrapper in _instances.pop(identity).wrappers.items():
                method.of_gone_instances.absorb(wrapper._engine.stats)
        _sweep_at = 2 * len(_instances) + 2
    finally:
        _sweeping.release()
