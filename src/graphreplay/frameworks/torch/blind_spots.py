"""Finding the ops of a program at which padding does harm only for some values, so that a check could miss it."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from graphreplay.backend import BlindSpot
from graphreplay.frameworks.torch.padded_axes import PaddedAxes, axes_of
from graphreplay.ir.program import Buffer, Kind, Op, Program, View, ops_of
from graphreplay.passes.editing import written_by

_PICKS = re.compile(r"(a|arg|amin|cum)?(max|min)|topk|sort|kthvalue|(adaptive_)?max_pool\dd(_with_indices)?")
_ORDERINGS = ("lt", "le", "gt", "ge")
_SUMS = re.compile(r"(add|sub)_?")
_UNBOUNDED = re.compile(r"(add|sub|mul|copy)_?|clone|_to_copy|repeat")  # unlike a clamp or a remainder
_PICKED = "it picks the largest or smallest value with no mask, which could be the padding"
_SHIFTED = "it adds an offset to a range of indices, whose padded end could be out of bounds"


def blind_spots(
    program: Program, bucket: Mapping[str, int], inputs: Mapping[int, list[tuple[Any, int, str]]]
) -> list[BlindSpot]:
    ops, padded = list(ops_of(program.body)), PaddedAxes(bucket, inputs)
    for op in ops:
        padded.note(op)
    return [*_unmasked_picks(ops, padded), *_shifted_ranges(ops, padded)]


def _unmasked_picks(ops: list[Op], padded: PaddedAxes) -> Iterator[BlindSpot]:
    """A value may be masked if a second input has gone into it, or a boolean that is no threshold on real values."""
    inputs: defaultdict[Buffer, set[Buffer]] = defaultdict(set)
    masked: set[Buffer] = set()
    thresholds: set[Buffer] = set()
    for op in ops:
        buffers = {view.buffer for view in op.operands}
        sources = {each for buffer in buffers for each in ([buffer] if buffer.kind is Kind.INPUT else inputs[buffer])}
        booleans = {view.buffer for view in op.operands if view.dtype is torch.bool}
        compares = op.name in _ORDERINGS and sources and op.operands[0].dtype.is_floating_point
        if compares or (booleans and booleans <= thresholds):
            thresholds.update(written_by(op))
        if len(sources) > 1 or buffers & masked or booleans - thresholds:
            masked.update(written_by(op))
        elif sources:
            inputs.update(dict.fromkeys(written_by(op), sources))
            is_pick = _PICKS.fullmatch(op.name) and op.target.namespace == "aten"
            if is_pick and (values := op.operands[0]).dtype.is_floating_point:
                names = (name for axis in axes_of(op, len(values.shape)) for name in padded.of(values, axis))
                yield from (BlindSpot(name, _PICKED, op.source) for name in names)


def _shifted_ranges(ops: list[Op], padded: PaddedAxes) -> Iterator[BlindSpot]:
    """As in `table[start + arange(length)]`. On a GPU, an index that is out of bounds stops the device for good."""
    kinds: defaultdict[Buffer, set[Kind]] = defaultdict(set)  # of all that has gone into each
    spots: defaultdict[Buffer, set[BlindSpot]] = defaultdict(set)

    def kinds_in(view: View) -> set[Kind]:
        return kinds[view.buffer] | {view.buffer.kind}

    for op in ops:
        shifted = {spot for view in op.operands for spot in spots[view.buffer]}
        if op.can_trap:
            yield from shifted
        terms = [each for each in op.args if isinstance(each, View) and each.dtype in (torch.int32, torch.int64)]
        if _SUMS.fullmatch(op.name) and len(terms) == 2:
            for run, offset in (terms, terms[::-1]):
                if Kind.INPUT not in kinds_in(run) and kinds_in(offset) & {Kind.INPUT, Kind.STATE}:
                    axes = [at for at in range(-len(run.shape), 0) if _is_constant_along(offset, at)]
                    shifted.update(BlindSpot(name, _SHIFTED, op.source) for at in axes for name in padded.of(run, at))
        given = {kind for view in op.reads for kind in kinds_in(view)}
        for buffer in written_by(op):
            kinds[buffer], spots[buffer] = given, shifted if _UNBOUNDED.fullmatch(op.name) else set()


def _is_constant_along(view: View, axis: int) -> bool:
    """The axis counts from the last, as in broadcasting."""
    return -axis > len(view.shape) or view.shape[axis] == 1 or not view.strides[axis]
