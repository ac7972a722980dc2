"""Handing out a graph's results: new arrays, or views of what the plain results are views of."""

from collections.abc import Callable, Sequence
from typing import Any

from graphreplay.driver import memory
from graphreplay.frameworks.adapted.staging import WIDEST_ELEMENT, AdapterFor, Inputs, checked_layout
from graphreplay.graph.adapters import Adapter
from graphreplay.graph.arrays import Layout, span_of
from graphreplay.ir.spans import Region, Span, overlap, overlap_groups
from graphreplay.reasons import refuse

# Fills in its part of the results, given the caller's arrays, their addresses and the stream.
Maker = Callable[[list[Any], Sequence[Any], Sequence[int], int], None]
_Result = tuple[int, Adapter, Layout]  # with its position


class Results:
    """`made` is the memory that the capture allocated, and `state` the older memory that is guarded."""

    def __init__(
        self,
        outputs: Sequence[Any],
        lasting: Sequence[bool],
        inputs: Inputs,
        made: Region,
        state: Region,
        adapter_for: AdapterFor,
        device: int,
    ) -> None:
        self.count = len(outputs)
        self.makers: list[Maker] = []
        self.copied: list[Span] = []
        self.fresh: list[Span] = []
        new: dict[int, _Result] = {}
        static_inputs = inputs.spans()
        for position, output in enumerate(outputs):
            adapter = adapter_for(output)
            layout = checked_layout(output, adapter, device, "returns or stores")
            result, (start, end) = (position, adapter, layout), span_of(layout)
            bases = [index for index, span in static_inputs.items() if start < end and overlap(span, (start, end))]
            if bases and Region(static_inputs.values()).covers(start, end):
                index = next(
                    (i for i in bases if static_inputs[i][0] <= start and end <= static_inputs[i][1]), bases[0]
                )
                self.makers.append(_input_view(result, index, layout.address - inputs.layouts[index].address))
            elif start < end and state.covers(start, end):
                self.makers.append(_alias(result, output))
            elif start == end or (made.covers(start, end) and not bases):
                new[position] = result
            else:
                message = f"it returns or stores an array of shape {layout.shape} whose memory no guard can see"
                raise refuse("unreachable_tensor", message)
        spans = {position: span_of(layout) for position, (_, _, layout) in new.items()}
        for group in overlap_groups(spans):
            start, end = spans[group[0]][0], max(spans[position][1] for position in group)
            self.fresh.append((start, end))
            # An argument that is copied back may be a borrowed result of the call before.
            if inputs.written or any(lasting[position] for position in group):
                start -= start % WIDEST_ELEMENT if len(group) > 1 else 0
                self.copied.append((start, end))
                self.makers.append(_copier([new[position] for position in group], start, end - start))
            else:
                self.makers += [_alias(new[position], outputs[position]) for position in group]


def _alias(result: _Result, owner: object) -> Maker:
    position, adapter, layout = result

    def make(results: list[Any], arrays: Sequence[Any], addresses: Sequence[int], stream: int) -> None:
        results[position] = adapter.view(layout, owner)

    return make


def _input_view(result: _Result, index: int, distance: int) -> Maker:
    position, adapter, layout = result

    def make(results: list[Any], arrays: Sequence[Any], addresses: Sequence[int], stream: int) -> None:
        results[position] = adapter.view(Layout(addresses[index] + distance, *layout[1:]), arrays[index])

    return make


def _copier(group: list[_Result], start: int, size: int) -> Maker:
    allocate, copy = group[0][1].allocate, memory.copier()
    views = [(position, adapter.view, layout.address - start, layout[1:]) for position, adapter, layout in group]

    def make(results: list[Any], arrays: Sequence[Any], addresses: Sequence[int], stream: int) -> None:
        address, owner = allocate(max(size, 1))
        if size:
            copy(address, start, size, stream)
        for position, view, offset, description in views:
            results[position] = view(Layout(address + offset, *description), owner)

    return make
