"""A call's arguments, flattened into the tokens that choose its graph and the arrays that it is run on.

For reports, the second half turns tokens into text, and says how two signatures differ.
"""

import enum
import inspect
from collections import deque
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from types import BuiltinMethodType, MethodType
from typing import Any
from weakref import ReferenceType

import numpy as np

from graphreplay.backend import Arrays, Backend
from graphreplay.function.values.constants import EXACT_TYPES, INEXACT_TYPES, is_constant_type
from graphreplay.function.values.containers import (
    ContainerLayout,
    ContainerType,
    container_type,
    is_lasting,
    referent_of,
)
from graphreplay.reasons import Refusal, refuse
from graphreplay.runtime.host.recorder import HostValue

Arguments = tuple[tuple[Any, ...], dict[str, Any]]  # as a call was given them
Function = Callable[..., Any]

MAX_DEPTH = 100
MAX_LEAVES = 100_000

Facts = dict[str, str]  # a signature as text, by the name of each part

_SETTING = "the setting "


class Role(enum.Enum):
    ARRAY = enum.auto()
    CONSTANT = enum.auto()
    NUMBER = enum.auto()
    METHOD = enum.auto()
    STATE = enum.auto()
    EXTENSION = enum.auto()

    __hash__ = object.__hash__  # Enum's is written in Python, and every signature is hashed.


ARRAY, CONSTANT, NUMBER, METHOD, STATE, EXTENSION = Role
REPEAT, WEAK, HIDDEN, VARIABLE = "repeat", "weak", "hidden", "variable"


class Roles(dict[type, Role | ContainerType]):
    """How arguments of each class are treated, worked out at first sight."""

    def __init__(self, arrays: Arrays) -> None:
        self.arrays = arrays
        self.describe = arrays.describe
        self._data: set[type] = set()

    def treat_as_data(self, cls: type) -> bool:
        """From now on take such objects apart, as dataclasses are. False if that cannot be done, or already is."""
        if self[cls] is not STATE or container_type(cls) is None:
            return False
        self._data.add(cls)
        self.pop(cls, None)
        return True

    def of(self, value: Any) -> Role | ContainerType:
        """Unlike a lookup, it does not keep alive a class that was made for this object."""
        try:
            cls = type(value)
            return self[cls] if cls in self or is_lasting(cls) else self._classify(cls)
        except TypeError:  # its metaclass makes the class unhashable
            return EXTENSION

    def __missing__(self, cls: type) -> Role | ContainerType:
        if len(self) > 1024:
            self.clear()
        role = self[cls] = self._classify(cls)
        return role

    def _classify(self, cls: type) -> Role | ContainerType:
        self.arrays.refresh()
        if issubclass(cls, HostValue):
            return EXTENSION
        if issubclass(cls, self.arrays.array_types):
            return ARRAY
        if is_constant_type(cls) or issubclass(cls, self.arrays.constant_types):
            return NUMBER if issubclass(cls, INEXACT_TYPES) and not cls.__dictoffset__ else CONSTANT
        if issubclass(cls, str | int | bytes) and not (cls.__dictoffset__ or cls in EXACT_TYPES):
            return CONSTANT
        if cls in (MethodType, BuiltinMethodType):
            return METHOD
        if issubclass(cls, self.arrays.state_types):
            return STATE
        container = container_type(cls)
        if container is None:
            return STATE if "__call__" in dir(cls) else EXTENSION
        return container if container.is_container or cls in self._data else STATE


class FlatArgs:
    """Flattened values. Each has one token, and equal tokens mean that one graph fits both calls."""

    __slots__ = (
        "_open",
        "arrays",
        "logs",
        "objects",
        "positions",
        "roles",
        "states",
        "tokens",
        "variable_positions",
        "variables",
    )

    def __init__(self, roles: Roles, logs: Container[int] = ()) -> None:
        """A list or a deque whose token would have one of the positions in `logs` is not taken apart."""
        self.roles, self.logs = roles, logs
        self.tokens: list[Any] = []
        self.arrays: list[Any] = []
        self.objects: list[Any] = []  # arrays and mutable containers: all whose identity can matter
        self.states: list[Any] = []
        self.positions: dict[int, int] = {}
        self._open: tuple[int, ...] = ()
        self.variables: Sequence[Any] = ()
        self.variable_positions: Sequence[int] = ()

    def extended(self, values: Iterable[Any]) -> "FlatArgs":
        """A copy that also holds these values. Its tokens and states are theirs alone."""
        flat = FlatArgs(self.roles)
        flat.arrays, flat.objects, flat.positions = self.arrays.copy(), self.objects.copy(), self.positions.copy()
        flat.variables = self.variables
        flat.add(values)
        return flat

    def vary(self, positions: Sequence[int]) -> None:
        """The values with these tokens become variables, of which only the kind is in the tokens."""
        states, variables = {id(each): each for each in self.states}, []
        for position in positions:
            tag, cls, value = self.tokens[position]
            variables.append(value := states[value] if tag is STATE else cls(value))
            self.tokens[position] = VARIABLE, cls, (value.dtype, value.shape) if cls is np.ndarray else None
        taken = set(map(id, variables))
        self.states = [each for each in self.states if id(each) not in taken]
        self.variables, self.variable_positions = variables, positions

    def variable_routes(self) -> list[tuple[int, ...]]:
        """Where each variable is: the index of its argument, and then its index in each container on the way."""
        roots = [(index,) for index in range(_count_values(self.tokens))]
        routes = [route for route, _ in _located(self.tokens, roots, _indices_in)]
        return [routes[position] for position in self.variable_positions]

    def mutable_containers(self) -> Iterator[tuple[int, Any]]:
        """Each with the position of its token."""
        positions = (i for i, token in enumerate(self.tokens) if type(token[0]) is ContainerType and token[0].mutable)
        return zip(positions, (each for each in self.objects if self.roles.of(each) is not ARRAY), strict=True)

    def arguments(self) -> list[Any]:
        """All that a result or an effect can refer to."""
        return self.objects + self.states if self.states else self.objects

    def add(self, values: Iterable[Any], in_mapping: bool = False) -> None:
        roles, tokens, positions = self.roles, self.tokens, self.positions
        for value in values:
            cls = type(value)
            try:
                role = roles[cls]
            except TypeError:
                raise refuse("opaque_state", f"the class {cls.__name__} cannot be hashed") from None
            if role is ARRAY:
                if id(value) in positions:
                    tokens.append((REPEAT, positions[id(value)]))
                elif (description := roles.describe(value)) is not None:
                    positions[id(value)] = len(positions)
                    self.objects.append(value)
                    self.arrays.append(value)
                    tokens.append(description)
                else:
                    self._add_state(value)
            elif role is CONSTANT:
                tokens.append((CONSTANT, cls, value))
            elif role is NUMBER:
                tokens.append((NUMBER, cls, value if value and value == value else str(value)))
            elif in_mapping and is_hidden(value, roles):
                tokens.append((HIDDEN, cls))
            elif type(role) is ContainerType:
                self._add_container(value, role, in_mapping)
            elif role is METHOD:
                self.states.append(value)
                tokens.append((METHOD, cls, id(value.__self__), getattr(value, "__func__", value.__name__)))
            elif cls is ReferenceType and (target := referent_of(value)) is not None:
                self._add_weak_reference(target)
            else:
                self._add_state(value)
        if len(tokens) > MAX_LEAVES:
            raise refuse("limit", f"its arguments hold more than {MAX_LEAVES:,} values")

    def _add_state(self, value: Any) -> None:
        self.states.append(value)
        self.tokens.append((STATE, type(value), id(value)))

    def _add_weak_reference(self, target: Any) -> None:
        if id(target) in self.positions:
            self.tokens.append((WEAK, self.positions[id(target)]))
        else:
            self.states.append(target)
            self.tokens.append((STATE, ReferenceType, id(target)))

    def _add_container(self, value: Any, container: ContainerType, in_mapping: bool) -> None:
        identity, enclosing = id(value), self._open
        if len(self.tokens) in self.logs and type(value) in (list, deque):
            self._add_state(value)
            return
        if identity in enclosing:
            raise refuse("limit", f"a {type(value).__name__} among its arguments contains itself (a cycle)")
        if len(enclosing) >= MAX_DEPTH:
            raise refuse("limit", f"its arguments are nested more than {MAX_DEPTH} deep")
        if container.mutable:
            if identity in self.positions:
                self.tokens.append((REPEAT, self.positions[identity]))
                return
            self.positions[identity] = len(self.positions)
            self.objects.append(value)
        layout, children = container.split(value)
        if len(children) + len(layout.keys or ()) > 2 * MAX_LEAVES or len(children) > MAX_LEAVES:
            raise refuse("limit", f"its arguments hold more than {MAX_LEAVES:,} values")
        self.tokens.append((container, layout))
        self._open = (*enclosing, identity)
        try:
            self.add(children, in_mapping or hides_extensions(container))
        except RecursionError:
            if enclosing:
                raise
            raise refuse("limit", "its arguments are nested too deep for what is left of the recursion limit") from None
        self._open = enclosing


def flatten(values: Iterable[Any], roles: Roles, logs: Container[int] = ()) -> FlatArgs:
    """Raises Refusal for values that can have no signature."""
    flat = FlatArgs(roles, logs)
    flat.add(values)
    return flat


def try_flatten(values: Iterable[Any], roles: Roles) -> FlatArgs | None:
    try:
        return flatten(values, roles)
    except Refusal:
        return None


def tokens_of(value: Any, roles: Roles) -> list[Any] | None:
    flat = try_flatten([value], roles)
    return None if flat is None else flat.tokens


def hides_extensions(container: ContainerType) -> bool:
    """A mapping class may keep extension objects beside its items, new ones each time, as BatchEncoding does.

    They stay out of the signature, and a capture that touches one is refused.
    """
    return container.is_mapping and not issubclass(container.cls, dict)


def is_hidden(value: Any, roles: Roles) -> bool:
    """For a value inside such a mapping. A list of them is hidden whole, since its length is the batch's."""
    if type(value) is list and value:
        return all(roles.of(each) is EXTENSION for each in value)
    return roles.of(value) is EXTENSION


def owner_of(state: Any) -> Any:
    """The object whose id stands in the signature. A bound method is made anew on each access."""
    return state.__self__ if type(state) in (MethodType, BuiltinMethodType) and state.__self__ is not None else state


def family_of(key: Any) -> int:
    """A family is the signatures that differ only in shapes, in numbers, and in which objects they name."""
    return hash((tuple(map(_kind_of, key[0])), key[1:]))


def _kind_of(token: Any) -> Any:
    tag = token[0]
    if type(tag) is ContainerType:
        return tag
    if type(tag) is not Role:
        return token[:2] if tag is VARIABLE else None
    return token if tag is CONSTANT and token[1] is not int else token[:2]


def argument_names(function: Callable[..., Any], positional: int, keywords: Iterable[str]) -> list[str]:
    try:
        parameters = list(inspect.signature(getattr(function, "forward", function)).parameters.values())
    except (TypeError, ValueError):
        parameters = []
    names = [each.name for each in parameters if each.kind in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD)]
    return [*names[:positional], *(f"args[{index}]" for index in range(len(names), positional)), *keywords]


def _located(
    tokens: Iterable[Any], roots: Iterable[Any], steps: Callable[[ContainerLayout], list[Any]] = ContainerLayout.labels
) -> Iterator[tuple[Any, Any]]:
    """Each token with the way to its value: its argument's root, with a step added for each container."""
    pending = list(roots)[::-1]
    for token in tokens:
        path = pending.pop()
        yield path, token
        if type(token[0]) is ContainerType:
            pending.extend(path + step for step in reversed(steps(token[1])))


def _indices_in(layout: ContainerLayout) -> list[tuple[int]]:
    return [(index,) for index in range(layout.length + len(layout.attributes))]


def state_paths(flat: FlatArgs, names: Iterable[str]) -> list[str]:
    return [path for path, token in _located(flat.tokens, names) if token[0] is STATE or token[0] is METHOD]


def facts_of_call(function: Function, backend: Backend, key: Any) -> Facts:
    tokens, keywords, ambient, user_key, phase_key = key
    names = argument_names(function, _count_values(tokens) - len(keywords), keywords)
    facts = describe(tokens, names, backend.arrays)
    facts.update(
        (f"{_SETTING}'{name}'", str(value)) for name, value in zip(backend.ambient_names, ambient, strict=True)
    )
    facts[f"{_SETTING}key="] = repr(user_key)
    facts[f"{_SETTING}phase(key=)"] = repr(phase_key)
    return facts


def summary(facts: Facts) -> str:
    parts = [
        f"{path}: {facts[path + ' dtype']} {facts[path + ' shape']}" if text == "an array" else f"{path}={text}"
        for path, text in facts.items()
        if not path.startswith(_SETTING) and facts.get(path.rpartition(" ")[0]) != "an array"
    ]
    return ", ".join(parts[:8] + ["..."] * (len(parts) > 8)) or "no arguments"


def nearest_difference(facts: Facts, others: list[Facts]) -> str:
    if not others:
        return ""
    nearest = min(reversed(others), key=lambda other: len(other.items() ^ facts.items()))
    return "; ".join(differences(nearest, facts)[:3]) or _unseen_difference(facts)


def _unseen_difference(facts: Facts) -> str:
    """A new object can have the address of the one before it."""
    objects = [
        f"{path} is a new {text.split()[1]}"
        for path, text in facts.items()
        if text.startswith("the ") and " at 0x" in text
    ]
    return objects[0] if objects else "its keywords came in another order"


def _count_values(tokens: Iterable[Any]) -> int:
    """How many values were flattened to give these tokens."""
    return sum(
        1 - (token[1].length + len(token[1].attributes) if type(token[0]) is ContainerType else 0) for token in tokens
    )


def describe(tokens: Iterable[Any], names: Iterable[str], arrays: Arrays) -> Facts:
    """The tokens of the values with these names, as text: {'batch["ids"] shape': '(4, 128)', ...}."""
    facts: Facts = {}
    for path, token in _located(tokens, names):
        _describe_token(token, path, arrays, facts)
    return facts


def _describe_token(token: Any, path: str, arrays: Arrays, facts: Facts) -> None:
    tag = token[0]
    if type(tag) is ContainerType:
        facts[path] = f"a {tag.cls.__name__} of {len(token[1].keys or token[1].labels())}"
    elif tag is CONSTANT or tag is NUMBER:
        facts[path] = token[2] if tag is NUMBER and type(token[2]) is str else repr(token[2])[:60]
    elif tag is STATE or tag is METHOD:
        facts[path] = f"the {token[1].__name__} at {token[2]:#x}"
    elif tag is REPEAT:
        facts[path] = f"the same object as another argument (number {token[1] + 1})"
    elif tag is VARIABLE:
        facts[path] = f"any {token[1].__name__}" + (" of {} {}".format(*token[2]) if token[2] else "")
    elif tag is WEAK:
        facts[path] = f"a weak reference to another argument (number {token[1] + 1})"
    elif tag is HIDDEN:
        facts[path] = f"a {token[1].__name__}"
    else:
        facts[path] = "an array"
        facts.update({f"{path} {name}": text for name, text in arrays.format(token).items()})


def differences(before: Facts, after: Facts) -> list[str]:
    found = [(key, before[key], after[key]) for key in after if key in before and before[key] != after[key]]
    # A new shape brings new strides, which would only repeat the news.
    reshaped = {key.removesuffix(" shape") for key, _, _ in found}
    lines = [
        f"{key} went from {old} to {new}"
        for key, old, new in found
        if not (key.endswith(" strides") and key.removesuffix(" strides") in reshaped)
    ]
    return lines or [
        f"{key} is {'new' if key in after else 'gone'}"
        for key in [*after, *before]
        if (key in after) != (key in before)
    ]
