"""Handing out a graph's results: new tensors, or views of what the plain results are views of."""

from collections.abc import Callable, Container, Sequence
from typing import Any

import torch

from graphreplay.frameworks.torch import private
from graphreplay.frameworks.torch.arrays import on_storage
from graphreplay.frameworks.torch.inputs import Copy, Inputs
from graphreplay.frameworks.torch.spans import span_bytes

# Fills in its part of the results, given the caller's tensors and the stream.
Maker = Callable[[list[Any], Sequence[torch.Tensor], int], None]

_WIDEST_ELEMENT = 16


def plan_outputs(
    outputs: Sequence[torch.Tensor], lasting: Sequence[bool], inputs: Inputs, fresh: Container[int], copy: Copy
) -> list[Maker]:
    by_storage: dict[int, dict[int, torch.Tensor]] = {}
    for position, output in enumerate(outputs):
        by_storage.setdefault(private.storage_id(output), {})[position] = output
    makers = []
    for storage, group in by_storage.items():
        if storage in inputs.members:
            makers += [_input_view(position, output, inputs, storage) for position, output in group.items()]
        elif storage not in fresh or not any(lasting[position] for position in group):
            makers += [_alias(position, output) for position, output in group.items()]
        elif len(group) == 1:
            makers.append(_single_copy(*group.popitem(), copy))
        else:
            makers.append(_shared_copy(group, copy))
    makers += [_conjugate(position) for position, output in enumerate(outputs) if output.is_conj()]
    return makers


def _conjugate(position: int) -> Maker:
    def make(results: list[Any], arrays: Sequence[torch.Tensor], stream: int) -> None:
        if not results[position].is_conj():
            results[position] = results[position].conj()

    return make


def _alias(position: int, output: torch.Tensor) -> Maker:
    original = output.detach()

    def make(results: list[Any], arrays: Sequence[torch.Tensor], stream: int) -> None:
        results[position] = original.detach()

    return make


def _input_view(position: int, output: torch.Tensor, inputs: Inputs, storage: int) -> Maker:
    index = inputs.members[storage][0]
    stand_in = inputs.stand_ins[index]
    distance = output.storage_offset() * output.itemsize - stand_in.storage_offset() * stand_in.itemsize
    shape, strides, dtype, itemsize = output.shape, output.stride(), output.dtype, output.itemsize
    detach = stand_in.requires_grad and not output.requires_grad

    def make(results: list[Any], arrays: Sequence[torch.Tensor], stream: int) -> None:
        base = arrays[index].detach() if detach else arrays[index]
        offset = (base.storage_offset() * base.itemsize + distance) // itemsize
        if base.dtype is dtype:
            results[position] = base.as_strided(shape, strides, offset)
        else:
            results[position] = on_storage(base.untyped_storage(), dtype, offset, shape, strides)

    return make


def _single_copy(position: int, output: torch.Tensor, copy: Copy) -> Maker:
    shape, strides, dtype, device = tuple(output.shape), output.stride(), output.dtype, output.device
    source, size, empty = output.data_ptr(), span_bytes(output), torch.empty_strided

    def make(results: list[Any], arrays: Sequence[torch.Tensor], stream: int) -> None:
        result = results[position] = empty(shape, strides, dtype=dtype, device=device)
        if size:
            copy(result.data_ptr(), source, size, stream)

    return make


def _shared_copy(group: dict[int, torch.Tensor], copy: Copy) -> Maker:
    """Results that share memory go on sharing it."""
    first = next(iter(group.values()))
    starts = {position: int(output.storage_offset()) * output.itemsize for position, output in group.items()}
    start = min(starts.values()) // _WIDEST_ELEMENT * _WIDEST_ELEMENT
    size = max(starts[position] + span_bytes(output) for position, output in group.items()) - start
    size = max(min(size, first.untyped_storage().nbytes() - start), 0)
    source, device, dtype = first.untyped_storage().data_ptr() + start, first.device, first.dtype
    length = -(-size // first.itemsize)
    views = [
        (position, output.dtype, (starts[position] - start) // output.itemsize, output.shape, output.stride())
        for position, output in group.items()
    ]

    def make(results: list[Any], arrays: Sequence[torch.Tensor], stream: int) -> None:
        base = torch.empty(length, dtype=dtype, device=device)
        if size:
            copy(base.data_ptr(), source, size, stream)
        for position, view_dtype, offset, shape, strides in views:
            if view_dtype is dtype:
                results[position] = base.as_strided(shape, strides, offset)
            else:
                results[position] = on_storage(base.untyped_storage(), view_dtype, offset, shape, strides)

    return make
