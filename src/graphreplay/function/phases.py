"""Letting the caller decide when graphed functions warm up, capture and replay."""

import contextlib
import contextvars
import enum
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any, NamedTuple

from graphreplay.errors import InputError
from graphreplay.function.options import hashable_key


class CUDAGraphState(enum.IntEnum):
    """PaddlePaddle's names for the phases."""

    DISABLE = 0
    WARMUP = 1
    CAPTURE = 2
    REPLAY = 3


_NAMES = ("off", "warmup", "capture", "replay")
_NO_GRAPH = object()


class Phase(NamedTuple):
    name: str | None = None
    key: Hashable = None
    # The key of the graphs that may replay now, so that the replay path has one thing to compare.
    replayable: Any = None
    outer: Any = None


_NO_PHASE = Phase()
# Each thread has its own, and so does each asyncio task.
_current = contextvars.ContextVar("graphreplay phase", default=_NO_PHASE)
current = _current.get


@dataclass(frozen=True)
class _PhaseBlock:
    name: str
    key: Hashable

    def __enter__(self) -> None:
        outer = current()
        key = outer.key if self.key is None else self.key
        _current.set(Phase(self.name, key, key if self.name in ("capture", "replay") else _NO_GRAPH, outer))

    def __exit__(self, *error: object) -> None:
        _current.set(current().outer or _NO_PHASE)


def phase(name: str | CUDAGraphState, key: Hashable = None) -> contextlib.AbstractContextManager[None]:
    """Force "warmup", "capture", "replay" or "off" on this thread's graphed calls inside the block.

    `key` joins their signature. Without one, an enclosing phase's key goes on.
    """
    if isinstance(name, CUDAGraphState):
        name = _NAMES[name]
    if name not in _NAMES:
        raise InputError(f"A phase must be one of {_NAMES}, not {name!r}.")
    return _PhaseBlock(name, hashable_key(key, "be"))


def call_outside(call: Callable[[tuple[Any, ...], dict[str, Any]], Any], *args: Any) -> Any:
    """A backward pass is under no phase, since on a GPU it runs on another thread."""
    token = _current.set(_NO_PHASE)
    try:
        return call(args, {})
    finally:
        _current.reset(token)
