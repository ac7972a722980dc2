"""Stepping one parameter group of a capturable optimizer, with PyTorch's fused kernel or with our own update."""

import sys
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import optim

from graphreplay.errors import InputError
from graphreplay.frameworks.torch import private
from graphreplay.frameworks.torch.training.groups import ParameterGroup, is_stock_step
from graphreplay.frameworks.torch.training.updates import UPDATES, Batch, Tensors

FUSED = (optim.SGD, optim.Adam)
COUNTS = ("step", "mu_product")  # which stock optimizers keep on the host
_BATCH_ELEMENTS = 1 << 25  # bounds the memory of an update's temporaries


def step_group(reference: Callable[[], Any], group: dict[str, Any], *lists: list[Any]) -> Any:
    """Stands in for the method by which `step` lists a group's tensors, and leaves the lists empty if it updates them.

    So closures, hooks, schedulers and subclasses all go through PyTorch's own `step`.
    """
    optimizer = reference()
    if type(group) is not ParameterGroup:
        return private.list_group(optimizer, group, lists)
    trained, options = [each for each in group["params"] if each.grad is not None], group.options()
    if any(each.grad.is_sparse for each in trained):
        raise InputError("A capturable optimizer cannot take sparse gradients. Give those another optimizer.")
    if isinstance(optimizer, optim.SGD) and options["momentum"] and not options["dampening"]:
        _start_buffers(optimizer, group["params"])
    is_fused = isinstance(optimizer, FUSED) and group.momentum is None and not _is_starting(optimizer, options, trained)
    # A subclass that asks for the lists itself has its own arithmetic.
    if is_fused or not is_stock_step(sys._getframe(1)):
        _match_strides(optimizer, trained if options.get("fused") else [])
        return private.list_group(optimizer, group, lists)
    if trained:
        _update(optimizer, group, trained, [[] for _ in lists])
    return private.list_group(optimizer, options | {"params": []}, lists)


def _is_starting(optimizer: Any, options: dict[str, Any], trained: list[Any]) -> bool:
    """Whether this step creates state from the gradient or the rate, which it must not if GradScaler skips it."""
    has_buffers = isinstance(optimizer, optim.SGD) and options["momentum"]
    is_seeded = has_buffers or isinstance(optimizer, optim.ASGD | optim.Rprop)
    return is_seeded and not all(map(optimizer.state.get, trained))


def _update(optimizer: Any, group: ParameterGroup, trained: list[Any], listed: list[list[Any]]) -> None:
    options, device = group.options(), trained[0].device
    scale, overflow = getattr(optimizer, "grad_scale", None), getattr(optimizer, "found_inf", None)
    if scale is not None:
        Tensors(each.grad for each in trained).mul_(scale.to(device).reshape(()).reciprocal())
    if overflow is not None and _is_starting(optimizer, options, trained) and overflow:
        return
    private.list_group(optimizer, group, listed)
    move_counts(optimizer, trained)
    update = next(UPDATES[cls] for cls in type(optimizer).__mro__ if cls in UPDATES)
    for weights, gradients in _batches(*listed[:2]):
        states = [optimizer.state.get(each, {}) for each in weights]
        batch = Batch(weights, gradients, states, options, *group.rate_and_momentum())
        if overflow is None:
            update(batch)
        else:
            _update_unless(overflow.to(device).reshape(()) != 0, update, batch)


def move_counts(optimizer: Any, parameters: Iterable[torch.Tensor]) -> None:
    for parameter in parameters:
        state = optimizer.state.get(parameter, {})
        for name in COUNTS:
            if name in state and getattr(state[name], "device", None) != parameter.device:
                state[name] = torch.as_tensor(state[name]).to(parameter.device)


def _batches(weights: list[torch.Tensor], gradients: list[torch.Tensor]) -> Iterable[tuple[Tensors, Tensors]]:
    batches: dict[Any, tuple[Tensors, Tensors]] = defaultdict(lambda: (Tensors(), Tensors()))
    elements = 0
    for weight, gradient in zip(weights, gradients, strict=True):
        batch = batches[weight.dtype, elements // _BATCH_ELEMENTS]
        batch[0].append(weight)
        batch[1].append(gradient)
        elements += weight.numel()
    return batches.values()


def _update_unless(is_skipped: torch.Tensor, update: Callable[[Batch], None], batch: Batch) -> None:
    states = [each for state in batch.states for each in state.values() if isinstance(each, torch.Tensor)]
    before = [(each, each.clone()) for each in (*batch.weights, *states)]
    update(batch)
    for tensor, old in before:
        tensor.copy_(torch.where(is_skipped, old, tensor))


def _start_buffers(optimizer: Any, parameters: list[torch.Tensor]) -> None:
    """Without dampening, a buffer of zeros gives the same first step as none, and that step is then like any other."""
    for parameter in parameters:
        is_trained = parameter.requires_grad or parameter.grad is not None
        if is_trained and optimizer.state[parameter].get("momentum_buffer") is None:
            optimizer.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)


def _match_strides(optimizer: Any, parameters: list[Any]) -> None:
    """Fused kernels need this, and do not always say so."""
    for parameter in parameters:
        if _has_other_strides(parameter.grad, parameter):
            parameter.grad = _with_strides_of(parameter.grad, parameter)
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
