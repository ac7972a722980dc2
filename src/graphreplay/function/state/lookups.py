"""Reflection: which attribute of which object a computed lookup reaches, or else all that it might."""

import builtins
import inspect
import weakref
from types import FrameType, FunctionType, MemberDescriptorType, MethodType
from typing import Any

from graphreplay.function.state.bytecode import Constant, Operand, Route
from graphreplay.function.state.code import BY_ARGUMENT, REFLECTION, CallSite, call_sites, facts_of, words_in
from graphreplay.function.state.variables import is_module
from graphreplay.function.state.walk import Walk
from graphreplay.function.values.constants import MISSING
from graphreplay.function.values.containers import own_dict
from graphreplay.reasons import Origin, is_on_users_behalf, origin_of_frame

_STATE_COPIERS = {"__reduce_ex__", "__reduce__", "__getstate__"}
_SERIALIZERS = {"dumps", "dump"}
_FORMATTERS = {"format", "format_map"}
BUILTINS = {*BY_ARGUMENT, *_STATE_COPIERS, *_SERIALIZERS, *_FORMATTERS, "__import__"}
# These answer with the attributes of another object.
_PROXIES = (*weakref.ProxyTypes, super, MethodType)
_UNKNOWN_SITE = CallSite([None], True, [])


def note_start(frame: FrameType, walk: Walk) -> bool:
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
    return bool(lookups or keys)


def note_builtin(builtin: Any, frame: FrameType, walk: Walk) -> None:
    """The frame is about to call a C function with one of the names in BUILTINS."""
    name, owner = builtin.__name__, builtin.__self__
    if name in _STATE_COPIERS:
        walk.open(owner)
    elif name in _SERIALIZERS:
        _look_up(frame, walk, MISSING, MISSING)
    elif name in _FORMATTERS:
        if issubclass(type(owner), str) and str.__contains__(owner, "."):
            walk.name(word for field in str.split(owner, "{")[1:] for word in words_in(field.partition("}")[0]))
    elif owner is builtins:
        site = call_sites(frame.f_code).get(frame.f_lasti, _UNKNOWN_SITE)
        if site.arguments:
            _note_call(name, site, frame, walk)


def _note_call(function: str, site: CallSite, frame: FrameType, walk: Walk) -> None:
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
    """Either may be MISSING, for unknown."""
    if is_module(subject) and frame.f_code is inspect.get_annotations.__code__:
        return  # It takes a module's variables only to evaluate annotations, which is code that the observer sees.
    is_users = origin_of_frame(frame) is Origin.USER
    is_named = type(name) is str and name not in REFLECTION
    if is_module(subject) and is_on_users_behalf(frame):
        walk.add_from_module(subject, name if is_named else None)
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
