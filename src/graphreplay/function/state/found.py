"""The state that a walk has found so far, and which of its attributes the code that has run can read."""

import decimal
import functools
from collections import defaultdict, deque
from collections.abc import Callable, Container, Iterable, Set
from typing import Any

from graphreplay.backend import Arrays
from graphreplay.function.state import places
from graphreplay.function.state.watches import Contents, MissingEntries, Path, Snapshot, Watch, spell
from graphreplay.function.values.constants import is_constant_type
from graphreplay.function.values.containers import IMMUTABLE_TYPE, own_dict
from graphreplay.reasons import Origin, origin_of_module

Action = Callable[[], object]

MAX_WATCHED = 1_000_000
_NEVER_FOLLOWED = {
    *("__dict__", "__annotations__", "__builtins__", "__dataclass_fields__", "__dataclass_params__"),
    *("_abc_impl", "__orig_bases__", "__parameters__", "__type_params__"),
}
# A value, its path, and `inside`: whether the path starts inside a library, whose own objects are trusted more.
Edge = tuple[Any, Path, bool]


class Reach:
    """The names and objects that code can read. It only grows, and runs the actions that were waiting for that."""

    def __init__(self) -> None:
        self.names: set[str] = set()
        # The names that are more than a method being called: `x.size(0)` reads nobody's counter `size`.
        self.values: set[str] = set()
        self.opened: set[int] = set()  # objects, by id, that code reflects on
        self.all_open = False
        self._by_name: defaultdict[str, list[Action]] = defaultdict(list)
        self._by_value: defaultdict[str, list[Action]] = defaultdict(list)
        self._by_owner: defaultdict[int, list[Action]] = defaultdict(list)

    def covers(self, owner: int, name: Any, value: Any) -> bool:
        if self.all_open or owner in self.opened or not isinstance(name, str) or name in self.values:
            return True
        # Python calls special methods without anyone naming them.
        return (name in self.names or name.startswith("__")) and _can_be_called(value)

    def when_covered(self, owner: int, name: Any, value: Any, action: Action) -> None:
        """Run the action now or later, perhaps more than once."""
        if self.covers(owner, name, value):
            action()
        else:
            (self._by_name if _can_be_called(value) else self._by_value)[name].append(action)
            self._by_owner[owner].append(action)

    def when_called(self, name: str, action: Action) -> None:
        """Run the action once code has this name, for a method or for a value."""
        if name in self.names:
            action()
        else:
            self._by_name[name].append(action)

    def when_named(self, name: str, action: Action) -> None:
        if name in self.values:
            action()
        else:
            self._by_value[name].append(action)

    def add_names(self, names: Iterable[str], only_called: Set[str] = frozenset()) -> set[str]:
        """Returns those that are new."""
        names = set(names)
        new, new_values = names - self.names, names - only_called - self.values
        self.names |= new
        self.values |= new_values
        for waiting, found in ((self._by_name, new), (self._by_value, new_values)):
            for name in found.intersection(waiting):
                for action in waiting.pop(name, ()):
                    action()
        return new

    def open(self, owner: int) -> None:
        self.opened.add(owner)
        for action in self._by_owner.pop(owner, ()):
            action()

    def open_all(self) -> None:
        self.all_open = True
        for owner in list(self._by_owner):
            self.open(owner)

    def forget_waiting(self) -> None:
        for waiting in (self._by_name, self._by_value, self._by_owner):
            waiting.clear()


def _can_be_called(value: Any) -> bool:
    return callable(value) or any("__get__" in vars(base) for base in type(value).__mro__)


def is_leaf(cls: type) -> bool:
    """The members of a user's enum are constants that can have state, and decimals read their context."""
    if cls is decimal.Decimal:
        return False
    return is_constant_type(cls) and not (cls.__dictoffset__ and origin_of_module(cls.__module__) is Origin.USER)


class FoundState:
    def __init__(self, arrays: Arrays, carried: Container[tuple[Any, Any]], trust_extensions: bool) -> None:
        self.arrays, self.carried, self.trust_extensions = arrays, carried, trust_extensions
        self.watches: list[Watch] = []
        self.unguarded: list[Snapshot] = []  # the call must not change these, but others may
        self.problems: list[tuple[str, str, Path]] = []
        self.reached: dict[int, Any] = {}
        self.reached_arrays: list[Any] = []
        self.seen: set[int] = set()  # values that a watch holds, whether or not they were followed
        self.reach = Reach()
        self.modules: dict[str, None] = {}  # whose code, functions or objects it reaches, in the order met
        self.launches_kernels = False
        self.overflowed = False
        self._size = 0
        self._queue: deque[Edge] = deque()  # values that are yet to be followed
        self._weak: set[int] = set()
        self._owners: dict[Watch, int] = {}
        self._dicts: dict[int, Contents] = {}
        self._met: set[Any] = set()
        self._missing_entries: dict[int, MissingEntries] = {}

    def name(self, names: Iterable[str]) -> None:
        """Code can use these names, so whatever has one is followed."""
        raise NotImplementedError

    def push(self, value: Any, path: Path, inside: bool, weak: bool = False) -> None:
        if weak:
            self._weak.add(id(value))
        self._queue.append((value, path, inside))

    def problem(self, kind: str, message: str, path: Path) -> None:
        self.problems.append((kind, message.replace("{}", spell(path)), path))

    def is_first(self, identity: Any) -> bool:
        """True the first time that this walk is asked about it."""
        is_new = identity not in self._met
        self._met.add(identity)
        return is_new

    def expect(self, registry: dict[str, Any], key: str, path: str) -> None:
        """The call may add this entry, and go on to read state in it."""
        if id(registry) not in self._missing_entries:
            self._missing_entries[id(registry)] = MissingEntries(path, registry)
            self.watches.append(self._missing_entries[id(registry)])
        self._missing_entries[id(registry)].add(key)

    def add_unwatched(self, arrays: list[Any]) -> None:
        """Arrays that need no guard, because no other code can reach them."""
        self.reached.update((id(array), array) for array in arrays)
        self.reached_arrays += arrays

    def add_place(self, place: places.Place, path: Path, inside: bool, owner: int | None = None) -> Contents:
        """With an `owner`, the keys are that object's attributes."""
        watch = Contents(path, place)
        self.watches.append(watch)
        if owner is not None:
            self._owners[watch] = owner
        for key, value in watch.expected.items():
            if self.carried and (place.identity, key) in self.carried:
                watch.loose.add(key)
            elif not is_leaf(type(value)):
                self.seen.add(id(value))
                edge = value, (path, place.label, key), inside
                if owner is None:
                    self._queue.append(edge)
                elif key not in _NEVER_FOLLOWED and key not in self.arrays.implied_attributes:
                    self.reach.when_covered(owner, key, value, functools.partial(self._queue.append, edge))
        return watch

    def add_instance(self, value: Any, path: Path, inside: bool) -> None:
        cls, attributes = type(value), own_dict(value)
        if not cls.__flags__ & IMMUTABLE_TYPE:
            weak = id(value) in self._weak
            self.add_place(places.Instance(value, weak, attributes is not None), path, inside, owner=id(value))
        if attributes is not None:
            self.add_attributes(value, attributes, path, inside)

    def add_attributes(self, value: Any, attributes: dict[str, Any], path: Path, inside: bool) -> None:
        if id(attributes) in self._dicts:
            # Two objects share this dict and its watch, so reflection on either must open it.
            self.reach.when_covered(
                id(value), "", None, lambda: self.reach.open(self._owners[self._dicts[id(attributes)]])
            )
        elif self._fits(len(attributes), path):
            self._dicts[id(attributes)] = self.add_place(places.Attributes(attributes), path, inside, owner=id(value))

    def _fits(self, count: int, path: Path) -> bool:
        self._size += count
        if self._size > MAX_WATCHED and not self.overflowed:
            self.overflowed = True
            self.problem("limit", f"it can reach over {MAX_WATCHED:,} objects, {{}} among them", path)
        return not self.overflowed

    def older_objects(self) -> set[int]:
        """The ids of the objects that are known to have been there before the call."""
        return self.seen | self.reached.keys()

    def is_read(self, watch: Watch, key: Any) -> bool:
        """False only for an attribute that no code that ran has any way to reach."""
        owner = self._owners.get(watch)
        if owner is None or not isinstance(watch, Contents):
            return True
        return self.reach.covers(owner, key, watch.expected.get(key, len))

    def unread(self, watch: Contents) -> set[Any]:
        return {key for key in watch.expected if not self.is_read(watch, key)} if watch in self._owners else set()
