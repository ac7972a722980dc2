"""Following a plain call of adapted libraries."""

import contextlib
from collections.abc import Callable, Iterable, Sequence, Set
from types import FrameType
from typing import Any

from graphreplay.driver.api import DriverError
from graphreplay.frameworks.adapted.arrays import adapter_for
from graphreplay.frameworks.adapted.backups import Backups
from graphreplay.frameworks.adapted.guests import Guests
from graphreplay.graph import current
from graphreplay.graph.adapters import Adapter
from graphreplay.graph.arrays import span_of
from graphreplay.reasons import REAL_CALLS, Reason, Refusal, reason_here, refuse

_IMPORT_FIRST = "Import a CUDA build of PyTorch before the function's first call."


class Tracer:
    def __init__(self) -> None:
        self.refusal: Reason | None = None
        self.guests, self.has_run = Guests(), False

    def __enter__(self) -> object:
        return self

    def __exit__(self, *error: Any) -> None:
        self.refusal = self.refusal or self.guests.objection_to_names()
        self.guests.forget_arrays()
        self.has_run = True

    def suspended(self) -> contextlib.AbstractContextManager[object]:
        return contextlib.nullcontext()

    def decline(self, reason: Reason | None) -> None:
        self.refusal = self.refusal or reason

    def note_reach(self, modules: Iterable[str], arrays: Sequence[Any], names: Set[str]) -> None:
        self.decline(self.guests.note(modules, arrays, names))
        self.guests.suspect_the_named()
        if self.guests.meets_torch:
            self.decline(reason_here("foreign_code", "it uses PyTorch, which its first calls did not", _IMPORT_FIRST))

    def before_internal(self, frame: FrameType) -> None:
        self.decline(self.guests.objection(frame))

    def before_builtin(self, builtin: Any, frame: FrameType) -> None:
        pass

    def after_builtin(self, builtin: Any) -> None:
        pass

    def before_compiled(self, written: Sequence[Any]) -> None:
        pass

    def after_compiled(self) -> None:
        pass

    def expect_foreign_code(self) -> None:
        self.guests.is_raw |= not self.guests.adapters

    def may_have_made(self, array: Any) -> bool:
        return True

    def idleness(self, arrays: Sequence[Any]) -> Reason | None:
        return None if self.guests or arrays else reason_here("no_gpu_work", "it does no GPU work")


class Undoing:
    """Any array that a call with guests reaches may be written, so all are backed up as it reaches them."""

    def __init__(self, guests: Guests, stop: bool, adapter_for: Callable[[Any], Adapter] = adapter_for) -> None:
        self._guests, self._stop, self._adapter_for = guests, stop, adapter_for
        self._backups = Backups()
        self._seen = 0, 0
        self.arrays: dict[str, Any] = {}

    def catch_up(self) -> None:
        guests = self._guests
        if not guests:
            return
        if self._stop and (name := guests.raw_launch):
            raise refuse("foreign_code", f"it launches with {name}(), which a dry run could not undo", REAL_CALLS)
        new = [*guests.arrays[self._seen[0] :], *guests.other_arrays[self._seen[1] :]]
        self._seen = len(guests.arrays), len(guests.other_arrays)
        found = [(array, layout) for array in new if (layout := self._adapter_for(array).layout(array))]
        if found:
            current.wait()
            try:
                self._backups.save(layout for _, layout in found)
            except DriverError:
                if self._stop:
                    raise refuse("out_of_memory", "there is no memory to back up its arrays", REAL_CALLS) from None
                raise
            self.arrays.update((f"{layout.shape} at {span_of(layout)[0]:#x}", array) for array, layout in found)

    def undo(self) -> None:
        if self._backups:
            current.wait()
            self._backups.restore()
            self._backups = Backups()


class DryRun(Tracer):
    def __init__(self, stop: bool) -> None:
        super().__init__()
        self._stop, self._undoing = stop, Undoing(self.guests, stop)

    def decline(self, reason: Reason | None) -> None:
        super().decline(reason)
        if self._stop and self.refusal is not None:
            raise Refusal(self.refusal)

    def note_reach(self, modules: Iterable[str], arrays: Sequence[Any], names: Set[str]) -> None:
        super().note_reach(modules, arrays, names)
        if not self.guests.meets_torch:
            self._undoing.catch_up()

    def written(self) -> dict[str, Any]:
        return self._undoing.arrays

    def untouched(self, arrays: Sequence[Any]) -> list[Any]:
        return []

    def undo(self) -> None:
        self._undoing.undo()
