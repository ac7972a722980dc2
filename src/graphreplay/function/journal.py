"""The counts and reasons behind a Report, as calls add to them."""

import dataclasses
import logging
import warnings
from collections.abc import Iterable
from pathlib import Path

from graphreplay.errors import CaptureError, FallbackWarning
from graphreplay.function.page.words import code_at
from graphreplay.reasons import Origin, Reason, origin_of_file

log = logging.getLogger("graphreplay")

_MAX_REASONS = 100


class Journal:
    def __init__(self, name: str, strict: bool) -> None:
        self.name, self._strict = name, strict
        self.backend = "no backend"
        self.captures = self.replays = self.eager_calls = 0
        self.reasons: dict[tuple[str, str, int], Reason] = {}
        self._announced: set[tuple[str, str, int]] = set()
        self._home: Reason | None = None

    def for_backward(self, home: Reason) -> "Journal":
        """It has counts of its own, and puts its reasons among these. Autograd's threads have no line to blame."""
        journal = Journal(f"the backward pass of {self.name}", self._strict)
        journal.reasons, journal._announced = self.reasons, self._announced
        journal._home = home
        return journal

    def note(self, reason: Reason) -> Reason:
        """Put the reason in the report, once for each kind and place."""
        reason = reason if self._home is None else _at_home(reason, self._home)
        key = reason.kind, reason.file, reason.line
        known = self.reasons.get(key)
        if known is None:
            known = self._worded(reason)
            if len(self.reasons) < _MAX_REASONS and self.reasons.setdefault(key, known) is known:
                log.info("%s", known)
                code_at(reason.file, reason.line)  # Reads the file now, as it may be edited before the report.
        return known

    def reasons_with(self, passing: Iterable[Reason]) -> list[Reason]:
        """The passing ones, which may yet be overcome, are given only while most calls run plainly."""
        shown = {(each.kind, each.file, each.line): self._worded(each) for each in passing}
        return list((self.reasons if self.replays > self.eager_calls else shown | self.reasons).values())

    def _worded(self, reason: Reason) -> Reason:
        return dataclasses.replace(reason, message=f"{self.name}() runs plainly because {reason.message}")

    def write(self, path: Path, text: str) -> None:
        """A file that cannot be written is no reason to lose the call."""
        try:
            path.write_text(text, encoding="utf-8")
        except OSError as error:
            log.warning("%s(): could not write %s: %s", self.name, path, error)

    def announce(self, reason: Reason) -> None:
        """Warn once, or under `strict` raise every time."""
        reason = reason if self._home is None else _at_home(reason, self._home)
        if self._strict:
            self.note(reason)
            message = f"{self.name}() cannot be graphed because {reason.message}"
            raise CaptureError(str(dataclasses.replace(reason, message=message)))
        self.warn(reason)

    def warn(self, reason: Reason) -> None:
        """Once, even under `strict`."""
        key = reason.kind, reason.file, reason.line
        if key not in self._announced:
            self._announced.add(key)
            warnings.warn_explicit(str(self.note(reason)), FallbackWarning, reason.file, reason.line)


def _at_home(reason: Reason, home: Reason) -> Reason:
    is_placed = origin_of_file(reason.file) is Origin.USER
    return reason if is_placed else dataclasses.replace(reason, file=home.file, line=home.line)
