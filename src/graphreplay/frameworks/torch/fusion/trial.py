"""Proving a group's kernels against its ops, on values that are made up so that every operand affects the results.

A model's own values may not: a gate of zeros or a scale of ones hides most mistakes.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import torch

from graphreplay.frameworks.torch.fusion.approximate.closeness import are_close, tolerance_for
from graphreplay.frameworks.torch.fusion.lowering import lower
from graphreplay.frameworks.torch.interpreter import Interpreter, tensor_leaves, tensor_on
from graphreplay.frameworks.torch.memory import bytes_of
from graphreplay.ir.program import Buffer, Fused, Instruction, Kind, Op, Program, View
from graphreplay.passes.editing import key_of, with_views
from graphreplay.passes.fusion.grouping import is_approximate
from graphreplay.passes.fusion.views import size_of

Storages = dict[Buffer, Any]
_Pairs = list[tuple[torch.Tensor, torch.Tensor]]  # the kernels' results, each with that of the ops
_EXTREMES = (math.nan, math.inf, -math.inf, 0.0, -0.0, 1e-7, -1e-40, 6e4, 1.0, -3e38)
KINDS_OF_VALUES = 3
_PROBE_SIZE = 1 << 16
_FACTOR_SCALE = 1 / 8  # at which long products stay within the range of float16
# A sum in another order has the same bits about one time in two, so small groups get more rounds.
_ENOUGH_SUMS, _ENOUGH_ELEMENTS, _MOST_ROUNDS = 24, 1 << 12, 9


class _BadIndices(Exception):
    pass


class _Reference(Interpreter):
    """Looks at each op's indices first, since one that is out of range would stop the device for good."""

    def execute(self, instruction: Instruction) -> None:
        assert isinstance(instruction, Op)
        stores = (lower(instruction) or []) if instruction.can_trap else []
        for store in stores:
            if store.bounds is not None:
                indices = self.tensor(store.domain).cpu()
                is_racy = any(each.scattered for each in stores) and indices.unique().numel() < indices.numel()
                if is_racy or indices.min() < store.bounds.start or indices.max() >= store.bounds.stop:
                    raise _BadIndices
        super().execute(instruction)


def probes_of(group: Fused) -> dict[Hashable, Op]:
    """Each op that rounds, to be tried alone: in the group, a later cast or comparison can hide its last bit.

    Ops with one key have one rule and compute alike.
    """
    probes: dict[Hashable, Op] = {}
    for op in (op for op in group.ops if op.approximation is None and any(each.rounds for each in lower(op) or ())):
        if "batch_norm" in op.name:
            probes[op.target, op.operands[0].strides[1] == 1, *(each.dtype for each in op.operands)] = op
        else:
            long = _on_vectors(op)
            probes[key_of(long, lambda buffer: None)] = long
    return probes


def _on_vectors(op: Op) -> Op:
    """An elementwise op on long vectors of the same dtypes. One for lists keeps only their first place."""

    def first(value: Any) -> Any:
        return value[:1] if type(value) in (list, tuple) else value

    has_axes = any(view.shape for view in tensor_leaves([op.args, op.results]))

    @functools.cache
    def vector(view: View) -> View:
        # Among tensors that have axes, one without any has less say in the result's dtype.
        shape = (_PROBE_SIZE,) * (bool(view.shape) or not has_axes)
        return View(
            Buffer(Kind.TEMPORARY, 0, math.prod(shape) * view.dtype.itemsize), view.dtype, 0, shape, (1,) * len(shape)
        )

    short = dataclasses.replace(op, args=tuple(map(first, op.args)), results=first(op.results), makes=())
    short.kwargs = {name: first(value) for name, value in op.kwargs.items()}
    long = with_views(dataclasses.replace(short, operands=(), reads=(), writes=op.writes[:1]), vector)
    long.operands = long.reads = tuple(
        x for x in tensor_leaves([long.args, list(long.kwargs.values())]) if isinstance(x, View)
    )
    long.makes = tuple(each.buffer for each in tensor_leaves(long.results)) if op.makes else ()
    return long


class GroupTrial:
    def __init__(self, group: Fused, device: torch.device) -> None:
        self._group, self._device = group, device
        self._generator = torch.Generator(device).manual_seed(0)
        self._turns = itertools.count()
        self._stores = [store for op in group.ops for store in lower(op) or ()]
        self._program = Program(list(group.ops), escaping=set(group.makes))
        self._is_approximate = is_approximate(group.ops)

    def fault(self, launch: Callable[[Storages], None]) -> str | None:
        """`launch` runs the kernels on these storages."""
        if not (rounds := list(map(self._verdict, self._outcomes(launch)))):
            return "no valid indices were found for a trial"
        if not any(torch.stack(rounds).tolist()):
            return None
        return f"its {'results' if self._is_approximate else 'bits'} differed in a trial"

    def _outcomes(self, launch: Callable[[Storages], None]) -> Iterator[_Pairs]:
        group = self._group
        written = {view.buffer for op in group.ops for view in op.writes}
        made = {each.target for each in self._stores if each.target and each.target.buffer in group.makes}
        # Around a view that is written, the buffer must stay as it was.
        compared = made | {_typed_whole(x) if self._is_approximate else x.buffer.whole() for x in group.writes}
        for kind in itertools.islice(itertools.cycle(range(KINDS_OF_VALUES)), self._rounds()):
            theirs = self.operands(kind)
            ours = {buffer: each.clone() if buffer in written else each for buffer, each in theirs.items()}
            try:
                reference = self.run_ops(theirs)
            except _BadIndices:
                continue
            launch(ours := ours | self.results())
            yield [(tensor_on(ours[view.buffer], view), reference.tensor(view)) for view in compared]

    def _verdict(self, pairs: _Pairs) -> torch.Tensor:
        """Whether they differ."""
        if self._is_approximate:
            tolerance = tolerance_for(view.dtype for op in self._group.ops for view in op.operands)
            return torch.tensor(not all(are_close([each], tolerance) for each in pairs), device="cpu")
        found = [(bytes_of(first) != bytes_of(second)).any() for first, second in pairs]
        return (
            functools.reduce(torch.logical_or, found)
            if found
            else torch.zeros((), dtype=torch.bool, device=self._device)
        )

    def _rounds(self) -> int:
        if self._is_approximate:
            return 2  # Extreme values would only show the order of the sums.
        sums = [-(-_ENOUGH_SUMS // each.rows) for each in self._stores if each.rows]
        size = max((size_of(each.domain) for each in self._stores), default=1)
        return max(KINDS_OF_VALUES, min(_ENOUGH_ELEMENTS // size, _MOST_ROUNDS), *sums)

    def run_ops(self, storages: Storages) -> Interpreter:
        reference = _Reference(self._program, storages, self._device)
        with reference.running():
            reference.run(self._program.body)
        return reference

    def results(self) -> Storages:
        """Memory for what the kernels make, which does not hold the right values already."""
        sizes = {buffer: max(buffer.nbytes, 1) for buffer in self._group.makes}
        return {x: self._empty(size, torch.uint8).fill_(0x3C).untyped_storage() for x, size in sizes.items()}

    def operands(self, kind: int) -> Storages:
        dtypes = {view.buffer: view.dtype for view in self._group.operands}
        counts = {buffer: -(-buffer.nbytes // dtype.itemsize) or 1 for buffer, dtype in dtypes.items()}
        return {x: self._values(self._empty(counts[x], dtype), kind).untyped_storage() for x, dtype in dtypes.items()}

    def _empty(self, count: int, dtype: torch.dtype) -> torch.Tensor:
        return torch.empty(count, dtype=dtype, device=self._device)

    def _values(self, values: torch.Tensor, kind: int) -> torch.Tensor:
        generator, count = self._generator, len(values)
        if values.dtype is torch.bool:
            return values.random_(generator=generator)
        if not values.is_floating_point():
            if not (sizes := [each.bounds.stop for each in self._stores if each.bounds is not None]):
                low = 0 if kind == 0 or not values.is_signed() else -9
                return values.random_(
                    *((torch.iinfo(values.dtype).min, None) if kind == 2 else (low, 9)), generator=generator
                )
            # They may be indices, or lead to some. Distinct ones suit a scatter, and small ones a sum.
            limit = [min(sizes), min(count, *sizes), 1][kind]
            return values.copy_(torch.arange(count, 0, -1, device=self._device) % limit)
        fill_floats(values, kind, generator, next(self._turns) if kind == 2 else 0)
        return values.mul_(_FACTOR_SCALE) if any(each.tile for each in self._stores) else values


def _typed_whole(view: View) -> View:
    return View(view.buffer, view.dtype, 0, (view.buffer.nbytes // view.dtype.itemsize,), (1,))


def fill_floats(values: torch.Tensor, kind: int, generator: torch.Generator, turn: int) -> torch.Tensor:
    """Of kind 0 they are positive, of kind 1 of either sign, and of kind 2 some are extreme, in a turning order."""
    if kind == 0:
        return values.uniform_(0.125, 2, generator=generator)
    values.normal_(0, 3, generator=generator)
    if kind == 2:
        extremes, start = values[:: max(len(values) // 64, 7)][: len(_EXTREMES)], turn % len(_EXTREMES)
        extremes.copy_(torch.tensor(_EXTREMES * 2, device="cpu")[start : start + len(extremes)])
    return values
