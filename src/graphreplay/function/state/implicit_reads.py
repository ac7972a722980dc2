"""State that the bytecode does not name, found from a function's frame as it starts, or from a call into C.

Most of it is reflection, such as `getattr(layer, name)`. Where the object or the name cannot be worked out,
all that the lookup might reach is guarded.
"""

import abc
import builtins
import functools
import importlib
import importlib.util
import inspect
import logging
import os
import threading
import weakref
from collections.abc import Callable
from types import CodeType, FrameType, FunctionType, MemberDescriptorType, MethodType, SimpleNamespace
from typing import Any

import numpy as np

from graphreplay.backend import Arrays
from graphreplay.function.state import process
from graphreplay.function.state.bytecode import Constant, Operand, Route
from graphreplay.function.state.code import (
    BY_ARGUMENT,
    REFLECTION,
    CallSite,
    call_sites,
    compared_or_shown,
    facts_of,
    words_in,
)
from graphreplay.function.state.impure import OBJECTIONS_TO_USERS
from graphreplay.function.state.variables import is_module
from graphreplay.function.state.walk import FUNCTION_PARTS, Walk
from graphreplay.function.values.constants import MISSING
from graphreplay.function.values.containers import own_dict
from graphreplay.reasons import Origin, is_on_users_behalf, origin_of_frame, origin_of_module, within

_Environment: Any = type(os.environ)
_Manager: Any = logging.Manager
_PYTHON_GETTERS: dict[CodeType, tuple[str, Callable[[], Any]]] = {
    threading.current_thread.__code__: ("the current thread", threading.current_thread),
    threading.active_count.__code__: ("the number of threads", threading.active_count),
    threading.enumerate.__code__: ("the threads", lambda: tuple(threading.enumerate())),
    np.geterr.__code__: ("NumPy's handling of errors", lambda: tuple(np.geterr().items())),
}

_STATE_COPIERS = {"__reduce_ex__", "__reduce__", "__getstate__"}
_SERIALIZERS = {"dumps", "dump"}
_FORMATTERS = {"format", "format_map"}
_BUILTINS = {*BY_ARGUMENT, *_STATE_COPIERS, *_SERIALIZERS, *_FORMATTERS, "__import__", *process.BUILTINS}
# These answer with the attributes of another object.
_PROXIES = (*weakref.ProxyTypes, super, MethodType)
_UNKNOWN_SITE = CallSite([None], True, [])


def note_call(frame: FrameType, walk: Walk) -> bool:
    """Watch what this call is about to read. False if later calls of the same code can add nothing."""
    code = frame.f_code
    if (reader := _READERS.get(code)) is not None:
        reader(frame, walk)
        walk.drain()
        return True
    inspects = origin_of_frame(frame) is Origin.STANDARD and not FUNCTION_PARTS.isdisjoint(facts_of(code).names)
    if inspects and is_on_users_behalf(frame):
        walk.add_closures([id(value.__code__) for value in frame.f_locals.values() if type(value) is FunctionType])
    return _note_start(frame, walk) or inspects or code in OBJECTIONS_TO_USERS


def is_lookup(builtin: Any, frame: FrameType, arrays: Arrays) -> bool:
    """Whether this C function, which the frame is about to call, may read state that no code names."""
    if builtin.__name__ not in _BUILTINS or origin_of_frame(frame) is Origin.OURS:
        return False
    return not within(str(frame.f_globals.get("__name__")), arrays.framework_modules)


def note_lookup(builtin: Any, frame: FrameType, walk: Walk) -> None:
    """Watch what such a function is about to read."""
    name, owner = builtin.__name__, builtin.__self__
    if name in process.BUILTINS:
        if is_on_users_behalf(frame):
            process.note_getter(builtin, walk, origin_of_frame(frame) is Origin.USER)
            walk.drain()
    elif name in _STATE_COPIERS:
        walk.open(owner)
    elif name in _SERIALIZERS:
        _look_up(frame, walk, MISSING, MISSING)
    elif name in _FORMATTERS:
        if issubclass(type(owner), str) and str.__contains__(owner, "."):
            walk.name(word for field in str.split(owner, "{")[1:] for word in words_in(field.partition("}")[0]))
    elif owner is builtins and (site := call_sites(frame.f_code).get(frame.f_lasti, _UNKNOWN_SITE)).arguments:
        _note_reflection(name, site, frame, walk)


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
    """`register()` changes the answer of an abstract class, in a table that only C code sees."""
    if origin_of_module(frame.f_back and frame.f_back.f_globals.get("__name__")) is Origin.USER:
        cls, other = (frame.f_locals[name] for name in frame.f_code.co_varnames[:2])
        candidate = type(other) if frame.f_code.co_name == "__instancecheck__" else other
        is_class = issubclass(type(candidate), type)
        is_users = is_class and Origin.USER in (origin_of_module(each.__module__) for each in (cls, candidate))
        # Any other answer comes from the bases, or from Python code that the observer sees.
        if is_users and type(cls) is abc.ABCMeta and not type.__subclasscheck__(cls, candidate):
            path = f"whether {candidate.__name__} is a {cls.__name__}"
            process.add_reading(walk, (id(cls), id(candidate)), path, functools.partial(issubclass, candidate, cls))


_READERS: dict[CodeType, Callable[[FrameType, Walk], None]] = {
    _Environment.__getitem__.__code__: _environment_variable,
    logging.Logger.isEnabledFor.__code__: _own_logger,
    _Manager.getLogger.__code__: _named_logger,
    importlib.import_module.__code__: _imported_module,
    **dict.fromkeys(_PYTHON_GETTERS, _python_getter),
    abc.ABCMeta.__instancecheck__.__code__: _abstract_check,
    abc.ABCMeta.__subclasscheck__.__code__: _abstract_check,
}


def _note_start(frame: FrameType, walk: Walk) -> bool:
    """The lookups that make no visible call. False if this code has none."""
    facts = facts_of(frame.f_code)
    lookups = () if frame.f_code in walk.arrays.attribute_code else facts.lookups
    keys = facts.module_keys if facts.module_keys and is_on_users_behalf(frame) else ()
    for subject, key in lookups:
        _look_up(frame, walk, _resolve(subject, frame, walk), _resolve(key, frame, walk))
    for key in keys:
        # The standard library looks up the modules of classes only to read their annotations.
        if (name := _resolve(key, frame, walk)) is not MISSING or origin_of_frame(frame) is Origin.USER:
            walk.add_imported(name)
    wholes = compared_or_shown(frame.f_code) if origin_of_frame(frame) is Origin.USER else ()
    for operand in wholes:
        # Its `==` and `repr` read all its attributes, in C.
        if issubclass(type(value := _resolve(operand, frame, walk)), SimpleNamespace):
            walk.open(value)
    return bool(lookups or keys or wholes)


def _note_reflection(function: str, site: CallSite, frame: FrameType, walk: Walk) -> None:
    """The frame is about to call `getattr`, `__import__` or the like."""
    first, second = (*site.arguments, None)[:2]
    text = second.value if type(second) is Constant else None
    if type(text) is str and text.isidentifier() and text not in REFLECTION:
        return  # The code names it.
    subject, name = (_resolve_argument(each, site, frame, walk) for each in (first, second))
    if function != "__import__":
        _look_up(frame, walk, subject, name)
    elif is_on_users_behalf(frame):
        walk.add_imported(subject if len(site.arguments) < 5 else MISSING)  # the fifth makes it relative


def _look_up(frame: FrameType, walk: Walk, subject: Any, name: Any) -> None:
    """The frame is about to reach this attribute of this object. MISSING stands for one that is not known."""
    if is_module(subject) and frame.f_code is inspect.get_annotations.__code__:
        return  # It takes a module's variables only to evaluate annotations, which is code that the observer sees.
    is_users = origin_of_frame(frame) is Origin.USER
    is_named = type(name) is str and name not in REFLECTION
    if is_module(subject) and is_on_users_behalf(frame):
        walk.globals.add_from_module(subject, name if is_named else None)
        walk.drain()
    if is_named:
        walk.name([name])
    elif subject is not MISSING and not issubclass(type(subject), _PROXIES):
        walk.open(subject)
        if is_users and issubclass(type(subject), walk.arrays.array_types):
            walk.name(link.name for link in walk.arrays.linked(subject) if link.writable)
    elif is_users:
        walk.open_all()
    else:
        # A library reflects on what it was given, and on its own bookkeeping.
        values = list(frame.f_locals.values())
        for value in values:
            walk.open(value)
        walk.name(word for value in values if type(value) is str and " " not in value for word in words_in(value))


def _resolve_argument(operand: Operand, site: CallSite, frame: FrameType, walk: Walk) -> Any:
    """The value that the argument had, which code that ran for a later argument may have replaced."""
    if site.runs_code and type(operand) is Route:
        names = operand.steps if operand.variable in frame.f_code.co_varnames else (operand.variable, *operand.steps)
        if any(name in facts_of(code).stores for code in walk.codes for name in names):
            return MISSING
    return _resolve(operand, frame, walk)


def _resolve(operand: Operand, frame: FrameType, walk: Walk) -> Any:
    """Evaluate it without running any code. MISSING if that would take some."""
    if type(operand) is Constant and operand.value is not None:
        return operand.value
    # The variables of a class's body, or of eval(), may be in any kind of mapping.
    if type(operand) is not Route or not frame.f_code.co_flags & inspect.CO_OPTIMIZED:
        return MISSING
    value = frame.f_locals.get(operand.variable, MISSING)
    if value is MISSING:
        value = dict.get(frame.f_globals, operand.variable, MISSING)
    for step in operand.steps:
        value = _attribute(value, step, walk) if value is not MISSING and type(step) is str else MISSING
    return value


def _attribute(owner: Any, name: str, walk: Walk) -> Any:
    cls = type(owner)
    if type(inspect.getattr_static(cls, "__getattribute__", None)) is FunctionType:
        return MISSING
    if name == "__class__":
        return MISSING if any(name in vars(base) for base in cls.__mro__[:-1]) else cls
    if name == "__module__" and issubclass(cls, type):
        return vars(owner).get(name, MISSING)
    value = inspect.getattr_static(owner, name, MISSING)
    fallback = inspect.getattr_static(cls, "__getattr__", None) if value is MISSING else None
    only_reads = type(fallback) is FunctionType and fallback.__code__ in walk.arrays.attribute_code
    if only_reads or (type(value) is MemberDescriptorType and not issubclass(cls, type)):
        return getattr(owner, name, MISSING)
    is_own = not issubclass(cls, type) and (own_dict(owner) or {}).get(name, MISSING) is value
    return value if is_own or not any("__get__" in vars(base) for base in type(value).__mro__) else MISSING
