"""The bytes that a tensor covers."""

import torch

from graphreplay.ir.program import View
from graphreplay.ir.spans import Span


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
