"""Keeping images in the channels-last layout from one convolution to the next.

cuDNN's fastest kernels need that layout, so for any other it converts the image, the weight and the result on each
call. This pass adds copies only where the layout changes, and fusion joins them to the ops beside them.
"""

import dataclasses
import itertools
import re
from collections import Counter
from collections.abc import Callable, Hashable
from typing import Any

import torch

from graphreplay.frameworks.torch.fusion.lowering import lower
from graphreplay.frameworks.torch.private_settings import convolution_settings
from graphreplay.ir.program import Block, Buffer, Kind, Op, Program, View, buffers_of, leaves, mentions
from graphreplay.passes.editing import key_of, with_views
from graphreplay.passes.fusion.views import channels_last, is_row_major, size_of

KeepsBits = Callable[[Op], bool]  # whether an op computes the same in both layouts

_aten = torch.ops.aten
# Ops for lists need equal strides, and a batch norm can have another formula for each layout.
_BOUND_TO_LAYOUT = re.compile("_foreach_|_fused_|batch_norm")
# In float32 the two layouts seldom give the same bits.
_DTYPES = (torch.float16, torch.bfloat16)
# Fused kernels transpose element by element, which is quick only within the GPU's cache.
_LARGEST_IMAGE = 8 << 20
_ALIGNMENT = 32  # bytes, up to which cuDNN's choice of a kernel depends on an address


def to_channels_last(
    program: Program, keeps_bits: KeepsBits, is_quicker: Callable[[Op], bool] | None = None
) -> tuple[Program, int]:
    """With the number of convolutions that it changed. The program must have only ops.

    If it is given, `is_quicker` chooses the convolutions, whose bits may then change.
    """
    ops = [each for each in program.body if isinstance(each, Op)]
    dtypes = (*_DTYPES, torch.float32) if is_quicker else _DTYPES
    convolutions = {each for each in ops if _is_convolution(each) and each.results.dtype in dtypes}
    if not any(map(_converts, convolutions)) or any(each.is_in_backward for each in ops):
        return program, 0
    rewriter = _Rewriter(program, ops, keeps_bits, is_quicker)
    for op in ops:
        rewriter.add(op, op in convolutions)
    return dataclasses.replace(program, body=rewriter.body) if rewriter.count else program, rewriter.count


def in_channels_last(convolution: Op) -> Op:
    return with_views(convolution, lambda view: channels_last(view) if len(view.shape) == 4 else view)


def _is_image(view: Any) -> bool:
    """Whether it is a whole buffer in the usual layout, which differs from channels-last."""
    if not isinstance(view, View) or len(view.shape) != 4 or view.shape[1] < 2 or view.shape[2:] == (1, 1):
        return False
    is_whole = 0 < size_of(view) * view.dtype.itemsize == view.buffer.nbytes <= _LARGEST_IMAGE
    return is_whole and is_row_major(view) and not (view.is_conjugated or view.is_negated)


def _is_convolution(op: Op) -> bool:
    """One that is not transposed, and that a trial can repeat as it was captured."""
    if (
        op.target is not _aten.convolution.default
        or op.is_on_host
        or op.args[6]
        or op.settings != convolution_settings()
    ):
        return False
    is_usual = all(is_row_major(each) and not each.span[0] % _ALIGNMENT for each in op.operands)
    return is_usual and _is_image(op.args[0]) and _is_image(op.results)


def _converts(convolution: Op) -> bool:
    """Whether it took more kernels than one, and one for its bias."""
    return len(convolution.nodes) > 1 + (convolution.args[2] is not None)


class _Rewriter:
    def __init__(
        self, program: Program, ops: list[Op], keeps_bits: KeepsBits, is_quicker: Callable[[Op], bool] | None
    ) -> None:
        self._keeps_bits, self._is_quicker, self._mentions = keeps_bits, is_quicker, Counter(mentions(ops))
        self._outcomes: dict[Hashable, bool] = {}
        self._escaping = program.escaping
        temporaries = (each for each in buffers_of([*program.setup, *ops]) if each.kind is Kind.TEMPORARY)
        self._numbers = itertools.count(1 + max(each.number for each in temporaries))
        made = {x.buffer: x for op in ops for x in leaves(op.results) if _is_image(x) and x.buffer in op.makes}
        self._movable = set(made.values()) - {made.get(each) for each in self._escaping}
        for op in (each for each in ops if each.writes):
            is_free = self._takes_any_layout(op)
            self._movable -= {
                made.get(x.buffer) for x in op.writes if not (is_free and _is_same(x, made.get(x.buffer)))
            }
        self._moved: dict[Buffer, View] = {}  # those that are now channels-last, with their recorded views
        self._copies: dict[View, View] = {}  # in the other layout, until the next write
        self.body: Block = []
        self.count = 0

    def add(self, op: Op, is_convolution: bool) -> None:
        if is_convolution and self._gains(op) and self._passes(self._is_quicker or self._keeps_bits, op):
            self._add_convolution(op)
        elif self._moved.keys().isdisjoint(mentions([op])):
            self.body.append(op)
        elif "batch_norm" in op.name and (result := self._movable_result(op)) and lower(op) is not None:
            self._add_between_copies(op, result)
        elif self._takes_any_layout(op) and ("pool" not in op.name or self._passes(self._keeps_bits, op)):
            if result := self._movable_result(op):
                self._moved[result.buffer] = result
            changed = with_views(op, lambda x: channels_last(x) if self._is_moved(x) else self._as_recorded(x, op))
            # With no origin, since it may launch other kernels than the recorded op.
            self.body.append(dataclasses.replace(changed, origin=None))
        else:
            self.body.append(with_views(op, lambda view: self._as_recorded(view, op)))
        if written := {view.buffer for view in op.writes}:
            # Any older buffer may share memory with one that is written.
            kept = (x for x in self._copies if x.buffer not in written and x.buffer.kind is Kind.TEMPORARY)
            self._copies = {view: self._copies[view] for view in kept}

    def _passes(self, trial: Callable[[Op], bool], op: Op) -> bool:
        """Layers repeat. No outcome is kept for later captures, since cuDNN plans again on each thread."""
        if (key := key_of(op, lambda buffer: None)) not in self._outcomes:
            self._outcomes[key] = trial(op)
        return self._outcomes[key]

    def _gains(self, op: Op) -> bool:
        """Whether the convolution would need fewer conversions."""
        if op.results not in self._movable or op.args[0].buffer in self._escaping:
            return False
        return _converts(op) or self._is_moved(op.args[0])

    def _takes_any_layout(self, op: Op) -> bool:
        """Sums take rows as they lie in memory, and the indices of a pooling can depend on the layout."""
        if op.can_trap or _BOUND_TO_LAYOUT.search(op.name) or (op.writes and "pool" in op.name):
            return False
        if any(self._mentions[each] > 1 or each in self._escaping for each in op.makes[1:]):
            return False
        return (stores := lower(op)) is not None and not any(each.rows for each in stores)

    def _add_convolution(self, op: Op) -> None:
        image, weight, bias = op.args[0], *(each and self._as_recorded(each, op) for each in op.args[1:3])
        image = channels_last(image) if self._is_moved(image) else self._copy(self._as_recorded(image, op), op)
        weight = weight if weight.shape[1] == 1 or weight.shape[2:] == (1, 1) else self._copy(weight, op)
        changed = dataclasses.replace(op, args=(image, weight, bias, *op.args[3:]), origin=None)
        changed.approximation = () if self._is_quicker else None
        changed.operands = changed.reads = tuple(each for each in (image, weight, bias) if each)
        changed.results, self._moved[op.results.buffer] = channels_last(op.results), op.results
        self.body.append(changed)
        self.count += 1

    def _add_between_copies(self, op: Op, result: View) -> None:
        """It keeps its layout, which costs nothing once the copies are fused with it."""
        own = self._on_new_buffer(result)

        def changed(view: View) -> View:
            return view._replace(buffer=own.buffer) if view.buffer is result.buffer else self._as_recorded(view, op)

        self.body.extend((with_views(op, changed), _clone(channels_last(result), own, op)))
        self._moved[result.buffer] = result

    def _movable_result(self, op: Op) -> View | None:
        result = next(leaves(op.results), None)
        return result if isinstance(result, View) and result in self._movable and result.buffer in op.makes else None

    def _is_moved(self, view: View) -> bool:
        return _is_same(view, self._moved.get(view.buffer))

    def _as_recorded(self, view: View, user: Op) -> View:
        """The same view, of values in their recorded layout."""
        if (image := self._moved.get(view.buffer)) is None or view.buffer in user.makes:
            return view
        return view._replace(buffer=self._copy(channels_last(image), user).buffer)

    def _copy(self, view: View, user: Op) -> View:
        """In the other layout."""
        if view not in self._copies:
            self._copies[view] = self._on_new_buffer(self._moved.get(view.buffer) or channels_last(view))
            self.body.append(_clone(self._copies[view], view, user))
        return self._copies[view]

    def _on_new_buffer(self, view: View) -> View:
        buffer = Buffer(Kind.TEMPORARY, next(self._numbers), size_of(view) * view.dtype.itemsize)
        return view._replace(buffer=buffer, offset=0)


def _clone(copy: View, view: View, like: Op) -> Op:
    layout = {"memory_format": torch.contiguous_format if is_row_major(copy) else torch.channels_last}
    op = Op(name="clone", source=like.source, target=_aten.clone.default, args=(view,), kwargs=layout, results=copy)
    op.makes, op.operands, op.reads = (copy.buffer,), (view,), (view,)
    op.is_understood, op.default_dtype = True, like.default_dtype
    return op


def _is_same(view: View, image: View | None) -> bool:
    """Apart from the strides of axes of size 1."""
    return image is not None and view[:4] == image[:4] and _is_image(view)
