"""What a capture gets in the place of a changing number, a NumPy array, or a list that it only appends to.

None subclasses the type that it stands for, or C code could read its value unseen. Each use is either recorded, or goes
through `fixed`.
"""

import copy
import functools
import math
import operator
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NoReturn

import numpy as np

from graphreplay.runtime.host.recorder import (
    HostRecorder,
    HostValue,
    examples,
    fixed,
    host_values_in,
    replaced,
    this_thread,
)

_MOST_VALUES, _MOST_ITEMS = 16, 4096  # that count as few, and of a list of numbers
_NUMBER_TYPES = {id(each) for each in (int, float, *(np.dtype(code).type for code in "bhilqBHILQefd"))}
_LEAST_STEP = 32  # of a quotient that changes seldom enough
_ARITHMETIC = (
    *("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "matmul"),
    *("lshift", "rshift", "and", "or", "xor"),
)
_COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")
_ON_CONTAINERS = ("len", "iter", "reversed", "contains", "getitem", "setitem", "delitem", "add", "mul", "hash", "or")
_DIVISIONS = (operator.truediv, operator.floordiv, operator.mod, divmod)
_FALLIBLE = (operator.pow, operator.lshift, operator.rshift, np.power)
# The shapes of their results do not depend on the values of arrays.
_NUMPY = (
    *("astype", "reshape", "squeeze", "expand_dims", "flatten", "ravel", "copy", "transpose", "stack", "concatenate"),
    *("clip", "round", "sum", "mean", "std", "var", "max", "min", "argmax", "argmin", "any", "all", "dot", "cumsum"),
    *("item", "tolist", "norm"),
)
_DESCRIPTION = ("shape", "dtype", "ndim", "size", "nbytes", "itemsize")
_MAY_RAISE = "NumPy is set to raise on errors"
_APPEND = operator.attrgetter("append")
_AS_TEXT, AS_INDEX = "it becomes text or a key", "it is used as an index, a size or a count"


def is_number_type(cls: type) -> bool:
    return id(cls) in _NUMBER_TYPES


def is_number(value: Any) -> bool:
    return is_number_type(type(value))


def is_host_array(value: Any) -> bool:
    return type(value) is np.ndarray and value.dtype.kind in "biuf"


def stand_in_for(host: HostRecorder, position: int) -> Any:
    """A truth value gets none, since `is True` could not be seen."""
    example, _, origins, _ = host.facts[position]
    if type(example) in (list, tuple):
        if len(example) > _MOST_ITEMS:
            host.give_up(origins, f"it becomes a list of over {_MOST_ITEMS:,} values")
        whole = HostValue(host, position)
        items = (host.record(operator.getitem, (whole, index), can_fail=False) for index in range(len(example)))
        return type(example)(stand_in_for(host, each) for each in items)
    if not (is_number(example) or is_host_array(example) or type(example) is np.bool_):
        return host.require(position, f"it becomes a {type(example).__name__}")
    host.met_values = True
    if not host.has_stand_ins:
        return example
    host.origins |= dict.fromkeys(origins)
    cls = Array if type(example) is np.ndarray else Integer if isinstance(example, int | np.integer) else Real
    return cls(host, position)


def recorder_of(values: Iterable[Any]) -> HostRecorder | None:
    """This thread's, if one of these values is or holds its stand-in."""
    host = this_thread.recorder
    return host if host is not None and any(each._host is host for each in host_values_in(list(values))) else None


def follow(function: Callable[..., Any], *args: Any, can_fail: bool = False, **kwargs: Any) -> Any:
    """`function(*args, **kwargs)`, for a function with no effects."""
    host = recorder_of((*args, *kwargs.values()))
    if host is None or not all(map(_is_operand, (*args, *kwargs.values()))) or kwargs.get("out") is not None:
        return function(*fixed(args), **fixed(kwargs))
    is_python = all(type(each) in (int, float) for each in examples(args))
    if not is_python and any(each in ("raise", "call") for each in np.geterr().values()):
        return function(*fixed(args, _MAY_RAISE), **fixed(kwargs, _MAY_RAISE))
    position = host.record(function, args, kwargs, can_fail=can_fail, has_few_values=_has_few_values(function, args))
    example, _, origins, _ = host.facts[position]
    if type(example) is np.ndarray and any(example is each for each in examples(args[1:])):
        host.give_up(origins, "it is written to an array")
    if function is operator.pow:
        # A negative base or exponent can change the type.
        host.expect_type(position)
    return stand_in_for(host, position)


def _is_operand(value: Any) -> bool:
    if type(value) in (list, tuple):
        return all(map(_is_operand, value))
    if type(value) is slice:
        return all(type(each) in (int, type(None)) for each in (value.start, value.stop, value.step))
    is_option = value is None or value is ... or type(value) in (bool, str, type) or issubclass(type(value), np.dtype)
    return is_option or is_number(value) or is_host_array(value) or type(value) in (Real, Integer, Array, np.bool_)


def _has_few_values(function: Callable[..., Any], args: Sequence[Any]) -> bool:
    if any(type(each) is Array for each in args):
        return function is bool
    name, last = function.__name__, args[-1]
    if type(args[0]) is Integer and type(last) is int and name in ("mod", "and_", "floordiv"):
        return last >= _LEAST_STEP if name == "floordiv" else 0 < last <= _MOST_VALUES
    return name in (*_COMPARISONS, "bool", "isfinite", "isnan", "isinf", "isclose", "is_integer")


def _operate(function: Callable[..., Any], left: Any, right: Any) -> Any:
    other = right if issubclass(type(left), HostValue) else left
    if not issubclass(type(other), HostValue) and hasattr(type(other), "__torch_function__"):
        return NotImplemented
    if other is None or type(other) is str:
        return function(*examples((left, right))) if function in (operator.eq, operator.ne) else NotImplemented
    if type(other) in (list, tuple) and Array not in (type(left), type(right)):
        return function(*fixed((left, right), AS_INDEX))
    is_python = all(type(each) in (int, float, bool) for each in examples((left, right)))
    if is_python and function in _DIVISIONS and (host := recorder_of([right])) is not None:
        # This needs no graph break if the divisor is known before the launch.
        host.expect(bool, right._position)
    return follow(function, left, right, can_fail=function in _FALLIBLE)


def _numpy_call(function: Callable[..., Any], first: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Whole numbers among the options may be sizes or axes."""

    def option(each: HostValue) -> Any:
        return fixed(each, AS_INDEX) if type(each) is Integer else each

    return follow(function, first, *replaced(args, option), **replaced(kwargs, option))


class StandIn(HostValue):
    __slots__ = ()

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._example)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or not hasattr(self._example, name):
            raise AttributeError(f"'{type(self._example).__name__}' object has no attribute '{name}'")
        if name in _DESCRIPTION:
            return getattr(self._example, name)
        if name in _NUMPY and issubclass(type(self), Numeric):
            return functools.partial(_numpy_call, getattr(type(self._example), name), self)
        if name == "T":
            return follow(np.transpose, self)
        return getattr(fixed(self, f"its {name} is used"), name)

    def __repr__(self) -> str:
        return repr(fixed(self, _AS_TEXT))

    def __str__(self) -> str:
        return str(fixed(self, _AS_TEXT))

    def __format__(self, spec: str) -> str:
        return format(fixed(self, _AS_TEXT), spec)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return copy.copy, (fixed(self),)

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if (host := this_thread.recorder) is None:
            return function(*fixed(args), **fixed(kwargs or {}))
        return host.framework.call(function, args, kwargs or {})


class Numeric(StandIn):
    __slots__ = ()

    def __bool__(self) -> bool:
        return follow(bool, self)  # type: ignore[no-any-return]

    def __float__(self) -> float:
        return float(fixed(self))

    def __int__(self) -> int:
        return int(fixed(self))

    def __copy__(self) -> Any:
        return follow(copy.copy, self)

    def __deepcopy__(self, memo: Any) -> Any:
        return self.__copy__()

    def __array__(self, dtype: Any = None, copy: Any = None) -> Any:
        return np.asarray(fixed(self), dtype)

    def __array_ufunc__(self, ufunc: Any, method: str, *args: Any, **kwargs: Any) -> Any:
        if method != "__call__" or kwargs:
            return getattr(ufunc, method)(*fixed(args), **fixed(kwargs))
        return follow(ufunc, *args, can_fail=ufunc in _FALLIBLE)

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        if function.__name__ in _NUMPY and args:
            return _numpy_call(function, *args, **kwargs)
        return function(*fixed(args), **fixed(kwargs))


class Real(Numeric):
    __slots__ = ()

    def __hash__(self) -> int:
        return hash(fixed(self, _AS_TEXT))

    def __round__(self, digits: Any = None) -> Any:
        return follow(round, self, digits, can_fail=digits is None)


class Integer(Real):
    __slots__ = ()

    def __index__(self) -> int:
        return operator.index(fixed(self, AS_INDEX))


class Array(Numeric):
    __slots__ = ()

    def __len__(self) -> int:
        return len(self._example)

    def __iter__(self) -> Iterator[Any]:
        return map(self.__getitem__, range(len(self)))

    def __getitem__(self, key: Any) -> Any:
        return follow(operator.getitem, self, fixed(key, AS_INDEX))

    def __setitem__(self, *args: Any) -> NoReturn:
        fixed(self, "it is changed in place")
        raise TypeError("This array was taken from a graphed call while it was being captured.")


class Unread(StandIn):
    """A container that the call only replaces. Its example is the real one. `match` looks at its registration."""

    __slots__ = ()


@Mapping.register
class UnreadDict(Unread):
    __slots__ = ()


@Sequence.register
class UnreadSequence(Unread):
    __slots__ = ()


class Log(UnreadSequence):
    """A list or a deque, which the call may also append to."""

    __slots__ = ("_added",)

    def __init__(self, host: HostRecorder, position: int) -> None:
        super().__init__(host, position)
        self._added = 0

    def append(self, item: Any) -> None:
        if (host := self._host) is this_thread.recorder:
            host.calls.append((host.record(_APPEND, [self]), item))
            self._added += 1
        else:
            self._example.append(item)

    def extend(self, items: Iterable[Any]) -> None:
        for item in list(items):
            self.append(item)

    def __iadd__(self, items: Iterable[Any]) -> "Log":
        self.extend(items)
        return self

    def length(self) -> Any:
        host = self._host
        if host is not this_thread.recorder:
            return len(self._example)
        return stand_in_for(host, host.record(_length_with, (self, self._added)))

    def __bool__(self) -> bool:
        return bool(self.length())


def _length_with(items: list[Any] | deque[Any], added: int) -> int:
    limit = getattr(items, "maxlen", None)
    return len(items) + added if limit is None else min(len(items) + added, limit)


def _define_operators() -> None:
    def define(cls: type, name: str, method: Callable[..., Any]) -> None:
        setattr(cls, f"__{name}__", method)

    def reading(name: str) -> Callable[..., Any]:
        return lambda self, *args: getattr(fixed(self, "its items are used"), f"__{name}__")(*args)

    for name in (*_ARITHMETIC, *_COMPARISONS, "divmod"):
        function = divmod if name == "divmod" else getattr(operator, f"__{name}__")
        define(Numeric, name, lambda self, other, function=function: _operate(function, self, other))
        if name not in _COMPARISONS:
            define(Numeric, f"r{name}", lambda self, other, function=function: _operate(function, other, self))
            define(Array, f"i{name}", Array.__setitem__)
    for function in (operator.neg, operator.pos, operator.abs, operator.invert):
        define(Numeric, function.__name__, lambda self, function=function: follow(function, self))
    for function in (math.floor, math.ceil, math.trunc):
        define(Real, function.__name__, lambda self, function=function: follow(function, self, can_fail=True))
    for name in (*_ON_CONTAINERS, *_COMPARISONS):
        define(Unread, name, reading(name))
    define(Array, "hash", None)  # type: ignore[arg-type]


_define_operators()
