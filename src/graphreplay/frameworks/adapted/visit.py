"""The guests' part in one capture, whether PyTorch's or their own."""

import contextlib
import threading
from collections.abc import Iterable, Sequence, Set
from typing import Any

from graphreplay.backend import NeedsWarmup, Retry
from graphreplay.driver import devices, streams
from graphreplay.driver.api import DriverError
from graphreplay.frameworks.adapted.backups import Backups
from graphreplay.frameworks.adapted.guests import Guests
from graphreplay.frameworks.adapted.results import Results
from graphreplay.frameworks.adapted.staging import AdapterFor, Inputs
from graphreplay.frameworks.adapted.supervision import Supervision
from graphreplay.graph import current
from graphreplay.graph.arena import Lease
from graphreplay.graph.arrays import Layout, span_of
from graphreplay.ir.spans import Region, Span
from graphreplay.reasons import Refusal, refuse
from graphreplay.runtime.external import audit

_NO_ROOM = "there is no memory for copies of its arguments"


def is_alone() -> bool:
    """A blocking stream turns a stray launch into an error, but would do the same to innocent threads."""
    return threading.active_count() == 1


class ExternalCapture:
    """`hints.guests` are those that are expected, and `met` those that the call reaches."""

    def __init__(self, hints: Any, met: Guests, lease: Lease, adapter_for: AdapterFor) -> None:
        self._hints, self._met, self.lease, self._adapter_for = hints, met, lease, adapter_for
        self._device = lease.arena.device
        self.supervision: Supervision | None = None
        self._names: Set[str] = frozenset()
        self._saved: set[int] = set()

    def _layouts(self, arrays: Iterable[Any]) -> list[Layout]:
        return [layout for each in arrays if (layout := self._adapter_for(each).layout(each))]

    def stage(self, arrays: Sequence[Any], pinned: set[int], reached: Sequence[Any]) -> Inputs:
        if self._hints.guests.shares_state:
            state = Region(map(span_of, self._layouts(reached)))
            spans = (map(span_of, self._layouts([each])) for each in arrays)
            pinned = pinned | {index for index, found in enumerate(spans) if any(state.touches(*x) for x in found)}
        try:
            return Inputs(arrays, pinned, self._adapter_for, self.lease)
        except DriverError:
            raise refuse("out_of_memory", _NO_ROOM) from None

    def lend(self, exits: contextlib.ExitStack, stream: int) -> Supervision:
        supervision = self.supervision = Supervision(self._hints, self.lease, stream, self._back_up)
        exits.callback(setattr, supervision, "back_up", tuple)
        # A backup may be called for at any time, and must see the work that is already queued.
        current.wait()
        exits.push(self._undo_escapes)
        supervision.lend(exits)
        return supervision

    def note_reach(self, names: Set[str]) -> None:
        self._names = names
        self.meet()
        self._check_names()

    def meet(self) -> None:
        if self._met.has_cache and not self._hints.has_run:
            raise NeedsWarmup
        if self._hints.guests.learn_from(self._met) and self.supervision is not None:
            raise Retry(self._hints)

    def _check_names(self) -> None:
        """Where calls and lines cannot be followed, the names in the code must do."""
        if self.supervision is None or self.supervision.is_monitored is not False:
            return
        has_streams = any(each.current_stream() is not None for each in self._hints.guests.adapters)
        if has_streams and "Stream" in self._names and "from_external" not in self._names:
            raise refuse("other_stream", "it uses a stream of its own")
        if self._met.raw_launch:
            self._back_up()

    def watch(self, exits: contextlib.ExitStack) -> None:
        assert self.supervision is not None
        self.supervision.watch(exits)
        self._check_names()

    def _back_up(self) -> None:
        """A raw launch is only seen to have escaped once it has run."""
        if self.supervision is not None:
            arrays = [each for each in (*self._met.arrays, *self._met.other_arrays) if id(each) not in self._saved]
            self._saved.update(map(id, arrays))
            try:
                self.supervision.backups.save(self._layouts(arrays))
            except DriverError:
                raise refuse("out_of_memory", "there is no memory to back up what its raw launches may write") from None

    def _undo_escapes(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        supervision = self.supervision
        assert supervision is not None
        backups, supervision.backups = supervision.backups, Backups()
        if backups and (error is not None or supervision.refusal is not None):
            with streams.relaxed():
                devices.synchronize(self._device)
            backups.restore()

    def state(self, reached: Sequence[Any], inputs: Inputs | None) -> list[Layout]:
        """The guarded arrays, and the arguments that are used in place."""
        supervision = self.supervision
        assert supervision is not None
        if (reason := supervision.refusal or supervision.swallowed) is not None:
            raise Refusal(reason)
        if inputs is not None and inputs.were_altered():
            raise refuse("tensor_metadata", "it changes the shape or the memory of an array argument")
        return [*self._layouts(reached), *(inputs.pinned.values() if inputs else ())]

    def kept(self) -> list[object]:
        """What the finished graph must hold."""
        return [self.lease.kept, self._met.arrays, *(each._loaded_kernels() for each in self._hints.guests.adapters)]

    def audit(self, handles: Sequence[Any], known: Iterable[Span], types: tuple[type, ...]) -> None:
        with devices.on_device(self._device), streams.relaxed():
            region = Region([*known, *self.lease.spans])
            audit.check(handles, region, types, lambda array: next(iter(self._layouts([array])), None))

    def plan(
        self,
        inputs: Inputs,
        arrays: Sequence[Any],
        outputs: Sequence[Any],
        lasting: Sequence[bool],
        state: list[Layout],
        writes: Region | None,
        pooled: Iterable[Span] = (),
    ) -> Results:
        spans = list(map(span_of, state))
        try:
            inputs.plan(spans, writes)
        except DriverError:
            raise refuse("out_of_memory", _NO_ROOM) from None
        if not inputs.accepts(arrays) and not self._hints.guests.shares_state:
            self._hints.guests.shares_state = True
            raise Retry(self._hints)
        made = Region([*self.lease.spans, *pooled])
        return Results(outputs, lasting, inputs, made, Region(spans), self._adapter_for, self._device)
