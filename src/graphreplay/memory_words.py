"""Reading this process's memory a word at a time, which is how guards check so much so quickly."""

import ctypes
import functools
import sys
import sysconfig
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

WORD = 8
READABLE = (
    sys.implementation.name == "cpython"
    and ctypes.sizeof(ctypes.c_void_p) == WORD
    and not sysconfig.get_config_var("Py_GIL_DISABLED")
)
_MANY_WORDS = 512  # `take` starts more slowly than indexing does, and is quicker for each word


def word_at(address: int) -> int:
    return ctypes.c_uint64.from_address(address).value


def offset_of(value: int, address: int, start: int, stop: int) -> int | None:
    """The one offset from `address`, in the given range, at which this value is stored."""
    if not READABLE:
        return None
    found = [offset for offset in range(start, stop, WORD) if word_at(address + offset) == value]
    return found[0] if len(found) == 1 else None


def changed_offsets(address: int, start: int, stop: int, change: Callable[[], object]) -> list[int]:
    offsets = range(start, stop, WORD)
    before = [word_at(address + offset) for offset in offsets]
    change()
    return [offset for offset, old in zip(offsets, before, strict=True) if word_at(address + offset) != old]


@functools.cache
def _memory() -> Any:
    """The address space as an array of words, starting at the second, since no buffer may start at zero."""
    everything: Any = (ctypes.c_char * (1 << 60)).from_address(WORD)
    return np.frombuffer(everything, np.uint64)


def gatherer(addresses: Sequence[int]) -> Callable[[], Any]:
    """A function that reads the words at these addresses into an array."""
    indices = np.array(addresses, np.int64) // WORD - 1
    return functools.partial(_memory().take if len(indices) > _MANY_WORDS else _memory().__getitem__, indices)
