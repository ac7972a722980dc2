"""What the allocator did during a capture. Its history supplies what no op shows: the op's own temporaries."""

import contextlib
from typing import Any

import torch

from graphreplay.frameworks.torch import private
from graphreplay.frameworks.torch.ops import Step, tensors_in
from graphreplay.frameworks.torch.tensors import storage_span
from graphreplay.graph.arena import HELD_BYTES, LARGEST_HELD
from graphreplay.ir.spans import Span
from graphreplay.passes.footprints import Allocation, Footprint

_HELD_BLOCKS = 96


class AllocationHistory:
    """Each allocation is labelled with the position of the next instruction that has nodes."""

    def __init__(self, device: int, stream: int, exits: contextlib.ExitStack) -> None:
        self._device, self._stream = device, stream
        self.allocations: list[Allocation] = []
        self._position = self._held_bytes = self._freed_before = 0
        self._held: dict[int, Any] = {}  # oldest first
        self._results: set[Span] = set()
        self._never_freed: set[int] = set()  # the ids of allocations
        exits.enter_context(private.allocator_history())
        # Tells this capture's entries from those of earlier ones in a history that the user keeps.
        self._label, self._known_entries = f"graphreplay op {id(self)} ", len(private.history_entries(device))
        exits.callback(self._read)

    def advance(self, count: int) -> None:
        self._position += count
        private.label_allocations(f"{self._label}{self._position}")

    def before(self, step: Step) -> None:
        if not step.op.is_simple:
            self._freed_before = private.bytes_freed(self._device)

    def after(self, step: Step, result: Any, has_nodes: bool, in_backward: bool) -> None:
        scratch = 0 if step.op.is_simple else private.bytes_freed(self._device) - self._freed_before
        given = set(map(private.storage_id, step.tensors))
        operands = [each.untyped_storage() for each in step.tensors if in_backward and not private.is_zero_tensor(each)]
        results = (x for x in tensors_in([result]) if x.is_cuda and x.numel() and not private.is_zero_tensor(x))
        self.note(operands, [each.untyped_storage() for each in results if private.storage_id(each) not in given])
        if 0 < scratch <= LARGEST_HELD:
            # Most likely takes the block that the op has just given back.
            private.label_allocations("")
            # A tensor would be filled with a kernel under deterministic algorithms.
            self._hold(torch.UntypedStorage(scratch, device=torch.device("cuda", self._device)))
        self.advance(has_nodes)

    def note(self, read_in_backward: list[Any], made: list[Any]) -> None:
        """The storages that an instruction has used. Saved tensors are freed as soon as they are read."""
        for storage in read_in_backward:
            if storage_span(storage) in self._results:
                self._hold(storage)
        for storage in (each for each in made if each.nbytes()):
            self._results.add(storage_span(storage))
            self._hold(storage)

    def _hold(self, storage: Any) -> None:
        held = self._held
        if storage.nbytes() <= LARGEST_HELD:
            if held.pop(private.raw_storage_id(storage), None) is None:
                self._held_bytes += storage.nbytes()
            held[private.raw_storage_id(storage)] = storage
            while len(held) > _HELD_BLOCKS or self._held_bytes > HELD_BYTES:
                self._held_bytes -= held.pop(next(iter(held))).nbytes()

    def _read(self) -> None:
        self._held.clear()
        live: dict[int, Allocation] = {}
        for entry in private.history_entries(self._device)[self._known_entries :]:
            label = entry.get("user_metadata", "")
            if entry.get("stream") != self._stream or not label.startswith(self._label) or "addr" not in entry:
                continue
            index, address = int(label.removeprefix(self._label)), entry["addr"]
            if entry["action"] == "alloc":
                live[address] = Allocation((address, address + entry["size"]), index, self._position)
                self.allocations.append(live[address])
            elif entry["action"] == "free_requested" and address in live:
                live.pop(address).last = index
        self._never_freed = set(map(id, live.values()))

    def complete(self, footprints: list[Footprint]) -> str | None:
        """After the capture. Adds each op's own temporaries to its writes, or says why they are not known."""
        starts = {each.span[0] for each in self.allocations}
        if len(footprints) != self._position or not starts.issuperset(start for start, _ in self._results):
            return "the allocator's history is incomplete"
        is_understood = all(each.understood for each in footprints)
        for allocation in self.allocations:
            is_own = allocation.first == allocation.last or allocation.span not in self._results
            if is_own and allocation.first < len(footprints):
                footprints[allocation.first].writes.append(allocation.span)
                if is_understood and id(allocation) in self._never_freed:
                    return f"{footprints[allocation.first].name} keeps memory of its own"
        return None
