"""Which nodes each op of a capture added, and which memory they use."""

import contextlib
from typing import Any

import torch

from graphreplay.frameworks.torch import private
from graphreplay.frameworks.torch.extents import storage_span
from graphreplay.frameworks.torch.footprint import unit_of
from graphreplay.frameworks.torch.ops import tensors_in
from graphreplay.frameworks.torch.tracing import Step
from graphreplay.ir.spans import Span
from graphreplay.passes.trace import Allocation, Unit

# Memory that is reused at once would chain ops that are otherwise independent, so recent blocks are held back.
HELD_BLOCKS, HELD_BYTES, LARGEST_HELD = 96, 24 << 20, 6 << 20
_LABEL = "graphreplay unit "


class Trace:
    """The allocator's history supplies what no op shows: its temporaries."""

    def __init__(self, device: int, stream: int) -> None:
        self._device, self._stream = device, stream
        self.units: list[Unit] = []
        self.allocations: list[Allocation] = []
        self.fault: str | None = None  # why the trace cannot be relied on
        self.can_trap = False
        self._held: dict[int, Any] = {}  # oldest first
        self._held_bytes = 0
        self._results: set[Span] = set()
        self._freed_before = 0

    def start(self, exits: contextlib.ExitStack) -> None:
        exits.enter_context(private.allocator_history())
        exits.callback(self._read_history)
        # Tells this capture's entries from those of earlier ones in a history that the user keeps.
        self._label = f"{_LABEL}{id(self)} "
        self._known_entries = len(private.history_entries(self._device))

    def label_next_unit(self) -> None:
        if self.fault is None:
            private.label_allocations(f"{self._label}{len(self.units)}")

    def add_foreign(self, nodes: range) -> None:
        self.units.append(Unit("foreign code", nodes))
        self.can_trap = True
        self.label_next_unit()

    def before(self, step: Step) -> None:
        if private.current_raw_stream(self._device) != self._stream:
            self.fault = self.fault or "it uses streams of its own"
        if self.fault is None and step.op.may_use_scratch:
            self._freed_before = private.bytes_freed(self._device)

    def add(self, step: Step, result: Any, nodes: range) -> None:
        if self.fault is not None:
            return
        scratch = private.bytes_freed(self._device) - self._freed_before if step.op.may_use_scratch else 0
        if nodes:
            self.units.append(unit_of(step, result, nodes, "cuda"))
            self.can_trap |= step.op.can_trap
        given = set(map(private.storage_id, step.tensors))
        if private.is_in_backward():
            # Saved tensors are freed as soon as they are read.
            for storage in (each.untyped_storage() for each in step.tensors):
                if storage_span(storage) in self._results:
                    self._hold(storage)
        for tensor in tensors_in([result]):
            if tensor.is_cuda and tensor.numel() and private.storage_id(tensor) not in given:
                self._results.add(storage_span(tensor.untyped_storage()))
                self._hold(tensor.untyped_storage())
        if 0 < scratch <= LARGEST_HELD:
            # Most likely takes the block that the op has just given back.
            private.label_allocations("")
            self._hold(
                torch.empty(scratch, dtype=torch.uint8, device=torch.device("cuda", self._device)).untyped_storage()
            )
        self.label_next_unit()

    def _hold(self, storage: Any) -> None:
        held = self._held
        if storage.nbytes() <= LARGEST_HELD:
            if held.pop(private.raw_storage_id(storage), None) is None:
                self._held_bytes += storage.nbytes()
            held[private.raw_storage_id(storage)] = storage
            while len(held) > HELD_BLOCKS or self._held_bytes > HELD_BYTES:
                self._held_bytes -= held.pop(next(iter(held))).nbytes()

    def _read_history(self) -> None:
        self._held.clear()
        live: dict[int, Allocation] = {}
        for entry in private.history_entries(self._device)[self._known_entries :]:
            label = entry.get("user_metadata", "")
            if entry.get("stream") != self._stream or not label.startswith(self._label) or "addr" not in entry:
                continue
            index, address = int(label.removeprefix(self._label)), entry["addr"]
            if entry["action"] == "alloc":
                live[address] = Allocation((address, address + entry["size"]), index, len(self.units))
                self.allocations.append(live[address])
            elif entry["action"] == "free_requested" and address in live:
                live.pop(address).last = index
        if not {start for start, _ in self._results} <= {each.span[0] for each in self.allocations}:
            self.fault = self.fault or "the allocator's history is incomplete"
        for allocation in self.allocations:
            unit = self.units[allocation.first] if allocation.first < len(self.units) else None
            if unit is not None and (allocation.first == allocation.last or allocation.span not in self._results):
                unit.writes.append(allocation.span)
                if live.get(allocation.span[0]) is allocation and all(each.understood for each in self.units):
                    self.fault = self.fault or f"{unit.name} keeps memory of its own"
