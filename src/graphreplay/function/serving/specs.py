"""Specs such as "batch seq ...", and finding the arrays that they describe."""

import operator
from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from graphreplay.errors import InputError
from graphreplay.function.values.containers import ContainerLayout, ContainerType
from graphreplay.function.values.signature import ARRAY, MAX_DEPTH, STATE, Roles

_ONE, _ANY = "_", "..."
# The key of the attribute in which a mapping class keeps its items. It has the mapping's own spec.
SAME = object()

Contents = tuple[ContainerLayout, list[Any]]


@dataclass(frozen=True)
class Spec:
    words: tuple[str, ...]
    fill: Any = 0

    def axes(self, shape: tuple[int, ...], path: str) -> list[tuple[int, str]]:
        """The named dimensions of an array of this shape."""
        words, rank = self.words, len(shape)
        if _ANY in words and rank >= len(words) - 1:
            at = words.index(_ANY)
            words = (*words[:at], *[_ONE] * (rank - len(words) + 1), *words[at + 1 :])
        if len(words) != rank:
            named = [word for word in words if word != _ANY]
            problem = f"no dimension for '{named[rank]}'" if len(named) > rank else f"a dimension {len(named)} as well"
            raise InputError(
                f"The buckets describe {path} as '{' '.join(self.words)}', but its shape {tuple(shape)} has {problem}. "
                f"Write {_ONE} for a dimension that is never padded, and {_ANY} for any number of them."
            )
        return [(axis, word) for axis, word in enumerate(words) if word != _ONE]


def parse(spec: Any, fill: Any, names: Container[str], path: str) -> Any:
    """A Spec, None, or a tuple or dict of those."""
    if spec is None:
        return None
    if isinstance(spec, Mapping):
        fills = fill if isinstance(fill, Mapping) else dict.fromkeys(spec, fill)
        if unknown := [key for key in fills if key not in spec]:
            raise InputError(f"fill names {unknown[0]!r}, which is not among {path}.")
        return {key: parse(each, fills.get(key, 0), names, f"{path}[{key!r}]") for key, each in spec.items()}
    if isinstance(spec, tuple | list):
        return tuple(parse(each, fill, names, f"{path}[{index}]") for index, each in enumerate(spec))
    if not isinstance(spec, str):
        raise InputError(f'{path} must be a string such as "batch ...", or a tuple or dict of them, not {spec!r}.')
    if not isinstance(fill, bool | int | float):
        raise InputError(f"The fill for {path} must be a number, not {fill!r}.")
    words = tuple(spec.split())
    if unknown := [word for word in words if word not in (_ONE, _ANY) and word not in names]:
        raise InputError(f"{path} names the dimension '{unknown[0]}', which has no sizes. Write {_ONE} if it is fixed.")
    if words.count(_ANY) > 1:
        raise InputError(f"{path} has {_ANY} more than once.")
    return Spec(words, fill)


def keys_of(value: Any, container: ContainerType, layout: ContainerLayout, children: Sequence[Any]) -> list[Any]:
    """The key by which a dict of specs names each child."""
    fields: Any = getattr(value, "_fields", range(layout.length))
    keys = [*(layout.keys or fields), *layout.attributes]
    if container.is_mapping and layout.keys is None:
        return [SAME if isinstance(each, Mapping) else key for key, each in zip(keys, children, strict=False)]
    return keys


def role_under(spec: Any, value: Any, roles: Roles) -> Any:
    """A plain object whose attributes have specs is taken apart, as a dataclass is."""
    if type(spec) is dict and roles.of(value) is STATE:
        roles.treat_as_data(type(value))
    return roles.of(value)


class Mapper:
    """Replaces each array that a spec describes. A string stands for all the arrays inside a container."""

    def __init__(
        self, roles: Roles, change: Callable[[Any, Spec, str], Any], known: Mapping[int, Any] | None = None
    ) -> None:
        """`known` has replacements by id, which need no spec."""
        self._roles, self._change, self._known = roles, change, known or {}
        self._done: dict[tuple[int, int], Any] = {}
        self.remade: list[tuple[Any, Any, Any, str]] = []  # each container with its copy, its spec and its path

    def continued_with(self, change: Callable[[Any, Spec, str], Any]) -> "Mapper":
        """It keeps the replacements made so far, so that an array that both mappers meet stays one."""
        other = Mapper(self._roles, change, self._known)
        other._done = self._done
        return other

    def __call__(self, spec: Any, value: Any, path: str, depth: int = 0) -> Any:
        if id(value) in self._known:
            return self._known[id(value)]
        role = None if spec is None else role_under(spec, value, self._roles)
        if depth > MAX_DEPTH or not (role is ARRAY or type(role) is ContainerType):
            return value
        key = id(value), hash(spec) if type(spec) is Spec else id(spec)
        if key not in self._done:
            if type(role) is ContainerType:
                self._done[key] = self._container(spec, value, role, path, depth + 1)
            elif type(spec) is Spec:
                self._done[key] = self._change(value, spec, path)
            else:
                raise InputError(f"The buckets describe {path} as a {type(spec).__name__}, but it is one array.")
        return self._done[key]

    def _container(self, spec: Any, value: Any, container: ContainerType, path: str, depth: int) -> Any:
        layout, children = container.split(value)
        changed = self.children(spec, value, container, (layout, children), path, depth)
        if all(map(operator.is_, changed, children)):
            return value
        self.remade.append((value, copy := container.make(layout, changed), spec, path))
        return copy

    def children(
        self, spec: Any, value: Any, container: ContainerType, contents: Contents, path: str, depth: int = 0
    ) -> list[Any]:
        layout, children = contents
        specs: list[Any]
        if type(spec) is Spec:
            specs = [spec] * len(children)
        elif type(spec) is dict:
            keys = keys_of(value, container, layout, children)[: len(children)]
            specs = [spec if key is SAME else spec.get(key) for key in keys]
        elif len(spec) == layout.length:
            by_identity = dict(zip(map(id, children), spec, strict=False))
            specs = [*spec, *(by_identity.get(id(each)) for each in children[layout.length :])]
        else:
            raise InputError(f"The buckets have {len(spec)} specs for {path}, which has {layout.length} items.")
        labelled = zip(specs, children, layout.labels(), strict=True)
        return [self(each, child, path + label, depth) for each, child, label in labelled]
