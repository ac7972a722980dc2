"""Putting the numbers that `dynamic=` names on the device."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from graphreplay.driver import api
from graphreplay.errors import InputError
from graphreplay.graph import adapters


def as_arrays(
    numbers: dict[str, Any], others: Iterable[Any], is_tensor: Callable[[Any], bool], has_torch: bool
) -> dict[str, Any] | None:
    """In the library of the call's arrays, or None if that is PyTorch. Floats are double only beside one that is."""
    values = _leaves(others, depth=3)
    found = [(each, adapter) for each in values if (adapter := adapters.adapter_of(each))]
    if any(map(is_tensor, values)) or (not found and (has_torch or not api.has_context())):
        return None
    layouts = [layout for each, adapter in found if (layout := adapter.layout(each))]
    is_double = any(each.dtype in (np.float64, np.complex128) for each in layouts)
    single: dict[type, Any] = {} if is_double else {float: np.float32, complex: np.complex64}
    values = [each.item() if hasattr(each, "item") else each for each in numbers.values()]
    for adapter in [adapter for _, adapter in found] or adapters.active:
        try:
            made = [adapter._full((), each, single.get(type(each), type(each))) for each in values]
        except NotImplementedError:
            continue
        except (TypeError, OverflowError, ValueError) as error:
            raise InputError(f"dynamic names {', '.join(numbers)}, but an array cannot hold {values!r}.") from error
        return dict(zip(numbers, made, strict=True))
    return numbers


def _leaves(values: Iterable[Any], depth: int) -> list[Any]:
    found = []
    for value in values:
        if depth and isinstance(value, list | tuple | Mapping):
            found += _leaves(value.values() if isinstance(value, Mapping) else value, depth - 1)
        else:
            found.append(value)
    return found
