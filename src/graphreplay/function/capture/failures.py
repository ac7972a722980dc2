"""Seeing a studied call through: it takes effect once, whichever way its capture fails."""

import dataclasses
import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

from graphreplay.backend import CaptureContext
from graphreplay.function import phases
from graphreplay.function.cache.entries import CacheEntry, WarmupRecord
from graphreplay.function.capture.attempts import Failure, Study, Unstable
from graphreplay.function.fallback import PlainCalls
from graphreplay.function.gate import CaptureLock
from graphreplay.function.recursion import Headroom
from graphreplay.function.values.signature import FlatArgs
from graphreplay.reasons import Refusal, reason_here
from graphreplay.reporting.stats import CallStats, log

_TRIES_AMONG_THREADS = 3
_UNSTABLE = "its state changes while it is being captured, or shares memory with an argument that it may write"


class SubstituteCall(Protocol):
    """Stands for the user's call while another one is graphed: its padded form, or an example."""

    is_example: bool

    def plainly(self) -> Any: ...

    def use(self, graph: CacheEntry, call: FlatArgs, replay: Callable[[], Any]) -> Any: ...


@dataclass
class Lesson:
    """Starts with the gate closed, and opens it.

    `adopt` keeps a new graph and makes its first replay. Without one, the call is only watched.
    """

    study: Study
    record: WarmupRecord | None
    context: CaptureContext
    plain: PlainCalls
    stats: CallStats
    gate: CaptureLock
    adopt: Callable[[CacheEntry, FlatArgs], Any] | None
    substitute_call: SubstituteCall | None

    def run(self) -> Any:
        with Headroom():
            try:
                return self._watch() if self.adopt is None else self._capture(self.adopt)
            finally:
                self.gate.open()
                self.study.close()

    def _plainly(self) -> Any:
        return (
            self.plain.run(self.study.args, self.study.kwargs)
            if self.substitute_call is None
            else self.substitute_call.plainly()
        )

    def _watch(self) -> Any:
        if self.substitute_call is not None:
            # Undoing the dry run would undo their writes as well.
            if self.plain.others_finish():
                self.study.watch_dry(may_raise=self.substitute_call.is_example)
            self.gate.open()
            return self._plainly()
        self.stats.eager_calls += 1
        try:
            return self.study.watch()
        except Exception:
            last_reason = self.study.cache.last_reason
            if last_reason is not None and last_reason.kind == "raises":
                self.stats.note(last_reason)
            raise

    def _capture(self, adopt: Callable[[CacheEntry, FlatArgs], Any]) -> Any:
        study, record, cache = self.study, self.record, self.study.cache
        cache.budget.spend()
        if record is not None:
            cache.warmups.remove(record)
        outcome: CacheEntry | Failure | None = None
        try:
            if not self.plain.others_finish():
                raise Unstable
            outcome = study.capture(self.context, record.lead if record else None)
        except Refusal as refusal:
            outcome = Failure(refusal.reason, certain=True)
        except Unstable:
            pass
        if isinstance(outcome, CacheEntry):
            with self.gate.lock:
                bound = outcome.bind(study.call)
                if bound is not None:
                    return adopt(outcome, bound)
            cache.settled()  # The capture's writes were undone, so the next call's are no drift.
        if not isinstance(outcome, Failure):
            cache.last_reason = reason_here("changing_state", _UNSTABLE)
        else:
            cache.last_reason = outcome.reason
            if not self._may_pass(outcome):
                if record is not None:
                    return self._refuse(record, outcome)
                if self.substitute_call is None:
                    # There are no guards yet to say when this refusal applies.
                    self.plain.tell(outcome.reason)
        if phases.current().name == "capture" and not (self.substitute_call and self.substitute_call.is_example):
            self.plain.tell(cache.last_reason)
        log.debug("%s(): capture put off; %s.", self.stats.name, cache.last_reason.message)
        cache.failures += 1
        return self._watch()

    def _may_pass(self, failure: Failure) -> bool:
        """Libraries set themselves up on a thread's first call, and other threads can break a capture."""
        tries = self.study.cache.failures + 1
        disturbed = failure.certain and threading.active_count() > 1 and tries < _TRIES_AMONG_THREADS
        return failure.reason.kind == "capture_failed" and (self.record is None or disturbed)

    def _refuse(self, record: WarmupRecord, failure: Failure) -> Any:
        cache = self.study.cache
        self.gate.open()
        if failure.certain:
            cache.refuse(record, failure.reason)
            self.plain.tell(failure.reason)
            return self._plainly()
        # Only a plain call that returns shows that the capture was to blame.
        cache.last_reason = dataclasses.replace(failure.reason, kind="raises")
        result = self._plainly()
        cache.refuse(record, failure.reason)
        self.plain.tell(failure.reason)
        return result
