"""Attention for a call whose shape is unlikely to come again, without the plan that cuDNN builds for each shape."""

from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from graphreplay.frameworks.torch.attention_calls import ATTENTION, AttentionCall
from graphreplay.ir.program import Opaque, Program, walk

_HALVES = (torch.float16, torch.bfloat16)


class Float32Attention(TorchFunctionMode):
    """cuDNN takes no float32, so PyTorch picks a kernel of its own. A mode, since the setting is all threads'."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is not ATTENTION:
            return function(*args, **(kwargs or {}))
        return _attend(function, AttentionCall(*args, **(kwargs or {})))


def _attend(function: Any, call: AttentionCall) -> Any:
    device, dtype = call.query.device.type, call.query.dtype
    if torch.is_autocast_enabled(device) and dtype is not torch.float64:
        dtype = torch.get_autocast_dtype(device)
    if dtype not in _HALVES or call.query.is_nested:
        return function(**call._asdict())
    wide = {name: _widened(each) for name, each in call._asdict().items()}
    if call.enable_gqa:
        # Only the slowest kernel takes grouped heads in float32.
        repeats = call.query.shape[-3] // call.key.shape[-3]
        wide |= {name: wide[name].repeat_interleave(repeats, -3) for name in ("key", "value")}
    with torch.autocast(device, enabled=False):
        return function(**wide | {"enable_gqa": False}).to(dtype)


def _widened(value: Any) -> Any:
    return value.float() if type(value) is torch.Tensor and value.dtype in _HALVES else value


def without_plans(program: Program) -> Float32Attention | None:
    """None if the program needs no such plan, or has compiled code, which a mode would compile again."""
    instructions = list(walk(program.body))
    plans = any("cudnn_attention" in each.name for each in instructions)
    return Float32Attention() if plans and not any(isinstance(each, Opaque) for each in instructions) else None
