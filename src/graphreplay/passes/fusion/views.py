"""From a position in a view to one in its buffer and back, and whether two views share elements."""

import functools
import math
from collections.abc import Sequence

from graphreplay.ir.program import View
from graphreplay.ir.spans import overlap
from graphreplay.passes.fusion.index import Index, total, variable

Position = Sequence[Index]  # an index for each axis
_Layout = tuple[int, tuple[int, ...], tuple[int, ...]]  # offset, shape, strides


def size_of(view: View) -> int:
    return math.prod(view.shape)


def is_row_major(view: View) -> bool:
    axes = enumerate(zip(view.shape, view.strides, strict=True))
    return all(size < 2 or stride == math.prod(view.shape[axis + 1 :]) for axis, (size, stride) in axes)


def fills_half(view: View) -> bool:
    """Whether its elements are at least half of its buffer."""
    return 2 * size_of(view) * view.dtype.itemsize >= view.buffer.nbytes and not has_repeats(view)


def channels_last(view: View) -> View:
    """Of images, with the strides of that layout."""
    _, channels, height, width = view.shape
    return view._replace(strides=(height * width * channels, 1, width * channels, channels))


def address(view: View, position: Position) -> Index:
    """In elements from the start of the buffer."""
    return total([Index(view.offset), *(index * stride for index, stride in zip(position, view.strides, strict=True))])


def broadcast(view: View, position: Position) -> list[Index]:
    """The position in this view that a position in a view broadcast from it stands for."""
    own = position[len(position) - len(view.shape) :]
    return [index if size > 1 else Index() for index, size in zip(own, view.shape, strict=True)]


def in_memory_order(view: View, count: Index) -> list[Index]:
    """The position of the element that comes after `count` others."""
    position, unit = [Index()] * len(view.shape), 1
    for axis in _axes(view.shape, view.strides):
        position[axis] = count // unit % view.shape[axis]
        unit *= view.shape[axis]
    return position


def _axes(shape: Sequence[int], strides: Sequence[int]) -> list[int]:
    """Those of more than one element, the innermost first."""
    return sorted((axis for axis, size in enumerate(shape) if size > 1), key=lambda axis: (strides[axis], -axis))


def has_repeats(view: View) -> bool:
    """Whether two of its elements may be one."""
    reach = 0
    for axis in _axes(view.shape, view.strides):
        if view.strides[axis] <= reach:
            return True
        reach += (view.shape[axis] - 1) * view.strides[axis]
    return False


def locate(view: View, element: Index) -> list[Index]:
    """The position of an element of the buffer, for a view that `contains` it."""
    position, distance = [Index()] * len(view.shape), element - view.offset
    for axis in reversed(_axes(view.shape, view.strides)):
        position[axis] = distance // view.strides[axis] % view.shape[axis]
        distance %= view.strides[axis]
    return position


def contains(outer: View, inner: View) -> bool:
    """False if that cannot be shown."""
    return outer.buffer is inner.buffer and outer.dtype == inner.dtype and _relation(outer[2:5], inner[2:5]) is True


def may_overlap(first: View, second: View) -> bool:
    if first.buffer is not second.buffer or 0 in first.shape or 0 in second.shape:
        return False
    if not overlap(first.span, second.span):
        return False
    layouts = first[2:5], second[2:5]
    return first.dtype != second.dtype or False not in (_relation(*layouts), _relation(*layouts[::-1]))


@functools.lru_cache(4096)
def _relation(outer: _Layout, inner: _Layout) -> bool | None:
    """True if all elements of the inner layout are the outer one's, False if none is, and otherwise None."""
    if outer == inner:
        return True
    (offset, shape, strides), names = outer, map(str, range(len(inner[1])))
    steps = (variable(f"i{name}", size) * stride for name, size, stride in zip(names, *inner[1:], strict=True))
    distance = total([Index(inner[0] - offset), *steps])
    runs: list[list[int]] = []  # a stride and a size, for axes that follow each other with no gap
    for axis in _axes(shape, strides):
        if runs and strides[axis] <= sum((size - 1) * stride for stride, size in runs):
            return None
        if runs and strides[axis] == math.prod(runs[-1]):
            runs[-1][1] *= shape[axis]
        elif strides[axis]:
            runs.append([strides[axis], shape[axis]])
    is_inside = True
    for stride, size in [*reversed(runs), [1, 1]]:
        digit, distance = distance // stride, distance % stride
        if digit.low >= size or digit.high < 0:
            return False
        is_inside &= digit.low >= 0 and digit.high < size
    return is_inside or None
