"""Watches for caches, which may grow but must keep what the call found in them."""

import functools
import gc
import itertools
import operator
from collections.abc import Iterable
from types import BuiltinFunctionType, FunctionType, ModuleType
from typing import Any

from graphreplay.function.state.watches import Memo, Path
from graphreplay.function.values.constants import is_constant

LRU_CACHE: Any = type(functools.cache(len))
_CODE_TYPES = (type, FunctionType, BuiltinFunctionType, ModuleType)
_MAX_SEARCHED = 10_000


class LruCache(Memo):
    """An `lru_cache`. Entries are compared by identity, which runs no code of their keys."""

    def __init__(self, path: Path, function: Any, cache: dict[Any, Any], holds_state: bool) -> None:
        super().__init__(path, cache)
        self._function, self._holds_state = function, holds_state
        self._is_bounded = function.cache_info().maxsize is not None
        self.entries = self._entries()
        self._identities = {(id(key), id(value)) for key, value in self.entries}

    def _pairs(self) -> Iterable[tuple[Any, Any]]:
        # A bounded cache maps keys to links, which it reuses. Only the collector is told their keys and results.
        return itertools.pairwise(gc.get_referents(self._function)) if self._is_bounded else list(self._cache.items())

    def _entries(self) -> list[tuple[Any, Any]]:
        keys, entries = set(map(id, list(self._cache))), []
        pairs = iter(self._pairs())
        for key, value in pairs:
            if id(key) in keys:
                entries.append((key, value))
                if self._is_bounded:
                    next(pairs, None)  # A result may be another entry's key.
        return entries

    def _new_entries(self) -> list[tuple[Any, Any]]:
        return [(key, value) for key, value in self._entries() if (id(key), id(value)) not in self._identities]

    def holds(self) -> bool:
        if self._is_bounded:
            return self._identities.issubset(itertools.pairwise(map(id, gc.get_referents(self._function))))
        cache = self._cache.copy()
        return self._identities.issubset(zip(map(id, cache), map(id, cache.values()), strict=True))

    def may_hold(self, classes: tuple[type, ...]) -> bool:
        layer = [value for _, value in self._new_entries()]
        if self._holds_state and not all(map(_is_immutable, layer)):
            return True
        seen: set[int] = set()
        while layer and len(seen) < _MAX_SEARCHED:
            if any(issubclass(type(each), classes) for each in layer):
                return True
            layer = [each for each in layer if id(each) not in seen and not issubclass(type(each), _CODE_TYPES)]
            seen.update(map(id, layer))
            layer = gc.get_referents(*layer)
        return bool(layer)

    def clear(self) -> None:
        new = self._new_entries()
        if len(new) == len(self._cache):
            self._function.cache_clear()
        # The older results may have state of their own. A bounded cache puts up with a link whose key is gone.
        for key, _ in new:
            self._cache.pop(key, None)


class MissingEntries(Memo):
    """Entries that a registry lacks, such as modules that are yet to be imported.

    If the call adds one, no walk has seen the state in it. After the call, the entries must stay as they are.
    """

    change_text = "gained or lost an entry"

    def __init__(self, path: Path, registry: dict[Any, Any]) -> None:
        super().__init__(path, {})
        self._cache = registry
        self._before: dict[str, Any] = {}
        self._after: list[Any] | None = None

    def add(self, key: str) -> None:
        self._before.setdefault(key, self._cache.get(key))
        self._after = None

    def holds(self) -> bool:
        now = list(map(self._cache.get, self._before))
        if self._after is None:
            self._after = now
        return all(map(operator.is_, now, self._after))

    def grew(self) -> bool:
        return any(self._cache.get(key) is not old for key, old in self._before.items())

    def may_hold(self, classes: tuple[type, ...]) -> bool:
        return True


def _is_immutable(value: Any) -> bool:
    return all(map(is_constant, value if type(value) is tuple else (value,)))
