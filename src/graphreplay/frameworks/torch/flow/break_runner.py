"""Replaying a graph in pieces, with a read on the host or an eager call after each but the last."""

import contextlib
import functools
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from graphreplay.frameworks.torch import private
from graphreplay.frameworks.torch.flow.resumption import Progress
from graphreplay.frameworks.torch.interpreter import tensor_on
from graphreplay.frameworks.torch.target import CaptureParts
from graphreplay.frameworks.torch.tensors import span_bytes
from graphreplay.frameworks.torch.training.differentiable import without_history
from graphreplay.ir.program import Break, Buffer, Instruction, Kind, Op, Opaque, Program, buffers_of, walk
from graphreplay.reasons import Reason
from graphreplay.runtime.executable import Diverged, EagerCallback, Executable, Launch, Run
from graphreplay.runtime.inputs import StaticInputs
from graphreplay.runtime.memory import Maker, Transfer
from graphreplay.runtime.results import Results

# The position of a copy that an eager call got, and the address and size of its source.
_CopyBack = tuple[int, int, int]


@dataclass
class HostRead:
    reason: Reason  # to give if its outcomes never repeat
    run: Callable[[], Any]
    only_truth: bool
    is_stage: bool = False  # of the host program, which also gives values to the pieces after it

    def outcome_of(self, value: Any) -> Hashable:
        return bool(value) if self.only_truth else value


@dataclass
class EagerCallPlan:
    """It gets copies of the graph's own tensors, because it may keep them. They go back, because it may write them."""

    reason: Reason
    # Of a temporary, only whether it needs a gradient and is an inference tensor. Holding it would pin its memory.
    given: list[torch.Tensor | tuple[bool, bool]]
    switched: Callable[[], contextlib.AbstractContextManager[None]] | None  # to the settings that it runs under
    results: StaticInputs
    in_inference_mode: bool = field(default_factory=torch.is_inference_mode_enabled)
    # Set by `plan`.
    makers: list[Maker] = field(default_factory=list)
    copies: list[_CopyBack] = field(default_factory=list)
    needed: list[_CopyBack] = field(default_factory=list)  # if the replay goes on
    reload: Transfer | None = None
    load_results: Transfer | None = None

    def plan(self, call: Break, device: torch.device, inputs: StaticInputs, used_later: set[Buffer] | None) -> None:
        """With no `used_later`, any buffer may be."""
        own = {view.buffer for given, view in zip(self.given, call.args, strict=True) if isinstance(given, tuple)}
        places = zip(call.live, call.addresses, strict=True)
        storages = {x.buffer: private.borrowed_storage(at, device, *x.shape) for x, at in places if x.buffer in own}
        tensors, made = [], set()
        for position, (given, view) in enumerate(zip(self.given, call.args, strict=True)):
            if isinstance(given, tuple):
                with torch.inference_mode(given[1]):
                    given = tensor_on(storages[view.buffer], view).requires_grad_(given[0])
                made.add(id(given))
                if size := span_bytes(given):
                    self.copies.append((position, given.data_ptr(), size))
                    self.needed += self.copies[-1:] if used_later is None or view.buffer in used_later else []
            tensors.append(given)
        with torch.inference_mode(self.in_inference_mode):
            self.makers = Results(tensors, [True] * len(tensors), set(), inputs, lambda x: id(x) in made).makers
        if tracked := [position for position, each in enumerate(tensors) if each.requires_grad]:
            self.makers.append(without_history(tracked))
        used = (index for x in used_later or () if x.kind is Kind.INPUT for index in inputs.groups[x.number])
        self.reload = inputs.loader(inputs.extents if used_later is None else {*used, *inputs.written})
        # A second capture may have moved them.
        self.results.spans = self.results.spans_of(self.results.arrays)
        self.results.plan(set(), set(), inputs.state, inputs.state)
        self.load_results = self.results.loader(self.results.extents)


Action = HostRead | EagerCallPlan


@dataclass
class _BreakPoint:
    piece: Launch  # all since the previous break
    action: Action
    expected: Hashable
    position: int  # among the recorded instructions
    fingerprint: int  # of the instructions before it
    live: dict[int, tuple[int, int]]  # addresses and sizes, by the buffers' numbers


class BreakRunner:
    """Takes over the executable's launch. The caller serializes runs."""

    def __init__(
        self,
        executable: Executable,
        pieces: list[Launch],
        actions: list[Action],
        parts: CaptureParts,
        caches_casts: bool,
    ) -> None:
        inputs, program, self._caches_casts = executable.inputs, parts.recorder.program, caches_casts
        device = self._device = parts.device
        # As the plain call runs them.
        plain = (each for each in walk(program.body) if isinstance(each, Op | Break) and not each.is_substitute)
        self._instructions: list[Instruction] = [getattr(each, "replaced", None) or each for each in plain]
        self._last, self._copy, self._queue = executable.launch, inputs.memory.copy, executable.queue
        self._store = inputs.storer(inputs.extents)
        self._points: list[_BreakPoint] = []
        fingerprint = 0
        for position, each in enumerate(self._instructions):
            if isinstance(each, Break):
                index, places = len(self._points), zip(each.live, each.addresses, strict=True)
                live = {view.buffer.number: (address, view.shape[0]) for view, address in places}
                self._points.append(
                    _BreakPoint(pieces[index], actions[index], each.expected, position, fingerprint, live)
                )
                if isinstance(call := actions[index], EagerCallPlan):
                    call.plan(each, device, inputs, _used_after(each, program, parts.hints.keeps_history))
            fingerprint = hash((fingerprint, getattr(each, "target", None), *(x.number for x in each.makes)))
        self.outcomes, self.reasons = [each.expected for each in self._points], [each.reason for each in actions]
        self.on_eager_call: EagerCallback | None = None
        self.start: tuple[Diverged, list[Any] | None] | None = None
        self._arrays: Sequence[Any] = ()

    def around(self, run: Run) -> Run:
        def run_in_pieces(arrays: Sequence[Any]) -> list[Any]:
            self._arrays = arrays
            try:
                return run(arrays)
            finally:
                self._arrays, self.on_eager_call, self.start = (), None, None

        return run_in_pieces

    def can_continue(self, stop: Diverged, results: list[Any] | None, arrays: Sequence[Any]) -> bool:
        own, progress = self._points[stop.index], stop.progress
        if own.fingerprint != progress.fingerprint or not own.live.keys() <= progress.values.keys():
            return False
        return isinstance(own.action, HostRead) or (results is not None and _accepts(own.action, results, arrays))

    def launch(self, stream: int) -> None:
        points = self._points
        for index in range(self._take_over(*self.start, stream) if self.start else 0, len(points)):
            point = points[index]
            point.piece(stream)
            if isinstance(action := point.action, EagerCallPlan):
                self._call(index, action, stream)
            elif (outcome := action.outcome_of(value := action.run())) != point.expected:
                if self._store:
                    self._store(self._arrays, stream)
                raise Diverged(index, outcome, self._progress(point, value, stream))
        self._last(stream)

    def _take_over(self, diverged: Diverged, results: list[Any] | None, stream: int) -> int:
        point = self._points[diverged.index]
        for number, (address, size) in point.live.items():
            if size:
                self._copy(address, diverged.progress.values[number].data_ptr(), size, stream)
        for earlier in self._points[: diverged.index + 1]:
            if isinstance(earlier.action, HostRead) and earlier.action.is_stage:
                earlier.action.run()
        if isinstance(point.action, EagerCallPlan) and point.action.load_results and results:
            point.action.load_results(results, stream)
        return diverged.index + 1

    def _call(self, index: int, call: EagerCallPlan, stream: int) -> None:
        arrays, copy = self._arrays, self._copy
        if self._store:
            self._store(arrays, stream)
        given: list[Any] = [None] * len(call.given)
        if call.switched is None:
            results = self._call_unlocked(index, call, given, stream)
        else:
            with call.switched():
                results = self._call_unlocked(index, call, given, stream)
        goes_on = results is not None and (not results or _accepts(call, results, (*arrays, *given)))
        for position, address, size in call.needed if goes_on else call.copies:
            copy(address, given[position].data_ptr(), size, stream)
        if not goes_on:
            raise Diverged(index, None, self._progress(self._points[index], None, stream))
        if call.reload:
            call.reload(arrays, stream)
        if call.load_results and results:
            call.load_results(results, stream)

    def _call_unlocked(self, index: int, call: EagerCallPlan, given: list[Any], stream: int) -> list[Any] | None:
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

    def _progress(self, point: _BreakPoint, value: Any, stream: int) -> Progress:
        """Other graphs of the function share this memory."""
        allocate = functools.partial(torch.empty, dtype=torch.uint8, device=self._device)
        values = {number: allocate(size) for number, (_, size) in point.live.items()}
        for number, (address, size) in point.live.items():
            if size:
                self._copy(values[number].data_ptr(), address, size, stream)
        done = self._instructions[: point.position + 1]
        return Progress(self._device, done, value, point.fingerprint, self._caches_casts, values)


def _used_after(call: Break, program: Program, keeps_all: bool) -> set[Buffer] | None:
    """Up to the next eager call, at which all that is alive counts as used. None if any may be used."""
    used: set[Buffer] = set()
    for instruction in program.body[program.body.index(call) + 1 :]:
        if any(isinstance(each, Opaque) for each in walk([instruction])):
            return None
        used |= buffers_of([instruction])
        if isinstance(instruction, Break) and instruction.target is None:
            return used
    return None if keeps_all else used.union(each.buffer for each in program.outputs)


def _accepts(call: EagerCallPlan, results: list[Any], others: Sequence[Any]) -> bool:
    """A copy of a result would lose its tie to memory that the call has another name for."""
    if call.results.need_check and not call.results.accepts(results):
        return False
    return set(map(private.storage_id, results)).isdisjoint(map(private.storage_id, others))
