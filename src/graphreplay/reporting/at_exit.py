"""Prints every function's report as the process ends, if GRAPHREPLAY_REPORT asks for that."""

import atexit
import functools
import os
import sys
import weakref
from collections.abc import Callable

from graphreplay.reporting.report import Report
from graphreplay.reporting.stats import CallStats

_Reporter = weakref.WeakMethod[Callable[[], Report]]

# A module keeps its stats when its `forward` is patched, and gets another reporter.
_reporters: dict[CallStats, _Reporter] = {}
_gone: dict[tuple[str, str], CallStats] = {}  # summed by name and backend, as a method's instances may be many
_printed: dict[CallStats, tuple[int, int, int]] = {}  # the counts at a fork, or when last printed


def remember(stats: CallStats, report: Callable[[], Report]) -> None:
    """`report` is a bound method, and is held weakly: a function's stats outlive it, but its graphs do not."""
    if os.environ.get("GRAPHREPLAY_REPORT", "").lower() not in ("", "0", "false", "no", "off"):
        _install()
        _reporters[stats] = weakref.WeakMethod(report, functools.partial(_add_to_gone, stats))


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
        os.register_at_fork(after_in_child=_mark_as_printed)


def _counts(stats: CallStats) -> tuple[int, int, int]:
    return stats.captures, stats.replays, stats.eager_calls


def _has_changed(stats: CallStats) -> bool:
    return _counts(stats) != _printed.get(stats, (0, 0, 0))


def _add_to_gone(stats: CallStats, reference: _Reporter) -> None:
    if _reporters.get(stats) is not reference:
        return
    del _reporters[stats]
    if _has_changed(stats) and (total := _gone.setdefault((stats.name, stats.backend), stats)) is not stats:
        total.absorb(stats)
    _printed.pop(stats, None)


def _mark_as_printed() -> None:
    _gone.clear()
    _printed.update({stats: _counts(stats) for stats in list(_reporters)})


def _print_all() -> None:
    living = [report for stats, each in list(_reporters.items()) if (report := each()) and _has_changed(stats)]
    for report in [*living, *(stats.report for stats in list(_gone.values()))]:
        print(report(), file=sys.stderr, flush=True)
    _mark_as_printed()
