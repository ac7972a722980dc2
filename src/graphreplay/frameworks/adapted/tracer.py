"""Following a plain call of adapted libraries."""

import contextlib
from collections.abc import Iterable, Sequence, Set
from types import FrameType
from typing import Any

from graphreplay.backend import ignore
from graphreplay.frameworks.adapted.arrays import adapter_for
from graphreplay.reasons import Reason, Refusals, reason_here
from graphreplay.runtime.backups import Backups
from graphreplay.runtime.external.libraries import ExternalLibraries
from graphreplay.runtime.hints import CaptureHints

_LATE_TORCH = "it uses PyTorch, which its first calls did not"
_IMPORT_FIRST = "Import a CUDA build of PyTorch before the function's first call."


class AdaptedTracer:
    def __init__(self, stop: bool = False) -> None:
        self.found, self.refuse = CaptureHints(), Refusals(stop)
        self.libraries = ExternalLibraries(self.found)

    def __enter__(self) -> object:
        return self

    def __exit__(self, *error: Any) -> None:
        self.refuse.first = self.refuse.first or self.libraries.objection_to_names()
        self.found.has_run = True

    def suspended(self) -> contextlib.AbstractContextManager[object]:
        return contextlib.nullcontext()

    def note_reach(self, modules: Iterable[str], arrays: Sequence[Any], names: Set[str]) -> None:
        self.refuse.add(self.libraries.note(modules, arrays, names))
        self.libraries.suspect_the_named()
        if self.found.reaches_torch:
            self.refuse.add(reason_here("foreign_code", _LATE_TORCH, _IMPORT_FIRST))

    def before_internal(self, frame: FrameType) -> None:
        self.refuse.add(self.libraries.objection(frame))

    before_builtin = after_builtin = before_compiled = after_compiled = ignore

    def expect_foreign_code(self) -> None:
        self.found.uses_raw_cuda |= not self.found.adapters

    def may_have_made(self, array: Any) -> bool:
        return True

    def idleness(self, arrays: Sequence[Any]) -> Reason | None:
        return None if self.found.has_external or arrays else reason_here("no_gpu_work", "it does no GPU work")


class AdaptedDryRun(AdaptedTracer):
    def __init__(self, stop: bool) -> None:
        super().__init__(stop)
        self._backups = Backups()
        self._written: dict[str, Any] = {}

    def note_reach(self, modules: Iterable[str], arrays: Sequence[Any], names: Set[str]) -> None:
        super().note_reach(modules, arrays, names)
        if not self.found.reaches_torch:
            self._written |= self.libraries.back_up_for_dry_run(self._backups, adapter_for, self.refuse.stop)

    def written(self) -> dict[str, Any]:
        return self._written

    def untouched(self, arrays: Sequence[Any]) -> list[Any]:
        return []

    def undo(self) -> None:
        backups, self._backups = self._backups, Backups()
        backups.restore()
