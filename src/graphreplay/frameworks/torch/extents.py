"""The bytes that a tensor covers."""

import torch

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


def has_gaps(tensor: torch.Tensor) -> bool:
    covered = 1
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if size > 1 and stride > covered:
            return 0 not in tensor.shape
        covered += (size - 1) * stride
    return False


def span_of(tensor: torch.Tensor) -> Span:
    start = tensor.data_ptr()
    return start, start + span_bytes(tensor)


def storage_span(storage: torch.UntypedStorage) -> Span:
    return storage.data_ptr(), storage.data_ptr() + storage.nbytes()
