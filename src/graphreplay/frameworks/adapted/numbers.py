"""Putting the numbers that `dynamic=` names on the device."""

import contextlib
import inspect
import itertools
from collections.abc import Callable, Iterable, Mapping
from types import SimpleNamespace
from typing import Any

import numpy as np

from graphreplay.driver import api
from graphreplay.errors import InputError
from graphreplay.graph import adapters
from graphreplay.graph.adapters import Adapter
from graphreplay.reasons import Origin, origin_of_module, within

_MOST_ITEMS, _MOST_VALUES = 32, 512  # of one container, and in all

_Library = tuple[Adapter | None, bool]  # None for PyTorch; and whether its arrays have only single precision


class NumberPlacer:
    """Puts one function's numbers in the library of each call's arrays, or failing those, of its state's."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        self._of_state: _Library | None = None

    def __call__(self, numbers: dict[str, Any], others: Iterable[Any], has_torch: bool) -> dict[str, Any] | None:
        """None if they are PyTorch's to place."""
        if (found := _library_among(others)) is None:
            found = self._of_state = self._of_state or _library_among(_at_hand(self._function))
        adapter, is_single = found or (None, False)
        if adapter is None and (found or has_torch or not api.has_context()):
            return None
        single: dict[type, Any] = {float: np.float32, complex: np.complex64} if is_single else {}
        values = [each.item() if hasattr(each, "item") else each for each in numbers.values()]
        for maker in filter(None, (adapter, *adapters.active)):
            try:
                made = [maker._full((), each, single.get(type(each), type(each))) for each in values]
            except NotImplementedError:
                continue
            except (TypeError, OverflowError, ValueError) as error:
                raise InputError(f"dynamic names {', '.join(numbers)}, but an array cannot hold {values!r}.") from error
            return dict(zip(numbers, made, strict=True))
        return None


def _library_among(values: Iterable[Any]) -> _Library | None:
    queue, first, sizes = list(values), None, set()
    for value in itertools.islice(queue, _MOST_VALUES):
        cls = type(value)
        if (adapter := adapters.adapter_of(value)) is not None:
            first = first or adapter
            if (layout := adapter.layout(value)) is not None and layout.dtype.kind in "fc":
                sizes.add(layout.dtype.itemsize // (1 + (layout.dtype.kind == "c")))
        elif isinstance(value, list | tuple | Mapping):
            queue += itertools.islice(value.values() if isinstance(value, Mapping) else value, _MOST_ITEMS)
        elif any(each.__name__ in ("Tensor", "Module") and within(each.__module__, ("torch",)) for each in cls.__mro__):
            return None, False
        elif origin_of_module(cls.__module__) is Origin.USER or cls is SimpleNamespace:
            fields = [getattr(value, name, None) for name in getattr(cls, "__slots__", ())]
            queue += itertools.islice([*getattr(value, "__dict__", {}).values(), *fields], _MOST_ITEMS)
    return None if first is None else (first, max(sizes, default=8) < 8)


def _at_hand(function: Any) -> list[Any]:
    """Its object, and the variables that its own code names."""
    found = [function.__self__ if inspect.ismethod(function) else function]
    if (code := getattr(function, "__code__", None)) is not None:
        found += map(function.__globals__.get, code.co_names)
        for cell in function.__closure__ or ():
            with contextlib.suppress(ValueError):
                found.append(cell.cell_contents)
    return found
