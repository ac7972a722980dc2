"""What the functions and objects of cuda-bindings and cuda.core do."""

import functools
import re
from _ctypes import CFuncPtr
from collections.abc import Callable, Iterable, Set
from types import BuiltinFunctionType
from typing import Any

from graphreplay.reasons import within

PACKAGES = ("cuda.bindings", "cuda.core")

_LAUNCH = re.compile(r"cu(da)?(Launch(Coop\w+|Kernel\w*)|Mem(set|cpy)\w*Async\w*)$")
_CORE_LAUNCHES = {"launch", "fill", "copy_to", "copy_from"}
# A replay would leave these out, since a capture does not record them.
_UNRECORDED = re.compile(r"cu(da)?(\w+Synchronize\w*|(Stream|Event)Query|GraphLaunch|Mem(set|cpy)\w*)$|sync$")
_LOAD = re.compile(r"cu(da)?(Module|Library)Load|(compile|from_(cubin|ptx|fatbin))$")
_PYBIND = ("PyCapsule", "pybind11")
_CORE_HANDLES = {"Kernel", "ObjectCode", "Program", "Buffer", "Device", "Context"}
_ASKS_FOR_STREAM = re.compile("current_?(raw_?|cuda_?)?stream", re.IGNORECASE)


def name_of(function: object) -> str:
    """Empty unless it is one of theirs."""
    module = getattr(function, "__module__", None) if "function" in type(function).__name__ else None
    return str(getattr(function, "__name__", "")) if type(module) is str and within(module, PACKAGES) else ""


def launches(name: str) -> bool:
    return name in _CORE_LAUNCHES or _LAUNCH.match(name) is not None


def is_unrecorded(name: str) -> bool:
    return _UNRECORDED.match(name) is not None and not launches(name)


def loads_code(name: str) -> bool:
    return _LOAD.match(name) is not None


def is_native_launcher(function: object) -> bool:
    """A function of ctypes or of pybind11: the usual ways to ship a kernel."""
    if isinstance(function, CFuncPtr):
        return True
    return isinstance(function, BuiltinFunctionType) and type(function.__self__).__name__.startswith(_PYBIND)


def launch_among(names: Set[str], modules: Set[str]) -> str | None:
    """A launch that code with these names can make."""
    has_core = "launch" in names and any(within(each, ("cuda.core",)) for each in modules)
    return "launch" if has_core else min(filter(_LAUNCH.match, names), default=None)


def asks_for_stream(names: Iterable[str]) -> bool:
    return any(map(_ASKS_FOR_STREAM.search, names))


def is_handle(value: object) -> bool:
    cls = type(value)
    if within(str(cls.__module__), ("cuda.core",)):
        return cls.__name__ in _CORE_HANDLES
    is_binding = within(str(cls.__module__), PACKAGES) and hasattr(cls, "__int__")
    return is_binding and not re.search("event|graph", cls.__name__, re.IGNORECASE)


def attributes_of(value: object) -> tuple[Callable[[], dict[str, Any]], Callable[[str, Any], None]] | None:
    cls = type(value)
    if cls.__name__ != "LaunchConfig" or not within(str(cls.__module__), PACKAGES):
        return None
    names = [name for name in dir(value) if not name.startswith("_")]
    return lambda: {name: getattr(value, name) for name in names}, functools.partial(setattr, value)
