"""Letting the caller decide when graphed functions warm up, capture and replay."""

import contextlib
import enum
import threading
from collections.abc import Hashable, Iterator
from typing import Any

from graphreplay.errors import InputError


class CUDAGraphState(enum.IntEnum):
    """PaddlePaddle's names for the phases."""

    DISABLE = 0
    WARMUP = 1
    CAPTURE = 2
    REPLAY = 3


_NAMES = ("off", "warmup", "capture", "replay")
_NO_GRAPH = object()


class _Thread(threading.local):
    name: str | None = None
    key: Hashable = None
    # The key of the graphs that may replay now, so that the replay path has one thing to compare.
    replayable: Any = None


current = _Thread()


def phase(name: str | CUDAGraphState, key: Hashable = None) -> contextlib.AbstractContextManager[None]:
    """Force "warmup", "capture", "replay" or "off" on this thread's graphed calls inside the block.

    `key` joins their signature. Without one, an enclosing phase's key goes on.
    """
    if isinstance(name, CUDAGraphState):
        name = _NAMES[name]
    if name not in _NAMES:
        raise InputError(f"A phase must be one of {_NAMES}, not {name!r}.")
    try:
        hash(key)
    except TypeError:
        raise InputError(f"key must be hashable, such as a tuple, not {key!r}.") from None
    return _entered(name, key)


@contextlib.contextmanager
def _entered(name: str, key: Hashable) -> Iterator[None]:
    before = current.name, current.key, current.replayable
    key = current.key if key is None else key
    current.name, current.key, current.replayable = name, key, key if name in ("capture", "replay") else _NO_GRAPH
    try:
        yield
    finally:
        current.name, current.key, current.replayable = before
