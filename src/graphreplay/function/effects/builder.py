"""Copying arguments for a capture, and remaking a call's results and writes on each replay."""

import functools
from collections.abc import Callable, Container, Sequence
from types import FunctionType, MethodType
from typing import Any, NoReturn

from graphreplay.function.effects.definitions import holds_state, is_older
from graphreplay.function.recursion import Headroom
from graphreplay.function.values.containers import ContainerType, container_type
from graphreplay.function.values.signature import (
    ARRAY,
    CONSTANT,
    MAX_DEPTH,
    MAX_LEAVES,
    NUMBER,
    Roles,
    hides_extensions,
    is_hidden,
)
from graphreplay.reasons import Reason, reason_here, refuse

# Makes one value from the caller's objects, the program's outputs, and the objects made so far in this replay.
Builder = Callable[[Sequence[Any], Sequence[Any], dict[int, Any]], Any]

_SHALLOW = 3  # Deeper values take more frames to build than a plain call's ops may have.
_NOT_ANEW = "it returns or stores a {}, which cannot be made anew"


class HiddenArgument:
    """Takes the place of an argument that is not in the signature, and stops a capture that uses it."""

    __slots__ = ("name",)

    def __init__(self, hidden: object) -> None:
        self.name = type(hidden).__name__

    def _refuse(self, *args: Any) -> NoReturn:
        name = object.__getattribute__(self, "name")
        raise refuse("host_array", f"it uses the {name} inside a mapping argument, whose contents no guard can see")

    __getattribute__ = __bool__ = __len__ = __iter__ = __getitem__ = __float__ = __index__ = _refuse
    __eq__ = __hash__ = __repr__ = _refuse


def substitute(value: Any, roles: Roles, copies: dict[int, Any], in_mapping: bool = False) -> Any:
    """Copy the containers in `value`. `copies` gives replacements by id, and receives the mutable copies."""
    if id(value) in copies:
        return copies[id(value)]
    container = roles.of(value)
    if in_mapping and is_hidden(value, roles):
        return HiddenArgument(value)
    if type(container) is not ContainerType:
        return value
    layout, children = container.split(value)
    in_mapping = in_mapping or hides_extensions(container)
    copy = container.make(layout, [substitute(child, roles, copies, in_mapping) for child in children])
    if container.mutable:
        copies[id(value)] = copy
    return copy


class ExprBuilder:
    """Turns values that a capture produced into builders, and collects the arrays that these need."""

    def __init__(self, roles: Roles, arguments: Sequence[Any], older: Container[int]) -> None:
        self._roles = roles
        self._older = older
        self._builders = {id(value): _argument(position) for position, value in enumerate(arguments)}
        self._stateless: dict[int, Any] = {}  # classes and functions that every replay can share
        self._seen: list[Any] = []  # held, so that their ids stay theirs
        self.outputs: list[Any] = []
        self.used: set[int] = set()  # the ids of all values that builders were asked for

    def builder(self, value: Any, depth: int = 0) -> Builder:
        self.used.add(id(value))
        known = self._builders.get(id(value))
        if known is not None:
            return known
        if self._is_fixed(value):
            return lambda arguments, outputs, made: value
        self._seen.append(value)
        if depth > MAX_DEPTH or len(self._seen) > MAX_LEAVES:
            raise refuse("limit", f"its result is over {MAX_DEPTH} deep or holds over {MAX_LEAVES:,} values")
        if self._roles.of(value) is ARRAY:
            position = len(self.outputs)
            self.outputs.append(value)
            build = self._builders[id(value)] = lambda arguments, outputs, made: outputs[position]
            return build
        if type(value) is MethodType and self._is_fixed(value.__func__):
            function, owner = value.__func__, self.builder(value.__self__, depth + 1)
            return lambda *sources: MethodType(function, owner(*sources))
        whole = self._composite(value, depth)
        return functools.partial(_with_headroom, whole) if depth == _SHALLOW else whole

    def _is_fixed(self, value: Any) -> bool:
        cls = type(value)
        role = self._roles[cls]
        if (role is CONSTANT or role is NUMBER) and id(value) not in self._older:
            self._share(cls)
            return True
        return is_older(value, self._older)

    def _share(self, definition: Any) -> None:
        """An object's class, or a defaultdict's factory, is the capture's own on every replay."""
        if id(definition) not in self._stateless and holds_state(definition, self._roles, self._older):
            name = getattr(definition, "__name__", type(definition).__name__)
            message = f"it returns or stores an object that uses {name}, which each call defines with new values"
            raise refuse("result", message)
        self._stateless[id(definition)] = definition

    def _composite(self, value: Any, depth: int) -> Builder:
        container = None if type(value) is HiddenArgument else container_type(type(value))
        if container is None:
            raise refuse("result", _NOT_ANEW.format(_kind_of(value)))
        layout, children = container.split(value)
        self._share(container.cls)
        self._share(layout.setting)
        self.check_keys(layout.keys or ())
        parts: list[Builder] = []
        identity = id(value)

        def build(arguments: Sequence[Any], outputs: Sequence[Any], made: dict[int, Any]) -> Any:
            if identity in made:
                return made[identity]
            if container.mutable:
                result = made[identity] = container.blank(layout)
                container.fill(result, layout, [part(arguments, outputs, made) for part in parts])
                return result
            return made.setdefault(identity, container.make(layout, [part(arguments, outputs, made) for part in parts]))

        # Registered before its parts, which may lead back to it.
        self._builders[identity] = build
        parts.extend(self.builder(child, depth + 1) for child in children)
        return build

    def check_keys(self, keys: Sequence[Any]) -> None:
        pending = list(keys)
        while pending:
            if type(key := pending.pop()) in (tuple, frozenset):
                pending += key
            elif not self._is_fixed(key):
                raise refuse("result", f"it uses a new {type(key).__name__} as a key or a member of a set")


def finalizer_in(result: Any, roles: Roles, older: set[int]) -> Reason | None:
    """Against a result that holds a new object which runs code as it dies, as a generator may. `older` grows."""
    pending = [result]
    while pending:
        cls = type(value := pending.pop())
        if id(value) in older or cls is HiddenArgument or roles[cls] in (ARRAY, CONSTANT, NUMBER):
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


def _with_headroom(build: Builder, *sources: Any) -> Any:
    with Headroom():
        return build(*sources)


def _argument(position: int) -> Builder:
    return lambda arguments, outputs, made: arguments[position]
