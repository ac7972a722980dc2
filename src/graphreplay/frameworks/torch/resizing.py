"""Padding and cutting tensors, and putting numbers on the device."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch


def resized(array: torch.Tensor, sizes: Mapping[int, int], fill: Any) -> torch.Tensor:
    """A contiguous copy, longer or shorter along these axes. Its version counts writes even in inference mode."""
    if torch.is_inference_mode_enabled():
        with torch.inference_mode(False), torch.no_grad():
            return resized(array, sizes, fill)
    widths = [
        each
        for axis in reversed(range(array.dim()))
        for each in (0, sizes.get(axis, array.shape[axis]) - array.shape[axis])
    ]
    return torch.constant_pad_nd(array, widths, fill).contiguous()


def cut(array: torch.Tensor, sizes: Mapping[int, int]) -> torch.Tensor:
    """Contiguous if the tensor is, as the result of the unpadded call would be."""
    part = array
    for axis, size in sizes.items():
        if size != part.shape[axis]:
            part = part.narrow(axis, 0, size)
    return part.contiguous() if array.is_contiguous() else part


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
        made[name] = torch.full((), value, dtype=dtype, device=device)
    return made


def _tensors_among(values: Iterable[Any], depth: int) -> list[torch.Tensor]:
    found = []
    for value in values:
        if isinstance(value, torch.Tensor):
            found.append(value)
        elif depth and isinstance(value, list | tuple | Mapping):
            found += _tensors_among(value.values() if isinstance(value, Mapping) else value, depth - 1)
    return found
