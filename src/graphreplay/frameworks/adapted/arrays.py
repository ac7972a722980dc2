"""The `Arrays` interface for libraries that have an `Adapter`."""

import contextlib
import functools
import inspect
import itertools
import operator
import sys
from collections.abc import Callable, Mapping, Sequence
from types import CodeType
from typing import Any

import numpy as np

from graphreplay.backend import Arrays
from graphreplay.driver import device_memory, devices
from graphreplay.graph import adapters, current_streams, layouts
from graphreplay.graph.adapters import Adapter, Objection
from graphreplay.graph.layouts import Layout, span_of
from graphreplay.ir.spans import overlap
from graphreplay.reasons import within
from graphreplay.runtime.external import raw

_TOLERANCES = {"float16": 1e-2, "bfloat16": 5e-2, "float32": 1e-4, "complex64": 1e-4}
_writes = itertools.count()


def adapter_for(array: Any) -> Adapter:
    adapter = adapters.adapter_of(array)
    assert adapter is not None
    return adapter


def layout_of(array: Any) -> Layout:
    layout = adapter_for(array).layout(array)
    assert layout is not None
    return layout


def stream_of(adapter: Adapter) -> int:
    stream = adapter.current_stream()
    return current_streams.stream_to_launch_on() if stream is None else stream


def to_host(layout: Layout) -> Any:
    start, end = span_of(layout)
    if start == end:
        return np.empty(layout.shape, layout.dtype)
    with devices.on_device(layout.device):
        current_streams.wait()
        contents = device_memory.read(start, end - start)
    return np.ndarray(layout.shape, layout.dtype, contents, layout.address - start, layout.strides)


class AdaptedArrays(Arrays):
    attributes_of = staticmethod(raw.attributes_of)

    def __init__(self) -> None:
        self.refresh()

    def refresh(self) -> None:
        present = adapters.present()
        self.array_types = tuple(each.array_type for each in present)
        classes: list[type] = list(map(type, present))
        self.launchers = (*raw.PACKAGES, *(name for each in present for name in each.internals))
        self.framework_modules = self.internals = (*self.launchers, "cuda.pathfinder")
        self._adapters_code = frozenset[int]().union(*map(_code_of, classes))

    def is_compiler(self, code: CodeType, module: dict[str, Any]) -> bool:
        """An adapter's methods may be the user's code, but are no part of a call."""
        return id(code) in self._adapters_code

    def objection(self, name: str) -> Objection | None:
        concerned = (each for each in adapters.active if within(name, each.packages + each.internals))
        return next((found for each in concerned if (found := each.objection(name))), None)

    def is_adapted(self, array: Any) -> bool:
        return True

    def matcher(self, arrays: Sequence[Any]) -> Callable[..., bool]:
        classes, layouts = list(map(type, arrays)), [adapter_for(each).layout for each in arrays]
        expected = [layout_of(each)[1:] for each in arrays]

        def matches(*given: Any) -> bool:
            for array, cls, layout, description in zip(given, classes, layouts, expected, strict=True):
                if type(array) is not cls or (layout(array) or ())[1:] != description:
                    return False
            return len(given) < 2 or len(set(map(id, given))) == len(given)

        return matches

    def describe(self, array: Any) -> tuple[Any, ...] | None:
        adapter = adapter_for(array)
        # A copy would lose a subclass.
        layout = adapter.layout(array) if type(array) is adapter.array_type else None
        return layout and (layout.shape, type(array), *layout[2:])

    def format(self, description: tuple[Any, ...]) -> dict[str, str]:
        shape, cls, strides, dtype, device = description
        facts = {"shape": shape, "strides": strides, "dtype": dtype, "device": f"cuda:{device}"}
        return {name: str(value) for name, value in facts.items()} | {"class": f"{cls.__module__}.{cls.__name__}"}

    def placement(self, array: Any) -> tuple[Any, ...]:
        return adapter_for(array).layout(array) or ()

    def put_back(self, array: Any, placement: tuple[Any, ...]) -> None:
        with contextlib.suppress(AttributeError, ValueError, IndexError):
            array.shape = placement[1]

    def not_copied(self, array: Any, code: CodeType | None = None) -> set[str]:
        return {"base"} if getattr(array, "base", None) is not None else set()

    def understands(self, value: object) -> bool:
        return raw.is_handle(value) or any(each._understands(value) for each in adapters.active)

    def write_count(self, array: Any) -> int:
        """Nothing counts the writes, so each look finds one more."""
        return next(_writes)

    def copy(self, array: Any) -> Any:
        return _copied(adapter_for(array), layout_of(array))

    def alias(self, array: Any) -> Any:
        return adapter_for(array).view(layout_of(array), array)

    def shares_memory(self, array: Any, others: Sequence[Any]) -> bool:
        span = span_of(layout_of(array))
        return any(overlap(span, span_of(layout_of(each))) for each in others)

    def probe(self, arrays: Sequence[Any]) -> Callable[[], tuple[list[bool], bool]]:
        before = list(map(sys.getrefcount, arrays))
        return lambda: (list(map(operator.gt, map(sys.getrefcount, arrays), before)), False)

    def write(self, array: Any, values: Any, before: Any) -> None:
        layouts.copy(layout_of(array), layout_of(values), stream_of(adapter_for(array)))

    def resized(self, array: Any, sizes: Mapping[int, int], fill: Any) -> Any:
        adapter, layout = adapter_for(array), layout_of(array)
        shape = tuple(sizes.get(axis, size) for axis, size in enumerate(layout.shape))
        padded, common = adapter._full(shape, fill, layout.dtype), tuple(map(min, shape, layout.shape))
        layouts.copy(layout_of(padded)._replace(shape=common), layout._replace(shape=common), stream_of(adapter))
        return padded

    def narrowed(self, array: Any, sizes: Mapping[int, int]) -> Any:
        layout = layout_of(array)
        part = layout._replace(shape=tuple(sizes.get(axis, size) for axis, size in enumerate(layout.shape)))
        return array if part == layout else _copied(adapter_for(array), part)

    def scale_of(self, array: Any) -> float:
        values = to_host(layout_of(array))
        is_numeric = values.dtype.kind in "biu" or _usual_tolerance(values.dtype)
        if not is_numeric or not (sizes := np.abs(values[np.isfinite(values)] * 1.0)).size:
            return 0.0
        return float(np.median(sizes) or sizes.max())

    def scaled_difference(self, got: Any, want: Any, tolerance: float, least_scale: float = 0) -> str | None:
        share = _usual_tolerance(np.dtype(layout_of(want).dtype))
        return self.difference(got, want, share, share and share * max(self.scale_of(want), least_scale))

    def difference(self, got: Any, want: Any, rtol: float | None, atol: float | None) -> str | None:
        if type(got) is not type(want):
            return f"a {type(got).__name__} against a {type(want).__name__}."
        first, second = to_host(layout_of(got)), to_host(layout_of(want))
        if (first.shape, first.dtype) != (second.shape, second.dtype):
            return f"{first.dtype} {first.shape} against {second.dtype} {second.shape}."
        if first.tobytes() == second.tobytes():
            return None
        usual = _usual_tolerance(second.dtype)
        rtol, atol = usual if rtol is None else rtol, usual if atol is None else atol
        is_numeric = second.dtype.kind != "V" and (rtol or atol or usual)
        close = np.isclose(first, second, rtol, atol, equal_nan=True) if is_numeric else first == second
        return None if close.all() else f"{close.size - close.sum():,} of {close.size:,} elements differ."


@functools.cache
def _code_of(cls: type) -> frozenset[int]:
    methods = (inspect.unwrap(each) for _, each in inspect.getmembers(cls, inspect.isfunction))
    return frozenset(id(each.__code__) for each in methods)


def _usual_tolerance(dtype: Any) -> float:
    return _TOLERANCES.get(dtype.name, 1e-9 if dtype.kind in "fc" else 0)


def _copied(adapter: Adapter, layout: Layout) -> Any:
    size = span_of(Layout.dense(0, layout.shape, layout.dtype, layout.device))[1]
    address, owner = adapter.allocate(max(size, 1))
    dense = Layout.dense(address, layout.shape, layout.dtype, layout.device)
    layouts.copy(dense, layout, stream_of(adapter))
    return adapter.view(dense, owner)
