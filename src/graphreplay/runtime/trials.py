"""Trial launches, which prove and time a pass and leave no effect."""

import contextlib
import dataclasses
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from graphreplay.driver import device_memory, streams
from graphreplay.ir.spans import Region, Span
from graphreplay.runtime.executable import Launch
from graphreplay.runtime.inputs import StaticInputs
from graphreplay.tuning import TUNING

_SECONDS_PER_CANDIDATE, _SHORT_SECONDS = 0.04, 0.006
_FEWEST_ROUNDS = 2


@dataclasses.dataclass
class TrialRunner:
    """Every launch starts from this call's real inputs and state, so it does nothing that the call would not."""

    arguments: Sequence[Any]
    inputs: StaticInputs
    outputs: Sequence[Any]
    written: Sequence[Any]  # the outside arrays that the graph writes
    scratch: Region  # the memory of its temporaries
    is_short: bool

    def overwrites_an_argument(self) -> bool:
        return any(self.scratch.touches(*each) for each in self.inputs.spans_of(self.arguments).values())

    @contextlib.contextmanager
    def running_on(self, stream: int) -> Iterator[None]:
        self.stream, self._put_back = stream, self.inputs.memory.back_up(self.written, stream)
        self._load = self.inputs.loader(self.inputs.extents)
        try:
            yield
        finally:
            self.restore()
            del self._put_back  # and with it the backups

    def restore(self) -> None:
        if self.written:
            self._put_back()

    def reset(self) -> None:
        """Also clears the temporaries, in which a kernel that runs too early would find the right values."""
        self.restore()
        for start, end in self.scratch:
            device_memory.clear(start, end - start, self.stream)
        self.load()

    def load(self) -> None:
        if self._load is not None:
            self._load(self.arguments, self.stream)

    def effects(self, outputs: Sequence[Any], arguments: Sequence[Any]) -> list[Any]:
        """All that a launch leaves behind, given where its results and its arguments are."""
        return [*outputs, *(arguments[index] for index in sorted(self.inputs.written)), *self.written]

    def outcome(self, launch: Launch) -> list[Any]:
        self.reset()
        launch(self.stream)
        return self.effects(self.outputs, self.inputs.arrays)

    def bits(self, arrays: Sequence[Any]) -> list[Any]:
        return [self.inputs.memory.bits(each, self.stream) for each in arrays]

    def have_bits(self, arrays: Sequence[Any], reference: Sequence[Any]) -> bool:
        return all(self.inputs.memory.has_bits(*pair, self.stream) for pair in zip(arrays, reference, strict=True))

    def temporaries(self, ignored: Sequence[Span]) -> list[bytearray]:
        """What the last launch left in the graph's pool, outside these spans."""
        for start, end in ignored:
            device_memory.clear(start, end - start, self.stream)
        streams.synchronize(self.stream)
        return [device_memory.read(start, end - start) for start, end in self.scratch]

    def seconds(self, candidates: Sequence[Callable[[], object]]) -> list[float]:
        """The median time from each call to the end of its work, taken in turns."""
        times: list[list[float]] = [[] for _ in candidates]
        deadline = time.perf_counter() + (_SHORT_SECONDS if self.is_short else _SECONDS_PER_CANDIDATE) * len(candidates)
        # The first launch of an executable also uploads it.
        for finished in range(TUNING.most_trial_rounds + 1):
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
