"""Stating that calls replay, or that they fall back and why."""

import contextlib
import linecache
import logging
import warnings

import graphreplay as gr
from helpers.comparison import assert_same

CALLS = 8  # warm-up, a few more for state to settle, the capture, and replays
BLAMED = "# blamed"  # ends the line at which a fallback's reason must point


def counts(wrapper):
    report = gr.report(wrapper)
    return report.captures, report.replays, report.eager_calls


def kinds(wrapper):
    return [reason.kind for reason in gr.report(wrapper).reasons]


def assert_replays(fast, plain, make, wrapper=None, calls=CALLS):
    """Both agree on each new `make()`, and the last call replays. Give the `wrapper` if `fast` only leads to it."""
    wrapper = fast if wrapper is None else wrapper
    for _ in range(calls):
        x, (captures, replays, _) = make(), counts(wrapper)
        got, after = fast(x), counts(wrapper)
        assert_same(got, plain(x))
    assert after[:2] == (captures, replays + 1), gr.report(wrapper)


@contextlib.contextmanager
def _recorded_fallbacks():
    """Yields a list, which on leaving holds the FallbackWarnings."""
    told = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", gr.FallbackWarning)
        yield told
    told += [warning for warning in caught if warning.category is gr.FallbackWarning]


@contextlib.contextmanager
def falls_back(wrapper, kind, blamed=True):
    """Inside, the wrapper must warn exactly once, for this kind of reason, and report it."""
    with _recorded_fallbacks() as told:
        yield
    report = gr.report(wrapper)
    assert kinds(wrapper) == [kind], report
    (reason,) = report.reasons
    assert [str(warning.message) for warning in told] == [str(reason)]
    assert (told[0].filename, told[0].lineno) == (reason.file, reason.line)
    assert reason.fix
    if blamed:
        assert linecache.getline(reason.file, reason.line).rstrip().endswith(BLAMED), reason


@contextlib.contextmanager
def expect_fallbacks(*expected, maybe=()):
    """Inside, graphed functions must warn for each of these kinds of reason, and for no other but those in `maybe`.

    Unlike `falls_back`, it needs no wrapper, and it sees a reason that later replays take out of the report.
    """
    # A warning carries only the reason's text. The log has the reason itself.
    records, handler, log = [], logging.Handler(), logging.getLogger("graphreplay")
    handler.emit, level = records.append, log.level
    log.addHandler(handler)
    log.setLevel(logging.INFO)
    try:
        with _recorded_fallbacks() as told:
            yield
    finally:
        log.removeHandler(handler)
        log.setLevel(level)
    kind_of = {str(each): each.kind for record in records for each in record.args if hasattr(each, "kind")}
    found = {kind_of[str(warning.message)]: str(warning.message) for warning in told}
    assert set(expected) <= set(found) <= {*expected, *maybe}, f"expected the fallbacks {expected}, but got {found}"
