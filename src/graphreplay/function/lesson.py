"""Seeing a studied call through: it takes effect once, whichever way its capture fails."""

import dataclasses
import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

from graphreplay.backend import CaptureContext
from graphreplay.function import phases
from graphreplay.function.gate import Gate
from graphreplay.function.journal import Journal, log
from graphreplay.function.plain import PlainCalls
from graphreplay.function.signature import Call
from graphreplay.function.stack import Headroom
from graphreplay.function.study import Failure, Study, Unsettled
from graphreplay.function.variants import Replay, Sighting
from graphreplay.reasons import Refusal, reason_here

_TRIES_AMONG_THREADS = 3
_UNSETTLED = "its state changes while it is being captured, or shares memory with an argument that it may write"


class Detour(Protocol):
    """Stands for the user's call while another one is graphed: its padded form, or an example."""

    is_ahead: bool

    def plainly(self) -> Any: ...

    def use(self, graph: Replay, call: Call, replay: Callable[[], Any]) -> Any: ...


@dataclass
class Lesson:
    """Starts with the gate closed, and opens it.

    `adopt` keeps a new graph and makes its first replay. Without one, the call is only watched.
    """

    study: Study
    sighting: Sighting | None
    context: CaptureContext
    plain: PlainCalls
    journal: Journal
    gate: Gate
    adopt: Callable[[Replay, Call], Any] | None
    detour: Detour | None

    def run(self) -> Any:
        with Headroom():
            try:
                return self._watch() if self.adopt is None else self._capture(self.adopt)
            finally:
                self.gate.open()
                self.study.close()

    def _plainly(self) -> Any:
        return self.plain.run(self.study.args, self.study.kwargs) if self.detour is None else self.detour.plainly()

    def _watch(self) -> Any:
        if self.detour is not None:
            # Undoing the dry run would undo their writes as well.
            if self.plain.others_finish():
                self.study.watch_dry(may_raise=self.detour.is_ahead)
            self.gate.open()
            return self._plainly()
        self.journal.eager_calls += 1
        try:
            return self.study.watch()
        except Exception:
            trouble = self.study.history.trouble
            if trouble is not None and trouble.kind == "raises":
                self.journal.note(trouble)
            raise

    def _capture(self, adopt: Callable[[Replay, Call], Any]) -> Any:
        study, sighting, history = self.study, self.sighting, self.study.history
        history.budget.spend()
        if sighting is not None:
            history.sightings.remove(sighting)
        outcome: Replay | Failure | None = None
        try:
            if not self.plain.others_finish():
                raise Unsettled
            outcome = study.capture(self.context, sighting.lead if sighting else None)
        except Refusal as refusal:
            outcome = Failure(refusal.reason, certain=True)
        except Unsettled:
            pass
        if isinstance(outcome, Replay):
            with self.gate.lock:
                bound = outcome.bind(study.call)
                if bound is not None:
                    return adopt(outcome, bound)
            history.settled()  # The capture's writes were undone, so the next call's are no drift.
        if not isinstance(outcome, Failure):
            history.trouble = reason_here("changing_state", _UNSETTLED)
        else:
            history.trouble = outcome.reason
            if not self._may_pass(outcome):
                if sighting is not None:
                    return self._refuse(sighting, outcome)
                if self.detour is None:
                    # There are no guards yet to say when this refusal applies.
                    self.plain.tell(outcome.reason)
        if phases.current().name == "capture" and not (self.detour and self.detour.is_ahead):
            self.plain.tell(history.trouble)
        log.debug("%s(): capture put off; %s.", self.journal.name, history.trouble.message)
        history.failures += 1
        return self._watch()

    def _may_pass(self, failure: Failure) -> bool:
        """Libraries set themselves up on a thread's first call, and other threads can break a capture."""
        tries = self.study.history.failures + 1
        disturbed = failure.certain and threading.active_count() > 1 and tries < _TRIES_AMONG_THREADS
        return failure.reason.kind == "capture_failed" and (self.sighting is None or disturbed)

    def _refuse(self, sighting: Sighting, failure: Failure) -> Any:
        history = self.study.history
        self.gate.open()
        if failure.certain:
            history.refuse(sighting, failure.reason)
            self.plain.tell(failure.reason)
            return self._plainly()
        # Only a plain call that returns shows that the capture was to blame.
        history.trouble = dataclasses.replace(failure.reason, kind="raises")
        result = self._plainly()
        history.refuse(sighting, failure.reason)
        self.plain.tell(failure.reason)
        return result
