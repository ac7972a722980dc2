"""Turns the objects that a capture returned or stored into the expressions that each replay evaluates."""

import enum
import functools
import gc
import sys
import weakref
from collections.abc import Container, Iterable, Iterator, Sequence
from types import CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from graphreplay.function.recursion import Headroom
from graphreplay.function.state.observed_run import Write
from graphreplay.function.state.targets import stores_of
from graphreplay.function.state.walk import Walk
from graphreplay.function.state.watches import WHOLE, spell
from graphreplay.function.values.constants import MISSING, same
from graphreplay.function.values.containers import (
    IMMUTABLE_TYPE,
    ContainerLayout,
    ContainerType,
    container_type,
    referent_of,
)
from graphreplay.function.values.pytree import HiddenArgument
from graphreplay.function.values.signature import ARRAY, CONSTANT, MAX_DEPTH, MAX_LEAVES, NUMBER, FlatArgs, Roles
from graphreplay.ir.expr import Apply, Arg, Assign, Build, Call, Const, Expr, Made, Output, Refill, Rewrite
from graphreplay.ir.host import Computed
from graphreplay.reasons import GENERATED, Origin, Reason, origin_of_file, reason_here, refuse
from graphreplay.runtime.host.recorder import HostRecorder, HostValue

_LINKS = (tuple, frozenset, property, CellType)
_SHALLOW = 3  # Deeper values take more frames to build than a plain call's ops may have.
_NOT_ANEW = "it returns or stores a {}, which cannot be made anew"


class CopiedArguments:
    """What a capture works on in place of the caller's objects, in the order of `FlatArgs.arguments`."""

    def __init__(self, flat: FlatArgs, copies: list[Any], pinned: Container[int]) -> None:
        self.roles, self.values = flat.roles, [*copies, *flat.states]
        self._containers = [
            (position, copy, container, container.split(copy))
            for position, copy in enumerate(copies)
            if self.roles.of(copy) is not ARRAY and id(copy) not in pinned and (container := container_type(type(copy)))
        ]

    def edited(self) -> Iterator[tuple[int, ContainerType, ContainerLayout, list[Any]]]:
        """The containers that no longer hold what they held at the start, each with its position."""
        for position, copy, container, (old_layout, old_children) in self._containers:
            layout, children = container.split(copy)
            if layout != old_layout or not all(map(same, old_children, children)):
                yield position, container, layout, children


class ExprBuilder:
    """Also collects, in `outputs`, the arrays that the expressions need from the graph."""

    def __init__(self, arguments: CopiedArguments, walk: Walk, host: HostRecorder) -> None:
        self._host = host
        self._arguments, self._roles, self._older = arguments, arguments.roles, walk.older_objects()
        self._known: dict[int, Expr] = {id(value): Arg(position) for position, value in enumerate(arguments.values)}
        self._stateless: dict[int, Any] = {}  # classes and functions that every replay can share
        self._seen: list[Any] = []  # held, so that their ids stay theirs
        self.outputs: list[Any] = []
        self.used: set[int] = set()  # the ids of all values that expressions were asked for

    def expr(self, value: Any, depth: int = 0) -> Expr:
        self.used.add(id(value))
        if id(value) in self._known:
            return self._known[id(value)]
        if issubclass(type(value), HostValue):
            return self._computed(self._host.position_of(value))
        if self._is_fixed(value):
            return Const(value)
        self._seen.append(value)
        if depth > MAX_DEPTH or len(self._seen) > MAX_LEAVES:
            raise refuse("limit", f"its result is over {MAX_DEPTH} deep or holds over {MAX_LEAVES:,} values")
        if self._roles.of(value) is ARRAY:
            if (position := self._host.framework.position_of(value)) is not None:
                return self._known.setdefault(id(value), self._computed(position))
            self.outputs.append(value)
            return self._known.setdefault(id(value), Output(len(self.outputs) - 1))
        if type(value) is MethodType and self._is_fixed(value.__func__):
            return Apply(MethodType, [Const(value.__func__), self.expr(value.__self__, depth + 1)])
        if (target := referent_of(value)) is not None:
            return Apply(weakref.ref, [self.expr(target, depth + 1)])
        return self._new_object(value, depth)

    def _computed(self, position: int) -> Expr:
        return Computed(self._host.program, position)

    def effects(self, writes: Sequence[Write]) -> tuple[list[Assign], list[Rewrite], list[Refill], list[Call]]:
        assigns, rewrites, refills = [], [], []
        for path, place, key, old, new in writes:
            if key is WHOLE:
                self._check_keys(new)
                rewrites.append(Rewrite(spell(path), place, old, {name: self.expr(each) for name, each in new.items()}))
            else:
                assigns.append(Assign(spell(path), place, key, self.expr(new)))
        for position, container, layout, children in self._arguments.edited():
            self._check_keys(layout.keys or ())
            refills.append(Refill(Arg(position), Build(container, layout, list(map(self.expr, children)))))
        calls = [Call(self._computed(function), self.expr(value)) for function, value in self._host.calls]
        return assigns, rewrites, refills, calls

    def _is_fixed(self, value: Any) -> bool:
        cls = type(value)
        role = self._roles[cls]
        if (role is CONSTANT or role is NUMBER) and id(value) not in self._older:
            self._share(cls)
            return True
        return _is_older(value, self._older)

    def _share(self, definition: Any) -> None:
        """An object's class, or a defaultdict's factory, is the capture's own on every replay."""
        if id(definition) not in self._stateless and _holds_state(definition, self._roles, self._older):
            name = getattr(definition, "__name__", type(definition).__name__)
            message = f"it returns or stores an object that uses {name}, which each call defines with new values"
            raise refuse("result", message)
        self._stateless[id(definition)] = definition

    def _new_object(self, value: Any, depth: int) -> Expr:
        container = None if type(value) is HiddenArgument else container_type(type(value))
        if container is None:
            raise refuse("result", _NOT_ANEW.format(_kind_of(value)))
        layout, children = container.split(value)
        self._share(container.cls)
        self._share(layout.setting)
        self._check_keys(layout.keys or ())
        # Registered before its parts, which may lead back to it.
        build = self._known[id(value)] = (_DeepBuild if depth == _SHALLOW else Build)(container, layout)
        build.parts.extend(self.expr(child, depth + 1) for child in children)
        return build

    def _check_keys(self, keys: Iterable[Any]) -> None:
        pending = list(keys)
        while pending:
            if type(key := pending.pop()) in (tuple, frozenset):
                pending += key
            elif not self._is_fixed(key):
                raise refuse("result", f"it uses a new {type(key).__name__} as a key or a member of a set")


class _DeepBuild(Build):
    def evaluate(self, args: Sequence[Any], outputs: Sequence[Any], made: Made) -> Any:
        with Headroom():
            return super().evaluate(args, outputs, made)


def finalizer_in(result: Any, roles: Roles, older: set[int]) -> Reason | None:
    """A reason if the result holds a new object that runs code as it dies, as a generator may. Adds to `older`."""
    pending = [result]
    while pending:
        cls = type(value := pending.pop())
        if id(value) in older or issubclass(cls, HiddenArgument | HostValue) or roles[cls] in (ARRAY, CONSTANT, NUMBER):
            continue
        older.add(id(value))
        if hasattr(cls, "__del__"):
            return reason_here("result", _NOT_ANEW.format(cls.__name__))
        if (container := container_type(cls)) is not None:
            pending += container.split(value)[1]
    return None


def _kind_of(value: Any) -> str:
    if issubclass(type(value), type) or type(value) is FunctionType:
        return f"{'function' if type(value) is FunctionType else 'class'} made in the call, {value.__name__}"
    return type(value).__name__


def _is_older(value: Any, reached: Container[int]) -> bool:
    """Whether it is known to have been there before the call."""
    if id(value) in reached:
        return True
    if issubclass(type(value), type):
        return bool(value.__flags__ & IMMUTABLE_TYPE) or _is_importable(value)
    if type(value) is FunctionType:
        return _is_importable(value)
    if type(value) is object:
        modules = [each for each in list(sys.modules.values()) if type(each) is ModuleType]
        return any(id(value) in map(id, list(vars(module).values())) for module in modules)
    return issubclass(type(value), ModuleType) and id(value) in map(id, list(sys.modules.values()))


def _holds_state(definition: Any, roles: Roles, reached: Container[int]) -> bool:
    """Whether a class or a function leads to values of the call that made it. A local named tuple does not.

    In Python's own bookkeeping, such as a dataclass's fields, only arrays count.
    """
    pending: list[tuple[Any, bool]] = [(definition, False)]
    seen: dict[tuple[int, bool], Any] = {}
    while pending:
        value, is_bookkeeping = pending.pop()
        cls = type(value)
        if (id(value), is_bookkeeping) in seen or cls in (CodeType, object) or _is_older(value, reached):
            continue
        seen[id(value), is_bookkeeping] = value
        pending.append((cls, is_bookkeeping))
        if roles[cls] is ARRAY or issubclass(cls, ModuleType):
            return True
        if issubclass(cls, type):
            pending += [(each, is_bookkeeping) for each in value.__bases__]
            pending += [(each, is_bookkeeping or _is_reserved(name, each)) for name, each in vars(value).items()]
        elif cls is FunctionType:
            file = value.__code__.co_filename
            is_bookkeeping |= file == GENERATED or origin_of_file(file) is Origin.STANDARD
            if not is_bookkeeping and _assigns_its_closure(value.__code__):
                return True
            parts = value.__closure__, value.__defaults__, *(value.__kwdefaults__ or {}).values()
            pending += [(each, is_bookkeeping) for each in (*parts, *vars(value).values())]
        elif cls in (staticmethod, classmethod, functools.cached_property):
            pending.append((value.func if cls is functools.cached_property else value.__func__, is_bookkeeping))
        elif issubclass(cls, enum.Enum):
            pending += [(each, is_bookkeeping) for each in vars(value).values()]
        elif is_bookkeeping or issubclass(cls, _LINKS):
            pending += [(each, is_bookkeeping) for each in gc.get_referents(value)]
        elif not (roles[cls] is CONSTANT or roles[cls] is NUMBER or _is_native_descriptor(cls)):
            return True
    return False


def _is_importable(definition: Any) -> bool:
    found: Any = sys.modules.get(str(definition.__module__))
    for name in definition.__qualname__.split("."):
        found = getattr(found, "__dict__", {}).get(name, MISSING)
    return found is definition


def _is_reserved(name: Any, value: Any) -> bool:
    is_special = type(name) is str and name.startswith("_") and name.endswith(("_", "_field_defaults", "_abc_impl"))
    is_method = type(value) in (FunctionType, classmethod, staticmethod) and name != "__annotate_func__"
    return is_special and not is_method


def _is_native_descriptor(cls: type) -> bool:
    return hasattr(cls, "__get__") and hasattr(cls, "__set__") and bool(cls.__flags__ & IMMUTABLE_TYPE)


def _assigns_its_closure(code: CodeType) -> bool:
    inner = [each for each in code.co_consts if type(each) is CodeType]
    return any(store.kind == "cell" for store in stores_of(code).stores) or any(map(_assigns_its_closure, inner))
