"""The buffers that stand in for a call's arrays, and the copies into and out of them."""

from collections.abc import Callable, Sequence
from typing import Any

from graphreplay.driver import changes, memory
from graphreplay.graph.adapters import Adapter
from graphreplay.graph.arena import Arena, Block, Lease
from graphreplay.graph.arrays import Layout, span_of
from graphreplay.ir.spans import Region, Span, overlap_groups, overlaps
from graphreplay.reasons import refuse

AdapterFor = Callable[[Any], Adapter]

WIDEST_ELEMENT = 16


def checked_layout(array: Any, adapter: Adapter, device: int, verb: str) -> Layout:
    layout = adapter.layout(array)
    if layout is None or type(array) is not adapter.array_type:
        raise refuse("unsupported_tensor", f"it {verb} a {type(array).__name__} that is no plain array on a GPU")
    if layout.device != device:
        raise refuse("several_devices", f"it {verb} an array on cuda:{layout.device}, but cuda:{device} is current")
    return layout


class Inputs:
    """Stand-ins have the strides of the originals, and overlap each other as those do."""

    def __init__(self, arrays: Sequence[Any], pinned: set[int], adapter_for: AdapterFor, lease: Lease) -> None:
        self._adapters = list(map(adapter_for, arrays))
        device = self._device = lease.arena.device
        given = [checked_layout(*each, device, "is given") for each in zip(arrays, self._adapters, strict=True)]
        self.pinned = {index: given[index] for index in pinned}
        spans = {index: span_of(layout) for index, layout in enumerate(given) if index not in pinned}
        # From each copied argument's address to its lowest byte, and the bytes from there.
        self.extents = {i: (start - given[i].address, end - start) for i, (start, end) in spans.items() if start < end}
        self._overlaps = overlaps({index: spans[index] for index in self.extents})
        self.static_inputs, self.layouts = list(arrays), given
        for group in overlap_groups(spans):
            start = spans[group[0]][0] - (spans[group[0]][0] % WIDEST_ELEMENT if len(group) > 1 else 0)
            block = lease.allocate(max(spans[index][1] for index in group) - start)
            for index in group:
                self.layouts[index] = given[index]._replace(address=block.address + given[index].address - start)
                self.static_inputs[index] = self._adapters[index].view(self.layouts[index], block)
        self.written: list[int] = []
        # For those: a copy of what was loaded, and the functions that load and store.
        self._originals: dict[int, tuple[Block, changes.Transfer, changes.Transfer]] = {}
        self._state = self._written_state = Region(())
        self._copy = memory.copier()

    def spans(self, addresses: Sequence[int] = ()) -> dict[int, Span]:
        """Of the copied arguments if they lie at these addresses, or by default of their stand-ins."""
        at = addresses or [each.address for each in self.layouts]
        return {index: (at[index] + low, at[index] + low + size) for index, (low, size) in self.extents.items()}

    def were_altered(self) -> bool:
        found = (adapter.layout(each) for adapter, each in zip(self._adapters, self.static_inputs, strict=True))
        return list(found) != self.layouts

    def plan(self, state: list[Span], writes: Region | None) -> None:
        """With no `writes`, the graph may write anything."""
        self.written = [index for index, span in self.spans().items() if writes is None or writes.touches(*span)]
        # Not in the graph's own arena, whose free memory its temporaries use.
        arena = Arena(self._device)
        for index in self.written:
            (low, size), layout = self.extents[index], self.layouts[index]
            original = arena.allocate(size)
            places = layout.address + low, original.address, size, layout.dtype.itemsize
            self._originals[index] = original, *changes.transfers(self._device, *places)
        self._state = Region(state)
        self._written_state = Region(span for span in state if writes is None or writes.touches(*span))

    @property
    def has_effects(self) -> bool:
        return bool(self.written or self._written_state)

    @property
    def checks_inputs(self) -> bool:
        if self.pinned or self._overlaps:
            return True
        return bool((self.extents and self._written_state) or (self.written and (self._state or len(self.extents) > 1)))

    def addresses(self, arrays: Sequence[Any]) -> list[int]:
        return [(adapter.layout(each) or (0,))[0] for adapter, each in zip(self._adapters, arrays, strict=True)]

    def accepts(self, arrays: Sequence[Any]) -> bool:
        """Copies behave like the originals unless a write should have shown through another name."""
        addresses = self.addresses(arrays)
        if self.pinned and any(addresses[index] != layout.address for index, layout in self.pinned.items()):
            return False
        return self._keeps_writes_apart(self.spans(addresses))

    def accepts_unpadded(self, arrays: Sequence[Any]) -> bool:
        found = {index: self._adapters[index].layout(arrays[index]) for index in self.extents}
        return self._keeps_writes_apart({index: span_of(layout) for index, layout in found.items() if layout})

    def _keeps_writes_apart(self, spans: dict[int, Span]) -> bool:
        if len(spans) > 1 and (self.written or self._overlaps) and overlaps(spans) != self._overlaps:
            return False
        for index, span in spans.items():
            if (self._state if index in self.written else self._written_state).touches(*span):
                return False
        return True

    def load(self, addresses: Sequence[int], stream: int) -> None:
        for index, (low, size) in self.extents.items():
            if index in self._originals:
                self._originals[index][1](addresses[index] + low, stream)
            else:
                self._copy(self.layouts[index].address + low, addresses[index] + low, size, stream)

    def store(self, addresses: Sequence[int], stream: int) -> None:
        for index, (_, _, store) in self._originals.items():
            store(addresses[index] + self.extents[index][0], stream)
