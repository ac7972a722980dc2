"""Where CPython keeps the machine words that change when an object does, or when another thread runs.

Comparing those words checks thousands of objects in microseconds. Each layout is tried on a sample
first; one that fails gives None, and its objects are compared the ordinary way.
"""

import ctypes
import functools
import itertools
import sys
from collections import OrderedDict
from collections.abc import Callable
from types import CellType
from typing import Any

from graphreplay.function.values.containers import IMMUTABLE_TYPE
from graphreplay.memory_words import READABLE, WORD, changed_offsets, offset_of, word_at

_MANAGED_DICT = 1 << 4
# Python 3.11 keeps the GIL in the runtime's state, and later versions in the interpreter's. Both are larger.
_RUNTIME_BYTES, _INTERPRETER_BYTES = 2048, 16_384
_unknown = itertools.count()


def _pointer_offset(holder: object, target: object) -> int | None:
    return offset_of(id(target), id(holder), WORD, type(holder).__basicsize__)


def _changed_offsets(holder: object, change: Callable[[], object]) -> list[int]:
    return changed_offsets(id(holder), 2 * WORD, type(holder).__basicsize__, change)


@functools.cache
def dict_version() -> int | None:
    # From 3.13 on, assigning an attribute can bypass the version of the instance's dict.
    if not READABLE or sys.version_info >= (3, 13):
        return None
    sample = {"key": 0}
    changed = _changed_offsets(sample, lambda: sample.update(key=1))
    return changed[0] if len(changed) == 1 else None


@functools.cache
def ordered_dict_state() -> int | None:
    """Reordering leaves the version alone, but counts in a word of its own."""
    if not READABLE:
        return None
    sample = OrderedDict(first=0, second=0)
    changed = _changed_offsets(sample, lambda: sample.move_to_end("first"))
    counters = [offset for offset in changed if word_at(id(sample) + offset) < 16]
    return counters[0] if len(counters) == 1 else None


@functools.cache
def class_pointer() -> int | None:
    return _pointer_offset(object(), object)


@functools.cache
def cell_contents() -> int | None:
    target = object()
    return _pointer_offset(CellType(target), target)


@functools.cache
def list_fields() -> tuple[int, int] | None:
    """The offsets of a list's length, and of the pointer to its items."""
    sample = [object(), None, None]
    if not READABLE or word_at(id(sample) + 2 * WORD) != len(sample) or list.__basicsize__ != 5 * WORD:
        return None
    return (2 * WORD, 3 * WORD) if word_at(word_at(id(sample) + 3 * WORD)) == id(sample[0]) else None


@functools.cache
def function_field(name: str) -> int | None:
    def sample(positional: int = 1, *, keyword: int = 2) -> None: ...

    return _pointer_offset(sample, getattr(sample, name))


def dict_pointer(instance: object, attributes: object) -> int | None:
    """Python classes keep it just before the object, extension types inside."""
    if type(instance).__flags__ & _MANAGED_DICT:
        return offset_of(id(attributes), id(instance), -4 * WORD, -2 * WORD)
    return _pointer_offset(instance, attributes)


def slot_fields(cls: type) -> list[int] | None:
    """All that Python classes add to a bare object, unless they build on a type with contents of its own."""
    if not READABLE or any(base.__flags__ & IMMUTABLE_TYPE for base in cls.__mro__[:-1]):
        return None
    return [
        offset for offset in range(object.__basicsize__, cls.__basicsize__, WORD) if offset != cls.__weakrefoffset__
    ]


@functools.cache
def set_fields() -> tuple[int, int, int] | None:
    """The offsets of a set's length, its table's size less one, and its table of pointers and hashes."""
    member = object()
    sample, (used, mask, table) = {member}, range(3 * WORD, 6 * WORD, WORD)
    if not READABLE or (word_at(id(sample) + used), word_at(id(sample) + mask)) != (1, 7):
        return None
    start = word_at(id(sample) + table) - id(sample)
    if not table < start <= set.__basicsize__ - 16 * WORD:
        return None
    found = offset_of(id(member), id(sample), start, start + 16 * WORD)
    return (used, mask, table) if found is not None and (found - start) % (2 * WORD) == 0 else None


def thread_switches() -> int:
    """Stays the same only while no other thread runs Python, whether or not `threading` knows of that thread."""
    address = _switch_counter()
    return next(_unknown) if address is None else word_at(address)


@functools.cache
def _switch_counter() -> int | None:
    """The GIL's fields are the switch interval, its holder, whether it is held, and the count."""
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
