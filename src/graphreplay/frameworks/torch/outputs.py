"""Handing out a graph's results: new tensors, or views of what the plain results are views of."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from graphreplay.driver.gather import Piece
from graphreplay.frameworks.torch import private
from graphreplay.frameworks.torch.arrays import on_storage
from graphreplay.frameworks.torch.extents import has_gaps, span_bytes
from graphreplay.frameworks.torch.inputs import Copy, Inputs
from graphreplay.graph.binding import ALIGNMENT, Binding

# Fills in its part of the results, given the caller's tensors and the stream.
Maker = Callable[[list[Any], Sequence[torch.Tensor], int], None]

Gather = Callable[[int, int], None]  # destination, stream

_WIDEST_ELEMENT = 16
_SMALL = 1 << 20
_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


def conjugate(position: int) -> Maker:
    def make(results: list[Any], arrays: Sequence[torch.Tensor], stream: int) -> None:
        if not results[position].is_conj():
            results[position] = results[position].conj()

    return make


def alias(position: int, output: torch.Tensor) -> Maker:
    original = output.detach()

    def make(results: list[Any], arrays: Sequence[torch.Tensor], stream: int) -> None:
        results[position] = original.detach()

    return make


def input_view(position: int, output: torch.Tensor, inputs: Inputs, storage: int) -> Maker:
    index = inputs.members[storage][0]
    static_input = inputs.static_inputs[index]
    distance = output.storage_offset() * output.itemsize - static_input.storage_offset() * static_input.itemsize
    shape, strides, dtype, itemsize = output.shape, output.stride(), output.dtype, output.itemsize
    detach = static_input.requires_grad and not output.requires_grad

    def make(results: list[Any], arrays: Sequence[torch.Tensor], stream: int) -> None:
        base = arrays[index].detach() if detach else arrays[index]
        offset = (base.storage_offset() * base.itemsize + distance) // itemsize
        if base.dtype is dtype:
            results[position] = base.as_strided(shape, strides, offset)
        else:
            results[position] = on_storage(base.untyped_storage(), dtype, offset, shape, strides)

    return make


def _allocator(shape: tuple[int, ...], strides: tuple[int, ...], like: torch.Tensor) -> Callable[[], torch.Tensor]:
    quick = private.quick_empty_strided(like.device)
    allocate: Callable[[], torch.Tensor] = (
        functools.partial(quick, shape, strides, like.dtype)
        if quick
        else functools.partial(torch.empty_strided, shape, strides, dtype=like.dtype, device=like.device)
    )
    if like.is_inference() == torch.is_inference_mode_enabled():
        return allocate
    return torch.inference_mode(like.is_inference())(lambda: allocate())


class _Block:
    """New memory for results that share a storage, from `start` bytes into it, and those results on it."""

    def __init__(self, group: dict[int, torch.Tensor], start: int, size: int) -> None:
        first = next(iter(group.values()))
        self._views = [
            (position, each.dtype, (_start(each) - start) // each.itemsize, each.shape, each.stride())
            for position, each in group.items()
        ]
        # The usual case, in which the block is the result.
        self.position = (
            next(iter(group)) if len(group) == 1 and (_start(first), span_bytes(first)) == (start, size) else None
        )
        shape, strides = (
            ((-(-size // first.itemsize),), (1,)) if self.position is None else (tuple(first.shape), first.stride())
        )
        self.allocate = _allocator(shape, strides, first)

    def hand_out(self, block: torch.Tensor, results: list[Any]) -> None:
        if self.position is not None:
            results[self.position] = block
            return
        for position, dtype, offset, shape, strides in self._views:
            if dtype is block.dtype:
                results[position] = block.as_strided(shape, strides, offset)
            else:
                results[position] = on_storage(block.untyped_storage(), dtype, offset, shape, strides)


def _start(tensor: torch.Tensor) -> int:
    return int(tensor.storage_offset()) * tensor.itemsize


def _extent(group: dict[int, torch.Tensor]) -> tuple[int, int]:
    """The start and size of the part of their storage that these results cover."""
    tensors = list(group.values())
    if len(tensors) == 1:
        return _start(tensors[0]), span_bytes(tensors[0])
    start = min(map(_start, tensors)) // _WIDEST_ELEMENT * _WIDEST_ELEMENT
    end = min(max(_start(each) + span_bytes(each) for each in tensors), tensors[0].untyped_storage().nbytes())
    return start, max(end - start, 0)


def copier(group: dict[int, torch.Tensor], copy: Copy) -> Maker:
    start, size = _extent(group)
    block, source = _Block(group, start, size), next(iter(group.values())).untyped_storage().data_ptr() + start

    def make(results: list[Any], arrays: Sequence[torch.Tensor], stream: int) -> None:
        memory = block.allocate()
        if size:
            copy(memory.data_ptr(), source, size, stream)
        block.hand_out(memory, results)

    return make


def batch_copier(group: dict[int, torch.Tensor]) -> Maker:
    """One launch for many results. Each gets a storage of its own."""
    positions, sources = list(group), [each.detach() for each in group.values()]

    def make(results: list[Any], arrays: Sequence[torch.Tensor], stream: int) -> None:
        for position, result in zip(positions, private.clone_all(sources), strict=True):
            results[position] = result

    return make


def block_copier(group: dict[int, torch.Tensor], gatherer: Callable[[list[Piece]], Gather | None]) -> Maker | None:
    """One allocation and one launch for results of one dtype. Each is as aligned as a tensor of its own."""
    sources, first = list(group.values()), next(iter(group.values()))
    *starts, size = itertools.accumulate((-(-each.nbytes // ALIGNMENT) * ALIGNMENT for each in sources), initial=0)
    gather = gatherer([(each.data_ptr(), start, each.nbytes) for each, start in zip(sources, starts, strict=True)])
    if gather is None:
        return None
    allocate = _allocator((size // first.itemsize,), (1,), first)
    shapes, strides = [tuple(each.shape) for each in sources], [each.stride() for each in sources]
    positions, offsets = list(group), [start // first.itemsize for start in starts]

    def make(results: list[Any], arrays: Sequence[torch.Tensor], stream: int) -> None:
        block = allocate()
        gather(block.data_ptr(), stream)
        parts = map(private.reinterpret, itertools.repeat(block), shapes, strides, offsets)
        for position, part in zip(positions, parts, strict=True):
            results[position] = part

    return make


def can_be_batched(output: torch.Tensor) -> bool:
    is_compact = 0 < output.nbytes == span_bytes(output) and not has_gaps(output) and 0 not in output.stride()
    return is_compact and output.dtype in _FLOATS and output.is_inference() == torch.is_inference_mode_enabled()


def is_worth_binding(group: dict[int, torch.Tensor]) -> bool:
    """A bound result gets all of its storage, which a small view of a large one should not keep alive."""
    size, whole = _extent(group)[1], next(iter(group.values())).untyped_storage().nbytes()
    return size > 0 and whole <= max(2 * size, _SMALL)


class BoundOutput:
    """Results that the graph writes straight into new memory."""

    def __init__(self, group: dict[int, torch.Tensor], binding: Binding) -> None:
        size = next(iter(group.values())).untyped_storage().nbytes()
        block = _Block(group, 0, size)
        self.binding, self.size, self.allocate = binding, size, block.allocate
        self.position, self.hand_out = block.position, block.hand_out
