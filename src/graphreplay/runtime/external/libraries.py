"""Which adapted libraries and raw launchers a call reaches, and whether it can be replayed for all that they do."""

from collections.abc import Iterable, Sequence, Set
from types import FrameType
from typing import Any

from graphreplay.driver.api import DriverError
from graphreplay.graph import adapters, current_streams
from graphreplay.graph.adapters import Adapter
from graphreplay.graph.layouts import span_of
from graphreplay.reasons import REAL_CALLS, Reason, reason_here, refuse, within
from graphreplay.runtime.backups import Backups
from graphreplay.runtime.external import raw
from graphreplay.runtime.hints import CaptureHints
from graphreplay.runtime.memory import AdapterFor

_TORCH = ("torch", "triton")
_FREE_MEMORY = {"mem_info", "memGetInfo", "cuMemGetInfo", "cudaMemGetInfo", "get_memory_info"}
_TO_DEVICE = "Move that array to the GPU before the call."


class ExternalLibraries:
    """Follows one call, and notes the libraries in `found`."""

    def __init__(self, found: CaptureHints) -> None:
        self.found = found
        self.arrays: list[Any] = []  # theirs
        self.tensors: list[Any] = []
        self.has_cache = False
        self.names: Set[str] = frozenset()
        self._named: list[Adapter] = []
        self._modules: set[str] = set()
        self._requests = current_streams.this_thread.requests
        self._saved: set[int] = set()

    def note(self, modules: Iterable[str], arrays: Sequence[Any], names: Set[str]) -> Reason | None:
        self.names = names
        found, present, refusal = self.found, adapters.present(), None
        for module in modules:
            self._modules.add(module)
            found.uses_raw_cuda |= within(module, raw.PACKAGES)
            found.reaches_torch |= within(module, _TORCH)
            concerned = [each for each in present if within(module, each.packages)]
            self._named += concerned
            if not module.endswith(".*"):
                _add(found, concerned)
            self.has_cache |= any(module in each._caches for each in concerned)
        for array in arrays:
            if (adapter := adapters.adapter_of(array)) is None:
                self.tensors.append(array)
                found.reaches_torch = True
                continue
            _add(found, [adapter])
            if adapter.layout(array) is None:
                message = f"it uses a {type(array).__name__} that is not on a GPU"
                refusal = reason_here("cpu_tensor", message, _TO_DEVICE)
            else:
                self.arrays.append(array)
        return refusal

    def suspect_the_named(self) -> None:
        """A native function that is taken from a module runs unseen, but so does a mere `isinstance`."""
        _add(self.found, dict.fromkeys(self._named))

    def add_to(self, hints: CaptureHints) -> bool:
        """False if they had all of these libraries."""
        before = len(hints.adapters), hints.uses_raw_cuda
        _add(hints, self.found.adapters)
        hints.uses_raw_cuda |= self.found.uses_raw_cuda
        return before != (len(hints.adapters), hints.uses_raw_cuda)

    def objection(self, frame: FrameType) -> Reason | None:
        module = str(frame.f_globals.get("__name__"))
        concerned = (each for each in self.found.adapters if within(module, each.internals))
        found = next(filter(None, (each._objection_at(frame) for each in concerned)), None)
        return found and reason_here(*found)

    @property
    def raw_launch(self) -> str | None:
        return raw.launch_among(self.names, self._modules) if self.found.uses_raw_cuda else None

    @property
    def asked_for_stream(self) -> bool:
        return current_streams.this_thread.requests != self._requests or raw.asks_for_stream(self.names)

    def objection_to_names(self) -> Reason | None:
        """After a plain call. In a capture, a stray launch would take effect before it could be noticed."""
        if self.found.has_external and not _FREE_MEMORY.isdisjoint(self.names):
            return reason_here("opaque_state", "it asks how much memory is free", "Ask outside the graphed function.")
        name = self.raw_launch
        if name is None or self.asked_for_stream:
            return None
        return reason_here("other_stream", f"it launches with {name}(), but never asks which stream is current")

    def back_up(self, backups: Backups, adapter_for: AdapterFor, wait: bool) -> dict[str, Any]:
        """Their kernels may write any array that the call reaches. Returns, by name, those that were not saved yet."""
        new = [each for each in (*self.arrays, *self.tensors) if id(each) not in self._saved]
        self._saved.update(map(id, new))
        found = [(array, layout) for array in new if (layout := adapter_for(array).layout(array))]
        if found and wait:
            current_streams.wait()
        backups.save(layout for _, layout in found)
        return {f"{layout.shape} at {span_of(layout)[0]:#x}": array for array, layout in found}

    def back_up_for_dry_run(self, backups: Backups, adapter_for: AdapterFor, stop: bool) -> dict[str, Any]:
        if not self.found.has_external:
            return {}
        if stop and (name := self.raw_launch):
            raise refuse("foreign_code", f"it launches with {name}(), which a dry run could not undo", REAL_CALLS)
        try:
            return self.back_up(backups, adapter_for, wait=True)
        except DriverError:
            if stop:
                raise refuse("out_of_memory", "there is no memory to back up its arrays", REAL_CALLS) from None
            raise


def _add(hints: CaptureHints, found: Iterable[Adapter]) -> None:
    hints.adapters += [each for each in found if each not in hints.adapters]
