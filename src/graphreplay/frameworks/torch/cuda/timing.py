"""Choosing among the ways to run an op, by timing each in a small graph."""

import contextlib
import functools
import math
import time
from collections.abc import Callable, Iterator, Sequence

import torch

from graphreplay.frameworks.torch import private
from graphreplay.frameworks.torch.cuda import fused
from graphreplay.frameworks.torch.cuda.current_stream import using_stream
from graphreplay.frameworks.torch.cuda.framework import TorchFramework
from graphreplay.frameworks.torch.cuda.pools import PrivatePool, prepare_libraries
from graphreplay.frameworks.torch.cuda.stream_capture import PooledCapture, SeededCapture, random_queue
from graphreplay.frameworks.torch.fusion.channels_last import in_channels_last
from graphreplay.frameworks.torch.fusion.lowering import lower
from graphreplay.frameworks.torch.fusion.selection import SPARES_COPIES, Ways, likeliest
from graphreplay.frameworks.torch.fusion.trial import GroupTrial
from graphreplay.graph import cleanup
from graphreplay.graph.launch_queue import CaptureQueue
from graphreplay.graph.session import CaptureSession, GraphExec, lock_capture_streams
from graphreplay.ir.program import Fused, Op
from graphreplay.passes.fusion.grouping import group_of, on_own_buffers, template_of

_REPEATS, _ROUNDS = 8, 4
# An op that we generate can share its neighbours' launch, and a convolution their layout.
_SECONDS_SAVED = 1e-6
# Repeated heads are written, and then read.
_PASSES_OVER_COPIES = 2
# Ops that are left by then stay as they are.
_MOST_SECONDS = 3.0


class Timer:
    def __init__(self, queue: CaptureQueue) -> None:
        self._queue, self._device = queue, torch.device("cuda", queue.device)
        self._deadline = time.perf_counter() + _MOST_SECONDS

    def choose(self, options: Sequence[Ways]) -> list[Op]:
        if fused.is_choice_fixed():
            return likeliest(options)
        templates = {op: found for ways in options for op in ways if (found := template_of([op], lower))}
        start = time.perf_counter()
        fused.compile_ahead(templates.values(), self._device)
        self._deadline += time.perf_counter() - start
        return [self._quickest(ways, templates) for ways in options]

    def _quickest(self, ways: Ways, templates: dict[Op, Fused]) -> Op:
        plain = ways[0]
        if time.perf_counter() > self._deadline:
            return plain
        seconds = {op: self._seconds(templates[op]) for op in ways[1:]}
        if set(seconds.values()) == {math.inf}:
            return ways[1]  # Its trial will say why it cannot run.
        if plain in templates:
            seconds[plain] = self._seconds(templates[plain])
        else:
            passes = _PASSES_OVER_COPIES if ways[1].approximation == SPARES_COPIES else 1
            seconds[plain] = self._seconds(_alone(plain)) * passes + _SECONDS_SAVED
        return min(seconds, key=seconds.__getitem__)

    def prefers_channels_last(self, convolution: Op) -> bool:
        if fused.is_choice_fixed():
            return convolution.results.dtype is not torch.float32
        if time.perf_counter() > self._deadline:
            return False
        moved, usual = (self._seconds(_alone(each)) for each in (in_channels_last(convolution), convolution))
        return moved < usual + _SECONDS_SAVED

    def _seconds(self, group: Fused) -> float:
        """Of its kernels, or if it has none, of its ops. Infinite if they cannot run."""
        if not fused.has_room_for(group, self._device):
            return math.inf
        with contextlib.suppress(RuntimeError), self._on_capture_stream():
            trial = GroupTrial(group, self._device)
            operands = trial.operands(1)
            if not group.kernels:
                return self._replay_seconds(functools.partial(trial.run_ops, operands))
            arguments = group, self._device.index, (operands | trial.results()).__getitem__
            return self._replay_seconds(functools.partial(fused.launch, *arguments, may_start_early=True))
        return math.inf

    @contextlib.contextmanager
    def _on_capture_stream(self) -> Iterator[None]:
        """In turn with the graphs that share its cuBLAS workspace."""
        queue, stream = self._queue, self._queue.stream
        with lock_capture_streams(), cleanup.deferred(), queue.lock, fused.trying_on(self._device):
            queue.enter(stream)
            try:
                prepare_libraries(queue.device, stream)
                with using_stream(queue.device, stream):
                    yield
            finally:
                queue.leave(stream)

    @functools.cached_property
    def _pool(self) -> PrivatePool:
        return PrivatePool(self._device.index)

    def _replay_seconds(self, run: Callable[[], object]) -> float:
        """Launched one by one, small kernels would only show the host's speed."""
        run()
        graph = self._captured(run)
        return fused.least_seconds(lambda: graph.launch(self._queue.stream), self._device, _ROUNDS) / _REPEATS

    def _captured(self, run: Callable[[], object]) -> GraphExec:
        device, pool = self._device.index, self._pool
        with random_queue(device).lock:
            capture = PooledCapture(pool) if private.DRIVER_CAN_CAPTURE else SeededCapture(device, pool)
            session = CaptureSession(TorchFramework(), capture, device, self._queue.stream, "relaxed")
            try:
                for _ in range(_REPEATS):
                    run()
            except BaseException:
                session.abort()
                raise
            return session.finish()


def _alone(op: Op) -> Fused:
    ops = on_own_buffers([op])
    return group_of(ops, ops[0].makes)
