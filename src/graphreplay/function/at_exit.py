"""Printing every function's report as the process ends, if GRAPHREPLAY_REPORT asks for that."""

import atexit
import functools
import os
import sys
import weakref

from graphreplay.function.engine import Engine
from graphreplay.function.journal import Journal
from graphreplay.function.report import Report

# A module keeps its journal when its `forward` is patched, and gets another engine.
_engines: dict[Journal, "weakref.ref[Engine]"] = {}
_gone: dict[tuple[str, str], Journal] = {}  # summed by name and backend, as a method's instances may be many
_not_news: dict[Journal, tuple[int, int, int]] = {}  # the counts at a fork, or when last printed


def remember(engine: Engine) -> None:
    """The function's record outlives it, but its graphs do not."""
    if os.environ.get("GRAPHREPLAY_REPORT", "").lower() not in ("", "0", "false", "no", "off"):
        _install()
        _engines[engine.journal] = weakref.ref(engine, functools.partial(_add_to_gone, engine.journal))


@functools.cache
def _install() -> None:
    from multiprocessing import util

    def print_when_worker_ends(_: object = None) -> None:
        """A forked worker runs no exit handlers but these."""
        util.Finalize(None, _print_all, exitpriority=0)

    atexit.register(_print_all)
    print_when_worker_ends()
    util.register_after_fork(_print_all, print_when_worker_ends)
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=_mark_as_told)


def _counts(journal: Journal) -> tuple[int, int, int]:
    return journal.captures, journal.replays, journal.eager_calls


def _is_news(journal: Journal) -> bool:
    return _counts(journal) != _not_news.get(journal, (0, 0, 0))


def _add_to_gone(journal: Journal, reference: "weakref.ref[Engine]") -> None:
    if _engines.get(journal) is not reference:
        return
    del _engines[journal]
    if _is_news(journal) and (total := _gone.setdefault((journal.name, journal.backend), journal)) is not journal:
        total.captures, total.replays, total.eager_calls = map(sum, zip(_counts(total), _counts(journal), strict=True))
        total.reasons |= journal.reasons
    _not_news.pop(journal, None)


def _mark_as_told() -> None:
    _gone.clear()
    _not_news.update({journal: _counts(journal) for journal in list(_engines)})


def _print_all() -> None:
    engines = [engine for each in list(_engines.values()) if (engine := each()) and _is_news(engine.journal)]
    gone = [Report(*key, *_counts(each), each.reasons_with(()), []) for key, each in list(_gone.items())]
    for report in [*(engine.report() for engine in engines), *gone]:
        print(report, file=sys.stderr, flush=True)
    _mark_as_told()
