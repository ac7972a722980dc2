"""Replaying a graph in pieces, with a read or an eager call after each but the last."""

import contextlib
import functools
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from graphreplay.backend import Diverged, EagerCallback
from graphreplay.frameworks.torch import private
from graphreplay.frameworks.torch.flow.script import Line, Progress
from graphreplay.frameworks.torch.inputs import Inputs, Transfer
from graphreplay.frameworks.torch.outputs import Maker
from graphreplay.frameworks.torch.program import Plan
from graphreplay.reasons import Reason

Launch = Callable[[int], None]
Return = tuple[int, int, int]  # the position of a copy that an eager call got, and the address and size of its source


@dataclass
class Read:
    run: Callable[[], Any]
    only_truth: bool

    def outcome_of(self, value: Any) -> Hashable:
        return bool(value) if self.only_truth else value


@dataclass
class Call:
    """It gets copies of the graph's own tensors, because it may keep them. They go back, because it may write them."""

    makers: list[Maker]
    size: int
    switched: Callable[[], contextlib.AbstractContextManager[None]] | None
    copies: dict[Return, int]  # with the ids of their storages
    results: Inputs
    used_later: set[int] = field(default_factory=set)
    # Known once the capture has ended.
    needed: list[Return] = field(default_factory=list)
    reload: Transfer | None = None
    load_results: Transfer | None = None


@dataclass
class Cut:
    piece: Launch  # all since the previous cut
    what: Read | Call
    outcome: Hashable
    reason: Reason
    lines: int
    fingerprint: int
    alive: dict[int, tuple[int, int]]  # addresses and sizes, by the storages' numbers


class Breaks:
    """Takes over the plan's launch. The caller serializes runs."""

    def __init__(
        self, breaks: list[Cut], lines: list[Line], plan: Plan, inputs: Inputs, device: torch.device, caches_casts: bool
    ) -> None:
        self._breaks, self._lines, self._device = breaks, lines, device
        self._last, self._copy, self._queue = plan.launch, plan.copy, plan.queue
        self._store, self._caches_casts = inputs.storer(list(inputs.sizes), plan.copy), caches_casts
        self.outcomes, self.reasons = [cut.outcome for cut in breaks], [cut.reason for cut in breaks]
        self.on_eager_call: EagerCallback | None = None
        self.start: tuple[Diverged, list[Any] | None] | None = None
        self._arrays: Sequence[Any] = ()
        for call in (cut.what for cut in breaks if isinstance(cut.what, Call)):
            used = {index for storage in call.used_later for index in inputs.members.get(storage, ())}
            call.reload = inputs.loader(sorted((used | inputs.written) & inputs.sizes.keys()), plan.copy)
            call.needed = [each for each, storage in call.copies.items() if storage in call.used_later]
            call.results.plan(set(), set(), inputs.reached, inputs.reached)
            call.load_results = call.results.loader(list(call.results.sizes), plan.copy)

    def around(self, run: Callable[[Sequence[Any]], list[Any]]) -> Callable[[Sequence[Any]], list[Any]]:
        def run_in_pieces(arrays: Sequence[Any]) -> list[Any]:
            self._arrays = arrays
            try:
                return run(arrays)
            finally:
                self._arrays, self.on_eager_call, self.start = (), None, None

        return run_in_pieces

    def can_continue(self, stop: Diverged, results: list[Any] | None, arrays: Sequence[Any]) -> bool:
        cut, progress = self._breaks[stop.index], stop.progress
        if cut.fingerprint != progress.fingerprint or not cut.alive.keys() <= progress.values.keys():
            return False
        return isinstance(cut.what, Read) or (results is not None and _accepts(cut.what, results, arrays))

    def launch(self, stream: int) -> None:
        breaks = self._breaks
        for index in range(self._take_over(*self.start, stream) if self.start else 0, len(breaks)):
            cut = breaks[index]
            cut.piece(stream)
            if isinstance(what := cut.what, Call):
                self._call(index, what, stream)
            elif (outcome := what.outcome_of(value := what.run())) != cut.outcome:
                if self._store:
                    self._store(self._arrays, stream)
                raise Diverged(index, outcome, self._progress(cut, value, stream))
        self._last(stream)

    def _take_over(self, stop: Diverged, results: list[Any] | None, stream: int) -> int:
        cut = self._breaks[stop.index]
        for number, (address, size) in cut.alive.items():
            if size:
                self._copy(address, stop.progress.values[number].data_ptr(), size, stream)
        if isinstance(cut.what, Call) and cut.what.load_results and results:
            cut.what.load_results(results, stream)
        return stop.index + 1

    def _call(self, index: int, call: Call, stream: int) -> None:
        arrays, copy = self._arrays, self._copy
        if self._store:
            self._store(arrays, stream)
        given: list[Any] = [None] * call.size
        if call.switched is None:
            results = self._visit(index, call, given, stream)
        else:
            with call.switched():
                results = self._visit(index, call, given, stream)
        goes_on = results is not None and (not results or _accepts(call, results, (*arrays, *given)))
        for position, address, size in call.needed if goes_on else call.copies:
            copy(address, given[position].data_ptr(), size, stream)
        if not goes_on:
            raise Diverged(index, None, self._progress(self._breaks[index], None, stream))
        if call.reload:
            call.reload(arrays, stream)
        if call.load_results and results:
            call.load_results(results, stream)

    def _visit(self, index: int, call: Call, given: list[Any], stream: int) -> list[Any] | None:
        assert self.on_eager_call is not None
        queue = self._queue
        for make in call.makers:
            make(given, self._arrays, stream)
        # The function may wait for a thread that launches other functions' graphs.
        if stream:
            queue.leave(stream)
        queue.lock.release()
        try:
            return self.on_eager_call(index, given)
        finally:
            queue.lock.acquire()
            if stream or queue.last_stream != 0:
                queue.enter(stream)

    def _progress(self, cut: Cut, value: Any, stream: int) -> Progress:
        """Other graphs of the function share this memory."""
        allocate = functools.partial(torch.empty, dtype=torch.uint8, device=self._device)
        values = {number: allocate(size) for number, (_, size) in cut.alive.items()}
        for number, (address, size) in cut.alive.items():
            if size:
                self._copy(values[number].data_ptr(), address, size, stream)
        lines = [*self._lines[: cut.lines], self._lines[cut.lines]._replace(result=value)]
        return Progress(self._device, lines, cut.fingerprint, self._caches_casts, values)


def _accepts(call: Call, results: list[Any], others: Sequence[Any]) -> bool:
    """A copy of a result would lose its tie to memory that the call has another name for."""
    if call.results.checks_inputs and not call.results.accepts(results):
        return False
    return set(map(private.storage_id, results)).isdisjoint(map(private.storage_id, others))
