"""Counting work, for tests of growth that a busy machine cannot upset."""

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
