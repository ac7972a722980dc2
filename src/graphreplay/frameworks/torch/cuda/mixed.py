"""A capture of PyTorch's ops together with the kernels of adapted libraries and raw launchers."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Sequence, Set
from types import FrameType
from typing import Any

import torch

from graphreplay.backend import Retry
from graphreplay.frameworks.adapted.program import Executable, on_streams
from graphreplay.frameworks.adapted.recording import NO_FLOW
from graphreplay.frameworks.adapted.staging import Inputs
from graphreplay.frameworks.adapted.visit import ExternalCapture
from graphreplay.frameworks.torch import private
from graphreplay.frameworks.torch.adapter import adapter_for
from graphreplay.frameworks.torch.arrays import is_dense
from graphreplay.frameworks.torch.cuda.mixed_arrays import tensors_among
from graphreplay.frameworks.torch.cuda.pools import PrivatePool
from graphreplay.frameworks.torch.cuda.recording import CudaRecording
from graphreplay.frameworks.torch.extents import storage_span
from graphreplay.frameworks.torch.flow.brancher import Node
from graphreplay.frameworks.torch.program import require
from graphreplay.frameworks.torch.tracing import Tracer
from graphreplay.graph import adapters
from graphreplay.graph.arena import Lease
from graphreplay.graph.arrays import span_of
from graphreplay.graph.launch_queue import CaptureQueue
from graphreplay.ir.spans import Region, overlaps
from graphreplay.reasons import refuse

_DETACH = "Pass and return only PyTorch's own tensors, or call it under torch.no_grad()."


class MixedRecording(CudaRecording):
    """If the guests' arrays cross the call's boundary, all arguments and results are staged by their addresses.

    PyTorch's part then sees the stand-ins as outside tensors, and lends its results.
    """

    def __init__(
        self,
        queue: CaptureQueue,
        part: PrivatePool,
        arrays: Sequence[Any],
        pinned: set[int],
        reached: Sequence[Any],
        hints: Tracer,
        optimize: bool,
        short_trials: bool,
    ) -> None:
        tensors, lease = tensors_among(arrays), Lease(part.arena)
        self._given = arrays
        self._staged: Inputs | None = None
        if hints.guests.crosses or len(tensors) < len(arrays):
            if torch.is_grad_enabled() and any(each.requires_grad for each in tensors):
                raise refuse(
                    "gradients", "a tensor that needs a gradient is passed beside other libraries' arrays", _DETACH
                )
            self._staged = ExternalCapture(hints, hints.guests, lease, adapter_for).stage(arrays, pinned, reached)
            tensors = tensors_among(self._staged.static_inputs)
            pinned = set(range(len(tensors)))
        hints.uses_foreign_code = True
        super().__init__(queue, part, tensors, pinned, tensors_among(reached), hints, optimize, short_trials)
        self._external = ExternalCapture(hints, self.guests, lease, adapter_for)
        self._known = Region(())
        if self._staged is not None:
            self.guests.note((), arrays, frozenset())
            self.guests.arrays.clear()
            self.guests.other_arrays.clear()
            self.guests.note((), [arrays[index] for index in self._staged.pinned], frozenset())
            self.static_inputs = self._staged.static_inputs

    def meet_guests(self) -> None:
        self._external.meet()

    def note_reach(self, modules: Iterable[str], arrays: Sequence[Any], names: Set[str]) -> None:
        super().note_reach(modules, arrays, names)
        self._external.note_reach(names)

    def before_internal(self, frame: FrameType) -> None:
        super().before_internal(frame)
        assert self._external.supervision is not None
        self._external.supervision.before_internal(frame)

    def begin_capturing(self, exits: contextlib.ExitStack) -> None:
        self._external.lend(exits, self._stream)
        super().begin_capturing(exits)
        self._external.watch(exits)

    def runs_code_without_ops(self) -> bool:
        return True

    def open_node(self, choice: torch.Tensor, branches: int | None, limit: int | None) -> Node:
        """Only PyTorch's current stream goes into a body."""
        if self.hints.guests.adapters:
            raise refuse("conditional", "it uses cond, switch or while_loop beside other libraries' kernels", NO_FLOW)
        return super().open_node(choice, branches, limit)

    def has_unseen_writes(self) -> bool:
        """An op may also write an argument or a weight through another library's name for it."""
        return True

    def is_pooled(self, storage: Any) -> bool:
        return super().is_pooled(storage) or Region(self._external.lease.spans).around(storage.data_ptr()) is not None

    def is_another_name(self, tensor: torch.Tensor) -> bool:
        layout = adapter_for(tensor).layout(tensor)
        return layout is not None and self._known.covers(*span_of(layout))

    def finish(
        self, outputs: Sequence[Any], lasting: Sequence[bool], reached: Sequence[Any], gradients: set[int]
    ) -> Any:
        external, staged, graph_exec = self._external, self._staged, self._graph_exec
        assert graph_exec is not None and external.supervision is not None
        if staged is None and not self._can_hand_out(outputs):
            self.hints.guests.crosses = True
            raise Retry(self.hints)
        tensors = [each for each in self.guests.other_arrays if is_dense(each) and each.is_cuda]
        state = external.state([*self.guests.arrays, *tensors], staged)
        storages = (
            storage_span(each.untyped_storage()) for each in (*tensors, *self.inputs.static_inputs) if each.is_cuda
        )
        self._known = Region([*map(span_of, state), *storages, *(staged.spans().values() if staged else ())])
        types = (torch.Tensor, *(each.array_type for each in adapters.active))
        external.audit(self._foreign_nodes, [*self._known, *self._segments], types)
        self._labels[0] += external.supervision.labels
        graph_exec.keep_alive += external.kept()
        others = [each.current_stream for each in self.hints.guests.adapters if each.current_stream() is not None]
        if staged is not None:
            return self._finish_staged(staged, outputs, lasting, reached, state, others)
        self.other_state = [span_of(layout) for layout in external.state(self.guests.arrays, None)]
        executable = super().finish(outputs, lasting, reached, gradients)
        if not executable.accepts(self._given):
            self.hints.guests.crosses = True
            raise Retry(self.hints)
        if others:
            run = executable.run
            executable.run = functools.partial(
                on_streams, lambda _, given: run(given), executable.plan.current_stream, others
            )
        return executable

    def _can_hand_out(self, outputs: Sequence[Any]) -> bool:
        """PyTorch's part tells results apart by their storages, and so must not have two for the same memory."""
        if len(tensors_among(outputs)) < len(outputs):
            return False
        storages = {private.storage_id(each): each.untyped_storage() for each in outputs if is_dense(each)}
        borrowed = {key: storage_span(each) for key, each in storages.items() if each.is_cuda and not each.resizable()}
        made = Region(self._external.lease.spans)
        return all(made.covers(*span) for span in borrowed.values()) and not overlaps(borrowed)

    def _finish_staged(
        self,
        staged: Inputs,
        outputs: Sequence[Any],
        lasting: Sequence[bool],
        reached: Sequence[Any],
        state: list[Any],
        others: list[Callable[[], Any]],
    ) -> Executable:
        tensors = tensors_among(outputs)
        if any(each.requires_grad for each in tensors):
            raise refuse("gradients", "a result that needs a gradient comes with other libraries' arrays", _DETACH)
        self.check_handed_out(tensors, "returns or stores")
        counted = [
            index
            for index, each in enumerate(staged.static_inputs)
            if index in staged.extents and isinstance(each, torch.Tensor) and self._counts_write(each)
        ]
        self.static_inputs = self.inputs.static_inputs
        inner = super().finish([], [], reached, set())
        results = self._external.plan(staged, self._given, outputs, lasting, state, None, self._segments)
        executable = Executable(staged, results, self._queue, [inner.plan.current_stream, *others], inner.nodes)
        static_inputs = self.static_inputs
        executable.launch, executable.owner = lambda stream: inner.run(static_inputs), inner
        executable.to_dot, executable.picture, executable.holdings = inner.to_dot, inner.picture, inner.plan.holdings
        executable.passes, executable.kernel_seconds = inner.passes, inner.kernel_seconds
        executable.draws, executable.tolerance, executable.has_flow = inner.draws, inner.tolerance, inner.has_flow
        require(executable, inner.plan.conditions)
        if counted:
            executable.run = functools.partial(_counting_writes, executable.run, counted)
        return executable


def _counting_writes(run: Callable[[Sequence[Any]], list[Any]], counted: list[int], arrays: Sequence[Any]) -> list[Any]:
    results = run(arrays)
    private.increment_versions([arrays[index] for index in counted])
    return results
