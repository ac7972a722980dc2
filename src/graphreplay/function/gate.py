"""Keeps a function's other callers away while one thread watches or captures a call."""

import threading

# Threads wait for each other only this long, because the body itself may be waiting for them.
PATIENCE_SECONDS = 5.0


class CaptureLock:
    """Its lock serializes the function's replays. Hold it to `close` and to `wait`."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.owner: int | None = None
        self._opened = threading.Condition(self.lock)

    def close(self) -> None:
        self.owner = threading.get_ident()

    def open(self) -> None:
        """Does nothing unless this thread closed it."""
        with self.lock:
            if self.owner == threading.get_ident():
                self.owner = None
                self._opened.notify_all()

    def wait(self) -> None:
        self._opened.wait_for(lambda: not self.owner, PATIENCE_SECONDS)
