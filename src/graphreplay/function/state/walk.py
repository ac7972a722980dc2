"""Finds the state that a call can read, as its code starts to run.

Containers are followed wholly. Every attribute of an object is watched, but its value is followed only
once some code that ran has named it, or has used reflection on that object.
"""

import decimal
import functools
import gc
import operator
import sys
from collections import OrderedDict, defaultdict, deque
from collections.abc import Container, Iterable, Set
from types import CodeType, FunctionType
from typing import Any

from graphreplay.backend import Arrays, Link
from graphreplay.function.state import places, process
from graphreplay.function.state.code import CodeFacts, facts_of
from graphreplay.function.state.found import MAX_WATCHED, Edge, FoundState, Reach, is_leaf
from graphreplay.function.state.special import add_special
from graphreplay.function.state.variables import Globals, is_module
from graphreplay.function.state.watches import Path, Placement
from graphreplay.function.values.constants import MISSING
from graphreplay.function.values.containers import IMMUTABLE_TYPE, own_dict
from graphreplay.reasons import Origin, origin_of_class, origin_of_file, within
from graphreplay.runtime.host.recorder import HostValue

FUNCTION_PARTS = frozenset({"__closure__", "__defaults__", "__kwdefaults__"})
_ANY_GLOBALS = "<globals>"  # stands among the names once the user's code asks a function for its globals
# Python fills the first two in when it first needs them. Through the last, PyTorch's modules find their parts.
_CACHED_ON_CLASSES = frozenset({"__slotnames__", "__annotations__", "_compiled_call_impl"})
_CONTAINERS = ((dict, places.Entries), (list, places.Items), (deque, places.Items), (set, places.Members))

Ran = tuple[CodeType, dict[str, Any]]  # code, and its globals


class Transparent:
    """A wrapper of ours. Inside another graphed function it only calls what it wraps."""

    __slots__ = ()
    __wrapped__: Any


def _has_attributes(ordered: OrderedDict[Any, Any]) -> bool:
    """Modules hold thousands of ordered dicts, and asking for their attributes would create a dict for each."""
    return any(type(first) is dict and first for first in gc.get_referents(ordered)[:1])


class Walk(FoundState):
    def __init__(self, arrays: Arrays, carried: Container[tuple[Any, Any]], trust_extensions: bool) -> None:
        arrays.refresh()
        super().__init__(arrays, carried, trust_extensions)
        self.held: list[Any] = []
        self.ran: dict[tuple[int, int], Ran] = {}
        self.globals = Globals(self)
        self._idle_functions: defaultdict[int, list[Edge]] = defaultdict(list)  # reached but not yet run, by code id
        self._running: set[int] = set()
        self._nested: set[int] = set()
        self._follows_all_closures = False
        for cls in arrays.array_types:
            self.push(cls, "", True)

    def close(self) -> None:
        """Break the cycles that would keep the state alive until the next collection."""
        self.reach.forget_waiting()
        vars(self).clear()

    def add(self, value: Any, path: Path, weak: bool = False) -> None:
        """Start from this value. The watches of a weak root do not keep it alive."""
        self.push(value, path, False, weak)
        self.drain()

    def enter(self, code: CodeType, module: dict[str, Any]) -> None:
        """This code is about to run for the first time."""
        self.ran[id(code), id(module)] = code, module
        if (source := self.arrays.source_of(code)) is not None:
            self._enter_compiled(*source, module)
        facts, origin = facts_of(code), origin_of_file(code.co_filename)
        self._nested.update(id(each) for each in code.co_consts if type(each) is CodeType)
        self._running.add(id(code))
        self.name(facts.names, facts.only_called.union(self.arrays.own_names.get(code, ())))
        if origin is Origin.STANDARD:
            self.globals.add_standard_code(facts, module)
        else:
            self.globals.add_code(facts, module, origin is not Origin.USER)
        if origin is Origin.USER:
            self._enter_users(facts)
        if origin is Origin.USER and code.co_freevars and not self._idle_functions[id(code)]:
            self._find_closures(code)
        self.add_closures([id(code)])

    def _enter_users(self, facts: CodeFacts) -> None:
        if not process.DECIMAL_NAMES.isdisjoint(facts.names):
            process.add_decimal_context(self)
        if not FUNCTION_PARTS.isdisjoint(facts.names):
            self._add_all_closures()
        if not facts.names.isdisjoint({"__globals__", "f_globals"}):
            self.name([_ANY_GLOBALS])
        if "f_locals" in facts.names and not facts.names.isdisjoint({"f_back", "_getframe", "stack"}):
            self.problem("opaque_state", "it may read {} of its callers", "the local variables")

    def _enter_compiled(self, original: CodeType, names: set[str], variables: set[str], module: dict[str, Any]) -> None:
        """The functions that a compiler inlined no longer run, but the state that they read still counts."""
        self.enter(original, module)
        self.globals.add_code(CodeFacts(names=names, globals=variables), module, False)
        self.name(names)
        if not names.isdisjoint({"__code__", *FUNCTION_PARTS}):
            self._add_all_closures()

    def add_closures(self, codes: Iterable[int]) -> None:
        """Follow the defaults and the closures of the functions that were reached, given the ids of their code."""
        for code in codes:
            for edge in self._idle_functions.pop(code, ()):
                self._add_closure(*edge)
        self.drain()

    def _add_all_closures(self) -> None:
        self._follows_all_closures = True
        self.add_closures(list(self._idle_functions))

    def preload(self, ran: list[Ran], reach: Reach) -> None:
        """Find ahead of the call all that an earlier walk found during one."""
        for owner in list(reach.opened):
            self.reach.open(owner)
        if reach.all_open:
            self.reach.open_all()
        self.name(reach.names, reach.names - reach.values)
        for code, module in ran:
            self.enter(code, module)

    def name(self, names: Iterable[str], only_called: Set[str] = frozenset()) -> None:
        if new := self.reach.add_names(names, only_called):
            self.globals.add_names(new)
        self.drain()

    def open(self, value: Any) -> None:
        """Code is about to reach this object's attributes by computed names."""
        for owner in (value, *type(value).__mro__, *(value.__mro__ if issubclass(type(value), type) else ())):
            if id(owner) in self.reached and id(owner) not in self.reach.opened:
                self.reach.open(id(owner))
        self.drain()

    def open_all(self) -> None:
        self.reach.open_all()
        self.drain()
        self._refuse_any_variable()

    def add_imported(self, name: object) -> None:
        """The user's code is about to look up this module. Anything but a string stands for an unknown name."""
        self.globals.add_imported(name)
        self.drain()
        self._refuse_any_variable()

    def _refuse_any_variable(self) -> None:
        if self.reach.all_open and self.globals.candidates and self.is_first("any variable"):
            self.problem("opaque_state", "it computes the names of both a module in {} and a variable", "sys.modules")

    @property
    def codes(self) -> list[CodeType]:
        return [code for code, _ in self.ran.values()]

    def expects(self, code: CodeType) -> bool:
        """Whether this is the code of a function that was reached, or made by code that ran."""
        return id(code) in self._nested or id(code) in self._running or bool(self._idle_functions.get(id(code)))

    def drain(self) -> None:
        while self._queue:
            value, path, inside = self._queue.popleft()
            if self.overflowed:
                self._queue.clear()
            elif id(value) not in self.reached:
                try:
                    self._reach(value, path, inside)
                except Exception as error:
                    kind = type(error).__name__
                    self.problem("opaque_state", f"it uses {{}}, which raises {kind} when a guard reads it", path)

    def _reach(self, value: Any, path: Path, inside: bool) -> None:
        if not (is_leaf(type(value)) or issubclass(type(value), HostValue)):
            self.reached[id(value)] = value
            if id(value) not in self._weak:
                self.held.append(value)
            if self._fits(1, path):
                self._visit(value, type(value), path, inside)

    def _visit(self, value: Any, cls: type, path: Path, inside: bool) -> None:
        if issubclass(cls, self.arrays.constant_types):
            return
        if cls is FunctionType:
            self._add_function(value, path, inside)
        elif issubclass(cls, type):
            if not inside:
                self.modules[str(value.__module__)] = None
                if value is operator.attrgetter or value is operator.methodcaller:
                    self.reach.open_all()
                elif value is decimal.Decimal:
                    process.add_decimal_context(self)
            self._add_class(value)
        elif is_module(value):
            self.globals.add_module(value, inside)
        elif issubclass(cls, self.arrays.array_types):
            self._add_array(value, path, inside)
        elif issubclass(cls, Transparent):
            self.push(value.__wrapped__, path, inside)
        elif value is sys.modules:
            if not inside:
                self.globals.add_imported(None)
        elif cls in (list, tuple) or (cls is OrderedDict and not _has_attributes(value)):
            self._add_items(value, cls, path, inside)
        elif not add_special(self, value, path, inside):
            self._add_items(value, cls, path, inside)
            self.add_instance(value, path, inside)

    def _add_items(self, value: Any, cls: type, path: Path, inside: bool) -> None:
        if issubclass(cls, tuple) and self._fits(tuple.__len__(value), path):
            self._queue.extend((item, (path, "{}[{}]", i), inside) for i, item in enumerate(tuple.__iter__(value)))
        for base, kind in _CONTAINERS:
            if issubclass(cls, base) and self._fits(base.__len__(value), path):
                if cls is dict and inside and "__builtins__" in value:
                    return  # a module's globals, seen from a library's introspection
                if kind is places.Items and not self._nested_items_fit(value, base, path):
                    return
                watch = self.add_place(kind(value), path, inside)
                if kind is not places.Items:
                    self._queue.extend((key, path, inside) for key in watch.expected)
        if issubclass(cls, defaultdict):
            self.push(value.default_factory, path, inside)
            factory = places.Fields(value, ["default_factory"])
            self.reach.when_called("default_factory", functools.partial(self.add_place, factory, path, inside))

    def _nested_items_fit(self, value: Any, base: Any, path: Path) -> bool:
        """Give up on a huge list of lists before watching most of it."""
        inner = {id(each): len(each) for each in base.__iter__(value) if type(each) in (list, tuple, dict)}
        count = sum(size for identity, size in inner.items() if identity not in self.reached)
        return self._size + count <= MAX_WATCHED or self._fits(count, path)

    def _add_array(self, array: Any, path: Path, inside: bool) -> None:
        self.reached_arrays.append(array)
        self.watches.append(Placement(path, array, self.arrays))
        if (attributes := own_dict(array)) is not None:
            self.add_attributes(array, attributes, path, inside)
        self.push(type(array), path, inside)
        for link in self.arrays.linked(array):
            for trigger in link.triggers:
                self.reach.when_named(trigger, functools.partial(self._add_linked, array, link, path))

    def _add_linked(self, array: Any, link: Link, path: Path) -> None:
        place = places.Linked(array, link)
        slot = place.identity, link.name
        if slot not in self.carried and self.is_first(slot):
            self.add_place(place, path, False).refusal_kind = "" if link.writable else "changing_state"

    def _add_class(self, cls: type) -> None:
        if cls.__flags__ & IMMUTABLE_TYPE or cls in self.arrays.bookkeeping_classes:
            return
        origin = origin_of_class(cls)
        generated = cls.__module__ in ("types", "abc")  # where make_dataclass and type() leave their classes
        watched = origin in (Origin.USER, Origin.LIBRARY) or generated
        if watched and not within(str(cls.__module__), self.arrays.framework_modules):
            watch = self.add_place(places.ClassAttributes(cls), cls.__name__, origin is Origin.LIBRARY, id(cls))
            watch.exempt = _CACHED_ON_CLASSES
            if (fields := watch.expected.get("__match_args__", MISSING)) is not MISSING:
                self.reach.when_named("__match_args__", functools.partial(self.reach.add_names, fields))
        self._queue.extend((base, "", True) for base in (*cls.__bases__, type(cls)))

    def _add_function(self, function: FunctionType, path: Path, inside: bool) -> None:
        if self._follows_all_closures or id(function.__code__) in self._running:
            self._add_closure(function, path, inside)
        else:
            self._idle_functions[id(function.__code__)].append((function, path, inside))
        is_users = origin_of_file(function.__code__.co_filename) is Origin.USER
        if is_users:
            self.reach.when_named(_ANY_GLOBALS, functools.partial(self.globals.add_namespace, function.__globals__))
        if function.__dict__ or is_users:
            self.add_attributes(function, function.__dict__, function.__name__, inside)

    def _add_closure(self, function: FunctionType, path: Path, inside: bool) -> None:
        code = function.__code__
        inside = inside and origin_of_file(code.co_filename) is not Origin.USER
        fields = ("__code__", "__defaults__", "__kwdefaults__")
        self.add_place(places.Fields(function, fields), function.__name__, inside)
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            if id(cell) not in self.reached:
                self.reached[id(cell)] = cell
                self.add_place(places.Cell(cell, name), "", inside)

    def _find_closures(self, code: CodeType) -> None:
        """A closure that was called from C, such as a custom op's. Searching the heap is slow, so it comes last."""
        if id(code) not in self._nested and code.co_freevars != ("__class__",):
            self._queue.extend((each, "", False) for each in gc.get_referrers(code) if type(each) is FunctionType)
