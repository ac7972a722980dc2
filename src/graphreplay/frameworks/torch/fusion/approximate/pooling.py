"""Rules for adaptive average pooling, and for the gradients of pooling."""

import itertools
import math
from collections.abc import Callable

import torch

from graphreplay.frameworks.torch.fusion.call import Call, Stores, operand, rounded
from graphreplay.frameworks.torch.fusion.reductions import LARGEST_WINDOW, average_pool, pair, window_of
from graphreplay.passes.fusion.loop import Loop
from graphreplay.passes.fusion.views import Position


def adaptive_average(call: Call) -> Stores:
    """For windows that are all of one size."""
    sizes = [
        divmod(before, after) for before, after in zip(call["self"].shape[-2:], call.target.shape[-2:], strict=True)
    ]
    if any(rest for _, rest in sizes):
        return None
    call.update(kernel_size=[size for size, _ in sizes], stride=None, padding=0, count_include_pad=True)
    call.update(ceil_mode=False, divisor_override=None)
    return average_pool(call)


def average_backward(call: Call) -> Stores:
    if call["ceil_mode"] or call["divisor_override"] or (any(pair(call["padding"])) and not call["count_include_pad"]):
        return None
    size = math.prod(pair(call["kernel_size"]))
    return _gathered(call, lambda loop, at, window, gradient: f"{gradient} / {size}")


def max_backward(call: Call) -> Stores:
    def share(loop: Loop, at: Position, window: Position, gradient: str) -> str:
        return f"({loop.read(call['indices'], window)} == {at[-2] * call.target.shape[-1] + at[-1]} ? {gradient} : 0)"

    return _gathered(call, share)


def _gathered(call: Call, share: Callable[[Loop, Position, Position, str], str]) -> Stores:
    """Each element adds up its shares of the gradients of the windows that it is in."""
    gradients, (size, strides, padding, dilation) = call["grad_output"], window_of(call)
    reach = [(count - 1) * stride + 1 for count, stride in zip(gradients.shape[-2:], strides, strict=True)]

    def value(loop: Loop, at: Position) -> str:
        result = loop.mutable("float32", "0")
        for offsets in itertools.product(*map(range, size)):
            starts = [at[axis] + padding[axis] - offsets[axis] * dilation[axis] for axis in (-2, -1)]
            for inner in loop.inside(starts, (0, 0), reach):
                window = [*at[:-2], *(start // stride for start, stride in zip(inner, strides, strict=True))]
                is_start = " && ".join(f"{x % stride} == 0" for x, stride in zip(inner, strides, strict=True))
                term = share(loop, at, window, operand(loop, gradients, window, torch.float32))
                loop.do(f"if ({is_start}) {result} += {term};")
        return rounded(loop, call.target, result)

    return call.store(value) if math.prod(size) <= LARGEST_WINDOW else None
