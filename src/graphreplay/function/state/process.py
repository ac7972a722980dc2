"""State of the process or the thread that only a function can tell. A guard calls that function again."""

import decimal
import random
import sys
from collections.abc import Callable
from typing import Any

from graphreplay.function.state.found import FoundState
from graphreplay.function.state.watches import Reading, Snapshot

# C functions with no arguments and no effects, by module.
_GETTERS = {
    "_thread": ("get_ident", "get_native_id", "_get_main_thread_ident"),
    "posix": ("getpid",),
    "nt": ("getpid",),
    "sys": ("get_int_max_str_digits", "is_finalizing", "gettrace", "getswitchinterval"),
    "gc": ("get_threshold",),
    "_asyncio": ("current_task", "get_running_loop", "_get_running_loop"),
}
BUILTINS = {
    "__subclasses__",
    "getstate",
    "exc_info",
    "exception",
    *(name for names in _GETTERS.values() for name in names),
}
DECIMAL_NAMES = {"Decimal", "getcontext", "setcontext", "localcontext"}
_DECIMAL_SETTINGS = ("prec", "rounding", "Emin", "Emax", "capitals", "clamp")


def note_getter(builtin: Any, walk: FoundState, is_direct: bool) -> None:
    """`is_direct` if the user's own code calls it."""
    name, owner = builtin.__name__, builtin.__self__
    if name == "__subclasses__" and issubclass(type(owner), type):
        add_reading(walk, (name, id(owner)), f"the subclasses of {owner.__name__}", lambda: tuple(builtin()))
    elif name == "getstate" and issubclass(type(owner), random.Random):
        add_reading(walk, (name, id(owner)), "the state of a host generator", builtin)
    elif builtin in (sys.exc_info, sys.exception) and is_direct:
        add_reading(walk, "exception", "the exception that is being handled", sys.exception)
    elif name in _GETTERS.get(builtin.__module__, ()):
        add_reading(walk, name, f"the result of {name}()", builtin)


def add_reading(walk: FoundState, identity: Any, path: str, read: Callable[[], Any]) -> None:
    if walk.is_first(identity):
        watch = Reading(path, identity, read)
        walk.watches.append(watch)
        walk.push(watch.expected, path, False)


def add_decimal_context(walk: FoundState) -> None:
    """All arithmetic on decimals reads it."""
    if walk.is_first("decimal"):
        walk.watches.append(Snapshot("the decimal context", "ambient", decimal, _settings_of, _set_settings))


def _settings_of(module: Any) -> tuple[Any, ...]:
    context = module.getcontext()
    return dict(context.traps), *(getattr(context, name) for name in _DECIMAL_SETTINGS)


def _set_settings(module: Any, settings: tuple[Any, ...]) -> None:
    for name, value in zip(("traps", *_DECIMAL_SETTINGS), settings, strict=True):
        setattr(module.getcontext(), name, value)
