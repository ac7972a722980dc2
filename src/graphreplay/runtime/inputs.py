"""Static inputs: the arrays that a graph is captured on, and the copies between them and the caller's."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from graphreplay.driver import kernels
from graphreplay.graph.layouts import span_of
from graphreplay.ir.spans import Region, Span, overlap_groups, overlaps
from graphreplay.runtime.memory import WIDEST_ELEMENT, ArrayMemory, Transfer

NO_ROOM = "there is no memory for copies of its arguments"


class StaticInputs:
    """They have the strides of the arguments, and overlap each other as those do.

    Arguments that are `pinned`, or that are not on the device, are used in place.
    """

    def __init__(self, arrays: Sequence[Any], pinned: set[int], memory: ArrayMemory) -> None:
        self.arrays, self.memory = list(arrays), memory
        self.address_of = [memory.address_getter(each) for each in arrays]
        self.pinned = {index: self.address_of[index](arrays[index]) for index in pinned}
        layouts = {i: layout for i, each in enumerate(arrays) if i not in pinned and (layout := memory.layout(each))}
        spans = {index: span_of(layout) for index, layout in layouts.items()}
        filled = {index: span for index, span in spans.items() if span[0] < span[1]}
        # From each copied argument's address to its lowest byte, and the bytes from there.
        self.extents = {index: (start - layouts[index].address, end - start) for index, (start, end) in filled.items()}
        self._overlaps = overlaps(filled)
        # The arguments that share each allocation.
        self.groups = overlap_groups(filled) + [[index] for index in spans if index not in filled]
        for group in self.groups:
            start = spans[group[0]][0] - (spans[group[0]][0] % WIDEST_ELEMENT if len(group) > 1 else 0)
            offsets = {index: layouts[index].address - start for index in group}
            size = max(spans[index][1] for index in group) - start
            for index, array in memory.static_inputs({i: arrays[i] for i in group}, offsets, size).items():
                self.arrays[index] = array
        self._descriptions = {index: memory.describe(self.arrays[index]) for index in layouts}
        self.spans = self.spans_of(self.arrays)
        self.written: set[int] = set()
        self.unused: set[int] = set()
        # For those that may be written only in part: the load, the store, and the owner of a copy of what was loaded.
        self._compared: dict[int, tuple[kernels.ChangeTransfer, kernels.ChangeTransfer, object]] = {}
        self.state = self.written_state = Region(())

    def spans_of(self, arrays: Sequence[Any]) -> dict[int, Span]:
        """Of the copied ones among these arguments."""
        address_of = self.address_of
        return {i: (start := address_of[i](arrays[i]) + low, start + size) for i, (low, size) in self.extents.items()}

    def were_altered(self) -> bool:
        """Whether the call changed the shape, memory or attributes of one, as it would have the argument's."""
        return any(self.memory.describe(self.arrays[index]) != before for index, before in self._descriptions.items())

    def drop(self, indices: Iterable[int]) -> None:
        """The graph never touches these. Such are the old gradients that a step only drops."""
        for index in indices:
            self.unused.add(index)
            self.arrays[index] = None
            self.extents.pop(index, None)
            self.spans.pop(index, None)

    @property
    def bytes_held(self) -> int:
        """Apart from those that the arena counts."""
        own = [index for index in self.extents if not self.memory.is_in_arena(self.arrays[index])]
        return sum(self.extents[index][1] for index in (*own, *self._compared))

    def reached_by(self, writes: Region | None, state: Sequence[Span]) -> tuple[set[int], list[Span]]:
        """The arguments and the parts of the state that these writes touch. Unknown writes may touch all."""
        if writes is None:
            return set(self.extents), list(state)
        written = {index for index, span in self.spans.items() if writes.touches(*span)}
        return written, [span for span in state if writes.touches(*span)]

    def plan(self, written: set[int], overwritten: set[int], state: Region, written_state: Region) -> None:
        """Once it is known what the graph writes. Of those `overwritten`, it writes every element."""
        self.written, self.state, self.written_state = written, state, written_state
        for index in (written - overwritten) & self.spans.keys():
            (start, end), itemsize = self.spans[index], self.memory.placed(self.arrays[index]).dtype.itemsize
            self._compared[index] = self.memory.change_transfers(start, end - start, itemsize)

    @property
    def need_check(self) -> bool:
        """Whether `accepts` can say no."""
        may_collide = self.written and (self.state or len(self.extents) > 1)
        return bool(self.pinned or self._overlaps or may_collide or (self.extents and self.written_state))

    def accepts(self, arrays: Sequence[Any]) -> bool:
        """Copies behave like the originals unless a write should have shown through another name."""
        for index, address in self.pinned.items():
            if self.address_of[index](arrays[index]) != address:
                return False
        return self._keep_writes_apart(self.spans_of(arrays))

    def accepts_unpadded(self, arrays: Sequence[Any]) -> bool:
        """Whether padded copies of these arguments would behave as they do."""
        if not self.need_check:
            return True
        found = {index: self.memory.layout(arrays[index]) for index in self.extents}
        return self._keep_writes_apart({index: span_of(layout) for index, layout in found.items() if layout})

    def _keep_writes_apart(self, spans: dict[int, Span]) -> bool:
        if len(spans) > 1 and (self.written or self._overlaps) and overlaps(spans) != self._overlaps:
            return False
        for index, span in spans.items():
            if (self.state if index in self.written else self.written_state).touches(*span):
                return False
        return True

    def loader(self, indices: Iterable[int]) -> Transfer | None:
        """Copies these arguments in."""
        chosen = self.extents.keys() & indices
        if not chosen:
            return None
        compared = [(*self._place(index)[:3], self._compared[index][0]) for index in chosen & self._compared.keys()]
        whole = {index: self.arrays[index] for index in sorted(chosen - self._compared.keys())}
        quick = self.memory.quick_loads(whole, self._alone())
        copies = [self._place(index) for index in sorted(set(whole).difference(*(each for each, _ in quick)))]
        copy = self.memory.copy

        def load(arrays: Sequence[Any], stream: int) -> None:
            for index, address_of, low, start, size in copies:
                copy(start, address_of(arrays[index]) + low, size, stream)
            for _, transfer in quick:
                transfer(arrays, stream)
            for index, address_of, low, load_both in compared:
                load_both(address_of(arrays[index]) + low, stream)

        return load

    def storer(self, indices: Iterable[int], counted: Iterable[int] = ()) -> Transfer | None:
        """Copies back those that are written. A quick store counts as a write, so it takes only the `counted` ones."""
        chosen = self.written.intersection(indices, self.extents)
        if not chosen:
            return None
        compared = [(*self._place(i)[:3], self._compared[i][1]) for i in sorted(chosen & self._compared.keys())]
        whole = chosen - self._compared.keys()
        batchable = sorted(whole.intersection(counted, self._alone()))
        quick = self.memory.quick_stores({index: self.arrays[index] for index in batchable})
        copies = [self._place(index) for index in sorted(whole.difference(*(each for each, _ in quick)))]
        copy = self.memory.copy

        def store(arrays: Sequence[Any], stream: int) -> None:
            for index, address_of, low, start, size in copies:
                copy(address_of(arrays[index]) + low, start, size, stream)
            for index, address_of, low, store_changes in compared:
                store_changes(address_of(arrays[index]) + low, stream)
            for _, transfer in quick:
                transfer(arrays, stream)

        return store

    def _alone(self) -> set[int]:
        return {group[0] for group in self.groups if len(group) == 1}

    def _place(self, index: int) -> tuple[int, Callable[[Any], int], int, int, int]:
        low, size = self.extents[index]
        return index, self.address_of[index], low, self.spans[index][0], size
