"""Versions of built-in functions that accept stand-ins. The real ones would turn them into plain numbers."""

import functools
import itertools
import math
from collections.abc import Callable
from types import BuiltinFunctionType, GeneratorType
from typing import Any

import numpy as np

from graphreplay.runtime.host.recorder import HostValue, examples, this_thread
from graphreplay.runtime.host.stand_ins import Integer, Log, follow, is_number, recorder_of

_NEVER_FAIL = (float, math.isfinite, math.isnan, math.isinf, math.fabs, math.copysign, math.tanh, math.atan)
_OF_ITEMS = (sum, min, max, math.fsum, math.prod)
_CONVERSIONS = (np.array, np.asarray, np.ascontiguousarray, np.float32, np.float64, np.int32, np.int64)


def _of_numbers(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if (host := this_thread.recorder) is None:
        return function(*args, **kwargs)
    args = tuple(map(host.framework.number_in, args))
    if recorder_of(args) is None:
        return function(*args, **kwargs)
    is_safe = function in _NEVER_FAIL or (function is int and type(args[0]) is Integer)
    return follow(function, *args, can_fail=not is_safe, **kwargs)


def _of_items(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Python's sum of floats is more exact than adding them in turn, and `min` needs no graph for each outcome."""
    if this_thread.recorder is None or kwargs or not args:
        return function(*args, **kwargs)
    if type(args[0]) in (GeneratorType, map, type({}.values())):
        first = list(itertools.islice(rest := iter(args[0]), 1))
        # Tensors must be added as they come, since that is the order of the plain call's ops.
        are_numbers = all(map(is_number, examples(first)))
        args = ([*first, *rest] if are_numbers else itertools.chain(first, rest), *args[1:])
    items = [*args[0], *args[1:]] if type(args[0]) in (list, tuple) else args
    types = set(map(type, examples(items)))
    # With two types, that of the result would depend on the values.
    if recorder_of(items) is None or not types <= {int, float} or (function in (min, max) and len(types) > 1):
        return function(*args)
    return follow(function, *args, can_fail=function is math.fsum)


def _converting(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if recorder_of(args) is None:
        return function(*args, **kwargs)
    return follow(function, *args, can_fail=function in (np.int32, np.int64), **kwargs)


def _type(value: Any) -> Any:
    return value.__class__ if issubclass(type(value), HostValue) else type(value)


def _len(value: Any) -> Any:
    return value.length() if type(value) is Log else len(value)


def _constructing(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if (host := recorder_of((*args, *kwargs.values()))) is None:
        return function(*args, **kwargs)
    return host.framework.call(function, args, kwargs)


def replacements(constructors: Any, has_logs: bool) -> dict[int, Callable[..., Any]]:
    """By the ids of the real functions. Given no stand-in, each does just what the real one does."""
    maths = [each for each in vars(math).values() if type(each) is BuiltinFunctionType]
    groups: Any = (_of_numbers, (float, int, *maths)), (_of_items, _OF_ITEMS), (_converting, _CONVERSIONS)
    found: dict[int, Callable[..., Any]] = {
        id(each): functools.partial(handler, each)
        for handler, functions in (*groups, (_constructing, constructors))
        for each in functions
    }
    return found | {id(type): _type} | ({id(len): _len} if has_logs else {})
