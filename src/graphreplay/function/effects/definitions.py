"""Which classes, functions, modules and sentinels in a captured call's results may be the same on every replay."""

import enum
import functools
import gc
import sys
from collections.abc import Container
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any

from graphreplay.function.state.stores import stores_of
from graphreplay.function.state.words import IMMUTABLE_TYPE
from graphreplay.function.values.constants import MISSING
from graphreplay.function.values.signature import ARRAY, CONSTANT, NUMBER, Roles
from graphreplay.reasons import GENERATED, Origin, origin_of_file

_LINKS = (tuple, frozenset, property, CellType)


def is_older(value: Any, reached: Container[int]) -> bool:
    """Whether it is known to have been there before the call."""
    if id(value) in reached:
        return True
    if issubclass(type(value), type):
        return bool(value.__flags__ & IMMUTABLE_TYPE) or _is_importable(value)
    if type(value) is FunctionType:
        return _is_importable(value)
    if type(value) is object:
        modules = [each for each in list(sys.modules.values()) if type(each) is ModuleType]
        return any(id(value) in map(id, list(vars(module).values())) for module in modules)
    return issubclass(type(value), ModuleType) and id(value) in map(id, list(sys.modules.values()))


def holds_state(definition: Any, roles: Roles, reached: Container[int]) -> bool:
    """Whether a class or a function leads to values of the call that made it. A local named tuple does not.

    In Python's own bookkeeping, such as a dataclass's fields, only arrays count.
    """
    pending: list[tuple[Any, bool]] = [(definition, False)]
    seen: dict[tuple[int, bool], Any] = {}
    while pending:
        value, is_bookkeeping = pending.pop()
        cls = type(value)
        if (id(value), is_bookkeeping) in seen or cls in (CodeType, object) or is_older(value, reached):
            continue
        seen[id(value), is_bookkeeping] = value
        pending.append((cls, is_bookkeeping))
        if roles[cls] is ARRAY or issubclass(cls, ModuleType):
            return True
        if issubclass(cls, type):
            pending += [(each, is_bookkeeping) for each in value.__bases__]
            pending += [(each, is_bookkeeping or _is_reserved(name, each)) for name, each in vars(value).items()]
        elif cls is FunctionType:
            file = value.__code__.co_filename
            is_bookkeeping |= file == GENERATED or origin_of_file(file) is Origin.STANDARD
            if not is_bookkeeping and _assigns_its_closure(value.__code__):
                return True
            parts = value.__closure__, value.__defaults__, *(value.__kwdefaults__ or {}).values()
            pending += [(each, is_bookkeeping) for each in (*parts, *vars(value).values())]
        elif cls in (staticmethod, classmethod, functools.cached_property):
            pending.append((value.func if cls is functools.cached_property else value.__func__, is_bookkeeping))
        elif issubclass(cls, enum.Enum):
            pending += [(each, is_bookkeeping) for each in vars(value).values()]
        elif is_bookkeeping or issubclass(cls, _LINKS):
            pending += [(each, is_bookkeeping) for each in gc.get_referents(value)]
        elif not (roles[cls] is CONSTANT or roles[cls] is NUMBER or _is_native_descriptor(cls)):
            return True
    return False


def _is_importable(definition: Any) -> bool:
    found: Any = sys.modules.get(str(definition.__module__))
    for name in definition.__qualname__.split("."):
        found = getattr(found, "__dict__", {}).get(name, MISSING)
    return found is definition


def _is_reserved(name: Any, value: Any) -> bool:
    is_special = type(name) is str and name.startswith("_") and name.endswith(("_", "_field_defaults", "_abc_impl"))
    is_method = type(value) in (FunctionType, classmethod, staticmethod) and name != "__annotate_func__"
    return is_special and not is_method


def _is_native_descriptor(cls: type) -> bool:
    return hasattr(cls, "__get__") and hasattr(cls, "__set__") and bool(cls.__flags__ & IMMUTABLE_TYPE)


def _assigns_its_closure(code: CodeType) -> bool:
    inner = [each for each in code.co_consts if type(each) is CodeType]
    return any(store.kind == "cell" for store in stores_of(code).stores) or any(map(_assigns_its_closure, inner))
