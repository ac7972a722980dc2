"""Stepping one parameter group of a capturable optimizer, with PyTorch's fused kernel or with our own update."""

import itertools
import sys
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import optim

from graphreplay.errors import InputError
from graphreplay.frameworks.torch import private_training
from graphreplay.frameworks.torch.training.groups import ParameterGroup, is_stock_step, momentum_key_of
from graphreplay.frameworks.torch.training.updates import UPDATES, Batch, Tensors

FUSED = (optim.SGD, optim.Adam)
COUNTS = ("step", "mu_product")  # which stock optimizers keep on the host
_BATCH_ELEMENTS = 1 << 25  # bounds the memory of an update's temporaries
_UNSUITED = object()


def step_group(reference: Callable[[], Any], group: dict[str, Any], *lists: list[Any]) -> Any:
    """Stands in for the method by which `step` lists a group's tensors, and leaves the lists empty if it updates them.

    So closures, hooks, schedulers and subclasses all go through PyTorch's own `step`.
    """
    optimizer = reference()
    if type(group) is not ParameterGroup:
        return private_training.list_group(optimizer, group, lists)
    if any((gradient := each.grad) is not None and gradient.is_sparse for each in group["params"]):
        raise InputError("A capturable optimizer cannot take sparse gradients. Give those another optimizer.")
    options, is_stock = group.options(), is_stock_step(sys._getframe(1))
    is_fused = isinstance(optimizer, FUSED) and options.get("fused") and group.momentum is None
    # Most steps end here, so all that is rare comes after.
    if is_fused and is_stock and (result := _list_for_fused_kernel(optimizer, group, lists)) is not _UNSUITED:
        return result
    if isinstance(optimizer, optim.SGD) and options["momentum"] and not options["dampening"]:
        _start_buffers(optimizer, group["params"])
    trained = [each for each in group["params"] if each.grad is not None]
    if options.get("fused") and (is_fused or not is_stock):
        _match_strides(optimizer, trained)
    # A subclass that asks for the lists itself has its own arithmetic.
    if not is_stock:
        result = private_training.list_group(optimizer, group, lists)
        if options.get("fused"):
            lists[1][:] = map(_with_strides_of, lists[1], lists[0])
        return result
    if is_fused and (result := _list_for_fused_kernel(optimizer, group, lists)) is not _UNSUITED:
        return result
    if trained:
        _update(optimizer, group, options, trained, [[] for _ in lists])
    return private_training.list_group(optimizer, options | {"params": []}, lists)


def _list_for_fused_kernel(optimizer: Any, group: ParameterGroup, lists: Sequence[list[Any]]) -> Any:
    """Leaves the lists empty, and returns `_UNSUITED`, if the kernel cannot take their tensors."""
    result = private_training.list_group(optimizer, group, lists)
    if _suit_fused_kernel(*lists):
        return result
    for each in lists:
        each.clear()
    return _UNSUITED


def _suit_fused_kernel(weights: list[torch.Tensor], *others: list[Any]) -> bool:
    """It walks the memory of all these tensors in step, and does not always check that it can."""
    # SGD lists None for a buffer that it has yet to make.
    if type(None) in map(type, others[-1]):
        return False
    if all(map(torch.Tensor.is_contiguous, itertools.chain(weights, *others))):
        return True
    pairs = (pair for each in others for pair in zip(each, weights, strict=False))
    return not (any(map(_has_gaps_or_overlaps, weights)) or any(itertools.starmap(_has_other_strides, pairs)))


def _is_starting(optimizer: Any, options: dict[str, Any], trained: list[Any]) -> bool:
    """Whether this step creates state from the gradient or the rate, which it must not if GradScaler skips it."""
    has_buffers = isinstance(optimizer, optim.SGD) and options["momentum"]
    is_seeded = has_buffers or isinstance(optimizer, optim.ASGD | optim.Rprop)
    return is_seeded and not all(map(optimizer.state.get, trained))


def _update(
    optimizer: Any, group: ParameterGroup, options: dict[str, Any], trained: list[Any], listed: list[list[Any]]
) -> None:
    device = trained[0].device
    scale, overflow = getattr(optimizer, "grad_scale", None), getattr(optimizer, "found_inf", None)
    if scale is not None:
        Tensors(each.grad for each in trained).mul_(scale.to(device).reshape(()).reciprocal())
    if overflow is not None and _is_starting(optimizer, options, trained) and overflow:
        return
    private_training.list_group(optimizer, group, listed)
    update = next(UPDATES[cls] for cls in type(optimizer).__mro__ if cls in UPDATES)
    for weights, gradients in _batches(*listed[:2]):
        states = [optimizer.state.get(each, {}) for each in weights]
        move_counts(states, device)
        batch = Batch(weights, gradients, states, options, *group.rate_and_momentum(momentum_key_of(optimizer)))
        if overflow is None:
            update(batch)
        else:
            _update_unless(overflow.to(device).reshape(()) != 0, update, batch)


def move_counts(states: Iterable[dict[str, Any]], device: torch.device) -> None:
    for state, name in itertools.product(states, COUNTS):
        if name in state and getattr(state[name], "device", None) != device:
            state[name] = torch.as_tensor(state[name]).to(device)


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
    """Only the state is replaced. A gradient may be a view of the user's buffer."""
    for parameter in parameters:
        state = optimizer.state.get(parameter, {})
        for name, value in state.items():
            if isinstance(value, torch.Tensor) and (matched := _with_strides_of(value, parameter)) is not value:
                state[name] = matched


def _has_gaps_or_overlaps(tensor: torch.Tensor) -> bool:
    reach = 1
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if size > 1 and stride != reach:
            return True
        reach *= size
    return False


def _has_other_strides(tensor: torch.Tensor, parameter: torch.Tensor) -> bool:
    if tensor.stride() == parameter.stride() or tensor.shape != parameter.shape:
        return False
    steps = zip(tensor.shape, tensor.stride(), parameter.stride(), strict=True)
    return any(size > 1 and first != second for size, first, second in steps)


def _with_strides_of(tensor: torch.Tensor, parameter: torch.Tensor) -> torch.Tensor:
    if not _has_other_strides(tensor, parameter) or _has_gaps_or_overlaps(parameter):
        return tensor
    return torch.empty_like(parameter, dtype=tensor.dtype).copy_(tensor.detach())
