"""The sizes that a function's varying dimensions are padded up to."""

import bisect
import itertools
import math
from collections.abc import Iterable, Mapping
from typing import Any

from graphreplay.errors import InputError
from graphreplay.function.serving.specs import parse


class Buckets:
    """Pads varying sizes up to a few, so that a few graphs serve them all.

    Args:
        sizes: For each named dimension, the sizes that get a graph: `{"batch": (1, 4, 16), "seq": (32, 128)}`.
        inputs: For each argument to pad, its dimensions: `{"ids": "batch seq"}`. `_` is a dimension that is never
            padded, and `...` any number of them. A container takes one spec for all, or a tuple or dict of specs.
        outputs: The same for the result, which is cut back to its true size. None leaves it as it is.
        fill: The padding's value for each argument. It is 0 for those not named.
    """

    def __init__(
        self,
        sizes: Mapping[str, Iterable[int]],
        inputs: Mapping[str, Any],
        outputs: Any,
        fill: Mapping[str, Any] | None = None,
    ) -> None:
        for name, given in (("sizes", sizes), ("inputs", inputs)):
            if not isinstance(given, Mapping) or not given or not all(isinstance(key, str) for key in given):
                raise InputError(f"{name} must be a dict with at least one name in it, not {given!r}.")
        self._sizes = {name: _checked(name, each) for name, each in sizes.items()}
        self._inputs = parse(inputs, 0 if fill is None else fill, self._sizes, "inputs")
        self._outputs = parse(outputs, 0, self._sizes, "outputs")
        self._text = f"Buckets({self._sizes!r}, {dict(inputs)!r}, {outputs!r}, {fill!r})"

    def __repr__(self) -> str:
        return self._text


def _checked(name: str, sizes: Any) -> tuple[int, ...]:
    if not name.isidentifier() or name == "_":
        raise InputError(f"A dimension's name must be one word, not {name!r}.")
    listed = tuple(sizes) if isinstance(sizes, Iterable) else ()
    if not listed or not all(type(each) is int and each > 0 for each in listed):
        raise InputError(f"The sizes of '{name}' must be whole numbers, 1 or more, not {sizes!r}.")
    return tuple(sorted(set(listed)))


def bucket_for(buckets: Buckets, name: str, size: int) -> int | None:
    sizes = buckets._sizes[name]
    return sizes[bisect.bisect_left(sizes, size)] if size <= sizes[-1] else None


def count_of(buckets: Buckets) -> int:
    return math.prod(map(len, buckets._sizes.values()))


def all_buckets(buckets: Buckets, names: Iterable[str]) -> list[dict[str, int]]:
    """Each combination of these dimensions' sizes, the largest first."""
    names = list(names)
    combinations = sorted(itertools.product(*(buckets._sizes[name] for name in names)), key=math.prod, reverse=True)
    return [dict(zip(names, each, strict=True)) for each in combinations]
