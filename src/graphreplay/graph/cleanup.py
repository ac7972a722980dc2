"""Deferred cleanup. Freeing a graph or device memory can break a capture, so it waits until none is open."""

import contextlib
import gc
import logging
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterator

from graphreplay.driver import devices, streams
from graphreplay.graph import current_streams
from graphreplay.graph.framework import active_framework

_log = logging.getLogger("graphreplay")
_lock = threading.RLock()
_postponed: deque[tuple[int, Callable[[], None]]] = deque()
_captures = _pauses = 0
_collector_was_on = False


class _Thread(threading.local):
    def __init__(self) -> None:
        self.captures = 0
        self.postponed: deque[tuple[int, Callable[[], None]]] = deque()


_thread = _Thread()


class Finalized:
    """Calls `finalize` when it is dropped, but not at exit, when modules are half gone and the driver frees all."""

    def finalize(self) -> None:
        raise NotImplementedError

    def __del__(self, is_exiting: Callable[[], bool] = sys.is_finalizing) -> None:
        if not is_exiting():
            self.finalize()


@contextlib.contextmanager
def deferred(pause_collector: bool = True) -> Iterator[None]:
    """Postpones our own teardown, and pauses the collector, which could free someone else's graph in mid-capture."""
    global _captures, _pauses, _collector_was_on
    with _lock:
        if pause_collector and not _pauses:
            _collector_was_on = gc.isenabled()
            gc.disable()
        _captures, _pauses = _captures + 1, _pauses + pause_collector
    _thread.captures += 1
    try:
        yield
    finally:
        _thread.captures -= 1
        with _lock:
            _captures, _pauses = _captures - 1, _pauses - pause_collector
            if pause_collector and not _pauses and _collector_was_on:
                gc.enable()
        _run_own_postponed()
        _run_postponed()


def after_own_capture(device: int, teardown: Callable[[], None]) -> None:
    """For teardown that frees no device memory. It does not wait for other threads, which may always be capturing."""
    _thread.postponed.append((device, teardown))
    _run_own_postponed()


def _run_own_postponed() -> None:
    while _thread.postponed and not _thread.captures:
        _run(*_thread.postponed.popleft())


def after_all_captures(device: int, teardown: Callable[[], None]) -> None:
    """Run `teardown` now, or once no capture is under way. Safe in a finalizer: it waits for no lock."""
    _postponed.append((device, teardown))
    _run_postponed()


def _run_postponed() -> None:
    while _postponed and _lock.acquire(blocking=False):
        try:
            # In this order: asking may set off a finalizer that empties the queue.
            if _captures or active_framework().is_capturing() or current_streams.is_capturing() or not _postponed:
                return
            _run(*_postponed.popleft())
        finally:
            _lock.release()


def _run(device: int, teardown: Callable[[], None]) -> None:
    try:
        with devices.on_device(device), streams.relaxed():
            teardown()
    except RuntimeError:
        # The error is not the caller's, which is often the garbage collector.
        _log.warning("A graph's resources could not be freed.", exc_info=True)
