"""Room on the stack for our own frames, so that they cause no RecursionError that the plain call would not raise."""

import sys
import threading

# Enough for the deepest arguments and results that are graphed, and for a profile hook above the deepest frame.
_FRAMES = 500


class _Headroom:
    """The recursion limit is the whole process's, so it goes back when the last block ends."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._blocks = self._limit = self._raised = 0

    def __enter__(self) -> None:
        with self._lock:
            if (limit := sys.getrecursionlimit()) != self._raised:
                self._limit, self._raised = limit, min(limit + _FRAMES, 2**31 - 1)
                sys.setrecursionlimit(self._raised)
            self._blocks += 1

    def __exit__(self, *error: object) -> None:
        with self._lock:
            self._blocks -= 1
            if not self._blocks and sys.getrecursionlimit() == self._raised:
                try:
                    sys.setrecursionlimit(self._limit)
                except RecursionError:
                    return  # This thread went beyond it during another's block. The next block to end sets it back.
                self._raised = 0


headroom = _Headroom()
