"""Counting work, for tests of growth that a busy machine cannot upset."""

import contextlib
import sys


def lines_run(function, *arguments):
    """How many lines of Python the call runs on this thread."""
    count, previous = 0, sys.gettrace()

    def trace(frame, event, argument):
        nonlocal count
        count += 1
        return trace

    sys.settrace(trace)
    try:
        function(*arguments)
    finally:
        sys.settrace(previous)
    return count


@contextlib.contextmanager
def python_runs(filename):
    """Yields a list that gets an item whenever graphreplay runs a function of that file, which a replay never does.

    The item says whether graphreplay observed that run, as in the last warm-up call, a capture or a padding check.
    """
    runs, previous = [], sys.gettrace()

    def trace(frame, event, argument):
        if frame.f_code.co_filename == filename and frame.f_back.f_globals["__name__"].startswith("graphreplay."):
            runs.append(sys.getprofile() is not None)

    sys.settrace(trace)
    try:
        yield runs
    finally:
        sys.settrace(previous)
