"""Arrays of any library, as addresses and strides."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from graphreplay.driver import device_memory
from graphreplay.errors import InputError


class ArrayFacts(NamedTuple):
    shape: tuple[int, ...]
    dtype: str
    device: str
    has_data: bool = True


class Layout(NamedTuple):
    """Where an array's elements lie. `address` is the first one's, `strides` are in bytes, and `dtype` is NumPy's."""

    address: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: Any
    device: int

    @classmethod
    def dense(cls, address: int, shape: Sequence[int], dtype: Any, device: int) -> "Layout":
        """In row-major order."""
        dtype = np.dtype(dtype)
        strides = tuple(dtype.itemsize * math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
        return cls(address, tuple(shape), strides, dtype, device)


def span_of(layout: Layout) -> tuple[int, int]:
    """From its lowest byte to the one after its highest."""
    if 0 in layout.shape:
        return layout.address, layout.address
    reaches = [(size - 1) * stride for size, stride in zip(layout.shape, layout.strides, strict=True)]
    end = layout.address + sum(max(reach, 0) for reach in reaches) + layout.dtype.itemsize
    return layout.address + sum(min(reach, 0) for reach in reaches), end


def layout_by_interface(array: Any, device: int) -> Layout:
    """Through `__cuda_array_interface__`. One with no memory is taken to be on `device`, and one on the host on -1."""
    interface = array.__cuda_array_interface__
    address = int(interface["data"][0] or 0)
    found = device_memory.device_of(address) if address else device
    layout = Layout.dense(address, interface["shape"], np.dtype(interface["typestr"]), -1 if found is None else found)
    return layout._replace(strides=tuple(interface.get("strides") or layout.strides))


def facts_from(layout: Layout) -> ArrayFacts:
    place = "cpu" if layout.device < 0 else f"cuda:{layout.device}"
    return ArrayFacts(layout.shape, layout.dtype.name, place, bool(layout.address) or 0 in layout.shape)


def copy_inputs(targets: Sequence[Layout], sources: Sequence[Layout], stream: int) -> None:
    pairs = {index: pair for index, pair in enumerate(zip(targets, sources, strict=True)) if pair[0] != pair[1]}
    overwritten = [span_of(target) for target, _ in pairs.values()]
    for index, (start, end) in ((index, span_of(source)) for index, (_, source) in pairs.items()):
        if any(start < high and low < end for low, high in overwritten):
            raise InputError(f"Input {index} lies in the graph's own inputs, which the copy overwrites. Pass a copy.")
    for target, source in pairs.values():
        copy(target, source, stream)


def copy(target: Layout, source: Layout, stream: int) -> None:
    """Only the elements are written, not the gaps between them."""
    for rows in _rows(target, source):
        device_memory.copy_rows(*rows, stream)


def _rows(target: Layout, source: Layout) -> Iterator[tuple[int, int, int, int, int, int]]:
    """The driver copies rows of adjacent bytes. Further axes are looped over."""
    if 0 in target.shape:
        return
    to, origin, axes = target.address, source.address, []
    for size, first, second in zip(target.shape, target.strides, source.strides, strict=True):
        if first < 0 and second < 0:
            to, origin, first, second = to + (size - 1) * first, origin + (size - 1) * second, -first, -second
        if size > 1 and (first or second):
            axes.append((size, first, second))
    width = target.dtype.itemsize
    while (axis := next((each for each in axes if each[1] == each[2] == width), None)) is not None:
        axes.remove(axis)
        width *= axis[0]
    rows = max((each for each in axes if min(each[1:]) >= width), default=(1, width, width))
    if rows in axes:
        axes.remove(rows)
    for position in itertools.product(*(range(size) for size, _, _ in axes)):
        steps = [sum(index * each[side] for index, each in zip(position, axes, strict=True)) for side in (1, 2)]
        yield to + steps[0], rows[1], origin + steps[1], rows[2], width, rows[0]
