"""One run of a function under the observer: what it changed in Python state, and undoing that."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from types import CodeType
from typing import Any, NamedTuple

from graphreplay.backend import Backend, Tracer
from graphreplay.function.state.code import blame
from graphreplay.function.state.observer import Observer
from graphreplay.function.state.ownership import Ownership
from graphreplay.function.state.places import Place
from graphreplay.function.state.walk import Walk
from graphreplay.function.state.watches import WHOLE, Change, Contents, Memo, Path, spell
from graphreplay.reasons import Origin, Reason, origin_of_file
from graphreplay.runtime.host.recorder import HostValue

_BETWEEN = "Change that state between calls, or pass its value as an argument."
_AFTER = "Return the value, and append it after the call."
_MOST_PROBLEMS = 16


class Write(NamedTuple):
    """For the key WHOLE, `old` and `new` are all of a container's contents."""

    path: Path
    place: Place
    key: Any
    old: Any
    new: Any


@dataclass(frozen=True)
class Slot:
    """State that is rebound from call to call. It is treated as one more argument."""

    place: Place
    key: Any
    path: Path

    def get(self) -> Any:
        return self.place.get(self.key)


class CarriedState:
    """The slots of one run, and the values that they had as it began."""

    def __init__(self, slots: Sequence[Slot] = ()) -> None:
        self.slots = slots
        self.at_entry = self.assigned = self.values()

    def values(self) -> list[Any]:
        return [slot.get() for slot in self.slots]

    def assign(self, values: list[Any]) -> None:
        self.assigned = values
        for slot, value in zip(self.slots, values, strict=True):
            slot.place.put(slot.key, value)

    def writes(self) -> list[Write]:
        """Those since `assign`, or else since the run began."""
        rows = zip(self.slots, self.assigned, self.values(), strict=True)
        return [Write(slot.path, slot.place, slot.key, old, new) for slot, old, new in rows if new is not old]

    def restore(self, by_others: Sequence[Change] = ()) -> None:
        """Put the first values back, except where another thread has assigned since."""
        theirs = {change.slot for change in by_others}
        for slot, value in zip(self.slots, self.at_entry, strict=True):
            if (slot.place.identity, slot.key) not in theirs:
                slot.place.put(slot.key, value)


class Changes:
    """The net change to the watched state over one call."""

    def __init__(self, walk: Walk, ownership: Ownership | None) -> None:
        self._walk, self._ownership = walk, ownership
        self.own: list[Change] = []
        self.others: list[Change] = []  # made meanwhile by other threads, signal handlers or finalizers
        grown = [watch for watch in walk.watches if isinstance(watch, Memo) and watch.grew()]
        self._with_arrays = [memo for memo in grown if memo.may_hold((*walk.arrays.array_types, HostValue))]
        self.filled_a_cache, self.cached_an_array = bool(grown), bool(self._with_arrays)
        for watch in [*walk.watches, *walk.unguarded]:
            if not (isinstance(watch, Memo) or (watch.holds() and not (isinstance(watch, Contents) and watch.loose))):
                self.own += watch.changes()
        # Asked only now, since another thread may have run while they were being read.
        if ownership is not None and self.own and not ownership.is_sole:
            ownership.targets.note_bound_builtins(walk)
            parts = [ownership.split(walk, change) for change in self.own]
            self.own, self.others = ([each for each in side if each is not None] for side in zip(*parts, strict=True))

    def writes(self) -> list[Write]:
        """The call's own writes, except those to carried state."""
        return [
            Write(each.path, each.watch.place, each.key, each.old, each.new)
            for each in self.own
            if isinstance(each.watch, Contents) and each.slot not in self._walk.carried
        ]

    def interference(self) -> Reason | None:
        """If other code changed state that the call reads."""
        walk = self._walk
        for change in self.others:
            if walk.is_read(change.watch, change.key) and change.watch not in walk.unguarded:
                message = f"another thread or a signal handler may change its state during the call: {change}"
                return blame("changing_state", message, change.path, walk.codes, fix=_BETWEEN)
        return None

    def refusals(self) -> Iterator[Reason]:
        for change in self.own:
            if change.watch.refusal_kind:
                yield blame(change.watch.refusal_kind, f"during the call {change}", change.path, self._walk.codes)
        seeders = self._walk.reach.names & {"seed", "setstate", "set_state"}
        if seeders and any(each.refusal_kind == "host_random" for each in self._walk.unguarded):
            yield blame("host_random", "it seeds a host generator", ("", "", min(seeders)), self._walk.codes)
        if self._ownership is not None and (queue := self._ownership.handed_over(self._walk)) is not None:
            message = f"it appends to {spell(queue)}, where another thread could take what a capture appends"
            yield blame("changing_state", message, queue, self._walk.codes, fix=_AFTER)

    def refusal(self) -> Reason | None:
        return next(self.refusals(), None)

    def undo(self, keep_caches: bool) -> None:
        for change in reversed(self.own):
            if change.key is WHOLE and isinstance(change.watch, Contents):
                change.watch.place.rewrite(change.new, change.old)
            else:
                change.watch.undo(change)
        # An array that was cached during a capture holds no values.
        for memo in () if keep_caches else self._with_arrays:
            memo.clear()


class ObservedRun:
    """One run under the observer. Warm-ups, dry runs and captures differ in their tracer, and in whether they undo it.

    With `stop`, whatever could not be undone or replayed raises Refusal before it happens.
    """

    changes: Changes  # once it has finished

    def __init__(
        self, walk: Walk, tracer: Tracer, backend: Backend, ownership: Ownership, carried: CarriedState, stop: bool
    ) -> None:
        self.walk, self.tracer, self.ownership, self.carried = walk, tracer, ownership, carried
        self.observer = Observer(walk, tracer, backend.arrays, ownership, stop)
        self._backend, self._ambient = backend, backend.ambient()

    def finish(self) -> None:
        self.changes = Changes(self.walk, self.ownership)

    def refusal_of_changes(self) -> Reason | None:
        """If it has changed something that a replay could not."""
        return next(self._refusals_of_changes(), None)

    def _refusals_of_changes(self) -> Iterator[Reason]:
        yield from self.changes.refusals()
        for name, old, new in zip(self._backend.ambient_names, self._ambient, self._backend.ambient(), strict=True):
            if old != new:
                yield blame("ambient", f"it leaves the setting '{name}' changed", "", self.walk.codes)

    def obstacles(self) -> list[Reason]:
        """All that a capture of this call would be refused for, as far as a run that does not stop shows that."""
        refuse, walk = self.tracer.refuse, self.walk
        found = refuse.met + ([] if any(map(_asks_about_capture, walk.codes)) else refuse.foreseen)
        # State shows the same causes again, and names their lines less exactly.
        in_state = (
            *(blame(*each, walk.codes) for each in walk.problems[:_MOST_PROBLEMS]),
            *self._refusals_of_changes(),
        )
        return found + [each for each in in_state if all(each.kind != other.kind for other in found)]

    def undo(self, keep_caches: bool) -> None:
        """Undo its changes to Python state and to global settings. The tracer undoes its work on the device."""
        self.changes.undo(keep_caches)
        self.carried.restore(self.changes.others)
        self._backend.restore_ambient(self._ambient)


def _asks_about_capture(code: CodeType) -> bool:
    """Such code of the user's may take another path in a capture."""
    return origin_of_file(code.co_filename) is Origin.USER and any("capturing" in name for name in code.co_names)
