"""Arrays of any library, through `__cuda_array_interface__`."""

import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from graphreplay.driver import memory, streams
from graphreplay.errors import InputError


class ArrayFacts(NamedTuple):
    shape: tuple[int, ...]
    dtype: str
    device: str
    has_data: bool = True


class _Layout:
    def __init__(self, array: Any) -> None:
        interface = array.__cuda_array_interface__
        self.address, self.shape = int(interface["data"][0] or 0), tuple(interface["shape"])
        self.dtype, self.stream = np.dtype(interface["typestr"]), interface.get("stream")
        dense = [self.dtype.itemsize * math.prod(self.shape[axis + 1 :]) for axis in range(len(self.shape))]
        self.strides = tuple(interface.get("strides") or dense)
        reaches = [(size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True)]
        self.start = self.address + sum(min(reach, 0) for reach in reaches)
        self.end = self.address + sum(max(reach, 0) for reach in reaches) + self.dtype.itemsize

    def is_same(self, other: "_Layout") -> bool:
        return (self.address, self.strides) == (other.address, other.strides)


def facts_of(array: Any, device: int) -> ArrayFacts | None:
    """None for anything else. An array with no memory is taken to be on `device`."""
    if not hasattr(array, "__cuda_array_interface__"):
        return None
    layout = _Layout(array)
    found = memory.device_of(layout.address) if layout.address else device
    place = "cpu" if found is None else f"cuda:{found}"
    return ArrayFacts(layout.shape, layout.dtype.name, place, bool(layout.address) or 0 in layout.shape)


def copy_arrays(targets: Sequence[Any], sources: Sequence[Any], stream: int) -> None:
    pairs = {index: (_Layout(target), _Layout(sources[index])) for index, target in enumerate(targets)}
    pairs = {index: pair for index, pair in pairs.items() if 0 not in pair[0].shape and not pair[0].is_same(pair[1])}
    for index, (_, source) in pairs.items():
        if any(source.start < target.end and target.start < source.end for target, _ in pairs.values()):
            raise InputError(f"Input {index} lies in the graph's own inputs, which the copy overwrites. Pass a copy.")
    for target, source in pairs.values():
        if source.stream not in (None, stream):
            streams.order(source.stream, stream)
        _copy(target, source, stream)


def _copy(target: _Layout, source: _Layout, stream: int) -> None:
    """The driver copies rows of adjacent bytes. Further axes are looped over."""
    axes = [axis for axis in zip(target.shape, target.strides, source.strides, strict=True) if axis[0] > 1]
    width = target.dtype.itemsize
    while (axis := next((each for each in axes if each[1] == each[2] == width), None)) is not None:
        axes.remove(axis)
        width *= axis[0]
    rows = max((each for each in axes if min(each[1:]) >= width), default=(1, width, width))
    if rows in axes:
        axes.remove(rows)
    for position in itertools.product(*(range(size) for size, _, _ in axes)):
        to = target.address + sum(index * each[1] for index, each in zip(position, axes, strict=True))
        origin = source.address + sum(index * each[2] for index, each in zip(position, axes, strict=True))
        memory.copy_rows(to, rows[1], origin, rows[2], width, rows[0], stream)
