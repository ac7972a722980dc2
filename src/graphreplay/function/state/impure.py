"""Functions whose results or effects a replay would lose: clocks, host random numbers, input and output."""

import atexit
import contextvars
import datetime
import gc
import io
import logging
import os
import sys
import warnings
import weakref
from collections.abc import Hashable
from types import CodeType, FrameType, ModuleType
from typing import Any

from graphreplay.function.state.watches import LRU_CACHE
from graphreplay.function.values.containers import IMMUTABLE_TYPE, class_cache
from graphreplay.reasons import Origin, is_on_users_behalf, origin_of_frame

Objection = tuple[str, str]  # the kind and message of a reason

_CLOCK = ("clock", "it reads the clock")
_RANDOM = ("host_random", "it draws a random number on the host")
_IO = ("io", "it does input or output")
_THREADS = ("io", "it hands work to another thread")
_STATISTICS = ("opaque_state", "it uses the statistics of the process")
_SIGNALLING = ("signal", "alarm", "setitimer", "raise_signal", "pthread_kill")

_MODULES = {
    "time": _CLOCK,
    "_random": _RANDOM,
    "_uuid": _RANDOM,
    "_queue": _THREADS,
    "_tracemalloc": _STATISTICS,
    **dict.fromkeys(("posix", "nt", "io", "_io", "_socket", "socket", "_ssl", "select", "mmap", "fcntl"), _IO),
    **dict.fromkeys(("sqlite3", "_sqlite3", "_csv", "_posixsubprocess", "_multiprocessing", "syslog"), _IO),
}
_FUNCTIONS: dict[tuple[str, str], Objection | None] = {
    **dict.fromkeys([("builtins", "print"), ("builtins", "input"), ("builtins", "breakpoint")], _IO),
    **dict.fromkeys([("posix", "urandom"), ("nt", "urandom"), ("posix", "getrandom")], _RANDOM),
    **dict.fromkeys([("_thread", "start_new_thread"), ("_thread", "start_joinable_thread")], _THREADS),
    **dict.fromkeys([(module, name) for module in ("posix", "nt") for name in ("fspath", "_path_normpath")]),
    **dict.fromkeys([(module, name) for module in ("posix", "nt") for name in ("getpid", "cpu_count")]),
    **dict.fromkeys([(module, "fromfile") for module in ("numpy", "numpy._core._multiarray_umath")], _IO),
    **dict.fromkeys([("_signal", name) for name in _SIGNALLING], ("io", "it sends signals or sets a handler")),
    **dict.fromkeys([("_locale", "setlocale"), ("_locale", "localeconv")], ("ambient", "it uses the locale")),
    ("_signal", "getsignal"): (
        "ambient",
        "it asks for a signal's handler, which is replaced during warm-up and capture",
    ),
    **dict.fromkeys([("sys", "getallocatedblocks"), ("resource", "getrusage")], _STATISTICS),
    **dict.fromkeys([("gc", name) for name in ("get_count", "get_stats", "get_objects")], _STATISTICS),
    ("time", "sleep"): ("clock", "it waits for time to pass"),
}
_METHODS: dict[tuple[str, str], Objection | None] = {
    # Compilers save and restore the generator. A generator that the user's code reaches has a watch.
    **dict.fromkeys([("Random", "getstate"), ("Random", "setstate")]),
    ("ndarray", "tofile"): _IO,
    ("ndarray", "dump"): _IO,
    ("lock", "locked"): ("opaque_state", "it asks for the state of a lock"),
}


_OBJECTIONS: dict[CodeType, Objection] = {
    logging.Logger._log.__code__: ("io", "it writes a log message"),
    logging.Logger.callHandlers.__code__: ("io", "it writes a log message"),
    **dict.fromkeys(
        [getattr(type(os.environ), name).__code__ for name in ("__iter__", "__len__", "__setitem__", "__delitem__")],
        ("io", "it changes or lists the environment variables"),
    ),
}
# Libraries do these for their own bookkeeping.
OBJECTIONS_TO_USERS: dict[CodeType, Objection] = {
    vars(logging.Manager)["_clear_cache"].__code__: ("ambient", "it sets a log level"),
    weakref.finalize.__init__.__code__: ("io", "it registers a finalizer"),
}


def objection_to_call(frame: FrameType) -> Objection | None:
    if frame.f_code in OBJECTIONS_TO_USERS and is_on_users_behalf(frame):
        return OBJECTIONS_TO_USERS[frame.f_code]
    return _OBJECTIONS.get(frame.f_code)


def objection_to_builtin(builtin: Any, frame: FrameType) -> Objection | None:
    """The frame is about to call this C function."""
    return impurity(builtin) or (_impurity_in_user_code(builtin) if origin_of_frame(frame) is Origin.USER else None)


@class_cache
def _methods_of(cls: type) -> Objection | None:
    if issubclass(cls, io.IOBase):
        return _IO
    native = (base for base in cls.__mro__ if base.__flags__ & IMMUTABLE_TYPE or base.__module__ == "_random")
    return next((_MODULES[base.__module__] for base in native if base.__module__ in _MODULES), None)


def impurity(builtin: Any) -> Objection | None:
    """The kind and message of the reason that calling this function gives, if it gives one."""
    owner, name = builtin.__self__, builtin.__name__
    cls: Any = type(owner)
    if cls is ModuleType:
        found = _FUNCTIONS.get((owner.__name__, name), _MODULES.get(owner.__name__))
    elif name in ("now", "utcnow", "today") and issubclass(cls, type) and issubclass(owner, datetime.date):
        found = _CLOCK
    else:
        is_hashable = isinstance(cls, Hashable)
        found = _METHODS.get((cls.__name__, name), _methods_of(cls) if is_hashable else None)
    return found and (found[0], f"{found[1]} with {name}()")


def _impurity_in_user_code(builtin: Any) -> Objection | None:
    """Libraries warn only to be seen once, and release their locks whatever happens."""
    if builtin is warnings.warn or builtin is warnings.warn_explicit:
        return "io", "it issues a warning"
    if builtin.__name__ in ("cache_info", "cache_clear") and type(builtin.__self__) is LRU_CACHE:
        return "opaque_state", f"it calls {builtin.__name__}() on a cache, which a replay does not use"
    if builtin is sys.getrecursionlimit or builtin is sys.setrecursionlimit:
        return "ambient", "it uses the recursion limit, which is raised during warm-up and capture"
    if builtin is gc.isenabled:
        return "ambient", "it asks whether the garbage collector is on, which is paused during warm-up and capture"
    if builtin.__name__ in ("keys", "values", "items") and type(builtin.__self__) is contextvars.Context:
        return "opaque_state", "it lists the context variables"
    if builtin is atexit.register:
        return "io", "it registers an exit handler"
    if builtin.__name__ == "acquire" and type(builtin.__self__).__module__ == "_thread":
        return "lock", "it acquires a lock, which a capture that stops midway would leave held"
    return None
