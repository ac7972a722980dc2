"""Putting the numbers that `dynamic=` names on the device."""

import contextlib
import inspect
import itertools
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from graphreplay.driver import api
from graphreplay.errors import InputError
from graphreplay.graph import adapters

_MOST_ITEMS = 16  # of a container, since this runs on every call


def as_arrays(
    numbers: dict[str, Any], others: Iterable[Any], function: Callable[..., Any], has_torch: bool
) -> dict[str, Any] | None:
    """In the library of the call's arrays, or None if that is PyTorch. Floats are double only beside one that is."""
    values = _leaves(others, depth=3)
    if not any(adapters.adapter_of(each) or _is_pytorchs(each) for each in values):
        values = _leaves(_at_hand(function), depth=1)
    found = [(each, adapter) for each in values if (adapter := adapters.adapter_of(each))]
    if any(map(_is_pytorchs, values)) or (not found and (has_torch or not api.has_context())):
        return None
    layouts = [layout for each, adapter in found if (layout := adapter.layout(each))]
    is_double = any(each.dtype in (np.float64, np.complex128) for each in layouts)
    single: dict[type, Any] = {} if is_double else {float: np.float32, complex: np.complex64}
    values = [each.item() if hasattr(each, "item") else each for each in numbers.values()]
    for adapter in [*(adapter for _, adapter in found[:1]), *adapters.active]:
        try:
            made = [adapter._full((), each, single.get(type(each), type(each))) for each in values]
        except NotImplementedError:
            continue
        except (TypeError, OverflowError, ValueError) as error:
            raise InputError(f"dynamic names {', '.join(numbers)}, but an array cannot hold {values!r}.") from error
        return dict(zip(numbers, made, strict=True))
    return None


def _is_pytorchs(value: object) -> bool:
    return any(
        cls.__name__ in ("Tensor", "Module") and cls.__module__.startswith("torch") for cls in type(value).__mro__
    )


def _at_hand(function: Any) -> list[Any]:
    """For a call with no arrays: the attributes of its object, and the variables that its own code names."""
    owner = function.__self__ if inspect.ismethod(function) else function
    found = [owner, *getattr(owner, "__dict__", {}).values()]
    if (code := getattr(function, "__code__", None)) is not None:
        found += map(function.__globals__.get, code.co_names)
        for cell in function.__closure__ or ():
            with contextlib.suppress(ValueError):
                found.append(cell.cell_contents)
    return found


def _leaves(values: Iterable[Any], depth: int) -> list[Any]:
    found = []
    for value in values:
        if depth and isinstance(value, list | tuple | Mapping):
            found += _leaves(
                itertools.islice(value.values() if isinstance(value, Mapping) else value, _MOST_ITEMS), depth - 1
            )
        else:
            found.append(value)
    return found
