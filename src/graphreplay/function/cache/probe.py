"""Reads the one piece of state that keeps changing, in microseconds, where a warm-up costs dozens of calls."""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from graphreplay.function.cache.entries import Variant
from graphreplay.function.state.places import Place, reference
from graphreplay.function.state.watches import WHOLE, Contents, Path, Watch
from graphreplay.function.values.constants import MISSING, is_exact
from graphreplay.function.values.containers import own_dict, slots_of
from graphreplay.function.values.signature import FlatArgs, owner_of, try_flatten

_SEQUENCES: tuple[Any, ...] = (list, tuple, deque)


@dataclass(frozen=True)
class Probe:
    """The way to a value. It starts as far out as it can, so that it also leads into each new cache or episode."""

    start: Place | Watch | int  # or the position of an object among the arguments, where -1 is a method's instance
    keys: tuple[Any, ...]
    is_portable: bool = True  # it holds on to no argument of one signature

    def read(self, flat: FlatArgs, instance: Any) -> Any:
        if isinstance(self.start, Watch):
            return self.start.sample()
        if isinstance(self.start, int):
            value = _follow(owner_of([*flat.states, instance][self.start]), self.keys)
        elif self.keys[0] is WHOLE:
            value = _outline(self.start.read())
        else:
            value = _follow(self.start.get(self.keys[0]), self.keys[1:])
        found = try_flatten([value], flat.roles)
        return () if found is None else (found.tokens, [_Identity(owner_of(each)) for each in found.states])

    def class_among(self, flat: FlatArgs) -> type | None:
        """That of the argument in which the value lies."""
        is_argument = isinstance(self.start, int) and 0 <= self.start < len(flat.states)
        return type(owner_of(flat.states[self.start])) if is_argument else None  # type: ignore[index]


class _Identity:
    """A new object often gets the id of the one that it replaces."""

    def __init__(self, value: Any) -> None:
        self._get = reference(value)

    def __eq__(self, other: Any) -> bool:
        return (value := self._get()) is not None and value is other._get()


def _outline(entries: dict[Any, Any]) -> Any:
    """Its length, and the newest key if that is a plain value."""
    last = next(dict.__reversed__(entries), None)
    return dict.__len__(entries), last if is_exact(last) else None


def probe_for(variant: Variant, instance: Any, path: Path, place: Place, key: Any) -> Probe:
    """For the value at this key, which the variant found by this path. For WHOLE, it reads the container's length."""
    starts, keys = ([path], [key]) if key is WHOLE else ([], [])
    while isinstance(path, tuple):
        path, _, step = path
        starts, keys = [path, *starts], [step, *keys]
    own = keys[1:] if keys[:1] == ["__self__"] else keys
    for position, state in [*enumerate(variant.states), (-1, instance)]:
        if state is not None and _holds(_follow(state, own[:-1]), place):
            return Probe(position, tuple(own))
    is_portable = path not in variant.argument_names() and (instance is None or path != "self")
    for depth, start in enumerate(starts[:-1]):
        for watch in variant.guards.watches:
            if isinstance(watch, Contents) and (watch.path is start or (type(start) is str and watch.path == start)):
                first = watch.expected.get(keys[depth], MISSING)
                if _holds(_follow(first, keys[depth + 1 : -1]), place):
                    return Probe(watch.place, tuple(keys[depth:]), is_portable)
    return Probe(place, (key,), is_portable)


def _holds(owner: Any, place: Place) -> bool:
    return place.identity[1] in (id(owner), id(own_dict(owner)))


def _follow(value: Any, keys: Sequence[Any]) -> Any:
    for key in keys:
        value = _child(value, key)
    return value


def _child(owner: Any, key: Any) -> Any:
    """Runs none of the owner's code."""
    cls = type(owner)
    if type(key) is str and key in (attributes := own_dict(owner) or {}):
        return attributes[key]
    if issubclass(cls, dict):
        return _outline(owner) if key is WHOLE else dict.get(owner, key, MISSING)
    if issubclass(cls, set) and key is WHOLE:
        return set.__len__(owner)
    for base in _SEQUENCES:
        if issubclass(cls, base) and (key is WHOLE or type(key) is int):
            length = base.__len__(owner)
            return length if key is WHOLE else base.__getitem__(owner, key) if key < length else MISSING
    try:
        return slots_of(cls)[key].__get__(owner)
    except (KeyError, AttributeError):
        return MISSING
