"""Timing events that a call records. A graph holds no such record, so each replay makes it from the host."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from graphreplay.frameworks.torch import private
from graphreplay.frameworks.torch.cuda.builder import GraphBuilder
from graphreplay.frameworks.torch.target import CaptureParts
from graphreplay.reasons import Reason, reason_here
from graphreplay.runtime.executable import Executable

_FIX = "Record and wait for that event outside the graphed function."
_CUT = "it records an event between its kernels"


class _Record(NamedTuple):
    event: Any
    position: int  # how many nodes came before it
    objection: Reason | None


class TimingEvents:
    """Serves one capture."""

    def __init__(self, parts: CaptureParts) -> None:
        self._hints, self._refuse = parts.hints, parts.refuse
        self._records: list[_Record] = []
        self._first: list[Any] = []
        self._last: list[Any] = []

    def before_method(self, event: Any, name: str, builder: GraphBuilder) -> None:
        if name == "wait" and not any(each.event is event for each in self._records):
            self._refuse.add(reason_here("other_stream", "it waits for an event from before the call", _FIX))
        if name == "record":
            builder.flush()
            is_ours = getattr(private.stream_of_record(), "cuda_stream", None) == builder.stream
            objection = None if is_ours else reason_here("other_stream", "it records an event on another stream", _FIX)
            self._records.append(_Record(event, builder.node_count(), objection))

    def place(self, reached: Sequence[Any], builder: GraphBuilder) -> None:
        """After the call. Events that no guard has reached were its own, and nothing can read them."""
        older, end = set(map(id, reached)), builder.node_count()
        self._records = [each for each in self._records if id(each.event) in older]
        for event, position, objection in self._records:
            self._refuse.add(objection)
            if self._hints.has_flow:
                self._refuse.add(reason_here("opaque_state", "it records an event, and has control flow", _FIX))
            if position in (0, end):
                (self._last if position else self._first).append(event)
            else:
                builder.host_calls = sorted([*builder.host_calls, (position, event.record)], key=lambda call: call[0])
                builder.fault, self._hints.recapture_fault = builder.fault or _CUT, _CUT

    def attach(self, executable: Executable) -> None:
        """The first and the last enclose the copies of arguments and results too."""
        if not self._records:
            return
        run, first, last = executable.run, self._first, self._last

        def run_between_events(arrays: Sequence[Any]) -> list[Any]:
            for event in first:
                event.record()
            results = run(arrays)
            for event in last:
                event.record()
            return results

        executable.run, executable.early, executable.is_pure = run_between_events, None, False
