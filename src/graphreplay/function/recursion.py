"""Keeping this library's frames from counting against the recursion limit of the user's code."""

import sys
import threading
from collections.abc import Callable
from dataclasses import dataclass
from types import FrameType
from typing import Any

from graphreplay.reasons import Origin, origin_of_file

# For what runs on top of the body's deepest frame when it is observed, and for the deepest arguments.
_FRAMES_TO_OBSERVE = 500
# Calling an object instead of a function counts once more on Python 3.11.
_FOR_CALLING_A_WRAPPER = int(sys.version_info < (3, 12))
# Enough for 1000 levels of wrappers. The C stack has room for them, and a recursion with no end must still raise.
_MOST_EXTRA_FRAMES = 10_000
_LARGEST = 2**31 - 1


@dataclass
class _Extension:
    base: int  # the program's own limit
    frames: int = 0
    owed: int = 0  # could not be taken back yet, as the stack was deeper than that

    def move(self, frames: int) -> None:
        frames -= self.owed
        try:
            sys.setrecursionlimit(self.base + self.frames + frames)
        except RecursionError:
            self.owed = -frames
        else:
            self.frames, self.owed = self.frames + frames, 0


_lock = threading.RLock()
_extension = _Extension(0)


def call_beyond_own_frames(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """The function gets the depth that it would have had if the user's code had called it directly."""
    frames = _FOR_CALLING_A_WRAPPER
    frame: FrameType | None = sys._getframe()
    while frame is not None and origin_of_file(frame.f_code.co_filename) is Origin.OURS:
        frames, frame = frames + 1, frame.f_back
    del frame
    with Headroom(frames):
        return function(*args, **kwargs)


class Headroom:
    """Raises the recursion limit for a block. A limit that the program sets meanwhile stays as it is."""

    def __init__(self, frames: int = _FRAMES_TO_OBSERVE) -> None:
        self._frames = frames

    def __enter__(self) -> None:
        global _extension
        with _lock:
            if sys.getrecursionlimit() != _extension.base + _extension.frames:
                _extension = _Extension(sys.getrecursionlimit())
            self._extension = _extension
            self._frames = min(self._frames, _MOST_EXTRA_FRAMES - _extension.frames, _LARGEST - sys.getrecursionlimit())
            _extension.move(self._frames)

    def __exit__(self, *error: object) -> None:
        with _lock:
            extension = self._extension
            if extension is _extension and sys.getrecursionlimit() == extension.base + extension.frames:
                extension.move(-self._frames)
