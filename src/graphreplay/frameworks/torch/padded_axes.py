"""Following the padded axes of a program's inputs through its ops."""

import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch

from graphreplay.frameworks.torch.ops import op_of
from graphreplay.ir.program import Buffer, Kind, Op, View, leaves
from graphreplay.passes.editing import written_by

# Besides the pointwise ops, these keep each axis of their operands in its place.
_KEEP_AXES = re.compile(
    r"_to_copy|clone|copy_|cat|repeat|flip|roll|cum(sum|prod)|_(safe_|log_)?softmax|.*(batch|layer|group|rms)_norm.*"
    r"|convolution|.*pool\dd.*|upsample_.*|.*_pad(.d|_nd)|masked_fill_?|where|glu"
)
_REDUCTIONS = re.compile(r"(nan)?sum|mean|prod|(a|arg|amin)?(max|min)|logsumexp|linalg_vector_norm|(var|std)(_mean)?")
_PRODUCTS = ("mm", "addmm", "bmm", "baddbmm")
_ALONG_THE_LAST = ("topk", "sort", "kthvalue")


class _Extent(NamedTuple):
    """Where a dimension lies: a step of at least `low`, and less than `high`, moves along it.

    A step counts a buffer's bytes or an axis's elements. An axis can hold several dimensions, as a product's rows do.
    """

    dimension: str
    low: float
    high: float

    def scaled(self, factor: float) -> "_Extent":
        return _Extent(self.dimension, self.low * factor, self.high * factor)


_Axis = set[_Extent]


def _dim_of(op: Op) -> Any:
    return op_of(op.target, "cuda").argument("dim", op.args, op.kwargs)


def axes_of(op: Op, rank: int) -> Sequence[int]:
    """Those along which it reduces, sorts or pools its first operand."""
    if pool := re.search(r"pool(\d)d", op.name):
        return range(rank - int(pool[1]), rank)
    axes = _dim_of(op)
    if axes is None and op.name in _ALONG_THE_LAST:
        axes = -1
    axes = [axes] if type(axes) is int else axes
    return [each % rank for each in axes] if axes and rank else range(rank)


class PaddedAxes:
    """Give it each op in turn. Where nothing else tells, an axis counts as padded if it has a bucket's size."""

    def __init__(self, bucket: Mapping[str, int], inputs: Mapping[int, list[tuple[Any, int, str]]]) -> None:
        """`inputs` has an array, an axis and its dimension, by the number of the array's buffer."""
        self._bucket = {name: size for name, size in bucket.items() if size > 1}
        self._made: dict[Buffer, set[_Extent]] = {}
        self._inputs = {
            number: {_Extent(name, 1, x.shape[at]).scaled(x.stride(at) * x.itemsize) for x, at, name in axes}
            for number, axes in inputs.items()
            if all(torch.is_tensor(x) for x, _, _ in axes)
        }

    def of(self, view: View, axis: int) -> list[str]:
        return sorted(_names(self._all_of(view)[axis]) & self._bucket.keys())

    def note(self, op: Op) -> None:
        changed = written_by(op)
        views = (each for each in leaves(op.results) if isinstance(each, View))
        results = [each for each in views if each.buffer in changed and 0 not in each.shape]
        operands = {each: self._all_of(each) for each in op.reads} if results else {}
        for result in results:
            found = zip(result.strides, self._through(op, operands, result), strict=True)
            extents = {each.scaled(stride * result.dtype.itemsize) for stride, axis in found for each in axis}
            # One that is made from nothing, as by `arange`, may get its padded axis only in a later view.
            if extents or operands:
                self._made.setdefault(result.buffer, set()).update(extents)

    def _through(self, op: Op, operands: dict[View, list[_Axis]], result: View) -> list[_Axis]:
        if not operands or op.target.namespace != "aten":
            return self._matched(operands, result.shape, keeps_order=False)
        first, rank = operands[op.reads[0]], len(result.shape)
        if op.name in _PRODUCTS:
            left, right = [self._all_of(each) for each in op.args if isinstance(each, View)][-2:]
            return [*left[:-1], right[-1]]
        if op.name == "embedding":
            return [*self._all_of(op.args[1]), set()]
        if torch.Tag.pointwise in op.target.tags or _KEEP_AXES.fullmatch(op.name):
            axes = _aligned(operands, result.shape)
            if op.name == "cat" and result.shape[at := _dim_of(op) or 0] == len(op.args[0]):
                axes[at] |= self._by_size(result.shape[at])  # These may be the steps of a loop over the positions.
            return axes
        if _REDUCTIONS.fullmatch(op.name):
            gone = axes_of(op, len(first))
            if rank == len(first):
                return [set() if at in gone else axis for at, axis in enumerate(first)]
            if rank == len(first) - len(gone):
                return [axis for at, axis in enumerate(first) if at not in gone]
        return self._matched(operands, result.shape, keeps_order=True)

    def _matched(self, operands: dict[View, list[_Axis]], shape: tuple[int, ...], keeps_order: bool) -> list[_Axis]:
        """With no rule, an axis is like the operands' axes of its size. One of a new size holds what is left over."""
        axes: list[_Axis] = [set() for _ in shape]
        padded = {view: held for view, held in operands.items() if any(held)}
        for view, held in padded.items():
            for at, size in enumerate(shape):
                alike = [axis for axis, own in zip(held, view.shape, strict=True) if own == size]
                is_paired = keeps_order and len(alike) == shape.count(size)
                axes[at].update(*[alike[shape[:at].count(size)]] if is_paired else alike)
        left_over = _names(*(axis for held in padded.values() for axis in held)) - _names(*axes)
        for axis, size in zip(axes, shape, strict=True):
            if not any(size in view.shape for view in operands):
                axis |= self._by_size(size) | _whole(left_over, size)
        return axes

    def _by_size(self, size: int) -> _Axis:
        return _whole({name for name, padded in self._bucket.items() if size == padded}, size)

    def _all_of(self, view: View) -> list[_Axis]:
        buffer, itemsize = view.buffer, view.dtype.itemsize
        known = self._inputs.get(buffer.number) if buffer.kind is Kind.INPUT else self._made.get(buffer)
        if buffer.kind is Kind.STATE and view.span[1] - view.span[0] == buffer.nbytes:
            known = known or set()  # A weight has a padded axis only where the call slices it.
        return [
            self._by_size(size) if known is None or not stride else _along(known, stride * itemsize, size)
            for size, stride in zip(view.shape, view.strides, strict=True)
        ]


def _along(extents: set[_Extent], step: int, size: int) -> _Axis:
    """Those of a buffer's extents that an axis reaches, in the axis's own elements."""
    reached = (each for each in extents if step < each.high and max(each.low, step) <= step * (size - 1))
    return {_Extent(name, max(low / step, 1), min(high / step, size)) for name, low, high in reached}


def _aligned(operands: dict[View, list[_Axis]], shape: tuple[int, ...]) -> list[_Axis]:
    """From the last axis, as in broadcasting."""
    axes: list[_Axis] = [set() for _ in shape]
    for view, held in operands.items():
        for at in range(-min(len(held), len(shape)), 0):
            axes[at] |= held[at] if view.shape[at] == shape[at] else _whole(_names(held[at]), shape[at])
    return axes


def _whole(names: set[str], size: int) -> _Axis:
    return {_Extent(name, 1, size) for name in names if size > 1}


def _names(*axes: _Axis) -> set[str]:
    return {each.dimension for axis in axes for each in axis}
