"""The strides of dimensions of size 1, which say nothing about where the elements lie.

Those of a slice, as in `row[:, -8:]`, follow the size of the tensor that it was cut from. PyTorch's ops only compare
them with other strides. So calls share a graph if they differ only in how large those are that exceed all others.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from graphreplay.frameworks.torch import private
from graphreplay.frameworks.torch.ops import Step, tensors_in

# These raise unless every stride is a multiple of some number.
_REINTERPRETING = (torch.ops.aten.view.dtype, torch.ops.aten.view_as_complex.default)


def loosened(shape: Sequence[int], strides: tuple[int, ...]) -> tuple[int | str, ...]:
    """With its rank among them in the place of each such stride."""
    if 1 not in shape or 0 in shape:
        return strides
    reach = max([1, *(size * stride for size, stride in zip(shape, strides, strict=True) if size > 1)])
    large = sorted({each for each in strides if each > reach})
    return tuple("large" + "+" * large.index(each) if each > reach else each for each in strides)


class StrideUses:
    """Finds out whether a captured call can tell arguments apart that differ only in such strides."""

    def __init__(self, arguments: Sequence[Any]) -> None:
        tensors = {index: each for index, each in enumerate(arguments) if torch.is_tensor(each)}
        self._strides = {i: x.stride() for i, x in tensors.items() if loosened(x.shape, x.stride()) != x.stride()}
        self._are_used = False

    def note_read(self, tensor: torch.Tensor) -> None:
        self._are_used |= bool(self._strides) and (tensor.is_nested or _has_idle_stride(tensor))

    def before_op(self, step: Step) -> None:
        if step.overload in _REINTERPRETING:
            self.note_read(step.args[0])
        # TorchScript reads strides with no call that could be seen.
        self._are_used = self._are_used or (bool(self._strides) and private.is_in_torchscript())

    def test(self, outputs: Sequence[Any], is_all_seen: bool) -> Callable[[Sequence[Any]], bool] | None:
        """Whether other arguments have the same strides. None if they need not. Not all code is seen to read them."""
        strides = self._strides
        if not (strides and (self._are_used or not is_all_seen or any(map(_may_inherit, tensors_in(outputs))))):
            return None
        return lambda arrays: all(arrays[i].stride() == each for i, each in strides.items() if i < len(arrays))


def _has_idle_stride(tensor: torch.Tensor) -> bool:
    return any(size <= 1 for size in tensor.shape)


def _may_inherit(result: torch.Tensor) -> bool:
    """Views and copies do. In a new row-major tensor, the stride of such a dimension follows from the others."""
    step = 1
    for size, stride in zip(reversed(result.shape), reversed(result.stride()), strict=True):
        if stride != step:
            return _has_idle_stride(result)
        step *= size
    return False
