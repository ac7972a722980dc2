"""Objects that are more than their items and attributes: how each kind is followed, guarded or refused."""

import builtins
import contextlib
import contextvars
import decimal
import functools
import gc
import inspect
import io
import logging
import operator
import os
import pickle
import random
import re
import struct
import sys
import threading
import types
import typing
import weakref
from collections import namedtuple
from typing import Any

import numpy as np

from graphreplay.function.state import places, process
from graphreplay.function.state.code import REFLECTION, words_in
from graphreplay.function.state.found import FoundState
from graphreplay.function.state.impure import impurity
from graphreplay.function.state.variables import is_module
from graphreplay.function.state.watches import LRU_CACHE, LruCache, Memo, Path, Snapshot
from graphreplay.function.values.constants import VALUE_TYPES
from graphreplay.function.values.containers import IMMUTABLE_TYPE, container_type, own_dict
from graphreplay.graph.manual import Graph
from graphreplay.graph.static import StaticGraph
from graphreplay.reasons import Origin, origin_of_class, origin_of_module, within

_CONTEXT_MANAGER = type(contextlib.contextmanager(lambda: iter(()))())
# Extension types that only lead to other objects, for good.
_LINKS: tuple[type, ...] = (
    *(functools.partial, property, staticmethod, classmethod, slice, super, frozenset, types.MappingProxyType),
    *(types.MethodType, types.MethodWrapperType, type({}.keys()), type({}.values()), type({}.items())),
    *(operator.itemgetter, operator.attrgetter, operator.methodcaller),
)
_STATELESS = (
    *(re.Pattern, struct.Struct, type(threading.Lock()), type(threading.RLock()), types.CodeType, BaseException),
    *(types.GetSetDescriptorType, types.MemberDescriptorType, types.UnionType, types.NotImplementedType),
    *(str, bytes, int, contextvars.Token, type(vars(namedtuple("Sample", "field"))["field"])),
    *(typing.TypeVar, typing.ParamSpec, typing.TypeVarTuple),
    *(each for each in VALUE_TYPES if each.__module__ != "numpy"),
)
_STATE_READERS = ("getstate", "get_state", "bit_generator", "jumped", "deepcopy")
_CYTHON_FUNCTION = "cython_function_or_method"
_LAUNCHERS = ("cupy", "cupy_backends", "numba.cuda", "cuda", "ctypes", "_ctypes", "warp", "pycuda")

_MAX_BUFFER_BYTES = 16_384


def add_special(walk: FoundState, value: Any, path: Path, inside: bool) -> bool:
    """True if there is nothing more to do for this object."""
    cls: Any = type(value)
    module = str(cls.__module__)
    if cls is types.BuiltinFunctionType or cls.__name__ == _CYTHON_FUNCTION:
        # A decorator of Cython's gives its wrapper the module of what it wraps.
        home = str(getattr(value, "__globals__", {}).get("__name__", value.__module__))
        if not inside or within(home, walk.arrays.launchers):
            walk.modules[home] = None
    if cls is types.BuiltinFunctionType:
        _add_builtin(walk, value, path, inside)
    elif within(module, walk.arrays.launchers):
        _add_launcher(walk, value, path, inside)
    elif within(module, _LAUNCHERS) and callable(value):
        walk.launches_kernels = True
    elif issubclass(cls, Graph | StaticGraph):
        walk.problem("foreign_code", "it uses {}, a manual graph, which cannot be launched inside another", path)
    elif origin_of_module(module) is not Origin.USER and hasattr(cls, "__cuda_array_interface__"):
        walk.problem("foreign_code", "it uses {}, an array of a library that has no adapter", path)
    elif issubclass(cls, walk.arrays.state_types):
        if origin_of_module(module) is Origin.OURS:
            walk.reach.open(id(value))  # Our code is not observed, so it names no attribute.
        return False
    elif within(module, walk.arrays.framework_modules) or origin_of_class(cls) is Origin.OURS:
        walk.push((own_dict(value) or {}).get("__wrapped__"), path, inside)
    elif any(value is each for each in (sys.stdout, sys.stderr, sys.stdin, os.environ, vars(builtins))):
        pass  # The observer sees what is done with these.
    elif issubclass(cls, _CONTEXT_MANAGER):
        # As a decorator it makes a new generator for each call, and never starts its own.
        walk.push(tuple(vars(value).get(name) for name in ("func", "args", "kwds")), path, inside)
    elif issubclass(cls, logging.Logger):
        # Setting any level clears this cache, and a logger that then writes is seen to do so.
        cache = vars(value).get("_cache", {})
        walk.reached[id(cache)] = cache
        walk.watches.append(Memo((path, "{}.{}", "level"), cache))
        walk.add_instance(value, path, True)
    elif issubclass(cls, logging.Manager):
        walk.add_place(places.Names(vars(value), ["_disable"]), path, inside)
    elif issubclass(cls, LRU_CACHE):
        _add_lru_cache(walk, value, path, inside)
    elif cls is contextvars.ContextVar:
        walk.add_place(places.ContextValue(value), path, inside)
    elif issubclass(cls, threading.local):
        walk.add_place(places.ThreadAttributes(value), path, inside, owner=id(value))
        walk.push(cls, path, inside)
    elif issubclass(cls, (weakref.ref, *weakref.ProxyTypes)):
        _add_weak_reference(walk, value, path, inside)
        _add_own_attributes(walk, value, path, inside)
    elif (generator := _generator_watch(value, path)) is not None:
        _add_generator(walk, value, generator, path, inside)
    else:
        if issubclass(cls, BaseException):
            walk.add_place(places.Fields(value, ["args"]), path, inside)
        elif issubclass(cls, decimal.Decimal) and not inside:
            process.add_decimal_context(walk)
        return (cls is functools.partial or container_type(cls) is None) and _add_extension(walk, value, path, inside)
    return True


def _add_generator(walk: FoundState, value: Any, watch: Snapshot, path: Path, inside: bool) -> None:
    """Others may draw from it between calls, unless the call can copy or read its state."""
    walk.unguarded.append(watch)
    if origin_of_module(type(value).__module__) is Origin.USER:
        walk.add_instance(value, path, inside)

    def guard() -> None:
        if watch in walk.unguarded:
            walk.unguarded.remove(watch)
            walk.watches.append(watch)

    for name in () if inside else _STATE_READERS:
        walk.reach.when_called(name, guard)


def _add_launcher(walk: FoundState, value: Any, path: Path, inside: bool) -> None:
    """A kernel, a handle or a setting of a library that launches kernels with no op."""
    cls, arrays = type(value), walk.arrays
    walk.modules[cls.__module__] = None
    walk.launches_kernels |= callable(value)
    if type(source := (own_dict(value) or {}).get("py_func")) is types.FunctionType:
        # Numba builds the addresses of the device arrays that a kernel's source names into it.
        with contextlib.suppress(ValueError):
            variables = inspect.getclosurevars(source)
            for name, each in {**variables.globals, **variables.nonlocals}.items():
                if isinstance(each, arrays.array_types):
                    walk.push(each, name, inside)
    if hasattr(cls, "__cuda_stream__"):
        walk.problem("other_stream", "it uses {}, a stream that a replay would leave out", path)
    elif (objection := arrays.objection(f"{cls.__module__}.{cls.__qualname__}")) is not None:
        walk.problem(*objection[:2], path)
    elif (access := arrays.attributes_of(value)) is not None:
        walk.add_place(places.Exposed(value, *access), path, inside)
    elif not (callable(value) or arrays.understands(value) or inside or walk.trust_extensions):
        walk.problem("opaque_state", f"it uses {{}}, a {cls.__name__} whose state no guard can see", path)


def _add_extension(walk: FoundState, value: Any, path: Path, inside: bool) -> bool:
    cls = type(value)
    if (access := walk.arrays.attributes_of(value)) is not None:
        walk.add_place(places.Exposed(value, *access), path, inside)
        return True
    if issubclass(cls, _STATELESS) or walk.arrays.understands(value):
        return False
    if issubclass(cls, _LINKS):
        _add_links(walk, value, path, inside)
    elif issubclass(cls, io.IOBase):
        if not inside:
            _add_file(walk, value, path)
        _add_own_attributes(walk, value, path, inside)
        return True
    elif (size := _buffer_size(value)) is not None:
        if size <= _MAX_BUFFER_BYTES:
            _add_buffer(walk, value, path, inside)
        elif not walk.trust_extensions:
            walk.problem("host_array", f"it uses the host array {{}}, whose {size:,} bytes are not guarded", path)
        if issubclass(cls, np.ndarray):
            return bool(cls.__flags__ & IMMUTABLE_TYPE)  # A subclass has attributes too, such as a mask.
        _add_own_attributes(walk, value, path, inside)
        return True
    elif type(inspect.getattr_static(cls, "__next__", None)) is types.WrapperDescriptorType:
        walk.problem("iterator", "it uses the iterator {}, which a replay would not advance", path)
    elif not _is_python_class(cls):
        if callable(value) and not _has_methods(cls):
            walk.push(getattr(value, "__self__", None), path, inside)  # a Cython method
        elif not (inside or walk.trust_extensions):
            walk.problem("opaque_state", f"it uses {{}}, a {cls.__name__} whose state no guard can see", path)
    return False


def _has_methods(cls: type) -> bool:
    """Then a callable object is more than a function, as a database connection is. Known libraries' are trusted."""
    members = (each for name, each in vars(cls).items() if not name.startswith("_"))
    return origin_of_module(cls.__module__) is Origin.STANDARD and types.MethodDescriptorType in map(type, members)


def _add_own_attributes(walk: FoundState, value: Any, path: Path, inside: bool) -> None:
    """Those of the user's subclass of an extension type."""
    if origin_of_module(type(value).__module__) is Origin.USER and (attributes := own_dict(value)) is not None:
        walk.add_attributes(value, attributes, path, inside)


def _add_links(walk: FoundState, value: Any, path: Path, inside: bool) -> None:
    if type(value) in (operator.attrgetter, operator.methodcaller):
        maker, arguments = value.__reduce__()
        texts = [each for each in (*getattr(maker, "args", ()), *arguments) if type(each) is str]
        names = {word for text in texts for word in words_in(text)}
        walk.name(names)
        if not REFLECTION.isdisjoint(names):
            walk.reach.open_all()
    # A C function called from C is invisible to the observer.
    function = value.func if type(value) is functools.partial else None
    if type(function) is types.BuiltinFunctionType:
        if found := impurity(function):
            walk.problem(*found, path)
        elif not inside:
            process.note_getter(function, walk, True)
    for each in gc.get_referents(value):
        walk.push(each, path, inside)


def _add_builtin(walk: FoundState, value: Any, path: Path, inside: bool) -> None:
    owner = value.__self__
    if owner is builtins and value.__name__ in REFLECTION and not inside:
        walk.reach.open_all()
    elif type(owner) is str:
        walk.name(words_in(owner) if "{" in owner else ())  # its `format`, which C may call
    elif not is_module(owner) and type(owner).__name__ != "PyCapsule":
        walk.push(owner, path, inside or "pybind11" in type(owner).__name__)


def _add_weak_reference(walk: FoundState, value: Any, path: Path, inside: bool) -> None:
    try:
        is_proxy = not issubclass(type(value), weakref.ref)
        target = value.__repr__.__self__ if is_proxy else weakref.ref.__call__(value)
    except ReferenceError:
        return
    walk.push(target, path, inside, weak=True)
    if type(value) is weakref.WeakMethod:
        walk.push(value._func_ref, path, inside)  # type: ignore[attr-defined]


def _add_lru_cache(walk: FoundState, value: Any, path: Path, inside: bool) -> None:
    attributes = vars(value)
    origin = origin_of_module(attributes.get("__module__"))
    if inside and origin is Origin.STANDARD:
        return
    is_users = origin is Origin.USER or not inside
    walk.push(attributes.get("__wrapped__"), (path, "{}{}", "(...)"), not is_users)
    dicts = [each for each in gc.get_referents(value) if type(each) is dict and each is not attributes]
    watch = LruCache(path, value, dicts[-1], is_users)
    walk.watches.append(watch)
    if is_users:
        walk.add_attributes(value, attributes, path, False)
    for _, result in watch.entries:
        walk.push(result, (path, "{}{}", "(...)"), not is_users)


def _is_python_class(cls: type) -> bool:
    """Whether only `__del__` keeps it from having a ContainerType."""
    native = (vars(base).get("__new__") for base in cls.__mro__ if base not in (object, dict, list, tuple, set))
    return not cls.__flags__ & IMMUTABLE_TYPE and not any(type(new) is types.BuiltinFunctionType for new in native)


def _add_file(walk: FoundState, file: Any, path: Path) -> None:
    """Iterating over a file calls no method that the observer could see, but it moves the file's position."""
    try:
        file.tell()
        walk.unguarded.append(Snapshot(path, "io", file, _position, lambda file, position: file.seek(position)))
    except (OSError, ValueError):
        if not file.closed and file.readable():
            walk.problem("io", "it can read from the file {}", path)


def _position(file: Any) -> int | None:
    try:
        return int(file.tell())
    except (OSError, ValueError):
        return None  # closed, or being iterated over


def _generator_watch(value: Any, path: Path) -> Snapshot | None:
    cls = type(value)
    if issubclass(cls, random.Random) and not issubclass(cls, random.SystemRandom):
        return Snapshot(path, "host_random", value, random.Random.getstate, random.Random.setstate)
    # By name, because importing numpy.random is slow and most programs have no use for it.
    bases = {base.__name__ for base in cls.__mro__ if str(base.__module__).startswith("numpy.random")}
    if "RandomState" in bases:
        return Snapshot(path, "host_random", value, _legacy_state, lambda own, old: own.set_state(pickle.loads(old)))
    if "Generator" in bases or "BitGenerator" in bases:
        return Snapshot(path, "host_random", getattr(value, "bit_generator", value), _state_of, _set_state)
    return None


def _legacy_state(generator: Any) -> bytes:
    """NumPy's states are pickled, since they hold arrays, which == does not compare as a whole."""
    return pickle.dumps(generator.get_state(False))


def _state_of(bits: Any) -> tuple[bytes, int]:
    """Spawning a generator advances only the seed sequence."""
    return pickle.dumps(bits.state), getattr(getattr(bits, "seed_seq", None), "n_children_spawned", 0)


def _set_state(bits: Any, state: tuple[bytes, int]) -> None:
    bits.state = pickle.loads(state[0])
    if _state_of(bits)[1] != state[1]:
        seeds = bits.seed_seq
        seeds.__init__(**{**seeds.state, "n_children_spawned": state[1]})


def _buffer_size(value: Any) -> int | None:
    """The size in bytes of an array, a bytearray or a ctypes value; None for other objects."""
    if issubclass(type(value), np.ndarray):
        return np.asarray(value).nbytes  # `asarray` leaves out what a subclass overrides.
    try:
        with memoryview(value) as view:
            return view.nbytes
    except (TypeError, ValueError, BufferError):
        return None


def _add_buffer(walk: FoundState, value: Any, path: Path, inside: bool) -> None:
    if not issubclass(type(value), np.ndarray):
        walk.watches.append(Snapshot(path, "host_array", value, lambda each: bytes(memoryview(each)), _set_bytes))
        return
    walk.watches.append(Snapshot(path, "host_array", value, _ArrayState, lambda array, old: old.write_to(array)))
    if (array := np.asarray(value)).dtype.hasobject:
        walk.push(tuple(array.ravel().tolist()), path, inside)


def _set_bytes(buffer: Any, contents: bytes) -> None:
    with memoryview(buffer) as view:
        if view.nbytes == len(contents):
            view.cast("B")[:] = contents
            return
    buffer[:] = buffer[:0]
    (buffer.frombytes if hasattr(buffer, "frombytes") else buffer.extend)(contents)


class _ArrayState:
    def __init__(self, value: Any) -> None:
        array = np.asarray(value)
        # Strings of any length lie outside the array.
        self._key: Any = array.shape, array.dtype, array.tolist() if array.dtype.kind == "T" else array.tobytes()
        # Bytes alone would not keep the objects alive.
        self._objects = array.copy() if array.dtype.hasobject else None

    def __eq__(self, other: Any) -> bool:
        return bool(self._key == other._key)

    def write_to(self, array: Any) -> None:
        np.copyto(np.asarray(array), np.ndarray(*self._key) if self._objects is None else self._objects)
