"""Ops with a changing number for an argument, as ops that take it from a tensor on the device.

PyTorch computes with a number in float32 even if the tensors are 16-bit floats, and so do these.
"""

import math
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

_Tensor = torch.Tensor


class Operand(NamedTuple):
    example: Any  # a number, or a CPU tensor with no axes
    on_device: Callable[..., _Tensor]  # takes a dtype, and perhaps a function that the host applies first


Arguments = dict[str, Any]  # by their names in the op's schema
Rule = Callable[[Arguments], _Tensor | None]  # None if it does not cover them


def math_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.float32 if dtype in (torch.float16, torch.bfloat16) else dtype


def _example(value: Any) -> Any:
    return value.example if type(value) is Operand else value


def _in(dtype: torch.dtype, value: Any) -> Any:
    return value.on_device(dtype) if type(value) is Operand else value.to(dtype) if torch.is_tensor(value) else value


def _reciprocal(number: float) -> float:
    return 1 / number if number else math.copysign(math.inf, number)


def _common(left: Any, right: Any) -> torch.dtype:
    return torch.result_type(_example(left), _example(right))


def _arithmetic(name: str) -> Rule:
    def rule(given: Arguments) -> _Tensor | None:
        left, right, alpha = given["self"], given["other"], given.get("alpha", 1)
        if name == "rsub":
            left, right = right, left
        dtype = _common(left, right)
        if name == "div" and not dtype.is_floating_point:
            dtype = torch.get_default_dtype()
        wide, function = math_dtype(dtype), getattr(torch, name.removeprefix("r"))
        if dtype.is_complex or dtype is torch.bool or given.get("rounding_mode"):
            return None
        if type(alpha) is Operand:
            if not (torch.is_tensor(left) and torch.is_tensor(right) and dtype.is_floating_point):
                return None
            scale = alpha.on_device(wide, None if name == "add" else operator.neg)
            return torch.addcmul(left.to(dtype).to(wide), right.to(dtype).to(wide), scale).to(dtype)
        if alpha != 1 or not (torch.is_tensor(left) or torch.is_tensor(right)):
            return None
        if name == "div" and type(right) is Operand and left.is_cuda:
            return (left.to(dtype).to(wide) * right.on_device(wide, _reciprocal)).to(dtype)  # type: ignore[no-any-return]
        left, right = (_in(wide, each.to(dtype) if torch.is_tensor(each) else each) for each in (left, right))
        return function(left, right).to(dtype)  # type: ignore[no-any-return]

    return rule


def _comparison(name: str) -> Rule:
    def rule(given: Arguments) -> _Tensor | None:
        dtype = _common(given["self"], given["other"])
        return None if dtype.is_complex else getattr(torch, name)(_in(dtype, given["self"]), _in(dtype, given["other"]))

    return rule


def _clamp(given: Arguments) -> _Tensor | None:
    result, limits = given["self"], {name: given[name] for name in ("min", "max") if given.get(name) is not None}
    if any(_common(result, each) != result.dtype for each in limits.values()):
        return None
    for name, limit in limits.items():
        result = result.clamp(**{name: _in(result.dtype, limit)})
    return result  # type: ignore[no-any-return]


def _masked_fill(given: Arguments) -> _Tensor:
    tensor = given["self"]
    return torch.where(given["mask"], given["value"].on_device(tensor.dtype), tensor).contiguous()


def _where(given: Arguments) -> _Tensor | None:
    if type(given["condition"]) is Operand:
        return None
    dtype = _common(given["self"], given["other"])
    return torch.where(given["condition"], _in(dtype, given["self"]), _in(dtype, given["other"]))


def _weighted(weight: str, combine: Callable[..., _Tensor]) -> Rule:
    """For an op on float tensors of one dtype, with a number that is called `weight`."""

    def rule(given: Arguments) -> _Tensor | None:
        tensors, dtype = [each for name, each in given.items() if name != weight], _example(given["self"]).dtype
        if not (dtype.is_floating_point and all(torch.is_tensor(each) and each.dtype is dtype for each in tensors)):
            return None
        wide = math_dtype(dtype)
        return combine(*(each.to(wide) for each in tensors), given[weight].on_device(wide)).to(dtype)

    return rule


RULES: dict[str, Rule] = {
    **{name: _arithmetic(name) for name in ("add", "sub", "rsub", "mul", "div")},
    **{name: _comparison(name) for name in ("eq", "ne", "lt", "le", "gt", "ge")},
    **dict.fromkeys(("clamp", "clamp_min", "clamp_max"), _clamp),
    "masked_fill": _masked_fill,
    "where": _where,
    "lerp": _weighted("weight", torch.lerp),
    "addcmul": _weighted("value", lambda first, left, right, scale: torch.addcmul(first, left * right, scale)),
    "addcdiv": _weighted("value", lambda first, left, right, scale: torch.addcmul(first, left / right, scale)),
}
_FILLS = ("fill", "full", "full_like", "new_full", "scalar_tensor")
_OPTIONS = ("dtype", "layout", "device", "pin_memory", "memory_format")  # which such ops take as keywords
_FOR_LISTS = ("add", "sub", "mul", "lerp", "addcmul", "addcdiv")
_NAMES_IN_LISTS = {"scalar": "other", "tensors1": "end"}


def substitute(overload: Any, name: str, given: Arguments) -> Any:
    """The op's result, or NotImplemented."""
    base = name.removesuffix("_").removeprefix("_foreach_")
    if "out" in given:
        return NotImplemented
    if base in _FILLS:
        return _fill(overload, name, given)
    if not name.startswith("_foreach_"):
        return _apply(RULES[base], given, name.endswith("_")) if base in RULES else NotImplemented
    lists = {key for key, each in given.items() if type(each) is list}
    if base not in _FOR_LISTS or any(len(given[key]) != len(given["self"]) for key in lists):
        return NotImplemented
    results = []
    for index in range(len(given["self"])):
        one = {_NAMES_IN_LISTS.get(key, key): each[index] if key in lists else each for key, each in given.items()}
        if (result := _apply(RULES[base], one, name.endswith("_"))) is NotImplemented:
            return NotImplemented
        results.append(result)
    return None if name.endswith("_") else results


def _fill(overload: Any, name: str, given: Arguments) -> Any:
    key = next(reversed([key for key, each in given.items() if type(each) is Operand]))
    if torch.is_tensor(example := given[key].example):
        is_covered = name == "fill_" and key == "value"
        return given["self"].copy_(given[key].on_device(given["self"].dtype)) if is_covered else NotImplemented
    # A zero of the same type leads to the same dtype.
    zeroed = given | {key: type(example)()}
    options = {option: zeroed.pop(option) for option in _OPTIONS if option in zeroed}
    result = given["self"] if name == "fill_" else overload(*zeroed.values(), **options)
    return result.copy_(given[key].on_device(result.dtype))


def _apply(rule: Rule, given: Arguments, is_in_place: bool) -> Any:
    result, target = rule(given), given["self"]
    if result is None or not is_in_place:
        return NotImplemented if result is None else result
    fits = result.shape == target.shape and torch.can_cast(result.dtype, target.dtype)
    return target.copy_(result) if fits else NotImplemented
