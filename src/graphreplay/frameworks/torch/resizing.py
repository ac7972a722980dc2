"""Padding, narrowing and copying tensors, and putting numbers on the device."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch

from graphreplay.errors import InputError


def resized(array: torch.Tensor, sizes: Mapping[int, int], fill: Any) -> torch.Tensor:
    """A dense copy, longer or shorter along these axes. Its version counts writes even in inference mode."""
    if torch.is_inference_mode_enabled():
        with torch.inference_mode(False), torch.no_grad():
            return resized(array, sizes, fill)
    widths: list[int] = []
    for axis, size in enumerate(array.shape):
        widths[:0] = 0, sizes.get(axis, size) - size
    padded = _dense_like(array, torch.constant_pad_nd(array, widths, fill))
    if 1 not in padded.shape:
        return padded
    # The strides of such dimensions are arbitrary, but part of a signature.
    return padded.view(-1).view(padded.shape) if padded.is_contiguous() else padded


def _format_of(array: torch.Tensor) -> torch.memory_format:
    for layout, rank in ((torch.channels_last, 4), (torch.channels_last_3d, 5)):
        if array.dim() == rank and array.is_contiguous(memory_format=layout) and not array.is_contiguous():
            return layout
    return torch.contiguous_format


def _order_of(array: torch.Tensor) -> list[int]:
    """Its axes as they lie in memory, the outermost first."""
    return sorted(range(array.dim()), key=array.stride, reverse=True)


def _dense_like(model: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
    """With the model's order of axes, which decides whether `view` works on it and on what is computed from it."""
    layout = _format_of(model)
    if model.is_contiguous(memory_format=layout) or 0 in model.stride():
        return values.contiguous(memory_format=layout)
    order = _order_of(model)
    if values.permute(order).is_contiguous():
        return values
    return torch.empty_permuted(values.shape, order, dtype=values.dtype, device=values.device).copy_(values)


def narrowed(array: torch.Tensor, sizes: Mapping[int, int]) -> torch.Tensor:
    """Without gaps where the padding was, since the result of the unpadded call has none."""
    part = array
    for axis, size in sizes.items():
        if size != part.shape[axis]:
            part = part.narrow(axis, 0, size)
    if array.is_contiguous(memory_format=(layout := _format_of(array))):
        return part.contiguous(memory_format=layout)
    inner = [axis for axis in _order_of(array) if array.shape[axis] > 1][1:]
    # A copy of an expanded tensor could be many times its size.
    has_gaps = any(part.shape[axis] != array.shape[axis] for axis in inner) and 0 not in array.stride()
    return _dense_like(array, part) if has_gaps else part


def dense_copy(array: torch.Tensor) -> torch.Tensor:
    return array.clone(memory_format=torch.contiguous_format) if array.layout is torch.strided else array.clone()


def as_tensors(numbers: dict[str, Any], others: Iterable[Any], backend: str) -> dict[str, Any]:
    """They go beside the call's tensors. Floats keep double precision only beside a tensor that has it."""
    tensors = _tensors_among(others, depth=3)
    on_gpu = backend == "cuda" or (backend != "rehearsal" and torch.cuda.is_initialized())
    usual = torch.device("cuda" if on_gpu and not tensors and torch.cuda.is_available() else "cpu")
    device = next((each.device for each in tensors if not each.is_cpu), usual)
    is_double = any(each.dtype in (torch.float64, torch.complex128) for each in tensors)
    made = {}
    for name, number in numbers.items():
        value = number.item() if hasattr(number, "item") else number
        dtype = {float: torch.float64, complex: torch.complex128}.get(type(value)) if is_double else None
        try:
            made[name] = torch.full((), value, dtype=dtype, device=device)
        except (RuntimeError, TypeError, OverflowError, ValueError) as error:
            raise InputError(f"dynamic names {name}, but a tensor cannot hold {number!r}.") from error
    return made


def _tensors_among(values: Iterable[Any], depth: int) -> list[torch.Tensor]:
    found = []
    for value in values:
        if isinstance(value, torch.Tensor):
            found.append(value)
        elif depth and isinstance(value, list | tuple | Mapping):
            found += _tensors_among(value.values() if isinstance(value, Mapping) else value, depth - 1)
    return found
