"""Watches for host objects whose state is not made of attributes and items."""

import functools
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
        read, restore = (functools.partial(each, value) for each in (random.Random.getstate, random.Random.setstate))
        return Snapshot(path, "host_random", read, restore)
    # By name, because importing numpy.random is slow and most programs have no use for it.
    bases = {base.__name__ for base in cls.__mro__ if str(base.__module__).startswith("numpy.random")}
    if "RandomState" in bases:
        return Snapshot(
            path, "host_random", lambda: _frozen(value.get_state(False)), lambda old: value.set_state(_thawed(old))
        )
    if "Generator" in bases or "BitGenerator" in bases:
        bits = getattr(value, "bit_generator", value)
        return Snapshot(path, "host_random", functools.partial(_state_of, bits), functools.partial(_set_state, bits))
    return None


def _state_of(bits: Any) -> tuple[bytes, int]:
    """Spawning a generator advances only the seed sequence."""
    return _frozen(bits.state), getattr(getattr(bits, "seed_seq", None), "n_children_spawned", 0)


def _set_state(bits: Any, state: tuple[bytes, int]) -> None:
    bits.state = _thawed(state[0])
    if _state_of(bits)[1] != state[1]:
        seeds = bits.seed_seq
        seeds.__init__(**{**seeds.state, "n_children_spawned": state[1]})


# Generator states hold arrays, which == does not compare as a whole.
_frozen, _thawed = pickle.dumps, pickle.loads


def is_array(value: Any) -> bool:
    return issubclass(type(value), np.ndarray)


def _bare(array: Any) -> "np.ndarray[Any, Any]":
    """The same memory, without what a subclass overrides."""
    return np.asarray(array)


def buffer_size(value: Any) -> int | None:
    """The size in bytes of an array, a bytearray or a ctypes value; None for other objects."""
    if is_array(value):
        return _bare(value).nbytes
    try:
        with memoryview(value) as view:
            return view.nbytes
    except (TypeError, ValueError, BufferError):
        return None


def objects_in(buffer: Any) -> tuple[Any, ...]:
    return tuple(_bare(buffer).ravel().tolist()) if is_array(buffer) and _bare(buffer).dtype.hasobject else ()


class _ArrayState:
    def __init__(self, array: Any) -> None:
        # Strings of any length lie outside the array.
        self._key = array.shape, array.dtype, array.tolist() if array.dtype.kind == "T" else array.tobytes()
        # Bytes alone would not keep the objects alive.
        self._objects = array.copy() if array.dtype.hasobject else None

    def __eq__(self, other: Any) -> bool:
        return bool(self._key == other._key)

    def write_to(self, array: Any) -> None:
        shape, dtype, contents = self._key
        np.copyto(array, np.ndarray(shape, dtype, contents) if self._objects is None else self._objects)


def buffer_watch(value: Any, path: Path) -> Snapshot:
    if is_array(value):
        return Snapshot(path, "host_array", lambda: _ArrayState(_bare(value)), lambda old: old.write_to(_bare(value)))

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
