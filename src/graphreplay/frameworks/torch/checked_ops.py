"""Ops that read an argument on the host inside C++, taken apart so that a graph breaks there or needs no break."""

import functools
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch

from graphreplay.frameworks.torch.ops import Step

_aten = torch.ops.aten
_INTEGERS = (torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)


def passing(step: Step, mode: AbstractContextManager[Any], device_type: str) -> Callable[[], Any] | None:
    """Makes the check under the `mode`, and returns the rest of the op. None if the op must run as it is, and raise."""
    if step.overload not in _CHECKS or not all(x.device.type == device_type and x.numel() for x in step.tensors):
        return None
    passes, rest = _CHECKS[step.overload]
    with mode:
        return functools.partial(rest, *step.args, **step.kwargs) if passes(*step.args) else None


def _is_deviation(mean: Any, deviation: torch.Tensor) -> bool:
    return deviation.is_floating_point() and bool(deviation.min() >= 0)


def _normal(mean: Any, deviation: torch.Tensor, generator: torch.Generator | None = None) -> torch.Tensor:
    if torch.is_tensor(mean):
        result = mean.new_empty(torch.broadcast_tensors(mean, deviation)[0].shape)
    else:
        result, mean = deviation.new_empty(deviation.shape), deviation.new_full((), mean)
    return result.normal_(generator=generator).mul_(deviation).add_(mean)


def _is_filler(tensor: torch.Tensor, mask: torch.Tensor, value: torch.Tensor) -> bool:
    return not value.dim() and value.dtype is tensor.dtype and mask.dtype is torch.bool


def _masked_fill(tensor: torch.Tensor, mask: torch.Tensor, value: torch.Tensor) -> torch.Tensor:
    return torch.where(mask, value, tensor).contiguous()


def _fits_bins(values: torch.Tensor, weights: torch.Tensor | None = None, minlength: int = 0) -> bool:
    # Weights would be summed in another order.
    if weights is not None or values.dim() != 1 or values.dtype not in _INTEGERS or minlength <= 0:
        return False
    values = values.long()
    return bool(((values >= 0) & (values < minlength)).all())


def _bincount(values: torch.Tensor, weights: None, minlength: int) -> torch.Tensor:
    # A capture may guess wrongly that they fit, and an index out of range would end the CUDA context.
    values = values.long().clamp(0, minlength - 1)
    return values.new_zeros(minlength).scatter_add_(0, values, torch.ones_like(values))


_CHECKS: dict[Any, tuple[Callable[..., bool], Callable[..., Any]]] = {
    _aten._linalg_check_errors.default: (lambda info, name: not info.any(), lambda *args, **kwargs: None),
    _aten.bincount.default: (_fits_bins, _bincount),
    _aten.masked_fill.Tensor: (_is_filler, _masked_fill),
    _aten.normal.Tensor_Tensor: (_is_deviation, _normal),
    _aten.normal.float_Tensor: (_is_deviation, _normal),
}
