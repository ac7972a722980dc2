"""How the runtime finds, allocates and copies arrays."""

import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from graphreplay.driver import device_memory, kernels, streams
from graphreplay.graph.adapters import Adapter
from graphreplay.graph.arena import Arena
from graphreplay.graph.layouts import Layout, span_of
from graphreplay.ir.spans import Span
from graphreplay.runtime.backups import Backups

Copy = Callable[[int, int, int, int], Any]  # destination, source, bytes, stream
Transfer = Callable[[Sequence[Any], int], object]  # the caller's arrays, stream
Maker = Callable[[list[Any], Sequence[Any], int], None]  # fills in its part of the results, given the same
Group = dict[int, Any]  # arrays by their positions
AdapterFor = Callable[[Any], Adapter]

WIDEST_ELEMENT = 16


class Allocator(NamedTuple):
    """Makes new memory for results that share some, and puts those results on it."""

    allocate: Callable[[], Any]
    address_of: Callable[[Any], int]
    hand_out: Callable[[Any, list[Any]], None]
    position: int | None = None  # set if what it allocates is that result itself


class ArrayMemory:
    """Works by address, for any array that has an adapter. A framework overrides what it can do faster.

    Functions that it returns run on each replay, so they have all looked up ahead.
    """

    def __init__(self, device: int, adapter_for: AdapterFor, arena: Arena | None = None) -> None:
        self.device, self.adapter_for = device, adapter_for
        self._arena = arena

    @property
    def copy(self) -> Copy:
        return device_memory.copier()

    def layout(self, array: Any) -> Layout | None:
        """None unless it is on this device."""
        layout = self.adapter_for(array).layout(array)
        return layout if layout is not None and layout.device == self.device else None

    def placed(self, array: Any) -> Layout:
        layout = self.layout(array)
        assert layout is not None
        return layout

    def address_getter(self, like: Any) -> Callable[[Any], int]:
        layout = self.adapter_for(like).layout
        return lambda array: (layout(array) or (0,))[0]

    def allocation(self, array: Any) -> Span:
        """The memory that it is known to share with its views."""
        return span_of(self.placed(array))

    # Inputs

    def static_inputs(self, group: Group, offsets: dict[int, int], size: int) -> Group:
        """Arrays like these, at these offsets in one new allocation."""
        assert self._arena is not None
        block = self._arena.allocate(size)
        layouts = {i: self.placed(like)._replace(address=block.address + offsets[i]) for i, like in group.items()}
        return {index: self.adapter_for(like).view(layouts[index], block) for index, like in group.items()}

    def is_in_arena(self, static_input: Any) -> bool:
        return True

    def describe(self, array: Any) -> object:
        """All but its values that a call could change about it."""
        return self.layout(array)

    def change_transfers(
        self, copy: int, size: int, itemsize: int
    ) -> tuple[kernels.ChangeTransfer, kernels.ChangeTransfer, object]:
        """A load that keeps a second copy, a store of only what differs from that, and the second copy's owner."""
        # Not in the graph's own arena, whose free memory its temporaries use.
        original = Arena(self.device).allocate(size)
        return *kernels.change_transfers(self.device, copy, original.address, size, itemsize), original

    def quick_loads(self, static_inputs: Group, alone: set[int]) -> list[tuple[list[int], Transfer]]:
        """For those of them that can be loaded faster than by a copy each. Those `alone` overlap no other."""
        return []

    def quick_stores(self, static_inputs: Group) -> list[tuple[list[int], Transfer]]:
        return []

    def count_writes(self, arrays: Sequence[Any]) -> None:
        """For a framework that keeps such a count."""

    # Results

    def alias(self, position: int, output: Any) -> Maker:
        view, layout = self.adapter_for(output).view, self.placed(output)

        def make(results: list[Any], arrays: Sequence[Any], stream: int) -> None:
            results[position] = view(layout, output)

        return make

    def argument_view(self, position: int, output: Any, index: int, static_input: Any) -> Maker:
        """The output lies in this static input, so the result is a view of the caller's array."""
        view, layout, address_of = self.adapter_for(output).view, self.placed(output), self.address_getter(static_input)
        distance, description = layout.address - self.placed(static_input).address, layout[1:]

        def make(results: list[Any], arrays: Sequence[Any], stream: int) -> None:
            results[position] = view(Layout(address_of(arrays[index]) + distance, *description), arrays[index])

        return make

    def allocator(self, group: Group, span: Span) -> Allocator:
        """For new memory in the place of this span, in which the group lies."""
        allocate, size = self.adapter_for(next(iter(group.values()))).allocate, max(span[1] - span[0], 1)
        views = [(at, self.adapter_for(each).view, self.placed(each)) for at, each in group.items()]
        places = [(at, view, layout.address - span[0], layout[1:]) for at, view, layout in views]

        def hand_out(block: tuple[int, object], results: list[Any]) -> None:
            address, owner = block
            for position, view, offset, description in places:
                results[position] = view(Layout(address + offset, *description), owner)

        return Allocator(lambda: allocate(size), operator.itemgetter(0), hand_out)

    def batches(self, outputs: Group, gradients: set[int]) -> list[tuple[Group, Maker]]:
        """For those of them that can be copied out faster than one by one. None shares its memory with another."""
        return []

    def fix_ups(self, outputs: Sequence[Any]) -> list[Maker]:
        """For what a layout does not say about a result."""
        return []

    # Trials

    def back_up(self, arrays: Sequence[Any], stream: int) -> Callable[[], object]:
        """Returns the function that puts their present values back."""
        streams.synchronize(stream)
        backups = Backups()
        backups.save(map(self.placed, arrays))
        return backups.restore

    def bits(self, array: Any, stream: int) -> Any:
        streams.synchronize(stream)
        start, end = span_of(self.placed(array))
        return device_memory.read(start, end - start) if start < end else b""

    def has_bits(self, array: Any, bits: Any, stream: int) -> bool:
        return bool(self.bits(array, stream) == bits)
