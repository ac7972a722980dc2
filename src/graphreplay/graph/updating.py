"""`UpdatingGraph`: a graph that is captured on every step, and updates one executable in place."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

from graphreplay.driver import devices, graphs, nodes, streams
from graphreplay.errors import GraphError
from graphreplay.graph import cleanup
from graphreplay.graph.combined_framework import CombinedFramework
from graphreplay.graph.framework import StreamCapture
from graphreplay.graph.handles import device_index, stream_handle
from graphreplay.graph.pool import Pool
from graphreplay.graph.session import CaptureScope, CaptureSession, schedule_synchronize


class _UpdatableExec(cleanup.Finalized):
    """An executable, freed when dropped. CUDA lets its launches finish."""

    def __init__(self, device: int, graph: int, clusters: bytes) -> None:
        self._device, self.clusters = device, clusters
        self.handle = graphs.instantiate(graph)
        self.launch = graphs.launcher(self.handle)

    def finalize(self) -> None:
        if hasattr(self, "handle"):
            cleanup.after_own_capture(self._device, functools.partial(graphs.destroy, executable=self.handle))


class UpdatingGraph:
    """Launches each step's kernels as one graph. Addresses and scalars may differ from step to step.

    `last_step` is "instantiated", "updated", "joined", "uncaptured", "failed" or None, and the first four
    are counted in `instantiations`, `updates`, `joined_steps` and `uncaptured_steps`.
    """

    def __init__(self, device: Any = None) -> None:
        self._device = device_index(device)
        self._capturing = False
        self.reset()

    def reset(self) -> None:
        """Drop the executable, its memory and the counts."""
        if self._capturing:
            raise GraphError("This graph is being captured. Leave its capture_guard block first.")
        self._executable: _UpdatableExec | None = None
        self._pool = Pool()
        self.instantiations = self.updates = self.joined_steps = self.uncaptured_steps = 0
        self.last_step: str | None = None

    def schedule_synchronize(self) -> None:
        """Wait for the device once this thread's captures have ended and launched, or now if there are none."""
        schedule_synchronize(self._device)

    @contextlib.contextmanager
    def capture_guard(self, stream: Any = None) -> Iterator[int]:
        """Capture the block on `stream`, by default the current one, and launch it on exit. Yields the handle."""
        framework, device = CombinedFramework(), self._device
        handle = framework.current_stream(device) if stream is None else stream_handle(stream)
        with devices.on_device(device):
            joins = handle not in streams.LEGACY_STREAMS and streams.capture_status(handle) != "none"
            # CUDA would take work on the default stream for part of that other capture.
            can_capture = handle not in streams.LEGACY_STREAMS and not streams.blocking_stream_is_capturing()
        if joins:
            self.joined_steps, self.last_step = self.joined_steps + 1, "joined"
            restore = contextlib.ExitStack()
            restore.enter_context(framework.using_stream(device, handle, stream))
            scope = CaptureScope(None, lambda keep: restore.close())
        elif can_capture and framework.keeps_memory(device):
            scope = self._begin(framework, handle, stream)
        else:
            self.uncaptured_steps, self.last_step = self.uncaptured_steps + 1, "uncaptured"
            with framework.using_stream(device, handle, stream):
                yield handle
            return
        try:
            yield handle
        except BaseException:
            scope.end(keep=False)
            raise
        scope.end(keep=True)

    def _begin(self, framework: CombinedFramework, handle: int, stream: Any) -> CaptureScope:
        if self._capturing:
            raise GraphError("This graph is being captured on another stream. Give each stream an UpdatingGraph.")
        stream_capture = framework.stream_capture(self._device, self._pool)
        session = CaptureSession(framework, stream_capture, self._device, handle, "relaxed", stream)
        self._capturing = True
        return CaptureScope(self, functools.partial(self._end, session, stream_capture))

    def _end(self, session: CaptureSession, stream_capture: StreamCapture, keep: bool) -> None:
        self._capturing, self.last_step = False, "failed"
        if keep:
            session.finish_detached(functools.partial(self._launch, stream_capture, session.stream))
        else:
            session.abort()

    def _launch(self, stream_capture: StreamCapture, stream: int, graph: int) -> None:
        # An update can keep a kernel's old cluster shape without a word.
        executable, clusters = self._executable, nodes.cluster_shapes(graph, self._device)
        self._executable = None
        if executable is not None and executable.clusters == clusters and graphs.update(executable.handle, graph):
            self.updates, outcome = self.updates + 1, "updated"
        else:
            executable = _UpdatableExec(self._device, graph, clusters)
            self.instantiations, outcome = self.instantiations + 1, "instantiated"
        self._executable = executable
        stream_capture.launch_detached(executable.launch, stream)
        self.last_step = outcome
