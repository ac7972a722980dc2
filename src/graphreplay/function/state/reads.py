"""State that the bytecode does not name, found from a function's frame as it starts, or from a call into C."""

import inspect
import logging
import os
from types import FrameType, MemberDescriptorType
from typing import Any

from graphreplay.function.shapes import MISSING
from graphreplay.function.state.code import facts_of
from graphreplay.function.state.impure import impurity, impurity_in_user_code
from graphreplay.function.state.walk import Walk
from graphreplay.reasons import Origin, origin_of_file

_LOG = logging.Logger._log.__code__
_LOG_LEVEL = logging.Logger.isEnabledFor.__code__
_Environment: Any = type(os.environ)
_ENVIRONMENT = _Environment.__getitem__.__code__
_ENVIRONMENT_AS_A_WHOLE = [getattr(_Environment, name).__code__ for name in ("__iter__", "__setitem__", "__delitem__")]

Objection = tuple[str, str]  # the kind and message of a reason


def objection_to_call(frame: FrameType) -> Objection | None:
    if frame.f_code is _LOG:
        return "io", "it writes a log message"
    if frame.f_code in _ENVIRONMENT_AS_A_WHOLE:
        return "io", "it changes or lists the environment variables"
    return None


def note_call(frame: FrameType, walk: Walk) -> bool:
    """Watch what this call is about to read. False if later calls of the same code can add nothing."""
    code = frame.f_code
    if code is _ENVIRONMENT:
        walk.globals.add_environment_variable(os.fsdecode(frame.f_locals["key"]))
    elif code is _LOG_LEVEL:
        walk.add(frame.f_locals["self"], "logger")
    elif facts_of(code).reflects and code not in walk.arrays.attribute_code:
        _open_subjects(frame, walk)
    else:
        return False
    return True


def note_builtin(builtin: Any, frame: FrameType, walk: Walk) -> Objection | None:
    """The frame is about to call this C function."""
    found = impurity(builtin)
    if found is None and origin_of_file(frame.f_code.co_filename) is Origin.USER:
        found = impurity_in_user_code(builtin)
    return found


def note_lookup(builtin: Any, frame: FrameType, walk: Walk) -> bool:
    """Watch what this C function is about to read. True if the walk may have grown."""
    return False


def _open_subjects(frame: FrameType, walk: Walk) -> None:
    facts, variables = facts_of(frame.f_code), frame.f_locals
    subjects = [_resolve(chain, variables, frame.f_globals) for chain in facts.subjects]
    if facts.unknown_subjects or any(subject is MISSING for subject in subjects):
        if origin_of_file(frame.f_code.co_filename) is Origin.USER:
            walk.open_all()
        subjects.extend(variables.values())
    for subject in subjects:
        walk.open(subject)
    walk.name([value for value in variables.values() if type(value) is str and value.isidentifier()])


def _resolve(chain: tuple[str, ...], variables: dict[str, Any], module: dict[str, Any]) -> Any:
    """Evaluate `variable.attribute...` without running any code. MISSING if that would take some."""
    value = variables.get(chain[0], module.get(chain[0], MISSING))
    for name in chain[1:]:
        owner, value = value, inspect.getattr_static(value, name, MISSING)
        if type(value) is MemberDescriptorType:
            value = getattr(owner, name, MISSING)
        elif hasattr(type(value), "__get__"):
            return MISSING
    return value
