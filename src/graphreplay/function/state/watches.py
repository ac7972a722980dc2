"""Watches: each remembers one piece of Python state as a call found it, and tells whether it has changed."""

import functools
import gc
import itertools
import operator
import reprlib
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from types import BuiltinFunctionType, FunctionType, ModuleType
from typing import Any

from graphreplay.backend import Arrays, Words
from graphreplay.function.state.places import Attributes, Names, Place
from graphreplay.function.values.constants import MISSING, is_constant, same
from graphreplay.function.values.containers import IMMUTABLE_TYPE

# A name, or (parent, format, key). Only the few paths that reach a message are ever spelled out.
Path = str | tuple[Any, str, Any]
WHOLE: Any = object()
_SPELLED_STEPS = 24
_CHANGE_TEXTS = {
    "host_random": "gave a random number",
    "io": "was read or written",
    "tensor_metadata": "was moved, resized or retyped, or its requires_grad changed",
}

LRU_CACHE: Any = type(functools.cache(len))
_CODE_TYPES = (type, FunctionType, BuiltinFunctionType, ModuleType)
_MAX_SEARCHED = 10_000


def spell(path: Path) -> str:
    steps = []
    while isinstance(path, tuple):
        steps.append(path[1:])
        path = path[0]
    if len(steps) > _SPELLED_STEPS:
        steps[_SPELLED_STEPS // 2 : -_SPELLED_STEPS // 2] = [("{}...", "")]
    for label, key in reversed(steps):
        path = label.format(path, key if _can_show(key) else type(key).__name__)
    for inner in ("_modules", "_parameters", "_buffers"):
        while f".{inner}['" in path:
            before, _, rest = path.partition(f".{inner}['")
            path = before + "." + rest.replace("']", "", 1)
    return path.lstrip(".")


def _can_show(value: Any) -> bool:
    try:
        return is_constant(value) and bool(f"{value}{value!r}")
    except Exception:
        return False


def _brief(value: Any) -> str:
    if value is MISSING:
        return "unset"
    return reprlib.repr(value) if _can_show(value) else f"a {type(value).__name__}"


@dataclass
class Change:
    watch: "Watch"
    key: Any
    old: Any
    new: Any

    @property
    def path(self) -> Path:
        if isinstance(self.watch, Contents) and self.key is not WHOLE:
            return (self.watch.path, self.watch.place.label, self.key)
        return self.watch.path

    @property
    def slot(self) -> tuple[Any, Any]:
        return self.watch.identity, self.key

    def __str__(self) -> str:
        name = spell(self.path)
        if not isinstance(self.watch, Contents):
            return f"{name} {self.watch.change_text}"
        if self.key is WHOLE:
            if len(self.old) == len(self.new):
                return f"the keys of {name} changed"
            return f"{name} went from {len(self.old)} to {len(self.new)} items"
        old, new = _brief(self.old), _brief(self.new)
        return f"{name} was replaced" if old == new else f"{name} went from {old} to {new}"


class Watch:
    change_text = "changed"
    # The kind of reason to give if the function itself changes it, which no replay can repeat.
    refusal_kind = ""
    versioned = False

    def __init__(self, path: Path, identity: Any) -> None:
        self.path, self.identity = path, identity

    def holds(self) -> bool:
        raise NotImplementedError

    def changes(self) -> list[Change]:
        return [] if self.holds() else [Change(self, WHOLE, None, None)]

    def sample(self) -> Any:
        """Equal from one call to the next if the state stayed as it was. None if that cannot be told."""

    def failure_test(self) -> Callable[[], bool]:
        """For a watch that just failed: a cheap test that is true only while it still fails."""
        return lambda: not self.holds()

    def undo(self, change: Change) -> None:
        """Some state needs none: a reading cannot be set, and what a cache has lost is computed again."""

    def redoer(self, change: Change) -> Callable[[], object]:
        """Before `undo`: a function that makes the change again."""
        return lambda: None

    def words(self) -> Words | None:
        return None


class Contents(Watch):
    """The keys and values in a place. The values at `loose` keys are not compared."""

    exempt: frozenset[str] = frozenset()  # changes at these keys are no changes at all

    def __init__(self, path: Path, place: Place) -> None:
        super().__init__(path, place.identity)
        self.place = place
        self.versioned = place.versioned
        self.expected = place.read()
        self.loose: set[Any] = set()

    def holds(self) -> bool:
        expected, current = self.expected, self.place.read()
        if len(current) == len(expected) and all(map(operator.is_, current, expected)):
            replaced = map(operator.is_not, current.values(), expected.values())
            if self.loose.issuperset(itertools.compress(expected, replaced)) if self.loose else not any(replaced):
                return True
        return all(change.key in self.loose for change in self._changes(current))

    def changes(self) -> list[Change]:
        return self._changes(self.place.read())

    def _changes(self, current: dict[Any, Any]) -> list[Change]:
        expected = self.expected
        if self.place.ordered:
            if not (len(current) == len(expected) and all(map(same, expected, current))):
                return [Change(self, WHOLE, expected, current)]
            # By position, since looking a key up would run its __hash__ and __eq__.
            pairs = zip(expected.items(), current.values(), strict=True)
            return [Change(self, key, old, new) for (key, old), new in pairs if not same(old, new)]
        return [
            Change(self, key, old, new)
            for key in expected | current
            if (old := expected.get(key, MISSING)) is not (new := current.get(key, MISSING)) and not same(old, new)
            if key not in self.exempt
        ]

    def failure_test(self) -> Callable[[], bool]:
        change = next((each for each in self.changes() if each.key not in self.loose), None)
        if change is None:
            return lambda: False
        get, key, old = self.place.get, change.key, change.old
        if key is not WHOLE:
            return lambda: not same(old, get(key))
        holder, length = self.place.holder, len(old)
        size = next(base for base in type(holder).__mro__ if base.__flags__ & IMMUTABLE_TYPE).__len__  # type: ignore[attr-defined]
        return super().failure_test() if length == len(change.new) else lambda: size(holder) != length

    def undo(self, change: Change) -> None:
        if change.key is WHOLE:
            self.place.replace(change.old)
        else:
            self.place.put(change.key, change.old)

    def redoer(self, change: Change) -> Callable[[], object]:
        return functools.partial(self.undo, Change(self, change.key, change.new, change.old))

    def words(self) -> Words | None:
        return self.place.words()


class Variables(Contents):
    """The variables of a module that the code names. A script's other globals change all the time."""

    place: Names

    def __init__(self, path: Path, place: Names) -> None:
        super().__init__(path, place)
        self._absent: set[str] = set()

    def add(self, name: str) -> Any:
        self.place.names.add(name)
        value = self.place.get(name)
        if value is MISSING:
            self._absent.add(name)
        else:
            self.expected[name] = value
        return value

    def holds(self) -> bool:
        variables = self.place.holder
        for name, old in self.expected.items():
            new = variables.get(name, MISSING)
            if old is not new and name not in self.loose and not same(old, new):
                return False
        absent = self._absent
        return not absent or variables.keys().isdisjoint(absent) or variables.keys() & absent <= self.loose


class Snapshot(Watch):
    """State that can only be read and restored as a whole, such as a host buffer or a host generator."""

    def __init__(
        self, path: Path, kind: str, subject: Any, read: Callable[[Any], Any], restore: Callable[[Any, Any], object]
    ) -> None:
        super().__init__(path, id(subject))
        self.refusal_kind, self.change_text = kind, _CHANGE_TEXTS.get(kind, "was written")
        self.subject, self._read, self._restore = subject, read, restore
        self._expected = read(subject)

    def holds(self) -> bool:
        return bool(self._read(self.subject) == self._expected)

    def sample(self) -> Any:
        return self._read(self.subject)

    def undo(self, change: Change) -> None:
        self._restore(self.subject, self._expected)

    def redoer(self, change: Change) -> Callable[[], object]:
        return functools.partial(self._restore, self.subject, self.sample())


class Placement(Snapshot):
    """The address and the shape of an array in the state."""

    def __init__(self, path: Path, array: Any, arrays: Arrays) -> None:
        super().__init__(path, "tensor_metadata", array, arrays.placement, arrays.put_back)
        self._arrays = arrays

    def words(self) -> Words | None:
        return self._arrays.words(self.subject)


class Reading(Watch):
    """What a function with no effects returns, such as the id of the thread."""

    refusal_kind = "changing_state"

    def __init__(self, path: Path, identity: Any, read: Callable[[], Any]) -> None:
        super().__init__(path, identity)
        self._read = read
        self.expected = self._outcome()

    def _outcome(self) -> Any:
        try:
            return self._read()
        except Exception:
            return MISSING

    def holds(self) -> bool:
        return same(self.expected, self._outcome())


class Memo(Watch):
    """A cache that may grow, but must keep what the call found in it."""

    change_text = "lost entries from its cache"
    versioned = True

    def __init__(self, path: Path, cache: dict[Any, Any]) -> None:
        super().__init__(path, id(cache))
        self._cache = cache
        self._expected = cache.copy()

    def holds(self) -> bool:
        return all(self._cache.get(key, MISSING) is value for key, value in self._expected.items())

    def grew(self) -> bool:
        return len(self._cache) != len(self._expected) or not self.holds()

    def may_hold(self, classes: tuple[type, ...]) -> bool:
        """Whether new entries lead to an instance of these classes, or to other state that no watch covers."""
        return False

    def clear(self) -> None:
        """Drop the new entries."""

    def words(self) -> Words | None:
        place = Attributes(self._cache)
        return place.words() if place.versioned else None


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
