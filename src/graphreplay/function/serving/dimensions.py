"""Working out from a few calls which dimensions vary, and which of the results' follow them."""

import itertools
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

from graphreplay.function.serving.specs import SAME, keys_of
from graphreplay.function.values.containers import ContainerType
from graphreplay.function.values.signature import ARRAY, Roles

_DEEPEST = 8

Path = tuple[Any, ...]  # the keys that lead to a value
Shapes = dict[Path, tuple[int, ...]]
Axis = tuple[Path, int]


def leaves_of(value: Any, roles: Roles) -> dict[Path, Any]:
    """All that is no container, as far as a spec can name it."""
    leaves: dict[Path, Any] = {}
    _add_leaves(leaves, value, roles, (), ())
    return leaves


def _add_leaves(leaves: dict[Path, Any], value: Any, roles: Roles, path: Path, outer: tuple[int, ...]) -> None:
    role = roles.of(value)
    if type(role) is not ContainerType:
        leaves[path] = value
    elif len(outer) < _DEEPEST and id(value) not in outer:
        (layout, children), outer = role.split(value), (*outer, id(value))
        for key, child in zip(keys_of(value, role, layout, children), children, strict=False):
            if key is SAME or type(key) in (str, int):
                _add_leaves(leaves, child, roles, path if key is SAME else (*path, key), outer)


def arrays_among(leaves: Mapping[Path, Any], roles: Roles) -> dict[Path, Any]:
    """Those that can be padded."""
    return {path: each for path, each in leaves.items() if roles.of(each) is ARRAY and roles.describe(each) is not None}


def shapes_of(arrays: Mapping[Path, Any]) -> Shapes:
    return {path: tuple(each.shape) for path, each in arrays.items()}


class Sample(NamedTuple):
    """The shapes in one unpadded call."""

    given: Shapes
    left: Shapes  # of what it added to its arguments
    result: Shapes


class Specs(NamedTuple):
    """By each array's path, with None for one that is left alone or padded with zeros."""

    inputs: dict[Path, str | None]
    outputs: dict[Path, str | None]
    fills: dict[Path, Any]

    def nested(self) -> tuple[Any, Any, Any]:
        """As `Buckets` takes them."""
        return _nested(self.inputs), _shortened(_nested(self.outputs, keeps_none=True)), _nested(self.fills)

    def merged(self, other: "Specs") -> "Specs | None":
        """None if they disagree about any path."""
        for ours, theirs in zip(self, other, strict=True):
            for first, second in itertools.product(ours, theirs):
                is_on_the_way = first[: len(second)] == second[: len(first)]
                if is_on_the_way and (first != second or ours[first] != theirs[second]):
                    return None
        return Specs(self.inputs | other.inputs, self.outputs | other.outputs, self.fills | other.fills)


class Dimensions:
    """Axes that have had the same size in every sample are one dimension. It is a guess, which later calls can undo."""

    def __init__(self, samples: Sequence[Sample]) -> None:
        self.samples = samples
        self.axes: dict[str, list[Axis]] = {}
        self.fixed: dict[Axis, int] = {}
        names: dict[tuple[int, ...], str] = {}
        for path, shape in samples[0].given.items() if samples else ():
            for index, size in enumerate(shape):
                sizes = tuple(each.given[path][index] for each in samples)
                if len(set(sizes)) == 1:
                    self.fixed[path, index] = size
                    continue
                usual = "seq" if index else "batch"
                name = names.setdefault(sizes, f"size{len(names) + 1}" if usual in self.axes else usual)
                self.axes.setdefault(name, []).append((path, index))
        self._names = names

    def sizes_in(self, shapes: Shapes) -> dict[str, int] | None:
        """None if the call contradicts the guess."""
        if not self.samples or any(shapes[path][index] != size for (path, index), size in self.fixed.items()):
            return None
        sizes = {name: {shapes[path][index] for path, index in axes} for name, axes in self.axes.items()}
        return {name: min(each) for name, each in sizes.items()} if all(len(x) == 1 for x in sizes.values()) else None

    def specs(self, padded: Collection[str], fills: Mapping[Path, Any]) -> Specs:
        """For padding these dimensions."""
        given, left, result = (self._specs_of(each, padded) for each in zip(*self.samples, strict=True))
        return Specs(given | left, result, {path: fills.get(path) for path, spec in given.items() if spec})

    def _specs_of(self, seen: Sequence[Shapes], padded: Collection[str]) -> dict[Path, str | None]:
        """An axis that follows no dimension is left as it is. If it changes all the same, the check finds that."""
        specs = {}
        for path, shape in seen[-1].items():
            shapes = [each[path] for each in seen if path in each and len(each[path]) == len(shape)]
            names = [self._names.get(sizes) for sizes in zip(*shapes, strict=True)]
            words = [name if name is not None and name in padded else "_" for name in names]
            specs[path] = " ".join(words) if set(words) - {"_"} else None
        return specs


def _nested(values: Mapping[Path, Any], keeps_none: bool = False) -> Any:
    root: dict[Any, Any] = {}
    for path, value in values.items():
        if value is not None or keeps_none:
            *way, last = (None, *path)
            inner = root
            for key in way:
                # A call can put a container where it was given an array, whose spec then stays.
                inner = found if type(found := inner.setdefault(key, {})) is dict else {}
            inner[last] = value
    return root.get(None)


def _shortened(spec: Any) -> Any:
    """One string stands for a sequence of like arrays, such as a model's hidden states."""
    if type(spec) is not dict:
        return spec
    inner = {key: _shortened(each) for key, each in spec.items()}
    first = inner.get(0)
    if type(first) is str and len(inner) > 1 and all(each == first for each in inner.values()):
        return first
    return {key: each for key, each in inner.items() if each is not None} or None
