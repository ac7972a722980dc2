"""Handing out a graph's results: as new arrays, or as views of what the plain call's results are views of."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from graphreplay.graph.layouts import span_of
from graphreplay.ir.spans import Span, SpanIndex, overlap_groups
from graphreplay.runtime.inputs import StaticInputs
from graphreplay.runtime.memory import WIDEST_ELEMENT, ArrayMemory, Group, Maker


class CopiedGroup(NamedTuple):
    """Results that share memory, and are copied out together."""

    outputs: Group
    span: Span
    maker: Maker


class Results:
    """`is_new` tells outputs that the call made from older ones. Those that are not `lasting` are lent, not copied.

    The outputs that are `gradients` come and go together, so they may share one allocation.
    """

    def __init__(
        self,
        outputs: Sequence[Any],
        lasting: Sequence[bool],
        gradients: set[int],
        inputs: StaticInputs,
        is_new: Callable[[Any], bool],
    ) -> None:
        memory, self.count = inputs.memory, len(outputs)
        self.makers: list[Maker] = []
        self.copied_bytes: dict[Maker, int] = {}
        self.groups: list[CopiedGroup] = []  # that have a copy of their own, which rebinding could save
        self.lends = False
        new, bases = {}, _Bases(inputs)
        for position, output in enumerate(outputs):
            if (index := bases.of(output)) is not None:
                self.makers.append(memory.argument_view(position, output, index, inputs.arrays[index]))
            elif is_new(output):
                new[position] = memory.allocation(output)
            else:
                self.makers.append(memory.alias(position, output))
        filled = {position: span for position, span in new.items() if span[0] < span[1]}
        copied: list[Group] = []
        for positions in sorted(map(sorted, overlap_groups(filled) + [[each] for each in new.keys() - filled.keys()])):
            if any(lasting[each] for each in positions):
                copied.append({each: outputs[each] for each in positions})
            else:
                self.makers += [memory.alias(each, outputs[each]) for each in positions]
                self.lends = True

        alone = {position: output for group in copied if len(group) == 1 for position, output in group.items()}
        batched: set[int] = set()
        for batch, maker in memory.batches(alone, gradients):
            batched.update(batch)
            self.copied_bytes[maker] = sum(each.nbytes for each in batch.values())
        for group in (each for each in copied if batched.isdisjoint(each)):
            span = _extent(group, memory)
            self.groups.append(CopiedGroup(group, span, _copier(group, span, memory)))
            self.copied_bytes[self.groups[-1].maker] = span[1] - span[0]
        self.makers += [*self.copied_bytes, *memory.fix_ups(outputs)]


class _Bases:
    """Finds the static input that an output is a view of."""

    def __init__(self, inputs: StaticInputs) -> None:
        self._inputs = inputs
        self._indices = [index for group in inputs.groups for index in group if index not in inputs.unused]
        spans = (inputs.memory.allocation(inputs.arrays[index]) for index in self._indices)
        self._index = SpanIndex([(start, end)] if start < end else [] for start, end in spans)

    def of(self, output: Any) -> int | None:
        inputs = self._inputs
        (start, end), allocation = span_of(inputs.memory.placed(output)), inputs.memory.allocation(output)
        near = [self._indices[each] for each in self._index.overlapping(allocation) if allocation[0] < allocation[1]]
        spans = ((each, *inputs.spans.get(each, (0, 0))) for each in near)
        around = (each for each, low, high in spans if low <= start and end <= high)
        return next(around, near[0] if near else None)


def _extent(group: Group, memory: ArrayMemory) -> Span:
    """The part of their memory that these outputs cover, from an address that suits the elements of all."""
    spans = [span_of(memory.placed(each)) for each in group.values()]
    if len(spans) == 1:
        return spans[0]
    start = min(start for start, _ in spans) // WIDEST_ELEMENT * WIDEST_ELEMENT
    # An empty view can start beyond the end.
    end = min(max(end for _, end in spans), max(memory.allocation(each)[1] for each in group.values()))
    return start, max(start, end)


def _copier(group: Group, span: Span, memory: ArrayMemory) -> Maker:
    allocate, address_of, hand_out, _ = memory.allocator(group, span)
    copy, start, size = memory.copy, span[0], span[1] - span[0]

    def make(results: list[Any], arrays: Sequence[Any], stream: int) -> None:
        block = allocate()
        if size:
            copy(address_of(block), start, size, stream)
        hand_out(block, results)

    return make
