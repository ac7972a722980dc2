"""Trial launches, which prove and time a pass and leave no effect."""

import statistics
import time
from collections.abc import Callable, Sequence

import torch

from graphreplay.driver import memory, streams
from graphreplay.frameworks.torch import private
from graphreplay.frameworks.torch.arrays import on_storage
from graphreplay.frameworks.torch.extents import collapsed, storage_span
from graphreplay.frameworks.torch.inputs import Inputs
from graphreplay.ir.spans import Region, Span

_SECONDS_PER_CANDIDATE, _SECONDS_IN_HASTE = 0.04, 0.006
_FEWEST_ROUNDS, _MOST_ROUNDS = 2, 25
# As floats of any width, these bytes are small and finite.
_FLOAT_POISON = 0x3C


class Bench:
    """Every launch starts from this call's real inputs and state, so it does nothing that the call would not."""

    def __init__(
        self,
        arrays: Sequence[torch.Tensor],
        inputs: Inputs,
        outputs: Sequence[torch.Tensor],
        written: Sequence[torch.Tensor],
        scratch: Region,
        stream: int,
        short_trials: bool,
    ) -> None:
        self._seconds_each = _SECONDS_IN_HASTE if short_trials else _SECONDS_PER_CANDIDATE
        self.arrays, self.inputs, self.outputs, self.stream = arrays, inputs, outputs, stream
        self._scratch, self._copy = scratch, memory.copier()
        self._load = inputs.loader(list(inputs.sizes), self._copy)
        self._written = list(written)
        self._originals = [each.clone() for each in self._written]

    def restore(self) -> None:
        if self._written:
            private.copy_all(self._written, self._originals)

    def reset(self) -> None:
        """Also clears the temporaries, in which a kernel that runs too early would find the right values."""
        self.restore()
        for start, end in self._scratch:
            memory.clear(start, end - start, self.stream)
        self.load()

    def load(self) -> None:
        if self._load is not None:
            self._load(self.arrays, self.stream)

    def effects(self, outputs: Sequence[torch.Tensor], arguments: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        """All that a launch leaves behind, given where its results and its arguments are."""
        return [*outputs, *(arguments[index] for index in sorted(self.inputs.written)), *self._written]

    def outcome(self, launch: Callable[[int], None]) -> list[torch.Tensor]:
        self.reset()
        launch(self.stream)
        return self.effects(self.outputs, self.inputs.static_inputs)

    def temporaries(self, ignored: Sequence[Span]) -> list[bytearray]:
        """What the last launch left in the graph's pool, outside these spans."""
        for start, end in ignored:
            memory.clear(start, end - start, self.stream)
        streams.synchronize(self.stream)
        return [memory.read(start, end - start) for start, end in self._scratch]

    def moved_inputs(self, indices: Sequence[int]) -> list[torch.Tensor]:
        """The call's arguments, with these and all written ones copied to new addresses."""
        moved, chosen = list(self.arrays), {*indices, *self.inputs.written} & self.inputs.sizes.keys()
        for members in self.inputs.members.values():
            if chosen.isdisjoint(members):
                continue
            # Arguments that overlap move together, laid out as their stand-ins are.
            home = self.inputs.static_inputs[members[0]].untyped_storage()
            storage = torch.empty(home.nbytes(), dtype=torch.uint8, device=home.device).untyped_storage()
            for index in members:
                like, size = self.inputs.static_inputs[index], self.inputs.sizes[index]
                moved[index] = on_storage(storage, like.dtype, int(like.storage_offset()), like.shape, like.stride())
                self._copy(moved[index].data_ptr(), self.arrays[index].data_ptr(), size, self.stream)
        return moved

    def poison(self, indices: Sequence[int]) -> None:
        """Fill these stand-ins with other values than the call's, chosen to be valid as indices too."""
        for index in indices:
            static_input = self.inputs.static_inputs[index]
            if static_input.is_floating_point() or static_input.is_complex():
                start, end = storage_span(static_input.untyped_storage())
                memory.fill(start, _FLOAT_POISON, end - start, self.stream)
            else:
                collapsed(static_input).fill_(0 if _bytes(self.arrays[index]).any() else 1)

    def poisoned(self, allocate: Callable[[], torch.Tensor]) -> torch.Tensor:
        """New memory may well hold the right results already, from an earlier trial."""
        block = allocate()
        start, end = storage_span(block.untyped_storage())
        memory.fill(start, _FLOAT_POISON, end - start, self.stream)
        return block

    def seconds(self, candidates: Sequence[Callable[[], object]]) -> list[float]:
        """The median time from each call to the end of its work, taken in turns."""
        times: list[list[float]] = [[] for _ in candidates]
        deadline = time.perf_counter() + self._seconds_each * len(candidates)
        # The first launch of an executable also uploads it.
        for finished in range(_MOST_ROUNDS + 1):
            if finished > _FEWEST_ROUNDS and time.perf_counter() > deadline:
                break
            for taken, candidate in zip(times, candidates, strict=True):
                self.restore()
                if self.inputs.written:
                    self.load()
                streams.synchronize(self.stream)
                start = time.perf_counter()
                candidate()
                streams.synchronize(self.stream)
                taken.append(time.perf_counter() - start)
        return [statistics.median_low(taken[1:]) for taken in times]


def _bytes(tensor: torch.Tensor) -> torch.Tensor:
    plain = tensor.detach().conj() if tensor.is_conj() else tensor.detach()
    return _flat(collapsed(plain).contiguous()).view(torch.uint8)


def kept(tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    return [_bytes(each).clone() for each in tensors]


def is_telling(tensors: Sequence[torch.Tensor]) -> bool:
    """Whether a misread input would show in these. An argmax, a test or a layer of zeros can hide one."""
    return any((each.is_floating_point() or each.is_complex()) and each.any() for each in tensors)


def identical(tensors: Sequence[torch.Tensor], reference: Sequence[torch.Tensor]) -> bool:
    return all(torch.equal(_bytes(each), wanted) for each, wanted in zip(tensors, reference, strict=True))


def _flat(tensor: torch.Tensor) -> torch.Tensor:
    """With a stride of one even for a single element, as a view of another dtype requires."""
    return tensor.as_strided((tensor.numel(),), (1,))
