"""Finding the user's objects that only this library keeps alive.

Guards hold what they compare, and models have cycles, so neither weak references nor a reference count can tell. This
is the collector's own method on a part of the heap: what has more references than that part explains is in use, and
so is all that it leads to. A wrong answer costs memory or a capture, and never a result.
"""

import gc
import sys
import weakref
from collections import Counter, deque
from collections.abc import Iterable, Set
from types import CodeType, FrameType, ModuleType
from typing import Any

from graphreplay.function.state.walk import Transparent
from graphreplay.function.values.containers import is_lasting, own_dict
from graphreplay.reasons import LibraryState

# The search ends after this many objects, and this many more for each that is guarded. What it missed counts as in use.
_MOST_OBJECTS, _OBJECTS_PER_GUARDED = 30_000, 50
# These lead to the whole program, as do imported modules and their classes.
_NOT_FOLLOWED = (FrameType, CodeType)
_SIZED = set(map(id, (list, dict, deque, set, tuple)))
_PACKAGE = __name__.partition(".")[0] + "."
_AS_USERS = (Transparent, LibraryState)


class Holder:
    """Keeps objects of the user's alive, without being a reason for them to live."""

    identities: Set[int]  # of those that it guards

    def __init__(self) -> None:
        _holders[id(self)] = self


_holders: weakref.WeakValueDictionary[int, Holder] = weakref.WeakValueDictionary()


def unreachable(identities: Set[int]) -> set[int]:
    """Of the objects with these ids, those that holders keep and the program can no longer reach."""
    objects, explained = _reach(_holders_of(identities), identities)
    # Shows how many references the counting itself makes, which differs between versions of Python.
    objects[0] = object()
    counts = dict(zip(objects, map(sys.getrefcount, objects.values()), strict=True))
    unseen = {identity: each for identity, each in objects.items() if identity in identities or not _is_ours(each)}
    layer = [unseen.pop(each) for each in list(unseen) if counts[each] - counts[0] > explained[each]]
    while layer:
        layer = [unseen.pop(each) for each in set(map(id, gc.get_referents(*layer))) if each in unseen]
    return {identity for identity in identities if identity in unseen}


def _holders_of(identities: Set[int]) -> list[Holder]:
    holders = (reference() for reference in _holders.valuerefs())
    return [holder for holder in holders if holder is not None and not holder.identities.isdisjoint(identities)]


def _reach(roots: Iterable[Holder], wanted: Set[int]) -> tuple[dict[int, Any], Counter[int]]:
    """What the roots lead to, and how many references each object has from those."""
    objects: dict[int, Any] = {id(root): root for root in roots}
    explained: Counter[int] = Counter()
    layer = list(objects.values())
    most = _MOST_OBJECTS + _OBJECTS_PER_GUARDED * sum(len(root.identities) for root in layer)
    while layer and len(objects) < most:
        # One huge container, such as a replay buffer, would take it all.
        referents = gc.get_referents(*(each for each in layer if id(type(each)) not in _SIZED or len(each) < most))
        explained.update(map(id, referents))
        found = dict(zip(map(id, referents), referents, strict=True))
        layer = [found[each] for each in found.keys() - objects.keys() if each in wanted or _is_followed(found[each])]
        objects.update(zip(map(id, layer), layer, strict=True))
    return objects, explained


def _is_followed(value: Any) -> bool:
    cls = type(value)
    if cls is dict:
        name = value.get("__name__")
        return type(name) is not str or own_dict(sys.modules.get(name)) is not value
    if issubclass(cls, ModuleType):
        return _is_followed(own_dict(value))
    if issubclass(cls, type):
        return not is_lasting(value)
    return cls is tuple or (gc.is_tracked(value) and not issubclass(cls, _NOT_FOLLOWED))


def _is_ours(value: Any) -> bool:
    """A wrapper counts as the user's, who may be holding a model through it."""
    cls = type(value)
    if cls in (dict, tuple, list):
        return False
    return issubclass(cls, Holder) or (str(cls.__module__).startswith(_PACKAGE) and not issubclass(cls, _AS_USERS))
