"""Each instance's own wrappers of its graphed methods, kept here so that its attributes stay the user's."""

import sys
from typing import Any

from graphreplay.function.engine import Engine
from graphreplay.function.held import Held, sweep

# A search costs less than a warm-up, but more than a plain call. So instances that never warmed up may add up.
_MOST_UNOBSERVED = 32


class _InstanceMethods(Held):
    def __init__(self, instance: object) -> None:
        self.wrappers: dict[Engine, Any] = {}  # by the engine of the class's wrapper
        super().__init__(instance)

    def counts(self) -> tuple[int, ...]:
        references = map(sys.getrefcount, list(self.wrappers.values()))
        return (*references, *(each._engine.observed_calls for each in list(self.wrappers.values())))

    def let_go(self) -> None:
        global _sweep_at
        if _instances.pop(id(self.instance), None) is not None:
            _sweep_at = 2 * len(_instances) + 2
            for method, wrapper in self.wrappers.items():
                method.of_gone_instances.absorb(wrapper._engine.stats)


_instances: dict[int, _InstanceMethods] = {}
_sweep_at = 2


def wrappers_of(instance: object) -> dict[Engine, Any]:
    known = _instances.get(id(instance))
    return {} if known is None else known.wrappers


def add(instance: object, method: Engine, wrapper: Any) -> Any:
    """Returns the instance's wrapper of this method: the given one, unless another thread came first."""
    global _sweep_at
    if (extra := len(_instances) - _sweep_at) >= 0 and (extra >= _MOST_UNOBSERVED or _any_was_observed()) and sweep():
        _sweep_at = 2 * len(_instances) + 2
    known = _instances.get(id(instance)) or _instances.setdefault(id(instance), _InstanceMethods(instance))
    return known.wrappers.setdefault(method, wrapper)


def _any_was_observed() -> bool:
    """Whether any instance that was added since the last search has warmed up. They are the newer half."""
    newer = list(_instances.values())[_sweep_at // 2 - 1 :]
    return any(wrapper._engine.observed_calls for each in newer for wrapper in list(each.wrappers.values()))


def bound_wrappers(method: Engine) -> list[Any]:
    """Those of all its instances."""
    return [each.wrappers[method] for each in list(_instances.values()) if method in each.wrappers]
