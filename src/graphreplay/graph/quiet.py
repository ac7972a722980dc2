"""Keeps teardown away from captures, which freeing a graph or device memory can break."""

import contextlib
import gc
import logging
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterator

from graphreplay.driver import devices, streams
from graphreplay.graph.framework import active_framework

_log = logging.getLogger("graphreplay")
_lock = threading.RLock()
_postponed: deque[tuple[int, Callable[[], None]]] = deque()
_captures = 0
_collector_was_on = False


@contextlib.contextmanager
def undisturbed() -> Iterator[None]:
    """Pauses the collector, which could free someone else's graph in mid-capture, and postpones our own teardown."""
    global _captures, _collector_was_on
    with _lock:
        if not _captures:
            _collector_was_on = gc.isenabled()
            gc.disable()
        _captures += 1
    try:
        yield
    finally:
        with _lock:
            _captures -= 1
            if not _captures and _collector_was_on:
                gc.enable()
        _run_postponed()


def when_quiet(device: int, teardown: Callable[[], None]) -> None:
    """Run `teardown` now, or once no capture is under way. Safe in a finalizer: it waits for no lock."""
    if not sys.is_finalizing():
        _postponed.append((device, teardown))
        _run_postponed()


def _run_postponed() -> None:
    while _postponed and _lock.acquire(blocking=False):
        try:
            # In this order: asking may set off a finalizer that empties the queue.
            if _captures or active_framework().is_capturing() or not _postponed:
                return
            _run(*_postponed.popleft())
        finally:
            _lock.release()


def _run(device: int, teardown: Callable[[], None]) -> None:
    try:
        with devices.on_device(device), streams.relaxed():
            teardown()
    except RuntimeError:
        # The caller is a bystander, often the garbage collector.
        _log.warning("A graph's resources could not be freed.", exc_info=True)
