"""The counts and reasons behind a Report, as calls add to them."""

import dataclasses
import logging
import operator
import warnings
from collections.abc import Iterable
from pathlib import Path

from graphreplay.errors import CaptureError, FallbackWarning
from graphreplay.reasons import Origin, Reason, cure_for, origin_of_file
from graphreplay.reporting.report import Report
from graphreplay.reporting.summary import GraphSummary
from graphreplay.reporting.text import code_at
from graphreplay.reporting.waste import Waste

log = logging.getLogger("graphreplay")

_NO_BACKEND = "no backend"
_MAX_REASONS, _MAX_WARMUPS = 100, 32
# A reason leaves the report after this many replays in a row, unless it has come back after longer runs before.
_REPLAYS_TO_FORGET = 32
# Until this many plain calls, old reasons stay in the report, since they still explain most of its counts.
_FEW_PLAIN_CALLS = 48
_ABOUT_CHANGES = {"changing_state", "changing_signature", "too_many_graphs"}
_ABOUT_ALL_SIGNATURES = ("changing_signature", "too_many_graphs", "no_gpu_work", "unsupported", "profiler")

_Key = tuple[str, str, int]
_key_of = operator.attrgetter("kind", "file", "line")


@dataclasses.dataclass(eq=False)
class _Noted:
    """A reason in the report, and what shows whether it still applies."""

    reason: Reason
    replays: int  # the count when the reason was last given
    longest_gap: int = 0  # the most replays between two times that it was
    subject: object = None  # the family of signatures that it was last given for; None if it is about them all
    is_overcome: bool = False  # its subject has replayed since


class CallStats:
    def __init__(self, name: str, strict: bool, is_part: bool = False) -> None:
        """A part never warns, since the user did not ask for its graphs."""
        self.name, self.strict, self.is_part = name, strict, is_part
        self.backend = _NO_BACKEND
        self.captures = self.replays = self.eager_calls = self.partial_calls = 0
        self.raised_at = 0  # the count of plain calls when one last raised
        self.subject: object = None  # the family of the latest call that fitted no graph
        self.pending: list[_Noted] = []  # those that a replay may yet overcome
        self._noted: dict[_Key, _Noted] = {}
        # By the family of a warm-up, and by its refusal if it had one.
        self._obstacles: dict[tuple[object, _Key | None], list[Reason]] = {}
        self.waste = Waste()
        self.option = ""  # one of the function's that can be the cause of a reason
        self._announced: set[_Key] = set()
        self._forward: CallStats | None = None
        self._home: Reason | None = None

    def for_backward(self, home: Reason) -> "CallStats":
        """It has counts of its own, and puts its reasons among these. Autograd's threads have no line to blame."""
        stats = CallStats(f"the backward pass of {self.name}", self.strict, self.is_part)
        stats._announced, stats._home, stats._forward = self._announced, home, self
        return stats

    def absorb(self, other: "CallStats") -> None:
        """Add the record of a wrapper that is gone."""
        self.captures, self.replays = self.captures + other.captures, self.replays + other.replays
        self.eager_calls += other.eager_calls
        self.partial_calls += other.partial_calls
        if other.backend != _NO_BACKEND:
            self.backend = other.backend
        for reason in other._present_reasons(())[: max(_MAX_REASONS - len(self._noted), 0)]:
            self._noted[_key_of(reason)] = _Noted(reason, self.replays)

    def note(self, reason: Reason) -> Reason:
        """Put the reason in the report, once for each kind and place."""
        reason = reason if self._home is None else _at_home(reason, self._home)
        keeper = self._forward or self
        if (noted := keeper._noted.get(_key_of(reason))) is None:
            for oldest in list(keeper._noted)[: 1 - _MAX_REASONS]:
                keeper._noted.pop(oldest, None)
            noted = keeper._noted.setdefault(_key_of(reason), _Noted(self._worded(reason), keeper.replays))
            log.info("%s", noted.reason)
            code_at(reason.file, reason.line)  # Reads the file now, as it may be edited before the report.
        noted.longest_gap = max(noted.longest_gap, keeper.replays - noted.replays)
        noted.replays, noted.is_overcome = keeper.replays, False
        if keeper is self:
            noted.subject = None if reason.kind in _ABOUT_ALL_SIGNATURES else self.subject or self
            if noted not in self.pending:
                self.pending = [*self.pending[-_MAX_REASONS:], noted]
        return noted.reason

    def note_obstacles(self, family: object, refusal: Reason | None, obstacles: list[Reason]) -> None:
        """Those of one warm-up. They never warn, and are in the report only beside a reason of that family."""
        key = family, _key_of(refusal) if refusal else None
        others = [each for each in self._obstacles.items() if each[0] != key]
        self._obstacles = dict([*others[1 - _MAX_WARMUPS :], (key, obstacles[:_MAX_REASONS])])
        for each in obstacles[:_MAX_REASONS]:
            code_at(each.file, each.line)

    def overcome(self, subject: object) -> None:
        """A signature of this family is about to replay."""
        for noted in self.pending:
            noted.is_overcome = noted.subject is None or noted.subject == subject
        self.pending = [each for each in self.pending if not each.is_overcome]

    def _is_past(self, noted: _Noted) -> bool:
        if self.replays <= self.eager_calls < _FEW_PLAIN_CALLS:
            return False
        since = self.replays - noted.replays
        return since > 2 * noted.longest_gap and (noted.is_overcome or since >= _REPLAYS_TO_FORGET)

    def _present_reasons(self, passing: Iterable[Reason]) -> list[Reason]:
        """The passing ones, which may yet be overcome, are given only while most calls run plainly."""
        shown = {_key_of(each): self._worded(each) for each in passing}
        noted = {key: each for key, each in list(self._noted.items()) if not self._is_past(each)}
        present = {key: each.reason for key, each in noted.items()}
        reasons = list((present if self.replays > self.eager_calls else shown | present).values())
        if (waste := self.waste.present_reason(self.replays)) and _ABOUT_CHANGES.isdisjoint(x.kind for x in reasons):
            reasons.append(dataclasses.replace(waste, message=f"{self.name}() {waste.message}"))
        lines, obstacles = {(each.file, each.line) for each in reasons}, self._obstacles
        for key, each in noted.items():
            for other in obstacles.get((each.subject, key), obstacles.get((each.subject, None), [])):
                if (other.file, other.line) not in lines:
                    lines.add((other.file, other.line))
                    reasons.append(self._worded(other))
        return reasons

    def report(
        self,
        graphs: Iterable[GraphSummary] = (),
        bytes_held: int = 0,
        passing: Iterable[Reason] = (),
        parts: dict[str, int] | None = None,
        buckets: Iterable[str] = (),
    ) -> Report:
        counts = self.captures, self.replays, self.eager_calls
        found = self._present_reasons(passing), list(graphs), bytes_held
        return Report(self.name, self.backend, *counts, *found, self.partial_calls, parts or {}, list(buckets))

    def _worded(self, reason: Reason, outcome: str = "runs plainly") -> Reason:
        message, more = f"{self.name}() {outcome} because {reason.message}", cure_for(reason.kind, self.option)
        return dataclasses.replace(reason, message=message, fix=f"{reason.fix} {more}" if more else reason.fix)

    def write(self, path: Path, text: str) -> None:
        """A file that cannot be written is no reason to lose the call."""
        try:
            path.write_text(text, encoding="utf-8")
        except OSError as error:
            log.warning("%s(): could not write %s: %s", self.name, path, error)

    def announce(self, reason: Reason) -> None:
        """Warn once, or under `strict` raise every time."""
        reason = reason if self._home is None else _at_home(reason, self._home)
        if self.strict:
            self.note(reason)
            raise CaptureError(str(self._worded(reason, "cannot be graphed")))
        self.warn(reason)

    def warn(self, reason: Reason) -> None:
        """Once, even under `strict`."""
        key, noted = _key_of(reason), self.note(reason)
        if key not in self._announced and not self.is_part:
            self._announced.add(key)
            warnings.warn_explicit(str(noted), FallbackWarning, reason.file, reason.line)


def _at_home(reason: Reason, home: Reason) -> Reason:
    is_placed = origin_of_file(reason.file) is Origin.USER
    return reason if is_placed else dataclasses.replace(reason, file=home.file, line=home.line)
