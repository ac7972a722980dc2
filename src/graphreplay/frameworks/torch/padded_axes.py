"""Following the padded axes of a program's inputs through its ops."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

from graphreplay.ir.program import Buffer, Kind, Op, View, leaves

# Besides the pointwise ops, these keep each axis of their operands in its place.
_KEEP_AXES = re.compile(
    r"_to_copy|clone|copy_|cat|repeat|flip|roll|cum(sum|prod)|_(safe_|log_)?softmax|.*(batch|layer|group|rms)_norm.*"
    r"|convolution|.*pool\dd.*|upsample_.*|.*_pad(.d|_nd)|masked_fill_?|where"
)
_PRODUCTS = ("mm", "addmm", "bmm", "baddbmm")

# The dimensions that an axis may hold, each with whether more speaks for that than a size that is a multiple.
Dimensions = dict[str, bool]


class _Axis(NamedTuple):
    """Of a buffer. A view's axis can be a part of it, or take it in with others."""

    step: int  # in bytes
    size: int
    dimensions: Dimensions


class PaddedAxes:
    """Give it each op in turn. Where there is no rule for an op, an axis counts as padded if it has such a size."""

    def __init__(self, bucket: Mapping[str, int], inputs: Mapping[int, list[tuple[Any, int, str]]]) -> None:
        """`inputs` has an array, an axis and its dimension, by the number of the array's buffer."""
        self._bucket = {name: size for name, size in bucket.items() if size > 1}
        self._made: dict[Buffer, list[_Axis]] = {}
        self._inputs = {
            number: [_Axis(x.stride(at) * x.itemsize, x.shape[at], {name: True}) for x, at, name in axes]
            for number, axes in inputs.items()
            if all(torch.is_tensor(x) for x, _, _ in axes)
        }

    def of(self, view: View, axis: int) -> list[str]:
        return [name for name, is_likely in self._all_of(view)[axis].items() if is_likely and name in self._bucket]

    def note(self, op: Op) -> None:
        for result in (each for each in leaves(op.results) if isinstance(each, View)):
            if result.buffer in op.makes or any(result.buffer is each.buffer for each in op.writes):
                found = zip(result.strides, result.shape, self._through(op, result), strict=True)
                axes = [_Axis(stride * result.dtype.itemsize, size, held) for stride, size, held in found if held]
                self._made[result.buffer] = self._made.get(result.buffer, []) + axes

    def _through(self, op: Op, result: View) -> list[Dimensions]:
        if op.name in _PRODUCTS:
            left, right = [self._all_of(each) for each in op.args if isinstance(each, View)][-2:]
            return [*left[:-1], right[-1]]
        if op.name == "embedding":
            return [*self._all_of(op.args[1]), {}]
        if not (op.operands and (torch.Tag.pointwise in op.target.tags or _KEEP_AXES.fullmatch(op.name))):
            return list(map(self._by_size, result.shape))
        absent: list[Dimensions] = [{}] * len(result.shape)
        operands = [(absent + self._all_of(each))[len(each.shape) :] for each in op.operands]
        return [_joined(list(each)) for each in zip(*operands, strict=True)]

    def _by_size(self, size: int) -> Dimensions:
        return {name: size == padded for name, padded in self._bucket.items() if size % padded == 0}

    def _all_of(self, view: View) -> list[Dimensions]:
        buffer, itemsize = view.buffer, view.dtype.itemsize
        known = self._inputs.get(buffer.number) if buffer.kind is Kind.INPUT else self._made.get(buffer)
        if buffer.kind is Kind.STATE and view.span[1] - view.span[0] == buffer.nbytes:
            known = known or []  # A weight has a padded axis only where the call slices it.
        return [
            self._by_size(size) if known is None or not stride else self._among(known, stride * itemsize, size)
            for size, stride in zip(view.shape, view.strides, strict=True)
        ]

    def _among(self, axes: list[_Axis], step: int, size: int) -> Dimensions:
        found = []
        for axis in (each for each in axes if max(step, each.step) < min(step * size, each.step * each.size)):
            for name, is_likely in axis.dimensions.items():
                padded = self._bucket.get(name, axis.size)
                # The rows of a product, for one, are a batch and a length that a later view parts again.
                if size < axis.size and axis.size > padded and axis.size % padded == 0:
                    found.append({name: size == padded} if size % padded == 0 else {})
                else:
                    found.append({name: is_likely})
        return _joined(found)


def _joined(found: list[Dimensions]) -> Dimensions:
    return {name: any(other.get(name) for other in found) for each in found for name in each}
