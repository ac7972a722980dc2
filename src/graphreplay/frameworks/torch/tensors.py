"""Helpers for tensors: whether one is dense, which bytes it covers, and making one on a storage."""

from typing import Any

import torch

from graphreplay.frameworks.torch import private
from graphreplay.ir.program import View
from graphreplay.ir.spans import Span


def is_dense(tensor: torch.Tensor) -> bool:
    """Whether a storage, an offset, a shape and strides say all about where its values are."""
    plain = type(tensor).__torch_dispatch__ is torch.Tensor.__torch_dispatch__
    return plain and tensor.layout is torch.strided and not (tensor.is_nested or tensor.is_quantized)


def has_memory(tensor: torch.Tensor) -> bool:
    """A lazy module's parameter has none yet, and raises on most questions."""
    return is_dense(tensor) and not torch.nn.parameter.is_lazy(tensor)


def has_attributes(tensor: torch.Tensor) -> bool:
    """Other than the hints about dynamic shapes that torch.compile leaves on tensors."""
    return not all(name.startswith(private.COMPILER_HINTS) for name in vars(tensor))


def on_storage(storage: Any, dtype: torch.dtype, offset: int, shape: Any, strides: Any) -> torch.Tensor:
    return torch.empty(0, dtype=dtype, device=storage.device).set_(storage, offset, shape, strides)


def span_bytes(tensor: torch.Tensor) -> int:
    """From its first element to its last, gaps included."""
    if 0 in tensor.shape:
        return 0
    reach = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return (reach + 1) * tensor.itemsize


def collapsed(tensor: torch.Tensor) -> torch.Tensor:
    """A view without the repeats of an expanded tensor, which cannot be written to."""
    shape = [size if stride else min(size, 1) for size, stride in zip(tensor.shape, tensor.stride(), strict=True)]
    return tensor.detach().as_strided(shape, tensor.stride())


def has_gaps(array: torch.Tensor | View) -> bool:
    covered, strides = 1, array.strides if isinstance(array, View) else array.stride()
    for stride, size in sorted(zip(strides, array.shape, strict=True)):
        if size > 1 and stride > covered:
            return 0 not in array.shape
        covered += (size - 1) * stride
    return False


def storage_span(storage: torch.UntypedStorage) -> Span:
    return storage.data_ptr(), storage.data_ptr() + storage.nbytes()


def layout_of(tensor: torch.Tensor) -> tuple[Any, int, tuple[int, ...], tuple[int, ...], bool, bool]:
    """All that a `View` says of it but its buffer."""
    offset = int(tensor.storage_offset())
    return tensor.dtype, offset, tuple(tensor.shape), tensor.stride(), tensor.is_conj(), tensor.is_neg()
