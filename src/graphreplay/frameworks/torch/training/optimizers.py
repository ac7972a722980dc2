"""Converting an optimizer so that its step can be replayed, and keeping it so through checkpoints and pickles."""

import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch

from graphreplay.errors import InputError
from graphreplay.frameworks.torch import private_training
from graphreplay.frameworks.torch.ambient import is_recording
from graphreplay.frameworks.torch.training.groups import STEPPING_MODULES, ParameterGroup, device_of, momentum_key_of
from graphreplay.frameworks.torch.training.stepping import COUNTS, FUSED, move_counts, step_group
from graphreplay.frameworks.torch.training.updates import UPDATES
from graphreplay.runtime.hints import NeedsWarmup

_FLAGS = ("fused", "foreach", "capturable")
_OUTSIDE = "Call its step() outside the graphed function"
_UNCOVERED = {
    torch.optim.LBFGS: f"LBFGS branches on values that it reads on the host. {_OUTSIDE}, and graph the closure.",
    torch.optim.SparseAdam: "SparseAdam needs sparse gradients, which no graph can hold. Use dense ones and Adam.",
}


def capturable(optimizer: Any) -> None:
    if UPDATES.keys().isdisjoint(type(optimizer).__mro__):
        advice = [text for cls, text in _UNCOVERED.items() if isinstance(optimizer, cls)]
        general = f"capturable takes an optimizer from torch.optim, not a {type(optimizer).__name__}."
        if isinstance(optimizer, torch.optim.Optimizer):
            general += f" {_OUTSIDE}, or pass capturable the optimizer that it wraps."
        raise InputError(advice[0] if advice else general)
    for number, group in enumerate(optimizer.param_groups):
        _check_rate(group, number)
    _convert(optimizer)
    _attach(optimizer)


def _attach(optimizer: Any) -> None:
    # Weak, so that dropping the optimizer frees its state at once.
    reference = weakref.ref(optimizer)
    # A subclass's own step may count on GradScaler to unscale the gradients, and to skip it.
    unscales = type(optimizer).step.__module__ in STEPPING_MODULES
    private_training.declare_capturable(optimizer, functools.partial(step_group, reference), unscales)
    optimizer.add_param_group = functools.partial(_add_group, reference)
    optimizer.__reduce_ex__ = functools.partial(_reduce, reference)
    if not private_training.has_step_hook(optimizer, _before_step):
        optimizer.register_step_pre_hook(_before_step)
        optimizer.register_step_post_hook(_after_step)
        optimizer.register_load_state_dict_post_hook(_convert)
        optimizer.register_state_dict_post_hook(_as_stock)


def _add_group(reference: Callable[[], Any], *args: Any, **kwargs: Any) -> Any:
    """A group that the step converted would pass for data that each call replaces."""
    optimizer = reference()
    result = type(optimizer).add_param_group(optimizer, *args, **kwargs)
    _keep_converted(optimizer)
    return result


def _reduce(reference: Callable[[], Any], protocol: int) -> tuple[Any, ...]:
    """PyTorch leaves an optimizer's hooks and attributes out of its pickles and copies."""
    optimizer = reference()
    state = optimizer.__getstate__()
    if type(state) is dict:
        # A subclass may hand out all its attributes.
        ours = step_group, _add_group, _reduce
        state = {name: each for name, each in state.items() if getattr(each, "func", None) not in ours}
    return blank, (type(optimizer),), state


def blank(cls: Any) -> Any:
    """A capturable optimizer that awaits its state. Pickles name this function."""
    optimizer = cls.__new__(cls)
    torch.optim.Optimizer.__setstate__(optimizer, {"defaults": {}})
    _attach(optimizer)
    return optimizer


def _before_step(optimizer: Any, args: Any, kwargs: Any) -> None:
    _keep_converted(optimizer)
    for group in optimizer.param_groups:
        group.catch_up()
        group.in_step.is_set = True


def _after_step(optimizer: Any, args: Any, kwargs: Any) -> None:
    for group in optimizer.param_groups:
        if type(group) is ParameterGroup:
            group.in_step.is_set = False


def _keep_converted(optimizer: Any) -> None:
    if not all(map(_is_converted, optimizer.param_groups)):
        if is_recording():
            raise NeedsWarmup  # The tensors that a capture makes have no values.
        _convert(optimizer)


def _is_converted(group: dict[str, Any]) -> bool:
    return type(group) is ParameterGroup and group.is_adopted and group.is_beside_parameters()


def _convert(optimizer: Any) -> None:
    groups = optimizer.param_groups
    new = {n: group for n, group in enumerate(groups) if not _is_converted(group)}
    for number, group in new.items():
        _check(group, number)
    for number, group in new.items():
        if type(group) is not ParameterGroup:
            group = groups[number] = ParameterGroup(group, {name: group[name] for name in _FLAGS if name in group})
        # Where our update leaves PyTorch's step no tensors, these are the variants of it that then check nothing.
        group.update({"fused": True, "foreach": None} if "fused" in optimizer.defaults else {"foreach": True})
        group["capturable"] = True
        # Schedulers that cycle the momentum leave its bounds in the group.
        group.adopt(momentum_key_of(optimizer), is_fused=isinstance(optimizer, FUSED) and "max_momentum" not in group)
        states: list[dict[str, Any]] = list(filter(None, map(optimizer.state.get, group["params"])))
        for state in states:
            if "step" in state:
                state["step"] = torch.as_tensor(state["step"], dtype=torch.float32)
        move_counts(states, device_of(group))


def _check_rate(group: dict[str, Any], number: int) -> None:
    rate = group["lr"]
    if isinstance(rate, torch.Tensor) and (rate.device, rate.dtype) != (device_of(group), torch.float32):
        raise InputError(f"The lr of group {number} must be a float, or a float32 tensor beside the parameters.")


def _check(group: dict[str, Any], number: int) -> None:
    if type(group) is ParameterGroup:
        _check_rate(group, number)
    if group.get("differentiable"):
        raise InputError(f"Group {number} is differentiable, and such a step cannot be replayed. {_OUTSIDE}.")
    if len({each.device for each in group["params"]}) > 1:
        raise InputError(f"The parameters of group {number} are on several devices. Give each device a group.")
    if not all(each.is_floating_point() for each in group["params"] if each.requires_grad):
        raise InputError(f"Group {number} has complex parameters. Store them as real ones, with torch.view_as_real.")


def _as_stock(optimizer: Any, checkpoint: dict[str, Any]) -> None:
    """The checkpoint becomes what the stock optimizer would have written."""
    for group, saved in zip(optimizer.param_groups, checkpoint["param_groups"], strict=True):
        if type(group) is ParameterGroup:
            for name in set(_FLAGS) - set(group.stock_flags):
                saved.pop(name, None)
            saved.update(group.stock_flags)
            if not (saved.get("fused") or saved.get("capturable") or isinstance(optimizer, torch.optim.ASGD)):
                for index in filter(checkpoint["state"].__contains__, saved["params"]):
                    state = checkpoint["state"][index]
                    checkpoint["state"][index] = state | {name: state[name].cpu() for name in COUNTS if name in state}
