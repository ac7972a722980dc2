"""The rule for PyTorch's fused Adam, whose own kernel gives small parameters few threads."""

import functools

import torch

from graphreplay.frameworks.torch.fusion.call import Call, Stores, operand
from graphreplay.ir.program import View
from graphreplay.passes.fusion.loop import Loop, Store
from graphreplay.passes.fusion.views import Position

_WRITTEN = ("self", "exp_avgs", "exp_avg_sqs")


def step(call: Call, is_decoupled: bool = False) -> Stores:
    """For one parameter."""
    if call["amsgrad"] or call["grad_scale"] is not None or call["found_inf"] is not None:
        return None
    if any(
        call[name].dtype is not torch.float32 or call[name][3:5] != call.target[3:5] for name in (*_WRITTEN, "grads")
    ):
        return None
    if call["weight_decay"] and not is_decoupled:
        return None
    if any(isinstance(call[name], View) and call[name].shape for name in ("lr", "state_steps")):
        return None

    def value(name: str, loop: Loop, position: Position) -> str:
        let = functools.partial(loop.let, "float32")
        names = *_WRITTEN, "grads", "state_steps", "lr", "beta1", "beta2", "weight_decay", "eps"
        weight, mean, square, gradient, count, rate, beta1, beta2, decay, eps = (
            operand(loop, call[each], position, torch.float32) for each in names
        )
        gradient = let(f"-{gradient}") if call["maximize"] else gradient
        if call["weight_decay"]:
            weight = let(f"fma(-({rate} * {decay}), {weight}, {weight})")
        mean, squared = (
            let(f"fma({beta1}, {mean}, fma(-{beta1}, {gradient}, {gradient}))"),
            let(f"{gradient} * {gradient}"),
        )
        square = let(f"fma({beta2}, {square}, fma(-{beta2}, {squared}, {squared}))")
        size, correction = let(f"{rate} / (1 - pow({beta1}, {count}))"), let(f"sqrt(1 - pow({beta2}, {count}))")
        weight = let(f"{weight} - {size} * {mean} / (sqrt({square}) / {correction} + {eps})")
        return (weight, mean, square)[_WRITTEN.index(name)]

    return [Store(call[name], functools.partial(value, name)) for name in _WRITTEN]
