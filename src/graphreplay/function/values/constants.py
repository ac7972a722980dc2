"""Which values are constants, and whether two values are the same."""

import datetime
import decimal
import enum
import fractions
import pathlib
from types import BuiltinFunctionType, EllipsisType, MethodType, NoneType
from typing import Any

import numpy as np


class _Missing(enum.Enum):
    MISSING = "nothing"


MISSING = _Missing.MISSING
EXACT_TYPES = frozenset({NoneType, bool, int, str, bytes, EllipsisType})
# Equality is too coarse for these (0.0 and -0.0) or too fine (NaN), so they are compared by their text.
INEXACT_TYPES = (float, complex, decimal.Decimal, np.number)
VALUE_TYPES = (
    *INEXACT_TYPES,
    range,
    fractions.Fraction,
    pathlib.PurePath,
    datetime.date,
    datetime.time,
    datetime.timedelta,
    np.generic,
    np.dtype,
)
# Equal ones may differ in their time zone, their unit or their bounds.
_COMPARED_BY_TEXT = (*INEXACT_TYPES, datetime.date, datetime.time, range, np.datetime64)
# Frameworks' value types, such as dtypes and devices.
constant_types: set[type] = set()


def is_exact(value: Any) -> bool:
    """A class with a metaclass of its own may be unhashable, so it is not looked up."""
    return type(type(value)) is type and type(value) in EXACT_TYPES


def is_constant_type(cls: type) -> bool:
    """Whether equal instances are interchangeable. A subclass that adds attributes is more than its value."""
    if type(cls).__hash__ is None:
        return False
    if cls in EXACT_TYPES or issubclass(cls, enum.Enum):
        return True
    return issubclass(cls, VALUE_TYPES) and not cls.__dictoffset__ and cls is not np.void


def is_constant(value: Any) -> bool:
    return is_constant_type(type(value)) or type(value) in constant_types


def same(old: Any, new: Any) -> bool:
    """Whether code could tell the two apart, other than by `is`."""
    if old is new:
        return True
    cls = type(old)
    if cls is not type(new):
        return False
    if _is_bare_tuple(cls):
        return _same_tuples(old, new)
    if cls is MethodType:
        return old.__self__ is new.__self__ and old.__func__ is new.__func__
    if cls is BuiltinFunctionType:
        return bool(old == new)
    try:
        if issubclass(cls, enum.Enum) or not is_constant(old):
            return False
        return repr(old) == repr(new) if issubclass(cls, _COMPARED_BY_TEXT) else bool(old == new)
    except Exception:  # from a subclass or a metaclass
        return False


def _is_bare_tuple(cls: type) -> bool:
    return issubclass(cls, tuple) and not cls.__dictoffset__


def _same_tuples(old: Any, new: Any) -> bool:
    """Without recursion, since tuples may nest to any depth."""
    pending, seen = [(old, new)], set()
    while pending:
        old, new = pending.pop()
        if tuple.__len__(old) != tuple.__len__(new):
            return False
        for one, other in zip(tuple.__iter__(old), tuple.__iter__(new), strict=True):
            if one is other:
                continue
            if type(one) is not type(other) or not _is_bare_tuple(type(one)):
                if not same(one, other):
                    return False
            elif (id(one), id(other)) not in seen:
                seen.add((id(one), id(other)))
                pending.append((one, other))
    return True
