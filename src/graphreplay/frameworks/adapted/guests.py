"""Which adapted libraries and raw launchers a call reaches, and whether it can be replayed for all that they do."""

from collections.abc import Iterable, Sequence, Set
from types import FrameType
from typing import Any

from graphreplay.graph import adapters, current
from graphreplay.graph.adapters import Adapter
from graphreplay.reasons import Reason, reason_here, within
from graphreplay.runtime.external import raw

_TORCH = ("torch", "triton")
_FREE_MEMORY = {"mem_info", "memGetInfo", "cuMemGetInfo", "cudaMemGetInfo", "get_memory_info"}
_TO_DEVICE = "Move that array to the GPU before the call."


class Guests:
    def __init__(self) -> None:
        self.adapters: list[Adapter] = []
        self.arrays: list[Any] = []  # theirs
        self.other_arrays: list[Any] = []
        self.is_raw = self.meets_torch = self.has_cache = False
        self._named: list[Adapter] = []
        # What only a capture finds.
        self.shares_state = False  # an argument overlaps outside memory, and one of the two may be written
        self.crosses = False  # their arrays or their memory leave a call of PyTorch's
        self._modules: set[str] = set()
        self._names: Set[str] = frozenset()
        self._requests = current.this_thread.requests

    def __bool__(self) -> bool:
        return bool(self.adapters) or self.is_raw

    def note(self, modules: Iterable[str], arrays: Sequence[Any], names: Set[str]) -> Reason | None:
        self._names = names
        present, refusal = adapters.present(), None
        for module in modules:
            self._modules.add(module)
            self.is_raw |= within(module, raw.PACKAGES)
            self.meets_torch |= within(module, _TORCH)
            concerned = [each for each in present if within(module, each.packages)]
            self._named += concerned
            if not module.endswith(".*"):
                self._add(concerned)
            self.has_cache |= any(module in each._caches for each in concerned)
        for array in arrays:
            if (adapter := adapters.adapter_of(array)) is None:
                self.other_arrays.append(array)
                self.meets_torch = True
                continue
            self._add([adapter])
            if adapter.layout(array) is None:
                refusal = reason_here(
                    "cpu_tensor", f"it uses a {type(array).__name__} that is not on a GPU", _TO_DEVICE
                )
            else:
                self.arrays.append(array)
        return refusal

    def _add(self, found: Iterable[Adapter]) -> None:
        self.adapters += [each for each in found if each not in self.adapters]

    def suspect_the_named(self) -> None:
        """A native function that is taken from a module runs unseen, but so does a mere `isinstance`."""
        self._add(dict.fromkeys(self._named))

    def learn_from(self, other: "Guests") -> bool:
        """False if the other has met nothing new."""
        before = len(self.adapters), self.is_raw
        self._add(other.adapters)
        self.is_raw |= other.is_raw
        return before != (len(self.adapters), self.is_raw)

    def forget_arrays(self) -> None:
        """A watched call's record outlives it."""
        self.arrays, self.other_arrays, self._names = [], [], frozenset()

    def objection(self, frame: FrameType) -> Reason | None:
        module = str(frame.f_globals.get("__name__"))
        concerned = (each for each in self.adapters if within(module, each.internals))
        found = next(filter(None, (each._objection_at(frame) for each in concerned)), None)
        return found and reason_here(*found)

    @property
    def raw_launch(self) -> str | None:
        return raw.launch_among(self._names, self._modules) if self.is_raw else None

    @property
    def asked_for_stream(self) -> bool:
        return current.this_thread.requests != self._requests or raw.asks_for_stream(self._names)

    def objection_to_names(self) -> Reason | None:
        """After a plain call. In a capture, a stray launch would take effect before it could be noticed."""
        if self and not _FREE_MEMORY.isdisjoint(self._names):
            return reason_here("opaque_state", "it asks how much memory is free", "Ask outside the graphed function.")
        name = self.raw_launch
        if name is None or self.asked_for_stream:
            return None
        return reason_here("other_stream", f"it launches with {name}(), but never asks which stream is current")
