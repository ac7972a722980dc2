"""Finding an op's rule, and checking that rules cover its arguments."""

import dataclasses
import functools
from collections.abc import Iterator
from typing import Any

import torch

from graphreplay.frameworks.torch import private
from graphreplay.frameworks.torch.fusion.approximate.rules import APPROXIMATE_RULES, ATTENTION
from graphreplay.frameworks.torch.fusion.call import Call
from graphreplay.frameworks.torch.fusion.rules import FOR_LISTS, RULES
from graphreplay.ir.program import Op, View, leaves
from graphreplay.passes.fusion.loop import Store
from graphreplay.passes.fusion.views import has_repeats, size_of

_DTYPES = {
    *(torch.float16, torch.bfloat16, torch.float32, torch.float64),
    *(torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64),
}
_LISTED = "_foreach_"
_OVERWRITING = ("copy", "fill", "zero")
# What ops for lists of tensors call their arguments.
_SINGULAR = {"tensors1": "end", "weights": "weight", "scalar": "other", "scalars": "other"}


def lower(op: Op) -> list[Store] | None:
    """None if it cannot be fused."""
    name = op.name.removeprefix(_LISTED).removesuffix("_")
    rules = RULES if op.approximation is None else APPROXIMATE_RULES
    if op.target.namespace != "aten" or (rule := rules.get(name)) is None or not (op.makes or op.writes):
        return None
    if op.name.startswith(_LISTED) and name not in FOR_LISTS:
        return None
    results = op.results[0] if name in ATTENTION else op.results
    if not all(map(_is_covered, leaves([op.args, list(op.kwargs.values()), results]))):
        return None
    stores: list[Store] = []
    for call in calls_of(op):
        if not isinstance(call.target, View) or has_repeats(call.target):
            return None
        if size_of(call.target) == 0:
            # It may still check its indices.
            return None if op.can_trap or len(op.makes) + len(op.writes) > 1 else []
        if (own := rule(call)) is None:
            return None
        given = [each for each in leaves(list(call.values())) if isinstance(each, View) and op.reads]
        reads = [each for each in given if each is not call.target or name not in _OVERWRITING]
        stores += [each if each.reads else dataclasses.replace(each, reads=reads) for each in own]
    # With deterministic algorithms a scatter takes several kernels, which decide which of two equal indices wins.
    return None if len(op.nodes) > 1 and any(each.scattered for each in stores) else stores


def _is_covered(value: Any) -> bool:
    if isinstance(value, View):
        return value.dtype in _DTYPES and not (value.is_conjugated or value.is_negated)
    if isinstance(value, torch.Tensor):
        return value.is_cpu and value.dim() == 0 and value.dtype in _DTYPES and not private.is_zero_tensor(value)
    return not isinstance(value, complex) and not (isinstance(value, int) and not -1 << 63 <= value < 1 << 63)


@functools.cache
def _defaults(target: Any) -> dict[str, Any]:
    return {each.name: each.default_value for each in private.schema_of(target).arguments}


def calls_of(op: Op) -> Iterator[Call]:
    """An op for lists makes one for each of their places."""
    defaults = _defaults(op.target)
    arguments = defaults | dict(zip(defaults, op.args, strict=False)) | op.kwargs
    if not op.name.startswith((_LISTED, "_fused_adam")):
        yield _call(op, arguments, op.results)
        return
    for place, result in enumerate(op.results or arguments.get("out", arguments["self"])):
        own = {name: each[place] if type(each) in (list, tuple) and each else each for name, each in arguments.items()}
        own |= {_SINGULAR[name]: each for name, each in own.items() if name in _SINGULAR}
        yield _call(op, {"value": own.get("scalars")} | own, result)


def _call(op: Op, arguments: dict[str, Any], results: Any) -> Call:
    call = Call(arguments)
    call.target, call.results = next(leaves(results)), results
    call.is_for_list = op.name.startswith(_LISTED)
    call.is_in_place, call.default_dtype = not op.makes, op.default_dtype
    call.approximation = op.approximation or ()
    return call
