"""The buffers that stand in for a call's tensors, and the copies into and out of them."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from graphreplay.frameworks.torch import private
from graphreplay.frameworks.torch.arrays import TorchArrays, on_storage
from graphreplay.frameworks.torch.spans import Region, Span, collapsed, has_gaps, overlap_groups, overlaps, span_bytes

Copy = Callable[[int, int, int, int], Any]  # destination, source, bytes, stream

_WIDEST_ELEMENT = 16
# Up to this size, copying a tensor's gaps along with it costs less than a strided copy's launch.
_SMALL_SPAN = 1 << 20


class Inputs:
    """Stand-ins have the strides of the originals, and overlap each other as those do."""

    def __init__(self, arrays: Sequence[torch.Tensor], in_place: set[int], device: torch.device) -> None:
        self.stand_ins = list(arrays)
        self._pinned = {index: arrays[index].data_ptr() for index in in_place}
        copied = [index for index, array in enumerate(arrays) if index not in in_place and array.device == device]
        self._sizes = {index: size for index in copied if (size := span_bytes(arrays[index]))}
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
        self._loads: list[tuple[int, int, int]] = []
        self._strided_loads: list[tuple[int, torch.Tensor]] = []
        self._stores: list[tuple[int, int, int]] = []
        self._strided_stores: list[tuple[int, torch.Tensor]] = []
        self._written: set[int] = set()
        self._reached = self._written_outside = Region(())
        self.picky = False

    def _allocate(self, offsets: dict[int, int], size: int, device: torch.device) -> None:
        storage = torch.empty(size, dtype=torch.uint8, device=device).untyped_storage()
        self.members[private.raw_storage_id(storage)] = list(offsets)
        for index, offset in offsets.items():
            array = self.stand_ins[index]
            stand_in = on_storage(storage, array.dtype, offset // array.itemsize, array.shape, array.stride())
            self.stand_ins[index] = stand_in.requires_grad_(array.requires_grad)

    def _spans(self, arrays: Sequence[torch.Tensor]) -> dict[int, Span]:
        return {index: ((start := arrays[index].data_ptr()), start + size) for index, size in self._sizes.items()}

    def _describe(self, index: int) -> tuple[Any, ...]:
        return TorchArrays.describe(self.stand_ins[index]), self.stand_ins[index].data_ptr()

    def were_altered(self) -> bool:
        """Whether a stand-in's shape, storage or attributes changed, as the caller's tensor would have."""
        return any(self._describe(index) != before for index, before in self._descriptions.items())

    def plan(self, written_storages: set[int], reached: Region, written_outside: Region) -> None:
        self._written = {index for storage in written_storages for index in self.members.get(storage, ())}
        self._reached, self._written_outside = reached, written_outside
        self.picky = bool(self._pinned or self._overlaps or self._written or (written_outside and self._sizes))
        for index, size in self._sizes.items():
            stand_in = self.stand_ins[index]
            gaps, whole = has_gaps(stand_in), (index, stand_in.data_ptr(), size)
            if gaps and size > _SMALL_SPAN:
                self._strided_loads.append((index, collapsed(stand_in)))
            else:
                self._loads.append(whole)
            # The gaps belong to someone else, who may be writing them.
            if index in self._written and gaps:
                self._strided_stores.append((index, collapsed(stand_in)))
            elif index in self._written:
                self._stores.append(whole)

    def accepts(self, arrays: Sequence[torch.Tensor]) -> bool:
        """Copies behave like the originals unless a write should have shown through another name."""
        for index, address in self._pinned.items():
            if arrays[index].data_ptr() != address:
                return False
        spans = self._spans(arrays)
        if len(spans) > 1 and (self._written or self._overlaps) and overlaps(spans) != self._overlaps:
            return False
        for index, span in spans.items():
            if (self._reached if index in self._written else self._written_outside).touches(*span):
                return False
        return True

    def load(self, arrays: Sequence[torch.Tensor], copy: Copy, stream: int) -> None:
        for index, address, size in self._loads:
            copy(address, arrays[index].data_ptr(), size, stream)
        for index, view in self._strided_loads:
            view.copy_(collapsed(arrays[index]))

    def store(self, arrays: Sequence[torch.Tensor], copy: Copy, stream: int) -> None:
        for index, address, size in self._stores:
            copy(arrays[index].data_ptr(), address, size, stream)
        for index, view in self._strided_stores:
            collapsed(arrays[index]).copy_(view)
