"""Walks over nested containers: splitting them into arrays and a structure, joining, copying and listing them."""

import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, NoReturn

from graphreplay.function.values.constants import constant_types, same
from graphreplay.function.values.containers import ContainerLayout, ContainerType, container_type, referent_of
from graphreplay.function.values.signature import (
    ARRAY,
    CONSTANT,
    EXTENSION,
    MAX_DEPTH,
    NUMBER,
    Roles,
    hides_extensions,
    is_hidden,
)
from graphreplay.reasons import refuse

AN_ARRAY = "an array"


class Leaf:
    __slots__ = ("value",)

    def __init__(self, value: Any) -> None:
        self.value = value

    def __eq__(self, other: object) -> bool:
        return type(other) is Leaf and same(self.value, other.value)

    def __hash__(self) -> int:
        return hash(type(self.value))


class Branch(NamedTuple):
    container: ContainerType
    layout: ContainerLayout
    children: tuple[Any, ...]


def split(
    value: Any,
    is_array: Callable[[Any], object],
    arrays: list[Any],
    known: Sequence[Any] = (),
    outer: Sequence[int] = (),
) -> Any:
    """Appends to `arrays`, once for each place that holds one. One that is `known` is only numbered."""
    if is_array(value):
        for position, each in enumerate(known):
            if each is value:
                return position
        arrays.append(value)
        return AN_ARRAY
    container = None if value is None or type(value) in constant_types else container_type(type(value))
    if container is None or not container.is_container or id(value) in outer or len(outer) > MAX_DEPTH:
        return Leaf(value)
    layout, children = container.split(value)
    return Branch(
        container, layout, tuple(split(each, is_array, arrays, known, (*outer, id(value))) for each in children)
    )


def join(structure: Any, arrays: Iterator[Any], known: Sequence[Any] = ()) -> Any:
    if type(structure) is int:
        return known[structure]
    if type(structure) is Branch:
        return structure.container.make(structure.layout, [join(each, arrays, known) for each in structure.children])
    return structure.value if type(structure) is Leaf else next(arrays)


def parts(structure: Any, path: str) -> Iterator[tuple[str, Any]]:
    yield path, structure
    if type(structure) is Branch:
        for label, child in zip(structure.layout.labels(), structure.children, strict=True):
            yield from parts(child, path + label)


def brief(structure: Any) -> str:
    if type(structure) is Branch:
        keys = structure.layout.keys
        return f"a {structure.container.cls.__name__} of {len(structure.children) if keys is None else list(keys)}"
    return f"a {type(structure.value).__name__}" if type(structure) is Leaf else AN_ARRAY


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


def copy_containers(value: Any, roles: Roles, copies: dict[int, Any], in_mapping: bool = False) -> Any:
    """Copy the containers in `value`. `copies` gives replacements by id, and receives the mutable copies."""
    if id(value) in copies:
        return copies[id(value)]
    container = roles.of(value)
    if in_mapping and is_hidden(value, roles):
        return HiddenArgument(value)
    if type(container) is not ContainerType:
        target = referent_of(value)
        return weakref.ref(copies[id(target)]) if id(target) in copies else value
    layout, children = container.split(value)
    in_mapping = in_mapping or hides_extensions(container)
    if container.mutable:
        # Ahead of its children, which may refer back to it weakly.
        copies[id(value)] = container.blank(layout)
    children = [copy_containers(child, roles, copies, in_mapping) for child in children]
    if not container.mutable:
        return container.make(layout, children)
    container.fill(copies[id(value)], layout, children)
    return copies[id(value)]


def with_leaf(values: Sequence[Any], route: Sequence[int], leaf: Any) -> list[Any]:
    """With `leaf` in the place that these indices lead to. A mutable container is changed in place."""
    index, *rest = route
    if rest:
        value, container = values[index], container_type(type(values[index]))
        assert container is not None
        layout, children = container.split(value)
        children = with_leaf(children, rest, leaf)
        if container.mutable:
            container.fill(value, layout, children)
        leaf = value if container.mutable else container.make(layout, children)
    return [*values[:index], leaf, *values[index + 1 :]]


def descendants(value: Any, path: str, roles: Roles, seen: set[int]) -> Iterator[tuple[str, Any]]:
    """The value and all inside it, with their paths. Mutable objects that are in `seen` are not entered. It grows."""
    pending = [(path, value)]
    while pending:
        path, value = pending.pop()
        yield path, value
        container = None if roles.of(value) in (ARRAY, CONSTANT, NUMBER, EXTENSION) else container_type(type(value))
        if container is not None and not (container.mutable and id(value) in seen):
            seen.add(id(value))
            layout, children = container.split(value)
            pending += reversed(list(zip((path + label for label in layout.labels()), children, strict=True)))
