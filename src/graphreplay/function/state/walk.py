"""Finds the state that a call can read, as its code starts to run.

Containers are followed wholly. Every attribute of an object is watched, but its value is followed only
once some code that ran has named it, or has used reflection on that object.
"""

import builtins
import contextvars
import functools
import gc
import importlib.util
import inspect
import io
import logging
import operator
import re
import struct
import sys
import threading
import types
import weakref
from collections import OrderedDict, defaultdict, deque, namedtuple
from collections.abc import Callable, Container, Iterable
from types import CodeType, FunctionType, ModuleType
from typing import Any

from graphreplay.backend import Arrays
from graphreplay.function.shapes import MISSING, is_constant_type, own_dict, shape_of
from graphreplay.function.state import host, places
from graphreplay.function.state.code import REFLECTION, CodeFacts, facts_of
from graphreplay.function.state.impure import impurity
from graphreplay.function.state.watches import Contents, Memo, Path, Placement, Snapshot, Variables, Watch, spell
from graphreplay.function.state.words import IMMUTABLE_TYPE
from graphreplay.reasons import Origin, origin_of_file, origin_of_module

MAX_WATCHED = 1_000_000

_LRU_CACHE: Any = type(functools.cache(len))
# Extension types that only lead to other objects, for good.
_LINKS: tuple[type, ...] = (
    *(functools.partial, property, staticmethod, classmethod, slice, super, frozenset, types.MappingProxyType),
    *(types.MethodType, types.MethodWrapperType, type({}.keys()), type({}.values()), type({}.items())),
    *(operator.itemgetter, operator.attrgetter, operator.methodcaller),
)
_STATELESS = (
    *(re.Pattern, struct.Struct, type(threading.Lock()), type(threading.RLock()), CodeType, BaseException),
    *(types.GetSetDescriptorType, types.MemberDescriptorType, types.UnionType, types.NotImplementedType),
    *(str, bytes, int, contextvars.Token, type(vars(namedtuple("Sample", "field"))["field"])),
)
_NEVER_FOLLOWED = {"__dict__", "__annotations__", "__builtins__", "__dataclass_fields__", "__dataclass_params__"}
# Python fills these in when it first needs them.
_CACHED_ON_CLASSES = frozenset({"__slotnames__", "__annotations__"})
_LAUNCHERS = ("cupy", "cupy_backends", "numba.cuda", "cuda", "ctypes", "_ctypes", "warp", "pycuda")

Edge = tuple[Any, Path, bool]  # a value, the way to it, and whether that way starts inside a library


class Transparent:
    """A wrapper of ours. Inside another graphed function it only calls what it wraps."""

    __slots__ = ()
    __wrapped__: Any


class Walk:
    def __init__(self, arrays: Arrays, carried: Container[tuple[Any, Any]], trust_extensions: bool) -> None:
        self.arrays, self._carried, self.trust_extensions = arrays, carried, trust_extensions
        self.watches: list[Watch] = []
        self.generators: list[Snapshot] = []  # compared after the call, but never guarded
        self.problems: list[tuple[str, str, Path]] = []
        self.reached: dict[int, Any] = {}
        self.reached_arrays: list[Any] = []
        self.glimpsed: set[int] = set()  # values that a watch holds but the walk has not followed
        self.held: list[Any] = []
        self.ran: dict[tuple[int, int], tuple[CodeType, dict[str, Any]]] = {}
        self.names: set[str] = set()
        self.opened: set[int] = set()
        self.all_open = False
        self.launches_kernels = False
        self.overflowed = False
        self._inlines = False
        self._size = 0
        self._queue: deque[Edge] = deque()
        self._weak: set[int] = set()
        self._owners: dict[Watch, int] = {}
        self._by_name: defaultdict[str, list[Callable[[], object]]] = defaultdict(list)
        self._by_owner: defaultdict[int, list[Edge]] = defaultdict(list)
        self._functions: defaultdict[int, list[Edge]] = defaultdict(list)
        self._running: set[int] = set()
        self._nested: set[int] = set()
        self._variables: dict[int, Variables] = {}
        self._modules: list[tuple[ModuleType, bool]] = []
        self._dicts: dict[int, Contents] = {}

    def add(self, value: Any, path: Path, weak: bool = False) -> None:
        """Start from this value. The watches of a weak root do not keep it alive."""
        if weak:
            self._weak.add(id(value))
        self._queue.append((value, path, False))
        self._drain()

    def enter(self, code: CodeType, module: dict[str, Any]) -> None:
        """This code is about to run for the first time."""
        self.ran[id(code), id(module)] = code, module
        if (source := self.arrays.source_of(code)) is not None:
            self._enter_compiled(*source, module)
        facts, origin = facts_of(code), origin_of_file(code.co_filename)
        self._nested.update(id(each) for each in code.co_consts if type(each) is CodeType)
        self._running.add(id(code))
        self.name(facts.names)
        if origin is not Origin.STANDARD:
            self._add_globals(facts, module, origin is not Origin.USER)
        if origin is Origin.USER and facts.unknown_subjects:
            self.open_all()
        if origin is Origin.USER and code.co_freevars and not self._functions[id(code)]:
            self._find_closures(code)
        for edge in self._functions.pop(id(code), ()):
            self._add_closure(*edge)
        self._drain()

    def _enter_compiled(self, original: CodeType, names: set[str], module: dict[str, Any]) -> None:
        """The functions that a compiler inlined no longer run, but the state that they read still counts."""
        self.enter(original, module)
        self._add_globals(CodeFacts(names=names, globals=names & module.keys()), module, False)
        self.name(names)
        if not names.isdisjoint({"__closure__", "__defaults__", "__kwdefaults__", "__code__"}):
            self._inlines = True
            for code in list(self._functions):
                for edge in self._functions.pop(code):
                    self._add_closure(*edge)

    def foresee(
        self, ran: list[tuple[CodeType, dict[str, Any]]], names: set[str], opened: set[int], all_open: bool
    ) -> None:
        """Find ahead of the call all that an earlier walk found during one."""
        self.name(names)
        for owner in opened:
            self.open_id(owner)
        if all_open:
            self.open_all()
        for code, module in ran:
            self.enter(code, module)

    @property
    def codes(self) -> list[CodeType]:
        return [code for code, _ in self.ran.values()]

    def name(self, names: Iterable[str]) -> None:
        new = set(names) - self.names
        self.names |= new
        for name in new.intersection(self._by_name):
            for follow in self._by_name.pop(name):
                follow()
        for module, inside in self._modules:
            self._add_module_names(module, new, inside)
        self._drain()

    def open(self, value: Any) -> None:
        """Code is about to reach this object's attributes by computed names."""
        for owner in (value, *type(value).__mro__, *(value.__mro__ if issubclass(type(value), type) else ())):
            if id(owner) in self.reached and id(owner) not in self.opened:
                self.open_id(id(owner))
        self._drain()

    def open_id(self, owner: int) -> None:
        self.opened.add(owner)
        self._queue.extend(self._by_owner.pop(owner, ()))
        if type(self.reached.get(owner)) is ModuleType:
            self._open_module(self.reached[owner])

    def open_all(self) -> None:
        if not self.all_open:
            self.all_open = True
            for owner in [*self._by_owner, *(id(module) for module, _ in self._modules)]:
                self.open_id(owner)
            self._drain()

    def is_read(self, watch: Watch, key: Any) -> bool:
        """False only for an attribute that no code that ran has any way to reach."""
        owner = self._owners.get(watch)
        return owner is None or self._follows(owner, key)

    def unread(self, watch: Contents) -> set[Any]:
        owner = self._owners.get(watch)
        return set() if owner is None else {key for key in watch.expected if not self._follows(owner, key)}

    def _follows(self, owner: int, name: Any) -> bool:
        implicit = not isinstance(name, str) or name.startswith("__")
        return implicit or self.all_open or name in self.names or owner in self.opened

    def _drain(self) -> None:
        while self._queue:
            value, path, inside = self._queue.popleft()
            cls = type(value)
            if id(value) in self.reached or is_constant_type(cls) or self.overflowed:
                continue
            self.reached[id(value)] = value
            if id(value) not in self._weak:
                self.held.append(value)
            if self._fits(1, path):
                self._visit(value, cls, path, inside)

    def _fits(self, count: int, path: Path) -> bool:
        self._size += count
        if self._size > MAX_WATCHED and not self.overflowed:
            self.overflowed = True
            self.problems.append(
                ("limit", f"it can reach over {MAX_WATCHED:,} objects, {spell(path)} among them", path)
            )
        return not self.overflowed

    def _visit(self, value: Any, cls: type, path: Path, inside: bool) -> None:
        if issubclass(cls, self.arrays.constant_types):
            return
        if cls is FunctionType:
            self._add_function(value, path, inside)
        elif issubclass(cls, type):
            self._add_class(value)
        elif issubclass(cls, ModuleType):
            self._add_module(value, inside)
        elif issubclass(cls, self.arrays.array_types):
            self._add_array(value, path, inside)
        elif issubclass(cls, Transparent):
            self._queue.append((value.__wrapped__, path, inside))
        elif cls is types.BuiltinFunctionType:
            self._add_builtin(value, path, inside)
        elif not self._add_special(value, cls, path, inside):
            self._add_items(value, cls, path, inside)
            self._add_instance(value, cls, path, inside)

    def _add_special(self, value: Any, cls: type, path: Path, inside: bool) -> bool:
        """Deal with an object that is more than its items and attributes. True if that is all there is to do."""
        module = str(cls.__module__)
        if _within(module, _LAUNCHERS) and callable(value):
            self.launches_kernels = True
        elif hasattr(cls, "__cuda_array_interface__"):
            self._problem("foreign_code", "it uses {}, an array of a framework that is not supported", path)
        elif issubclass(cls, self.arrays.state_types):
            return False
        elif _within(module, self.arrays.machinery) or origin_of_module(module) is Origin.OURS:
            self._queue.append(((own_dict(value) or {}).get("__wrapped__"), path, inside))
        elif value is sys.modules or value is sys.stdout or value is sys.stderr or value is sys.stdin:
            pass
        elif issubclass(cls, logging.Logger):
            # Setting any level clears this cache, and a logger that then writes is seen to do so.
            cache = vars(value).get("_cache", {})
            self.watches.append(Memo((path, "{}.{}", "level"), cache, cache))
        elif issubclass(cls, _LRU_CACHE):
            self._add_lru_cache(value, path, inside)
        elif cls is contextvars.ContextVar:
            self._add_place(places.ContextValue(value), path, inside)
        elif issubclass(cls, threading.local):
            self._add_place(places.ThreadAttributes(value), path, inside, owner=id(value))
            self._queue.append((cls, path, inside))
        elif issubclass(cls, (weakref.ref, *weakref.ProxyTypes)):
            self._add_weak_reference(value, cls, path, inside)
        elif (generator := host.generator_watch(value, path)) is not None:
            self.generators.append(generator)
        else:
            return shape_of(cls) is None and self._add_extension(value, cls, path, inside)
        return True

    def _add_extension(self, value: Any, cls: type, path: Path, inside: bool) -> bool:
        if issubclass(cls, _STATELESS) or self.arrays.understands(value):
            return False
        if issubclass(cls, _LINKS):
            self._add_links(value, path, inside)
        elif issubclass(cls, io.IOBase):
            if not (inside or value.closed) and value.readable() and "next" in self.names:
                self._problem("io", "it can read from the file {}", path)
            return True
        elif (size := host.buffer_size(value)) is not None:
            if size <= host.MAX_BUFFER_BYTES:
                self.watches.append(host.buffer_watch(value, path))
            elif not self.trust_extensions:
                self._problem("host_array", f"it uses the host array {{}}, whose {size:,} bytes are not guarded", path)
            return True
        elif type(inspect.getattr_static(cls, "__next__", None)) is types.WrapperDescriptorType:
            self._problem("iterator", "it uses the iterator {}, which a replay would not advance", path)
        elif not (inside or callable(value) or self.trust_extensions or _is_python_class(cls)):
            self._problem("opaque_state", f"it uses {{}}, a {cls.__name__} whose state no guard can see", path)
        elif callable(value) and not _is_python_class(cls):
            # A Cython method.
            self._queue.append((getattr(value, "__self__", None), path, inside))
        return False

    def _problem(self, kind: str, message: str, path: Path) -> None:
        self.problems.append((kind, message.replace("{}", spell(path)), path))

    def _add_links(self, value: Any, path: Path, inside: bool) -> None:
        if isinstance(value, operator.attrgetter | operator.methodcaller):
            self.name(re.findall(r"\w+", repr(value)))
        # A C function called from C is invisible to the observer.
        function = value.func if type(value) is functools.partial else None
        if type(function) is types.BuiltinFunctionType and (found := impurity(function)):
            self.problems.append((*found, path))
        self._queue.extend((each, path, inside) for each in gc.get_referents(value))

    def _add_builtin(self, value: Any, path: Path, inside: bool) -> None:
        owner = value.__self__
        if owner is builtins and value.__name__ in REFLECTION and not inside:
            self.open_all()
        elif not issubclass(type(owner), ModuleType) and type(owner).__name__ != "PyCapsule":
            self._queue.append((owner, path, inside or "pybind11" in type(owner).__name__))

    def _add_weak_reference(self, value: Any, cls: type, path: Path, inside: bool) -> None:
        try:
            target = value() if issubclass(cls, weakref.ref) else value.__repr__.__self__
        except ReferenceError:
            return
        self._weak.add(id(target))
        self._queue.append((target, path, inside))

    def _add_lru_cache(self, value: Any, path: Path, inside: bool) -> None:
        attributes = vars(value)
        if origin_of_module(attributes.get("__module__")) is Origin.STANDARD:
            return
        referents = gc.get_referents(value)
        for cache in [each for each in referents if type(each) is dict and each is not attributes][-1:]:
            self.watches.append(Memo(path, cache, value))
            referents = [each for each in referents if each is not cache and each is not attributes]
            referents.extend(each for each in cache.values() if "_lru_list_elem" not in type(each).__name__)
        followed = (FunctionType, tuple, *self.arrays.array_types) if inside else object
        self._queue.extend((each, (path, "{}{}", "(...)"), inside) for each in referents if isinstance(each, followed))

    def _add_items(self, value: Any, cls: type, path: Path, inside: bool) -> None:
        if issubclass(cls, tuple):
            if self._fits(tuple.__len__(value), path):
                self._queue.extend((item, (path, "{}[{}]", i), inside) for i, item in enumerate(tuple.__iter__(value)))
            return
        for base, kind in ((dict, places.Entries), (list, places.Items), (deque, places.Items), (set, places.Members)):
            if issubclass(cls, base) and self._fits(base.__len__(value), path):
                if base is dict and type(value.get("__builtins__")) in (dict, ModuleType) and inside:
                    return  # a module's globals, seen from a library's introspection
                watch = self._add_place(kind(value), path, inside)
                if kind is not places.Items:
                    self._queue.extend((key, path, inside) for key in watch.expected)
        if issubclass(cls, defaultdict):
            self._queue.append((value.default_factory, path, inside))

    def _add_instance(self, value: Any, cls: type, path: Path, inside: bool) -> None:
        # Modules hold thousands of these, and asking for their dicts would create them.
        attributes = None if cls is OrderedDict else own_dict(value)
        if not cls.__flags__ & IMMUTABLE_TYPE:
            weak = id(value) in self._weak
            self._add_place(places.Instance(value, weak, attributes is not None), path, inside, owner=id(value))
        if attributes is not None:
            self._add_attributes(value, attributes, path, inside)

    def _add_attributes(self, value: Any, attributes: dict[str, Any], path: Path, inside: bool) -> None:
        if id(attributes) in self._dicts:
            # Shared with another object, so that one's watch must not be taken for unread.
            self.open_id(self._owners.get(self._dicts[id(attributes)], id(value)))
        elif self._fits(len(attributes), path):
            place = places.Attributes(attributes)
            self._dicts[id(attributes)] = self._add_place(place, path, inside, owner=id(value))

    def _add_place(self, place: places.Place, path: Path, inside: bool, owner: int | None = None) -> Contents:
        watch = Contents(path, place)
        self.watches.append(watch)
        if owner is not None:
            self._owners[watch] = owner
        for key, value in watch.expected.items():
            if (place.identity, key) in self._carried:
                watch.loose.add(key)
            elif not is_constant_type(type(value)):
                self._add_edge(key, (value, (path, place.label, key), inside), owner)
        return watch

    def _add_edge(self, key: Any, edge: Edge, owner: int | None) -> None:
        self.glimpsed.add(id(edge[0]))
        if owner is not None and (key in _NEVER_FOLLOWED or key in self.arrays.implied_attributes):
            return
        if owner is None or self._follows(owner, key):
            self._queue.append(edge)
        else:
            self._by_name[key].append(functools.partial(self._queue.append, edge))
            self._by_owner[owner].append(edge)

    def _add_array(self, array: Any, path: Path, inside: bool) -> None:
        self.reached_arrays.append(array)
        self.watches.append(Placement(path, array, self.arrays))
        self._add_attributes(array, vars(array), path, inside)
        self._queue.append((type(array), path, inside))
        for name in self.arrays.linked(array):
            follow = functools.partial(self._add_place, places.Fields(array, [name]), path, inside)
            if name in self.names:
                follow()
            else:
                self._by_name[name].append(follow)

    def _add_class(self, cls: type) -> None:
        if cls.__flags__ & IMMUTABLE_TYPE:
            return
        origin = origin_of_module(cls.__module__)
        generated = cls.__module__ in ("types", "abc")  # where make_dataclass and type() leave their classes
        watched = origin in (Origin.USER, Origin.LIBRARY) or generated
        if watched and not _within(str(cls.__module__), self.arrays.machinery):
            watch = self._add_place(places.ClassAttributes(cls), cls.__name__, origin is Origin.LIBRARY, id(cls))
            watch.forgiven = _CACHED_ON_CLASSES
        self._queue.extend((base, "", True) for base in (*cls.__bases__, type(cls)))

    def _add_function(self, function: FunctionType, path: Path, inside: bool) -> None:
        if self._inlines or id(function.__code__) in self._running:
            self._add_closure(function, path, inside)
        else:
            self._functions[id(function.__code__)].append((function, path, inside))
        if function.__dict__ or origin_of_file(function.__code__.co_filename) is Origin.USER:
            self._add_attributes(function, function.__dict__, function.__name__, inside)

    def _add_closure(self, function: FunctionType, path: Path, inside: bool) -> None:
        code = function.__code__
        origin = origin_of_file(code.co_filename)
        inside = inside and origin is not Origin.USER
        fields = ("__code__", "__defaults__", "__kwdefaults__")
        self._add_place(places.Fields(function, fields), function.__name__, inside)
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            if id(cell) not in self.reached:
                self.reached[id(cell)] = cell
                self._add_place(places.Cell(cell, name), "", inside)

    def _find_closures(self, code: CodeType) -> None:
        """A closure that was called from C, such as a custom op's. Searching the heap is slow, so it comes last."""
        if id(code) not in self._nested and code.co_freevars != ("__class__",):
            self._queue.extend((each, "", False) for each in gc.get_referrers(code) if type(each) is FunctionType)

    def _add_globals(self, facts: CodeFacts, module: dict[str, Any], inside: bool) -> None:
        everything = not inside and not facts.globals.isdisjoint({"globals", "eval", "exec"})
        names = facts.globals | ({name for name in module if not name.startswith("__")} if everything else set())
        modules = [each for name in names if _is_module(each := self._add_variable(module, name, "", inside))]
        if not inside:
            for name in names - module.keys():
                self._add_variable(vars(builtins), name, "", True)
        for name in facts.imports:
            modules.extend(_imported(name, module))
        if not inside and "modules" in facts.names:
            modules.extend(sys.modules[name] for name in facts.names if name in sys.modules)
        self._follow_modules(modules, facts.names, inside)

    def _follow_modules(self, modules: list[ModuleType], names: set[str], inside: bool) -> None:
        """A library is followed only by the names in the code that mentions it: in all of them, too many match."""
        done: set[int] = set()
        while modules:
            module = modules.pop()
            if id(module) not in done:
                done.add(id(module))
                if origin_of_module(module.__name__) is Origin.USER:
                    self._queue.append((module, "", False))
                modules.extend(self._add_module_names(module, names, inside))

    def _add_module(self, module: ModuleType, inside: bool) -> None:
        self._modules.append((module, inside))
        self._add_module_names(module, self.names, inside)
        if self.all_open or id(module) in self.opened:
            self._open_module(module)

    def _open_module(self, module: ModuleType) -> None:
        if origin_of_module(module.__name__) is Origin.USER:
            self._add_module_names(module, {name for name in vars(module) if not name.startswith("__")}, False)

    def _add_module_names(self, module: ModuleType, names: set[str], inside: bool) -> list[ModuleType]:
        """Returns the modules that these names lead to."""
        variables, origin = vars(module), origin_of_module(module.__name__)
        self.launches_kernels |= not inside and module.__name__.startswith("cuda.")
        if origin is Origin.OURS or _within(module.__name__, self.arrays.machinery):
            return []
        # A user's module may yet gain a variable that the code asks for.
        wanted = names if origin is Origin.USER else names & variables.keys()
        found = [
            self._add_variable(variables, name, module.__name__, origin is not Origin.USER)
            for name in wanted
            if not name.startswith("__")
        ]
        return [each for each in found if _is_module(each)]

    def _add_variable(self, variables: dict[str, Any], name: str, path: str, inside: bool) -> Any:
        watch = self._variables.get(id(variables))
        if watch is None:
            watch = self._variables[id(variables)] = Variables(path, places.Names(variables))
            self.watches.append(watch)
        if name in watch.place.names:
            return watch.expected.get(name)
        value = watch.add(name)
        if (watch.identity, name) in self._carried:
            watch.loose.add(name)
        elif value is not MISSING and not _is_module(value):
            self._queue.append((value, (path, "{}.{}", name), inside))
        return value


def _within(module: str, packages: tuple[str, ...]) -> bool:
    return module.startswith(packages) and any(module == each or module.startswith(each + ".") for each in packages)


def _is_module(value: object) -> bool:
    return issubclass(type(value), ModuleType)


def _is_python_class(cls: type) -> bool:
    """Whether only `__del__` keeps it from having a shape."""
    native = (vars(base).get("__new__") for base in cls.__mro__ if base not in (object, dict, list, tuple, set))
    return not cls.__flags__ & IMMUTABLE_TYPE and not any(type(new) is types.BuiltinFunctionType for new in native)


def _imported(name: str, importer: dict[str, Any]) -> list[ModuleType]:
    """The modules that an import of `name` may bind, whether it is absolute or relative."""
    candidates = {name, name.partition(".")[0]}
    for dots in (".", "..", "..."):
        try:
            candidates.add(importlib.util.resolve_name(dots + name, importer.get("__package__")))
        except ImportError:
            break
    return [sys.modules[each] for each in candidates if _is_module(sys.modules.get(each))]
