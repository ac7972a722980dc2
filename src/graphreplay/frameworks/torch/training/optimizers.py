"""Optimizers whose steps can be replayed: the step count and the learning rate are on the device."""

import sys
from typing import Any

import torch

from graphreplay.errors import InputError
from graphreplay.frameworks.torch import private
from graphreplay.frameworks.torch.ambient import is_recording
from graphreplay.frameworks.torch.training.groups import ParameterGroup, device_of

_FUSED = (torch.optim.SGD, torch.optim.Adam)  # AdamW is an Adam
_SUPPORTED = (*_FUSED, torch.optim.RMSprop)
_FLAGS = ("fused", "foreach", "capturable")


def capturable(optimizer: Any) -> None:
    if not isinstance(optimizer, _SUPPORTED):
        raise InputError(f"capturable takes PyTorch's SGD, Adam, AdamW or RMSprop, not a {type(optimizer).__name__}.")
    for number, group in enumerate(optimizer.param_groups):
        rate = group["lr"]
        if isinstance(rate, torch.Tensor) and (rate.device, rate.dtype) != (device_of(group), torch.float32):
            raise InputError(f"The lr of group {number} must be a float, or a float32 tensor beside the parameters.")
    _convert(optimizer)
    if not private.has_step_hook(optimizer, _before_step):
        optimizer.register_step_pre_hook(_before_step)
        optimizer.register_load_state_dict_post_hook(_convert)
        optimizer.register_state_dict_post_hook(_as_stock)


def _before_step(optimizer: Any, args: Any, kwargs: Any) -> None:
    if not is_recording():
        _convert(optimizer)
    for group in optimizer.param_groups:
        if type(group) is ParameterGroup:
            group.catch_up()
        if group.get("fused"):
            _prepare_fused_step(optimizer, group)


def _prepare_fused_step(optimizer: Any, group: dict[str, Any]) -> None:
    """Fused kernels take less than the stock step does, and do not always say so."""
    # Fused SGD needs a buffer for all or for none, and leaves new ones uninitialized if GradScaler skips the step.
    needs_buffers = isinstance(optimizer, torch.optim.SGD) and group["momentum"] and not group["dampening"]
    for parameter in group["params"]:
        gradient = parameter.grad
        if gradient is not None and gradient.is_sparse:
            raise InputError("A capturable SGD or Adam cannot take sparse gradients. Give those another optimizer.")
        is_trained = parameter.requires_grad or gradient is not None
        if needs_buffers and is_trained and optimizer.state[parameter].get("momentum_buffer") is None:
            optimizer.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)
        if gradient is not None:
            if _has_other_strides(gradient, parameter):
                parameter.grad = _with_strides_of(gradient, parameter)
            state = optimizer.state.get(parameter, {})
            for name, value in state.items() if parameter.dim() > 1 else ():
                if isinstance(value, torch.Tensor) and value.dim() and _has_other_strides(value, parameter):
                    state[name] = _with_strides_of(value, parameter)


def _has_other_strides(tensor: torch.Tensor, parameter: torch.Tensor) -> bool:
    if tensor.stride() == parameter.stride():
        return False
    steps = zip(tensor.shape, tensor.stride(), parameter.stride(), strict=True)
    return any(size > 1 and first != second for size, first, second in steps)


def _with_strides_of(tensor: torch.Tensor, parameter: torch.Tensor) -> torch.Tensor:
    return torch.empty_like(parameter, dtype=tensor.dtype).copy_(tensor.detach())


def _convert(optimizer: Any) -> None:
    new = {number: group for number, group in enumerate(optimizer.param_groups) if type(group) is not ParameterGroup}
    for number, group in new.items():
        _check(group, number)
    for number, group in new.items():
        device = device_of(group)
        converted = ParameterGroup(group, {name: group[name] for name in _FLAGS if name in group})
        if isinstance(optimizer, _FUSED):
            converted.update(fused=True, foreach=None)
        else:
            # Its step for single tensors reads the rate on the host.
            converted["foreach"] = True
        if device.type == "cpu" and not isinstance(optimizer, _FUSED):
            private.allow_capturable_on_cpu(sys.modules[torch.optim.RMSprop.__module__])
        if "capturable" in group:
            converted["capturable"] = device.type != "cpu" or not isinstance(optimizer, _FUSED)
        for state in filter(None, map(optimizer.state.get, group["params"])):
            if "step" in state:
                state["step"] = torch.as_tensor(state["step"]).to(device, torch.float32)
        optimizer.param_groups[number] = converted
    if new:
        private.declare_capturable(optimizer, fused=isinstance(optimizer, _FUSED))


def _check(group: dict[str, Any], number: int) -> None:
    if group.get("differentiable"):
        raise InputError(f"Group {number} is differentiable, and such a step cannot be replayed.")
    if len({each.device for each in group["params"]}) > 1:
        raise InputError(f"The parameters of group {number} are on several devices. Give each device a group.")
    if not all(each.is_floating_point() for each in group["params"] if each.requires_grad):
        raise InputError(f"Group {number} has complex parameters, for which PyTorch has no step that can be replayed.")


def _as_stock(optimizer: Any, checkpoint: dict[str, Any]) -> None:
    """The checkpoint becomes what the stock optimizer would have written."""
    for group, saved in zip(optimizer.param_groups, checkpoint["param_groups"], strict=True):
        if type(group) is ParameterGroup:
            saved.update(group.stock_flags)
            for index in saved["params"] if not (saved.get("fused") or saved.get("capturable")) else ():
                if "step" in (state := checkpoint["state"].get(index, {})):
                    checkpoint["state"][index] = {**state, "step": state["step"].cpu()}
