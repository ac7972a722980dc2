"""Printing every function's report as the process ends, if GRAPHREPLAY_REPORT asks for that."""

import atexit
import os
import sys
import weakref

from graphreplay.function.engine import Engine
from graphreplay.function.journal import Journal
from graphreplay.function.report import Report

# A module keeps its journal when its `forward` is patched, and gets another engine.
_engines: dict[Journal, tuple["weakref.ref[Engine]", int]] = {}


def remember(engine: Engine) -> None:
    """The function's record outlives it, but its graphs do not."""
    if os.environ.get("GRAPHREPLAY_REPORT", "").lower() not in ("", "0", "false", "no", "off"):
        if not _engines:
            atexit.register(_print_all)
        _engines[engine.journal] = weakref.ref(engine), os.getpid()


def _print_all() -> None:
    for journal, (reference, process) in list(_engines.items()):
        if process == os.getpid() and (journal.replays or journal.eager_calls or journal.captures):
            engine = reference()
            counts = journal.captures, journal.replays, journal.eager_calls
            report = (
                engine.report()
                if engine
                else Report(journal.name, journal.backend, *counts, journal.reasons_with(()), [])
            )
            print(report, file=sys.stderr)
