"""State that the bytecode does not name, found from a function's frame as it starts, or from a call into C."""

import abc
import importlib
import importlib.util
import logging
import os
import threading
from collections.abc import Callable
from types import CodeType, FrameType, FunctionType
from typing import Any

import numpy as np

from graphreplay.function.state import lookups, process
from graphreplay.function.state.code import facts_of
from graphreplay.function.state.impure import OBJECTIONS_TO_USERS
from graphreplay.function.state.walk import FUNCTION_PARTS, Walk
from graphreplay.function.values.constants import MISSING
from graphreplay.reasons import Origin, is_on_users_behalf, origin_of_frame, origin_of_module, within

_Environment: Any = type(os.environ)
_Manager: Any = logging.Manager
_PYTHON_GETTERS: dict[CodeType, tuple[str, Callable[[], Any]]] = {
    threading.current_thread.__code__: ("the current thread", threading.current_thread),
    threading.active_count.__code__: ("the number of threads", threading.active_count),
    threading.enumerate.__code__: ("the threads", lambda: tuple(threading.enumerate())),
    np.geterr.__code__: ("NumPy's handling of errors", lambda: tuple(np.geterr().items())),
}
_BUILTINS = lookups.BUILTINS | process.BUILTINS


def note_call(frame: FrameType, walk: Walk) -> bool:
    """Watch what this call is about to read. False if later calls of the same code can add nothing."""
    code = frame.f_code
    if (reader := _READERS.get(code)) is not None:
        reader(frame, walk)
        walk.drain()
        return True
    inspects = origin_of_frame(frame) is Origin.STANDARD and not FUNCTION_PARTS.isdisjoint(facts_of(code).names)
    if inspects and is_on_users_behalf(frame):
        walk.inspect([value for value in frame.f_locals.values() if type(value) is FunctionType])
    return lookups.note_start(frame, walk) or inspects or code in OBJECTIONS_TO_USERS


def note_lookup(builtin: Any, frame: FrameType, walk: Walk) -> bool:
    """Watch what this C function is about to read. True if the walk may have grown."""
    if builtin.__name__ not in _BUILTINS or origin_of_frame(frame) is Origin.OURS:
        return False
    if within(str(frame.f_globals.get("__name__")), walk.arrays.framework_modules):
        return False
    if builtin.__name__ in lookups.BUILTINS:
        lookups.note_builtin(builtin, frame, walk)
    elif is_on_users_behalf(frame):
        process.note_getter(builtin, walk, origin_of_frame(frame) is Origin.USER)
        walk.drain()
    return True


def _environment_variable(frame: FrameType, walk: Walk) -> None:
    if issubclass(type(key := frame.f_locals["key"]), str | bytes):
        walk.globals.add_environment_variable(os.fsdecode(key))


def _own_logger(frame: FrameType, walk: Walk) -> None:
    walk.push(frame.f_locals["self"], "logger", True)


def _named_logger(frame: FrameType, walk: Walk) -> None:
    name, loggers = frame.f_locals["name"], frame.f_locals["self"].loggerDict
    if type(name) is str and is_on_users_behalf(frame):
        if isinstance(loggers.get(name), logging.Logger):
            walk.push(loggers[name], f"getLogger({name!r})", False)
        else:
            walk.expect(loggers, name, "the table of loggers")


def _imported_module(frame: FrameType, walk: Walk) -> None:
    if is_on_users_behalf(frame):
        name, package = frame.f_locals["name"], frame.f_locals["package"]
        is_valid = type(name) is str and (type(package) is str or not name.startswith("."))
        try:
            walk.add_imported(importlib.util.resolve_name(name, package) if is_valid else MISSING)
        except ImportError:
            return  # The call raises it too.


def _python_getter(frame: FrameType, walk: Walk) -> None:
    if is_on_users_behalf(frame.f_back):
        process.add_reading(walk, frame.f_code, *_PYTHON_GETTERS[frame.f_code])


def _abstract_check(frame: FrameType, walk: Walk) -> None:
    if origin_of_module(frame.f_back and frame.f_back.f_globals.get("__name__")) is Origin.USER:
        cls, other = (frame.f_locals[name] for name in frame.f_code.co_varnames[:2])
        candidate = type(other) if frame.f_code.co_name == "__instancecheck__" else other
        is_class = issubclass(type(candidate), type)
        is_users = is_class and Origin.USER in (origin_of_module(each.__module__) for each in (cls, candidate))
        # Any other answer comes from the bases, or from Python code that the observer sees.
        if is_users and type(cls) is abc.ABCMeta and not type.__subclasscheck__(cls, candidate):
            process.add_subclass_check(walk, cls, candidate)


_READERS: dict[CodeType, Callable[[FrameType, Walk], None]] = {
    _Environment.__getitem__.__code__: _environment_variable,
    logging.Logger.isEnabledFor.__code__: _own_logger,
    _Manager.getLogger.__code__: _named_logger,
    importlib.import_module.__code__: _imported_module,
    **dict.fromkeys(_PYTHON_GETTERS, _python_getter),
    abc.ABCMeta.__instancecheck__.__code__: _abstract_check,
    abc.ABCMeta.__subclasscheck__.__code__: _abstract_check,
}
