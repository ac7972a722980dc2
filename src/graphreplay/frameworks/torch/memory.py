"""How the runtime handles tensors: by address beside other libraries' arrays, and in quicker ways on their own."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from graphreplay.driver import kernels
from graphreplay.frameworks.torch import private
from graphreplay.frameworks.torch.arrays import TorchArrays
from graphreplay.frameworks.torch.tensors import collapsed, has_gaps, has_memory, on_storage, span_bytes, storage_span
from graphreplay.graph import adapters
from graphreplay.graph.adapters import Adapter
from graphreplay.graph.arena import Arena
from graphreplay.graph.clone import ALIGNMENT
from graphreplay.graph.layouts import Layout, span_of
from graphreplay.ir.spans import Span
from graphreplay.runtime.memory import Allocator, ArrayMemory, Group, Maker, Transfer

Gather = Callable[[int, int], None]  # destination, stream

# Up to this size, copying a tensor's gaps along with it costs less than a strided copy's launch.
_SMALL_SPAN = 1 << 20
# From this many tensors of a dtype, one launch for all costs less than a copy or a binding for each.
_INPUT_BATCH, _RESULT_BATCH = 4, 6
_FLOATS = {torch.float16, torch.bfloat16, torch.float32, torch.float64}
_INPUT_BATCH_DTYPES = {*_FLOATS, torch.int32, torch.int64, torch.bool}


class TensorMemory(ArrayMemory):
    """Other libraries' arrays are left to the base class. The arena is for those."""

    def __init__(self, device: torch.device, arena: Arena | None = None) -> None:
        super().__init__(-1 if device.index is None else device.index, adapter_for, arena)
        self.torch_device = device
        self._tables: list[torch.Tensor] = []
        self._lent: dict[int, tuple[torch.Tensor, object]] = {}  # by the ids of outputs

    def layout(self, array: Any) -> Layout | None:
        if not isinstance(array, torch.Tensor):
            return super().layout(array)
        if array.device != self.torch_device:
            return None
        address = array.untyped_storage().data_ptr() + _start(array)
        strides = tuple(each * array.itemsize for each in array.stride())
        return Layout(address, tuple(array.shape), strides, array.dtype, self.device)

    def address_getter(self, like: Any) -> Callable[[Any], int]:
        return torch.Tensor.data_ptr if isinstance(like, torch.Tensor) else super().address_getter(like)

    def allocation(self, array: Any) -> Span:
        if not isinstance(array, torch.Tensor):
            return super().allocation(array)
        start, end = storage_span(array.untyped_storage())
        # An empty storage has no address of its own, but can be shared too. No memory lies where its record does.
        return (start, end) if start < end else (private.storage_id(array), private.storage_id(array) + 1)

    def static_inputs(self, group: Group, offsets: dict[int, int], size: int) -> Group:
        if len(_tensors(group)) < len(group):
            return super().static_inputs(group, offsets, size)
        storage = self._bytes(size).untyped_storage()
        made = {
            i: on_storage(storage, x.dtype, offsets[i] // x.itemsize, x.shape, x.stride()) for i, x in group.items()
        }
        return {index: each.requires_grad_(group[index].requires_grad) for index, each in made.items()}

    def _bytes(self, size: int) -> torch.Tensor:
        return torch.empty(size, dtype=torch.uint8, device=self.torch_device)

    def is_in_arena(self, static_input: Any) -> bool:
        return not isinstance(static_input, torch.Tensor)

    def describe(self, array: Any) -> object:
        return self.layout(array), isinstance(array, torch.Tensor) and TorchArrays.describe(array)

    def change_transfers(
        self, copy: int, size: int, itemsize: int
    ) -> tuple[kernels.ChangeTransfer, kernels.ChangeTransfer, object]:
        original = self._bytes(size)
        return *kernels.change_transfers(self.device, copy, original.data_ptr(), size, itemsize), original

    def quick_loads(self, static_inputs: Group, alone: set[int]) -> list[tuple[list[int], Transfer]]:
        def batched(batch: list[int], targets: list[torch.Tensor]) -> Transfer:
            return lambda arrays, stream: private.copy_all(targets, [arrays[index] for index in batch])

        def strided(index: int, target: torch.Tensor) -> Transfer:
            return lambda arrays, stream: target.copy_(collapsed(arrays[index]))

        tensors = _tensors(static_inputs)
        batches = _input_batches({index: each for index, each in tensors.items() if index in alone})
        large = [index for index, each in tensors.items() if has_gaps(each) and span_bytes(each) > _SMALL_SPAN]
        return [(x, batched(x, y)) for x, y in batches] + [([i], strided(i, collapsed(tensors[i]))) for i in large]

    def quick_stores(self, static_inputs: Group) -> list[tuple[list[int], Transfer]]:
        def batched(batch: list[int], sources: list[torch.Tensor]) -> Transfer:
            return lambda arrays, stream: private.copy_all([arrays[index] for index in batch], sources)

        return [(batch, batched(batch, sources)) for batch, sources in _input_batches(_tensors(static_inputs))]

    count_writes = staticmethod(private.increment_versions)  # type: ignore[assignment]

    def alias(self, position: int, output: Any) -> Maker:
        if not isinstance(output, torch.Tensor):
            return super().alias(position, output)
        original = output.detach()

        def make(results: list[Any], arrays: Sequence[Any], stream: int) -> None:
            results[position] = original.detach()

        return make

    def argument_view(self, position: int, output: Any, index: int, static_input: Any) -> Maker:
        if not _on_one_storage([output, static_input]):
            return super().argument_view(position, output, index, static_input)
        distance = _start(output) - _start(static_input)
        detach = static_input.requires_grad and not output.requires_grad
        shape, strides, dtype, itemsize = output.shape, output.stride(), output.dtype, output.itemsize

        def make(results: list[Any], arrays: Sequence[Any], stream: int) -> None:
            base = arrays[index].detach() if detach else arrays[index]
            offset = (base.storage_offset() * base.itemsize + distance) // itemsize
            results[position] = _view_on(base, dtype, offset, shape, strides)

        return make

    def always_hand_out(self, output: torch.Tensor, tensor: torch.Tensor, owner: object) -> None:
        """For an output that only the host program reads: this tensor can stand in for a new one in each replay."""
        self._lent[id(output)] = tensor, owner

    def allocator(self, group: Group, span: Span) -> Allocator:
        if not _on_one_storage(list(group.values())):
            return super().allocator(group, span)
        position, first = next(iter(group.items()))
        start, size = span[0] - first.untyped_storage().data_ptr(), span[1] - span[0]
        views = [(at, x.dtype, (_start(x) - start) // x.itemsize, x.shape, x.stride()) for at, x in group.items()]

        def hand_over(block: torch.Tensor, results: list[Any]) -> None:
            results[position] = block

        def hand_out(block: torch.Tensor, results: list[Any]) -> None:
            for at, *layout in views:
                results[at] = _view_on(block, *layout)

        if len(group) == 1 and (_start(first), span_bytes(first)) == (start, size):
            lent, _ = self._lent.get(id(first), (None, None))
            allocate = _empty(tuple(first.shape), first.stride(), first) if lent is None else lambda: lent
            return Allocator(allocate, torch.Tensor.data_ptr, hand_over, position)
        return Allocator(_empty((-(-size // first.itemsize),), (1,), first), torch.Tensor.data_ptr, hand_out)

    def batches(self, outputs: Group, gradients: set[int]) -> list[tuple[Group, Maker]]:
        kinds: dict[tuple[bool, torch.dtype], Group] = {}
        for position, output in _tensors(outputs).items():
            if _can_be_batched(output) and id(output) not in self._lent:
                kinds.setdefault((position in gradients, output.dtype), {})[position] = output
        return [
            (batch, (self._block_copier(batch) if is_gradients else None) or _batch_copier(batch))
            for (is_gradients, _), batch in kinds.items()
            if len(batch) >= (2 if is_gradients else _RESULT_BATCH)
        ]

    def _block_copier(self, batch: Group) -> Maker | None:
        """One allocation and one launch for results of one dtype. Each is as aligned as a tensor of its own."""
        sources, first = list(batch.values()), next(iter(batch.values()))
        *starts, size = itertools.accumulate((-(-each.nbytes // ALIGNMENT) * ALIGNMENT for each in sources), initial=0)
        copy_all = self.gatherer([(x.data_ptr(), start, x.nbytes) for x, start in zip(sources, starts, strict=True)])
        if copy_all is None:
            return None
        allocate = _empty((size // first.itemsize,), (1,), first)
        shapes, strides = [tuple(each.shape) for each in sources], [each.stride() for each in sources]
        positions, offsets = list(batch), [start // first.itemsize for start in starts]

        def make(results: list[Any], arrays: Sequence[Any], stream: int) -> None:
            block = allocate()
            copy_all(block.data_ptr(), stream)
            parts = map(private.reinterpret, itertools.repeat(block), shapes, strides, offsets)
            for position, part in zip(positions, parts, strict=True):
                results[position] = part

        return make

    def gatherer(self, pieces: list[kernels.Chunk]) -> Gather | None:
        """Sizes are rounded up, which stays inside the allocator's blocks."""
        kernel = kernels.gather_kernel(self.device)
        if kernel is None or any(source % kernels.GATHER_GRAIN for source, _, _ in pieces):
            return None
        rows = kernels.gather_table(
            [(source, at, -(-size // kernels.GATHER_GRAIN) * kernels.GATHER_GRAIN) for source, at, size in pieces]
        )
        self._tables.append(torch.tensor(rows, dtype=torch.int64, device=self.torch_device))
        return kernels.gather_launcher(kernel, self._tables[-1].data_ptr(), len(rows))

    def fix_ups(self, outputs: Sequence[Any]) -> list[Maker]:
        positions = [position for position, each in _tensors(dict(enumerate(outputs))).items() if each.is_conj()]

        def conjugate(results: list[Any], arrays: Sequence[Any], stream: int) -> None:
            for position in positions:
                if not results[position].is_conj():
                    results[position] = results[position].conj()

        return [conjugate] if positions else []

    def back_up(self, arrays: Sequence[Any], stream: int) -> Callable[[], object]:
        return functools.partial(private.copy_all, list(arrays), [each.clone() for each in arrays])

    def bits(self, array: Any, stream: int) -> Any:
        return bytes_of(array).clone()

    def has_bits(self, array: Any, bits: Any, stream: int) -> bool:
        return torch.equal(bytes_of(array), bits)


def bytes_of(tensor: torch.Tensor) -> torch.Tensor:
    dense = collapsed(tensor.detach().conj() if tensor.is_conj() else tensor).contiguous()
    # With a stride of one even for a single element, as a view of another dtype requires.
    return dense.as_strided((dense.numel(),), (1,)).view(torch.uint8)


def _tensors(group: Group) -> dict[int, torch.Tensor]:
    return {index: each for index, each in group.items() if isinstance(each, torch.Tensor)}


def _on_one_storage(arrays: list[Any]) -> bool:
    return all(isinstance(each, torch.Tensor) for each in arrays) and len(set(map(private.storage_id, arrays))) == 1


def _start(tensor: torch.Tensor) -> int:
    return int(tensor.storage_offset()) * tensor.itemsize


def _view_on(base: torch.Tensor, dtype: torch.dtype, offset: int, shape: Any, strides: Any) -> torch.Tensor:
    if base.dtype is dtype:
        return base.as_strided(shape, strides, offset)
    return on_storage(base.untyped_storage(), dtype, offset, shape, strides)


def _empty(shape: tuple[int, ...], strides: tuple[int, ...], like: torch.Tensor) -> Callable[[], torch.Tensor]:
    quick = private.quick_empty_strided(like.device)
    allocate: Callable[[], torch.Tensor] = (
        functools.partial(quick, shape, strides, like.dtype)
        if quick
        else functools.partial(torch.empty_strided, shape, strides, dtype=like.dtype, device=like.device)
    )
    if like.is_inference() == torch.is_inference_mode_enabled():
        return allocate
    return torch.inference_mode(like.is_inference())(lambda: allocate())


def _input_batches(tensors: dict[int, torch.Tensor]) -> list[tuple[list[int], list[torch.Tensor]]]:
    by_dtype: dict[torch.dtype, list[int]] = {}
    for index, tensor in tensors.items():
        if tensor.is_contiguous() and not tensor.requires_grad and tensor.dtype in _INPUT_BATCH_DTYPES:
            by_dtype.setdefault(tensor.dtype, []).append(index)
    return [(batch, [tensors[i] for i in batch]) for batch in by_dtype.values() if len(batch) >= _INPUT_BATCH]


def _can_be_batched(output: torch.Tensor) -> bool:
    is_compact = 0 < output.nbytes == span_bytes(output) and not has_gaps(output) and 0 not in output.stride()
    return is_compact and output.dtype in _FLOATS and output.is_inference() == torch.is_inference_mode_enabled()


def _batch_copier(batch: Group) -> Maker:
    """One launch for many results. Each gets a storage of its own."""
    positions, sources = list(batch), [each.detach() for each in batch.values()]

    def make(results: list[Any], arrays: Sequence[Any], stream: int) -> None:
        for position, result in zip(positions, private.clone_all(sources), strict=True):
            results[position] = result

    return make


class _Bytes:
    def __init__(self, start: int, end: int, owner: object) -> None:
        self.__cuda_array_interface__ = {
            "shape": (end - start,),
            "typestr": "|u1",
            "data": (start, False),
            "version": 2,
        }
        self._owner = owner


class _TensorAdapter(Adapter):
    array_type = torch.Tensor

    def allocate(self, size: int) -> tuple[int, object]:
        block = torch.empty(size, dtype=torch.uint8, device="cuda")
        return block.data_ptr(), block

    def view(self, layout: Layout, owner: object) -> torch.Tensor:
        (start, end), size = span_of(layout), layout.dtype.itemsize
        device, strides = torch.device("cuda", layout.device), [each // size for each in layout.strides]
        if start == end:
            return torch.empty_strided(layout.shape, strides, dtype=layout.dtype, device=device)
        if not isinstance(owner, torch.Tensor):
            owner = torch.as_tensor(_Bytes(start, end, owner), device=device)
        offset = (layout.address - owner.untyped_storage().data_ptr()) // size
        return _view_on(owner, layout.dtype, offset, layout.shape, strides)

    def layout(self, array: Any) -> Layout | None:
        with private.unobserved():
            if not (array.is_cuda and has_memory(array)) or array.is_conj() or array.is_neg():
                return None
            size = array.itemsize
            strides = tuple([each * size for each in array.stride()])
            return Layout(array.data_ptr(), tuple(array.shape), strides, array.dtype, array.get_device())


_TENSORS = _TensorAdapter()


def adapter_for(array: Any) -> Adapter:
    return adapters.adapter_of(array) or _TENSORS
