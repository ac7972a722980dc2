"""The buffers that stand in for a call's tensors, and the copies into and out of them."""

import ctypes
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from graphreplay.driver import changes
from graphreplay.frameworks.torch import private
from graphreplay.frameworks.torch.arrays import TorchArrays, on_storage
from graphreplay.frameworks.torch.extents import collapsed, has_gaps, span_bytes, span_of
from graphreplay.ir.spans import Region, Span, overlap_groups, overlaps

Copy = Callable[[int, int, int, int], Any]  # destination, source, bytes, stream
Transfer = Callable[[Sequence[torch.Tensor], int], None]  # the caller's tensors, stream

_WIDEST_ELEMENT = 16
# Up to this size, copying a tensor's gaps along with it costs less than a strided copy's launch.
_SMALL_SPAN = 1 << 20
# From this many tensors of a dtype, one launch for all costs less than a copy for each.
_BATCH = 4
_BATCH_DTYPES = {torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.int32, torch.int64, torch.bool}


class Inputs:
    """Stand-ins have the strides of the originals, and overlap each other as those do."""

    def __init__(self, arrays: Sequence[torch.Tensor], in_place: set[int], device: torch.device) -> None:
        self.static_inputs = list(arrays)
        self._pinned = {index: arrays[index].data_ptr() for index in in_place}
        copied = [index for index, array in enumerate(arrays) if index not in in_place and array.device == device]
        self.sizes = {index: size for index in copied if (size := span_bytes(arrays[index]))}
        spans = self._spans(arrays)
        self._overlaps = overlaps(spans)
        self.members: dict[int, list[int]] = {}  # by storage
        for group in overlap_groups(spans):
            start = spans[group[0]][0] - (spans[group[0]][0] % _WIDEST_ELEMENT if len(group) > 1 else 0)
            size = max(spans[index][1] for index in group) - start
            self._allocate({index: spans[index][0] - start for index in group}, size, device)
        for index in copied:
            if index not in spans:
                self._allocate({index: 0}, 0, device)
        self._descriptions = {index: self._describe(index) for index in copied}
        self.written: set[int] = set()
        # For those that may be written only in part: a copy of what was loaded, and the functions that load and store.
        self._originals: dict[int, tuple[torch.Tensor, changes.Transfer, changes.Transfer]] = {}
        self.reached = self._written_outside = Region(())
        self.unused: set[int] = set()
        self.must_be_leaves: set[int] = set()  # with no hooks either
        self.checks_inputs = False

    def _allocate(self, offsets: dict[int, int], size: int, device: torch.device) -> None:
        storage = torch.empty(size, dtype=torch.uint8, device=device).untyped_storage()
        self.members[private.raw_storage_id(storage)] = list(offsets)
        for index, offset in offsets.items():
            array = self.static_inputs[index]
            static_input = on_storage(storage, array.dtype, offset // array.itemsize, array.shape, array.stride())
            self.static_inputs[index] = static_input.requires_grad_(array.requires_grad)

    def _spans(self, arrays: Sequence[torch.Tensor]) -> dict[int, Span]:
        return {index: ((start := arrays[index].data_ptr()), start + size) for index, size in self.sizes.items()}

    def _describe(self, index: int) -> tuple[Any, ...]:
        return TorchArrays.describe(self.static_inputs[index]), self.static_inputs[index].data_ptr()

    def were_altered(self) -> bool:
        """Whether a stand-in's shape, storage or attributes changed, as the caller's tensor would have."""
        return any(self._describe(index) != before for index, before in self._descriptions.items())

    def keep_only(self, storages: set[int]) -> None:
        """The graph never touches the other stand-ins. Such are the old gradients that a step only drops."""
        for storage, (index, *others) in list(self.members.items()):
            if storage not in storages and not others:
                del self.members[storage]
                self.unused.add(index)
                self.sizes.pop(index, None)
                self.static_inputs[index] = torch.empty(0, device=self.static_inputs[index].device)

    def covered_by(self, view: torch.Tensor) -> list[int]:
        """The stand-ins whose memory is exactly this view's, with no gaps."""
        alike = (
            index
            for index in self.members[private.storage_id(view)]
            if span_of(self.static_inputs[index]) == span_of(view)
        )
        return [] if has_gaps(view) else [index for index in alike if not has_gaps(self.static_inputs[index])]

    @property
    def bytes_held(self) -> int:
        return sum(self.sizes.values()) + sum(self.sizes[index] for index in self._originals)

    def plan(self, written_storages: set[int], overwritten: set[int], reached: Region, written_outside: Region) -> None:
        self.written = {index for storage in written_storages for index in self.members.get(storage, ())}
        for index in (self.written - overwritten) & self.sizes.keys():
            static_input, size = self.static_inputs[index], self.sizes[index]
            original = torch.empty(size, dtype=torch.uint8, device=static_input.device)
            places = static_input.data_ptr(), original.data_ptr(), size, static_input.itemsize
            on_device = static_input.is_cuda and changes.transfers(static_input.get_device(), *places)
            self._originals[index] = original, *(on_device or _host_transfers(*places))
        self.reached, self._written_outside = reached, written_outside
        self.checks_inputs = bool(self._pinned or self._overlaps or self.written or (written_outside and self.sizes))
        self.checks_inputs |= bool(self.must_be_leaves)

    def accepts(self, arrays: Sequence[torch.Tensor]) -> bool:
        """Copies behave like the originals unless a write should have shown through another name."""
        for index, address in self._pinned.items():
            if arrays[index].data_ptr() != address:
                return False
        for index in self.must_be_leaves:
            if arrays[index].grad_fn is not None or private.gradient_hooks(arrays[index]):
                return False
        return self._keeps_writes_apart(self._spans(arrays))

    def accepts_unpadded(self, arrays: Sequence[torch.Tensor]) -> bool:
        return not self.checks_inputs or self._keeps_writes_apart(
            {index: span_of(arrays[index]) for index in self.sizes}
        )

    def _keeps_writes_apart(self, spans: dict[int, Span]) -> bool:
        if len(spans) > 1 and (self.written or self._overlaps) and overlaps(spans) != self._overlaps:
            return False
        for index, span in spans.items():
            if (self.reached if index in self.written else self._written_outside).touches(*span):
                return False
        return True

    def loader(self, indices: Sequence[int], copy: Copy) -> Transfer | None:
        compared = [(index, self._originals[index][1]) for index in indices if index in self._originals]
        others = [index for index in indices if index not in self._originals]
        strided = [index for index in others if has_gaps(self.static_inputs[index]) and self.sizes[index] > _SMALL_SPAN]
        batches = self._batches(others)
        whole = self._whole(set(others).difference(strided, *(batch for batch, _ in batches)))
        views = [(index, collapsed(self.static_inputs[index])) for index in strided]

        def load(arrays: Sequence[torch.Tensor], stream: int) -> None:
            for index, address, size in whole:
                copy(address, arrays[index].data_ptr(), size, stream)
            for batch, targets in batches:
                private.copy_all(targets, [arrays[index] for index in batch])
            for index, view in views:
                view.copy_(collapsed(arrays[index]))
            for index, transfer in compared:
                transfer(arrays[index].data_ptr(), stream)

        return load if indices else None

    def storer(self, indices: Sequence[int], copy: Copy, counted: Sequence[int] = ()) -> Transfer | None:
        """A batch of copies changes the tensors' versions, so it takes only those whose writes are `counted`."""
        written = self.written.intersection(indices, self.sizes)
        compared = [(index, self._originals[index][2]) for index in sorted(written) if index in self._originals]
        overwritten = written.difference(self._originals)
        batches = self._batches(sorted(overwritten.intersection(counted)))
        whole = self._whole(overwritten.difference(*(batch for batch, _ in batches)))

        def store(arrays: Sequence[torch.Tensor], stream: int) -> None:
            for index, address, size in whole:
                copy(arrays[index].data_ptr(), address, size, stream)
            for index, transfer in compared:
                transfer(arrays[index].data_ptr(), stream)
            for batch, sources in batches:
                private.copy_all([arrays[index] for index in batch], sources)

        return store if written else None

    def _whole(self, indices: set[int]) -> list[tuple[int, int, int]]:
        return [(index, self.static_inputs[index].data_ptr(), self.sizes[index]) for index in sorted(indices)]

    def _batches(self, indices: Sequence[int]) -> list[tuple[list[int], list[torch.Tensor]]]:
        by_dtype: dict[torch.dtype, list[int]] = {}
        for index in indices:
            static_input = self.static_inputs[index]
            alone = len(self.members[private.storage_id(static_input)]) == 1
            if (
                alone
                and static_input.is_contiguous()
                and not static_input.requires_grad
                and static_input.dtype in _BATCH_DTYPES
            ):
                by_dtype.setdefault(static_input.dtype, []).append(index)
        return [(batch, [self.static_inputs[i] for i in batch]) for batch in by_dtype.values() if len(batch) >= _BATCH]


def _host_transfers(copy: int, original: int, size: int, itemsize: int) -> tuple[changes.Transfer, changes.Transfer]:
    def elements(address: int) -> Any:
        return np.frombuffer(memoryview((ctypes.c_char * size).from_address(address)), f"u{math.gcd(itemsize, 8)}")

    now, before = elements(copy), elements(original)

    def load(address: int, stream: int) -> None:
        now[:] = elements(address)
        before[:] = now

    def store(address: int, stream: int) -> None:
        np.copyto(elements(address), now, where=now != before)

    return load, store
