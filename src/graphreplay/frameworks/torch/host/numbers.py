"""Giving PyTorch's functions the stand-in of a changing number.

The function gets a placeholder, which is a plain number that no other is equal to. Its op, and those of its backward
pass, then show which of their arguments change.
"""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from types import BuiltinFunctionType, MethodDescriptorType, WrapperDescriptorType
from typing import Any

import torch

from graphreplay.frameworks.torch import private
from graphreplay.frameworks.torch.host.operands import RULES, Operand
from graphreplay.runtime.host.recorder import HostRecorder, HostValue
from graphreplay.runtime.host.stand_ins import Integer, Real

_FIRST_FLOAT, _FIRST_INTEGER = 0.7310585786, 7_310_585_786_300
_BINARY = (0, 1, "other")
# The arguments that each function hands to its op as they are.
_NUMBERS: dict[str, tuple[int | str, ...]] = {
    **dict.fromkeys(("mul", "multiply", "div", "divide", "truediv", "true_divide", "rdiv", "rtruediv"), _BINARY),
    **dict.fromkeys(("eq", "ne", "lt", "le", "gt", "ge", "rsub", "radd", "rmul"), _BINARY),
    **dict.fromkeys(("add", "sub", "subtract", "foreach_add", "foreach_sub", "foreach_mul"), (*_BINARY, "alpha")),
    **dict.fromkeys(("clamp", "clip", "clamp_min", "clamp_max"), (1, 2, "min", "max")),
    **dict.fromkeys(("lerp", "foreach_lerp"), (2, "weight")),
    **dict.fromkeys(("addcmul", "addcdiv", "foreach_addcmul", "foreach_addcdiv"), (3, "value")),
    **dict.fromkeys(("fill", "full", "full_like"), (1, "value", "fill_value")),
    "new_full": (2, "fill_value"),
    "masked_fill": (2, "value"),
    "where": (1, 2, "input", "other"),
}
# Their backward passes compute other numbers from it.
_NOT_DIFFERENTIABLE = ("lerp", "addcmul", "addcdiv", "foreach_")
_KEEPS_NUMBER = ("mul", "multiply", "div", "divide", "truediv", "true_divide", "rdiv", "rtruediv", "rmul", "cl")


def name_of(function: Any) -> str:
    """Empty unless it is one of PyTorch's own functions or methods."""
    is_native = type(function) in (BuiltinFunctionType, MethodDescriptorType, WrapperDescriptorType)
    name = (
        function.__name__
        if is_native or getattr(function, "__module__", None) == torch.Tensor.__rsub__.__module__
        else ""
    )
    stripped = name.strip("_")
    return stripped[1:] if name.startswith("__i") and stripped[1:] in _NUMBERS else stripped


class Placeholders:
    def __init__(self, host: HostRecorder, upload: Callable[[torch.Tensor], torch.Tensor]) -> None:
        self._host, self._upload = host, upload
        self._positions: dict[float, int] = {}
        self._on_device: dict[tuple[int, torch.dtype], torch.Tensor] = {}

    def __bool__(self) -> bool:
        return bool(self._positions)

    def position_of(self, value: Any) -> int | None:
        return self._positions.get(value) if type(value) in (int, float) else None

    def given_to(self, name: str, arguments: dict[int | str, Any], needs_gradient: bool) -> dict[int | str, Any]:
        """Placeholders for those of the function's arguments that can have one."""
        has_old_alpha = 2 in arguments and _NUMBERS.get(name, ())[:1] == (0,)  # as in `add(x, alpha, y)`
        if has_old_alpha or (needs_gradient and name.startswith(_NOT_DIFFERENTIABLE)):
            return {}
        found = {key: arguments[key] for key in _NUMBERS.get(name, ()) if type(arguments.get(key)) in (Real, Integer)}
        return {key: self._placeholder(each) for key, each in found.items() if not self._is_truth(each)}

    def _is_truth(self, value: HostValue) -> bool:
        return value._host is not self._host or type(value._example).__name__.startswith("bool")

    def _placeholder(self, value: HostValue) -> float:
        position = value._position
        placeholder = _FIRST_INTEGER + position if type(value) is Integer else _FIRST_FLOAT + position * 2.0**-40
        self._positions[placeholder] = position
        return placeholder

    def operand(self, position: int, example: Any) -> Operand:
        return Operand(example, functools.partial(self._tensor, position))

    def _tensor(self, position: int, dtype: torch.dtype, first: Callable[[Any], Any] | None = None) -> torch.Tensor:
        host = self._host
        if type(host.facts[position].example) not in (int, float):
            with private.untraced():
                position = host.record(operator.methodcaller("item"), [HostValue(host, position)], can_fail=False)
        if first is not None:
            position = host.record(first, [HostValue(host, position)], can_fail=False)
        if (position, dtype) not in self._on_device:
            # PyTorch raises, wraps or rounds such a number, depending on the op.
            host.expect(functools.partial(_fits, *_range_of(dtype)), position)
            with torch.inference_mode(False), private.untraced():
                example = torch.tensor(host.facts[position].example, dtype=dtype, device="cpu")
            tensor = self._on_device[position, dtype] = self._upload(example)
            host.upload(tensor.fill_, position)
        return self._on_device[position, dtype]

    def scaled(self, name: str, args: Sequence[Any]) -> torch.Tensor | None:
        """A product or a quotient, by ops above autograd, so that a later backward pass keeps this call's number."""
        if len(args) != 2 or not name.startswith(("mul", "div", "true", "rmul")):
            return None

        def operand(value: Any) -> Any:
            if not issubclass(type(value), HostValue):
                return value
            return Operand(value._example, lambda *how: self._tensor(value._position, *how).clone())

        return RULES["mul" if "mul" in name else "div"](dict(zip(("self", "other"), map(operand, args), strict=True)))


def keeps_number(name: str, arguments: dict[int | str, Any]) -> bool:
    """Whether the function's backward pass uses it."""
    return name.startswith(_KEEPS_NUMBER) or "alpha" in arguments


def _range_of(dtype: torch.dtype) -> tuple[float, float]:
    if dtype is torch.bool or dtype.is_complex:
        return -math.inf, math.inf
    limits = torch.finfo(dtype) if dtype.is_floating_point else torch.iinfo(dtype)
    return limits.min, limits.max


def _fits(low: float, high: float, number: float) -> bool:
    if type(number) is int:
        return max(low, -(2**63)) <= number <= min(high, 2**63 - 1)
    return low <= number <= high or (type(low) is float and not math.isfinite(number))
