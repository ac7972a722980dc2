"""Whether other threads have run, from the interpreter's count of how often its lock has changed hands."""

import ctypes
import functools
import itertools
import sys
from typing import Any

from graphreplay.memory_words import READABLE, WORD, word_at

# Python 3.11 keeps the lock in the runtime's state, and later versions in the interpreter's. Both are larger.
_RUNTIME_BYTES, _INTERPRETER_BYTES = 2048, 16_384
_unknown = itertools.count()


def thread_switches() -> int:
    """Stays the same only while no other thread runs Python, whether or not `threading` knows of that thread."""
    address = _counter()
    return next(_unknown) if address is None else word_at(address)


@functools.cache
def _counter() -> int | None:
    """The lock's fields are the switch interval, its holder, whether it is held, and the count."""
    if not READABLE:
        return None
    try:
        runtime = ctypes.addressof(ctypes.c_char.in_dll(ctypes.pythonapi, "_PyRuntime"))
    except ValueError:
        return None
    pointer: Any = ctypes.PYFUNCTYPE(ctypes.c_void_p)
    thread, interpreter = (pointer((f"Py{name}State_Get", ctypes.pythonapi))() for name in ("Thread", "Interpreter"))
    interval = round(sys.getswitchinterval() * 1e6)
    for start, size in ((runtime, _RUNTIME_BYTES), (interpreter, _INTERPRETER_BYTES)):
        for address in range(start, start + size, WORD):
            is_lock = word_at(address) == interval and word_at(address + WORD) == thread
            if is_lock and ctypes.c_int.from_address(address + 2 * WORD).value == 1:
                return address + 3 * WORD
    return None
