"""Values that cross a cut or a conditional node, as their arrays and a structure that can be compared."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from graphreplay.function.state.watches import constant_types, same
from graphreplay.function.values.containers import ContainerLayout, ContainerType, container_type
from graphreplay.function.values.signature import MAX_DEPTH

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
