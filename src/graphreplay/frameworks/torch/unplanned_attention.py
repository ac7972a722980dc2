"""Attention for a call whose shape is unlikely to come again, without the plan that cuDNN builds for each shape."""

from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from graphreplay.frameworks.torch import private
from graphreplay.frameworks.torch.attention_calls import ATTENTION, AttentionCall
from graphreplay.ir.program import Opaque, Program, walk

_HALVES = (torch.float16, torch.bfloat16)
_FIRST_WITH_PLANS = 9  # the compute capability from which PyTorch prefers cuDNN
# For each head. Beyond these, the time that cuDNN saves over each other way is worth its plan.
_MOST_SCORES_FOR_FLASH, _MOST_SCORES_IN_FLOAT32 = 1 << 26, 1 << 20


class Float32Attention(TorchFunctionMode):
    """cuDNN takes no float32, so PyTorch picks a kernel of its own. A mode, since the setting is all threads'."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is not ATTENTION or torch.compiler.is_dynamo_compiling():
            return function(*args, **(kwargs or {}))
        return self._attend(AttentionCall(*args, **(kwargs or {})))

    def _attend(self, call: AttentionCall) -> Any:
        device, dtype = call.query.device.type, call.query.dtype
        if torch.is_autocast_enabled(device) and dtype is not torch.float64:
            dtype = torch.get_autocast_dtype(device)
        if dtype not in _HALVES or call.query.is_nested:
            return ATTENTION(**call._asdict())
        wide = {name: _widened(each) for name, each in call._asdict().items()}
        if call.enable_gqa:
            # Only the slowest kernel takes grouped heads in float32.
            repeats = call.query.shape[-3] // call.key.shape[-3]
            wide |= {name: wide[name].repeat_interleave(repeats, -3) for name in ("key", "value")}
        with torch.autocast(device, enabled=False):
            return ATTENTION(**wide | {"enable_gqa": False}).to(dtype)


class PromptAttention(Float32Attention):
    """Takes the place of cuDNN only, and only for small sizes. It prefers flash attention to float32."""

    def _attend(self, call: AttentionCall) -> Any:
        if (
            call.dropout_p
            or torch.is_grad_enabled()
            or any(type(x) is not torch.Tensor or x.ndim != 4 for x in call[:3])
        ):
            return ATTENTION(**call._asdict())
        scores = len(call.query) * call.query.shape[2] * call.key.shape[2]
        is_cast = torch.is_autocast_enabled("cuda")
        if is_cast or private.picks_cudnn_attention(**call._asdict()):
            if scores <= _MOST_SCORES_FOR_FLASH and not is_cast and _suits_flash(call):
                return private.flash_attention(*call[:3], is_causal=call.is_causal, scale=call.scale)[0]
            if scores <= _MOST_SCORES_IN_FLOAT32:
                return super()._attend(call)
        return ATTENTION(**call._asdict())


def _suits_flash(call: AttentionCall) -> bool:
    parameters = torch.backends.cuda.SDPAParams(*call[:6], call.enable_gqa)
    return call.query.shape[3] % 8 == 0 and torch.backends.cuda.can_use_flash_attention(parameters)


def may_plan(device: torch.device, dtype: torch.dtype) -> bool:
    """Whether the attention of such a model may go to cuDNN."""
    if device.type != "cuda" or not (dtype in _HALVES or torch.is_autocast_enabled("cuda")):
        return False
    return torch.backends.cuda.cudnn_sdp_enabled() and torch.cuda.get_device_capability(device)[0] >= _FIRST_WITH_PLANS


def _widened(value: Any) -> Any:
    return value.float() if type(value) is torch.Tensor and value.dtype in _HALVES else value


def without_plans(program: Program) -> Float32Attention | None:
    """None if the program needs no such plan, or has compiled code, which a mode would compile again."""
    instructions = list(walk(program.body))
    plans = any("cudnn_attention" in each.name for each in instructions)
    return Float32Attention() if plans and not any(isinstance(each, Opaque) for each in instructions) else None
