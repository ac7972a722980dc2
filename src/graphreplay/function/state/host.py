"""Watches for host objects whose state is not made of attributes and items."""

import pickle
import random
from typing import Any

import numpy as np

from graphreplay.function.state.watches import Path, Snapshot

MAX_BUFFER_BYTES = 16_384


def generator_watch(value: Any, path: Path) -> Snapshot | None:
    cls = type(value)
    if issubclass(cls, random.Random):
        if issubclass(cls, random.SystemRandom):
            return None
        return Snapshot(path, "host_random", value.getstate, value.setstate)
    # By name, because importing numpy.random is slow and most programs have no use for it.
    bases = {base.__name__ for base in cls.__mro__ if str(base.__module__).startswith("numpy.random")}
    if "RandomState" in bases:
        return Snapshot(
            path, "host_random", lambda: _frozen(value.get_state(False)), lambda old: value.set_state(_thawed(old))
        )
    if "Generator" in bases or "BitGenerator" in bases:
        bits = getattr(value, "bit_generator", value)
        return Snapshot(
            path, "host_random", lambda: _frozen(bits.state), lambda old: setattr(bits, "state", _thawed(old))
        )
    return None


# Generator states hold arrays, which == does not compare as a whole.
_frozen, _thawed = pickle.dumps, pickle.loads


def buffer_size(value: Any) -> int | None:
    """The size in bytes of an array, a bytearray or a ctypes value; None for other objects."""
    if isinstance(value, np.ndarray):
        return value.nbytes
    try:
        with memoryview(value) as view:
            return view.nbytes
    except (TypeError, ValueError, BufferError):
        return None


def objects_in(buffer: Any) -> tuple[Any, ...]:
    return tuple(buffer.ravel().tolist()) if isinstance(buffer, np.ndarray) and buffer.dtype.hasobject else ()


class _ArrayState:
    def __init__(self, array: Any) -> None:
        self._key = array.shape, array.dtype, array.tobytes()
        # Bytes alone would not keep the objects alive.
        self._objects = array.copy() if array.dtype.hasobject else None

    def __eq__(self, other: Any) -> bool:
        return bool(self._key == other._key)

    def write_to(self, array: Any) -> None:
        shape, dtype, contents = self._key
        np.copyto(array, np.ndarray(shape, dtype, contents) if self._objects is None else self._objects)


def buffer_watch(value: Any, path: Path) -> Snapshot:
    if isinstance(value, np.ndarray):
        return Snapshot(path, "host_array", lambda: _ArrayState(value), lambda old: old.write_to(value))

    def restore(contents: bytes) -> None:
        with memoryview(value) as view:
            if view.nbytes == len(contents):
                view.cast("B")[:] = contents
                return
        value[:] = value[:0]
        (value.frombytes if hasattr(value, "frombytes") else value.extend)(contents)

    return Snapshot(path, "host_array", lambda: bytes(memoryview(value)), restore)


def position_watch(file: Any, path: Path) -> Snapshot:
    """Raises if the file cannot tell where it is."""
    file.tell()

    def position() -> int | None:
        try:
            return int(file.tell())
        except (OSError, ValueError):
            return None  # closed, or being iterated over

    return Snapshot(path, "io", position, file.seek)
