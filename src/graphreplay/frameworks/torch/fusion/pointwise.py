"""Rules that are a formula.

A formula is C++ with the op's arguments in braces. They come in the type `M` that PyTorch computes in, which is float32
for 16-bit floats. A tensor is first rounded to the operands' common type `T`, and a number is not. `{x:T}` gives either
in the type `T`, and `{x:bool}` as a truth value. Nothing is contracted, so write `fma` where PyTorch's kernel is.
"""

import functools
import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch

from graphreplay.frameworks.torch.fusion.call import Call, Rule, Stores, math_type, number, operand
from graphreplay.ir.program import View
from graphreplay.passes.fusion.loop import Loop, Store, type_of
from graphreplay.passes.fusion.views import Position

_FIELD = re.compile(r"\{(\w+)(?::(\w+))?\}|\b([MT])\b")
# The numbers that take part in type promotion.
_PROMOTED = ("self", "other", "exponent", "larger", "smaller")
# In float64 these have PyTorch's bits only if the compiler may contract.
_CONTRACTING = re.compile(r"\b(log\w*|pow|erf)\(")


@dataclass
class Formula:
    floats: str | None
    integers: str | None = None  # and bool
    is_test: bool = False  # then its result is a bool
    only_chooses: bool = False

    def __call__(self, call: Call, **constants: Any) -> Stores:
        arguments, target = {"alpha": 1} | call | constants, call.target
        dtype = target.dtype
        if self.is_test or call.is_in_place:
            dtype = _common_dtype(arguments, self.floats or self.integers or "", call.default_dtype)
        if (formula := self.floats if dtype.is_floating_point else self.integers) is None:
            return None
        if dtype is torch.float64 and _CONTRACTING.search(formula):
            return None
        if not all(_fits(arguments[name], dtype) for name, _, _ in _FIELD.findall(formula) if name):
            return None
        types, result = {"M": math_type(dtype), "T": type_of(dtype)}, type_of(target.dtype)

        def value(loop: Loop, position: Position) -> str:
            def field(match: re.Match[str]) -> str:
                name, kind, type_name = match.groups()
                if type_name:
                    return types[type_name]
                if kind:
                    return operand(loop, arguments[name], position, torch.bool if kind == "bool" else dtype)
                if isinstance(arguments[name], View):
                    return f"{types['M']}({operand(loop, arguments[name], position, dtype)})"
                return number(loop, arguments[name], dtype)

            kind = "bool" if self.is_test else types["T"]
            text = f"cast<{kind}>({_FIELD.sub(field, formula)})"
            return loop.let(result, text if kind == result else f"cast<{result}>({text})")

        return [Store(target, value, rounds=dtype.is_floating_point and not self.only_chooses)]


def both(formula: str) -> Formula:
    return Formula(formula, formula)


def choice(formula: str) -> Formula:
    return Formula(formula, formula, only_chooses=True)


def test(formula: str) -> Formula:
    return Formula(formula, formula, is_test=True)


def _fits(value: Any, dtype: torch.dtype) -> bool:
    """A number beyond an integer type's range wraps in some PyTorch releases, and saturates in others."""
    if not isinstance(value, int | float) or dtype.is_floating_point or dtype is torch.bool:
        return True
    return torch.iinfo(dtype).min <= value <= torch.iinfo(dtype).max


def _common_dtype(arguments: dict[str, Any], formula: str, default: torch.dtype) -> torch.dtype:
    """Tensors with axes decide it, unless a tensor without any, or then a number, is of a higher kind."""
    classes: list[list[torch.dtype]] = [[], [], []]
    for name in {name for name, kind, _ in _FIELD.findall(formula) if name and kind != "bool"}:
        if isinstance(value := arguments[name], View | torch.Tensor):
            classes[0 if value.shape else 1].append(value.dtype)
        elif name in _PROMOTED:
            classes[2].append({bool: torch.bool, int: torch.int64, float: default}[type(value)])
    return _highest(functools.reduce(torch.promote_types, each) for each in classes if each)


def _highest(dtypes: Iterable[torch.dtype]) -> torch.dtype:
    return max(dtypes, key=lambda each: (each.is_floating_point, each is not torch.bool), default=torch.bool)


def divide(call: Call) -> Stores:
    if call.get("rounding_mode") == "floor":
        return floor_divide(call)
    # Whether a list of numbers divides, or its reciprocals multiply, depends on the layouts in the whole list.
    if "scalars" in call or call.get("rounding_mode") or isinstance(call["other"], torch.Tensor) or call["other"] == 0:
        return None
    if isinstance(call["other"], View):
        return Formula("{self} / {other}")(call)
    return Formula("{self} * {other}")(call, other=1 / call["other"])


def floor_divide(call: Call) -> Stores:
    formula = "{self} / {other} - ({self} % {other} < 0)"
    return Formula(None, formula)(call) if _is_small_divisor(call["other"], call) else None


def remainder(call: Call) -> Stores:
    formula = "{self} % {other} + ({self} % {other} < 0 ? {other} : 0)"
    return Formula(None, formula)(call) if _is_small_divisor(call["other"], call) else None


def _is_small_divisor(value: Any, call: Call) -> bool:
    """A positive number that fits the type, by which division is defined for every integer."""
    dtype = call["self"].dtype if isinstance(call["self"], View) else torch.bool
    is_integer = not dtype.is_floating_point and dtype is not torch.bool
    return is_integer and type(value) is int and 0 < value <= torch.iinfo(dtype).max


_POWERS = {
    0: Formula("M(1)"),
    1: Formula("{self:T}"),
    2: both("times({self}, {self})"),
    3: both("times(M(cast<T>(times({self}, {self}))), {self})"),
    0.5: Formula("sqrt({self})"),
    -0.5: Formula("rsqrt({self})"),
    -1: Formula("1 / {self}"),
    -2: Formula("1.0 / M(cast<T>({self} * {self}))"),
}


def power(call: Call) -> Stores:
    base, exponent = call["self"], call["exponent"]
    if isinstance(exponent, torch.Tensor) or (not isinstance(base, View) and base == 1):
        return None
    if call.is_for_list:
        # Whether it rounds a number to 16 bits depends on the layouts in the whole list.
        is_covered = isinstance(exponent, View) and call.target.dtype.itemsize > 2
        return Formula("pow({self}, {exponent})")(call) if is_covered else None
    if not isinstance(exponent, View) and exponent in _POWERS:
        return _POWERS[exponent](call)
    # PyTorch looks for these after it has rounded the exponent.
    if not isinstance(exponent, View) and any(abs(exponent - each) < 0.02 for each in (2, 3, -2)):
        return None
    return Formula("pow(M({self:T}), M({exponent:T}))")(call)


def clamp(call: Call, low: str = "min", high: str = "max") -> Stores:
    limits = {"larger": call.get(low), "smaller": call.get(high)}
    if any(not isinstance(each, int | float | None) or each != each for each in limits.values()):
        return None
    text = "{self}"
    for name, limit in limits.items():
        text = text if limit is None else f"{name}({text}, {{{name}}})"
    return both(f"{{self}} != {{self}} ? {{self:T}} : cast<T>({text})")(call, **limits)


def by(option: str, formulas: dict[Any, Formula]) -> Rule:
    """The value of that argument chooses the formula."""
    return lambda call: formulas[call[option]](call) if call[option] in formulas else None


def fill(constant: str | int) -> Rule:
    """With that argument, or that number."""

    def rule(call: Call) -> list[Store]:
        value = call[constant] if isinstance(constant, str) else constant
        return call.store(lambda loop, position: operand(loop, value, position, call.target.dtype))

    return rule
