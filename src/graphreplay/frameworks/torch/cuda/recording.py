"""The way from a finished CUDA capture to a plan, and through the passes."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from graphreplay.backend import NeedsWarmup
from graphreplay.driver import devices, graphs
from graphreplay.frameworks.torch import private, private_settings
from graphreplay.frameworks.torch.arrays import TF32_TOLERANCE
from graphreplay.frameworks.torch.cuda.capture import CudaCapture
from graphreplay.frameworks.torch.cuda.gathering import gatherer_for
from graphreplay.frameworks.torch.cuda.optimizer import Optimizer
from graphreplay.frameworks.torch.cuda.sessions import CANNOT_UNDO
from graphreplay.frameworks.torch.cuda.stream_capture import SeededCapture, random_queue
from graphreplay.frameworks.torch.extents import storage_span
from graphreplay.frameworks.torch.outputs import Maker
from graphreplay.frameworks.torch.program import Plan
from graphreplay.frameworks.torch.tensor_words import storage_matcher
from graphreplay.graph.pictures import Label, picture_of
from graphreplay.graph.pieces import in_pieces
from graphreplay.ir.picture import Picture, joined
from graphreplay.ir.spans import Region
from graphreplay.runtime.external import audit

_SLOWEST_COPY = 25e9  # bytes per second


class CudaRecording(CudaCapture):
    def has_unseen_writes(self) -> bool:
        return self._escapes.unknown_nodes > 0 or (self.uses_foreign_code and self._escapes.foreign_nodes > 0)

    @functools.cached_property
    def _segments(self) -> Region:
        """For after the capture, which is the only time that a pool grows."""
        return self._part.measure()

    def is_pooled(self, storage: Any) -> bool:
        return self._segments.touches(storage.data_ptr(), storage.data_ptr() + 1)

    def plan(self) -> Plan:
        graph_exec, device, count = self._graph_exec, self._queue.device, self._escapes.nodes
        assert graph_exec is not None
        if self.is_idle() and not (count or self._other_nodes):
            self.refuse("no_gpu_work", "it does no GPU work, so its graph would be empty")
        audit.check_host_copies([*self._foreign_nodes, *self._custom_op_nodes])
        self.note_fft_plans()
        if not self.has_fft_plans(self):
            raise NeedsWarmup
        graph_exec.keep_alive += [self._part, self._segments]
        launch = graph_exec.launch if count else lambda stream: None
        if self._calls:
            try:
                launch = self._instead(in_pieces(graph_exec.graph, self._calls, graph_exec.closers))
            except RuntimeError as error:
                self.refuse("capture_failed", f"its graph cannot be cut at its collectives: {error}")
        current_stream = functools.partial(private.current_raw_stream, device)
        pieces = [each.graph for each in (*self._pieces, graph_exec)]
        to_dot = functools.partial(_to_dot, pieces)
        keep_alive, copy, count = graph_exec.keep_alive, self.copy, count + self._other_nodes
        keep_alive += self._pieces
        gatherer = functools.partial(gatherer_for, self.target, keep_alive)
        plan = Plan(count, self._queue, current_stream, copy, launch, to_dot, keep_alive, graph_exec, gatherer)
        # A copy reads and writes, and may reach only a part of the peak.
        plan.copied_bytes_per_second = max(devices.memory_bandwidth(device) / 8, _SLOWEST_COPY)
        if private_settings.uses_tf32("matmul") or (self._convolves and private_settings.uses_tf32("conv")):
            plan.tolerance = TF32_TOLERANCE
        plan.picture = functools.partial(_picture, device, pieces, self._labels)
        plan.holdings = self._part.holdings
        if self.fft_plans_are_kept is not None:
            plan.has_its_kernels = plan.conditions["PyTorch may have freed a cuFFT plan"] = self.fft_plans_are_kept
        return plan

    def improve(
        self, plan: Plan, outputs: Sequence[Any], copies: dict[int, Maker], state: list[Any], written: list[Any]
    ) -> Plan:
        graph_exec, trace, device = self._graph_exec, self._trace, self._queue.device
        assert graph_exec is not None
        # The time of a collective says more about the other ranks than about the graph.
        plan.kernel_seconds = None if self._calls else 0.0
        if self.has_unseen_writes():
            trace.fault = CANNOT_UNDO
        if trace.fault is not None:
            plan.passes.append(f"launched as captured: {trace.fault}")
            return plan
        if plan.lends_results or self._part.is_shared:
            # An argument may be a borrowed result from this pool, in memory that a launch overwrites.
            results = [storage_span(each.untyped_storage()) for each in outputs]
            plan.unbindable = Region([*self._segments, *results])
        elif not (trace.can_trap or written or self.inputs.written or self.hints.draws):
            plan.early = _while_current(device, storage_matcher(state))
        lanes = [self._queue, random_queue(device)] if self.hints.draws else [self._queue]
        optimizer = Optimizer(graph_exec.graph, trace, lanes, self._workspaces, self._short_trials)
        plan = optimizer.improve(plan, self.arrays, self.inputs, outputs, copies, written)
        if optimizer.chosen is not None:
            graph_exec.closers.append(optimizer.chosen.close)
            plan.to_dot = (clone := optimizer.chosen).to_dot
            plan.picture = functools.partial(picture_of, device, clone.graph, self._labels[0], clone.nodes)
            plan.launch = self._instead(plan.launch)
        return plan

    def _instead(self, launch: Callable[[int], None]) -> Callable[[int], None]:
        """For a launch that replaces that of the graph as captured."""
        return self._stream_capture.seeding(launch) if isinstance(self._stream_capture, SeededCapture) else launch


def _to_dot(pieces: list[int]) -> str:
    return "".join(map(graphs.to_dot, pieces))


def _picture(device: int, pieces: list[int], labels: list[list[Label]]) -> Picture:
    return joined(picture_of(device, *each) for each in zip(pieces, labels, strict=True))


def _while_current(device: int, test: Callable[[], bool] | None) -> Callable[[], bool] | None:
    """Results are allocated on the current device, so that setting cannot wait for the guards."""
    if test is None or torch.cuda.device_count() == 1:
        return test
    return lambda: private.current_device() == device and test()
