"""Learning which numbers, NumPy arrays and lists keep changing, so that a capture gives them stand-ins.

Such an argument or piece of state is a variable. One that a capture cannot follow is fixed again, for good.
"""

from collections import deque
from collections.abc import Hashable, Iterator
from typing import Any

from graphreplay.function.cache.entries import Variant, WarmupRecord
from graphreplay.function.state.observed_run import Slot
from graphreplay.function.state.places import Exposed, Fields, Instance, Items
from graphreplay.function.state.watches import WHOLE, Change, Contents, Snapshot
from graphreplay.function.values.signature import CONSTANT, NUMBER, STATE, FlatArgs, Roles, tokens_of
from graphreplay.runtime.host.stand_ins import is_host_array, is_number, is_number_type

# Two values may be modes, such as on and off, for which two graphs are quicker.
_VALUES = 3
_MOST_REMEMBERED = 256
_NOT_VERBATIM = (Fields, Exposed)  # These places would convert a stand-in.


class VariableArguments:
    """By the positions of their tokens."""

    def __init__(self, is_on: bool) -> None:
        self._is_on = is_on
        self.numbers: set[int] = set()
        self.logs: set[int] = set()  # of lists and deques, which are then flattened as single values
        self._lengths: dict[int, tuple[int, ...]] = {}  # of the latest list at each position, after its id
        self.fixed: dict[int, str] = {}  # with how the capture used each
        self._values: dict[Hashable, dict[int, set[Any]]] = {}  # by the rest of the signature

    def among(self, flat: FlatArgs) -> list[int]:
        positions = [each for each in self.numbers if each < len(flat.tokens) and _is_number(flat.tokens[each])]
        wanted = (each for each in flat.states if is_host_array(each) or type(each) in (list, deque))
        if self._is_on and (objects := set(map(id, wanted))):
            positions += (i for i, token in enumerate(flat.tokens) if token[0] is STATE and token[2] in objects)
        return sorted(each for each in positions if each not in self.fixed)

    def fix(self, position: int, how: str) -> None:
        self.fixed[position] = how
        self.logs.discard(position)

    def _note_lists(self, flat: FlatArgs) -> None:
        """One that is passed again and again, each time with more items, may only be appended to."""
        for position, value in flat.mutable_containers():
            if type(value) in (list, deque) and position not in self.fixed:
                identity, *lengths = self._lengths.get(position, (0, 0))
                lengths = [*lengths, len(value)] if identity == id(value) and lengths[-1] < len(value) else [len(value)]
                self._lengths[position] = id(value), *lengths
                if len(lengths) >= _VALUES:
                    self.logs.add(position)
                    break  # The positions after it are about to change.

    def note(self, key: Any, flat: FlatArgs) -> None:
        """For the first call of a signature."""
        if self._is_on and len(flat.objects) > len(flat.arrays):
            self._note_lists(flat)
        numbers = {index: token for index, token in enumerate(key[0]) if _is_number(token)}
        if not (numbers and self._is_on):
            return
        if len(self._values) > _MOST_REMEMBERED:
            self._values.clear()
        rest = tuple(token[1] if index in numbers else token for index, token in enumerate(key[0]))
        values = self._values.setdefault(hash((rest, key[1:])), {})
        for index, token in numbers.items():
            if len(seen := values.setdefault(index, set())) < _VALUES:
                seen.add(token)
            if len(seen) == _VALUES:
                self.numbers.add(index)


def _is_number(token: Any) -> bool:
    return (token[0] is CONSTANT or token[0] is NUMBER) and is_number_type(token[1])


class VariableSlots:
    """Those in the state of one signature."""

    def __init__(self, roles: Roles, is_on: bool, volatile: set[Any]) -> None:
        self._roles, self._is_on, self._volatile = roles, is_on, volatile
        self.slots: dict[Any, Slot] = {}
        self.fixed: dict[Any, str] = {}
        self._seen: dict[Any, set[Any]] = {}

    def fix(self, name: Any, how: str) -> None:
        self.slots.pop(name, None)
        self.fixed[name] = how
        self._volatile.discard(name)

    def how_fixed(self, change: Change, variant: Variant) -> str | None:
        return next(filter(None, map(self.fixed.get, dict(_slots_of(change, variant)))), None) if self.fixed else None

    def take(self, change: Change, variant: Variant, is_own: bool) -> bool:
        """True if what changed is a variable, or becomes one. A warm-up's guards then leave it alone."""
        if change.slot in self.slots:
            return True
        if not self._is_on or (marks := _marks_of(change, is_own, self._roles)) is None:
            return False
        if len(self._seen) > _MOST_REMEMBERED * 64:
            self._seen.clear()
        if len(seen := self._seen.setdefault(change.slot, set())) < _VALUES:
            seen.update(marks)
        is_only_copied = is_own and len(seen) == 1
        if len(seen) < _VALUES and (is_only_copied or change.slot not in self._volatile):
            return False
        slots = dict(_slots_of(change, variant))
        if not slots or not self.fixed.keys().isdisjoint(slots):
            return False
        if not is_own:
            self._volatile.add(change.slot)
        for name, (watch, slot) in slots.items():
            self.slots[name] = slot
            if isinstance(variant, WarmupRecord):
                watch.loose.add(slot.key)
        if isinstance(variant, WarmupRecord) and _is_in_place(change):
            variant.guards.forget(change.watch)
        return True


def _marks_of(change: Change, is_own: bool, roles: Roles) -> tuple[Any, ...] | None:
    """What tells this change's values from others. None if they can have no stand-in."""
    watch, old, new = change.watch, change.old, change.new
    if isinstance(watch, Snapshot):
        return (object(), object()) if is_host_array(watch.subject) and not is_own else None
    if not isinstance(watch, Contents) or isinstance(watch.place, _NOT_VERBATIM):
        return None
    if change.key is WHOLE:
        is_log = is_own and type(watch.place) is Items and type(watch.place.holder) in (list, deque)
        return (object(), object()) if is_log and len(new) >= len(old) else None
    if _is_in_place(change):
        return (object(), object(), object()) if is_own else None
    if is_number(old) and is_number(new):
        return old, new
    if is_own and type(old) is type(new) and type(old) in (list, tuple, dict):
        return _numbers_in(tokens_of(old, roles) or [], tokens_of(new, roles) or [])
    return (object(), object()) if is_host_array(old) and is_host_array(new) else None


def _numbers_in(*containers: list[Any]) -> tuple[Any, ...] | None:
    """Those among the tokens of each, if the rest is alike."""
    old, new = ([token for token in each if not _is_number(token)] for each in containers)
    return tuple(tuple(filter(_is_number, each)) for each in containers) if old == new else None


def _is_in_place(change: Change) -> bool:
    """Whether the whole of a container or an array has changed. An append to a full deque changes all its items."""
    holder = change.watch.place.holder if isinstance(change.watch, Contents) else None
    return change.key is WHOLE or (type(holder) is deque and holder.maxlen is not None)


def _slots_of(change: Change, variant: Variant) -> Iterator[tuple[Any, tuple[Contents, Slot]]]:
    """Where the changed value is kept. A list or an array that changes in place may be kept in several places."""
    watch = change.watch
    if isinstance(watch, Contents) and not _is_in_place(change):
        yield change.slot, (watch, Slot(watch.place, change.key, change.path))
        return
    value = (
        watch.place.holder if isinstance(watch, Contents) else watch.subject if isinstance(watch, Snapshot) else None
    )
    for holder in variant.guards.watches if value is not None else ():
        if isinstance(holder, Contents) and not isinstance(holder.place, _NOT_VERBATIM):
            for key in (key for key, each in holder.expected.items() if each is value):
                if not (isinstance(holder.place, Instance) and key == "__dict__"):
                    found = Change(holder, key, value, value)
                    yield found.slot, (holder, Slot(holder.place, key, found.path))
