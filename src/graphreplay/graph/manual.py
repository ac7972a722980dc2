"""`Graph` and `capture`: a graph that the user captures and replays."""

import contextlib
import functools
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, Self

from graphreplay.driver import api, devices, graphs, streams
from graphreplay.errors import GraphError, InputError
from graphreplay.graph.combined_framework import CombinedFramework
from graphreplay.graph.handles import checked_mode, device_index, private_stream, stream_handle
from graphreplay.graph.pool import Pool
from graphreplay.graph.session import CaptureScope, CaptureSession, GraphExec, schedule_synchronize


def is_supported() -> bool:
    """Whether this machine can capture and replay CUDA graphs."""
    return api.unsupported_cause() is None


class Graph:
    """GPU work recorded once and launched many times, on the memory that it was recorded with."""

    def __init__(self, device: Any = None, mode: str = "thread_local") -> None:
        self._mode = checked_mode(mode)
        self._device = device_index(device)
        self._pool: Pool | None = None
        self._scope: CaptureScope | None = None
        self._executable: GraphExec | None = None
        self._launch: Callable[[int], None] | None = None
        self._replay: Callable[[], object] = tuple
        self._stream = 0
        self._closed = False

    @property
    def pool(self) -> Pool:
        """The pool that holds this graph's memory. Pass it to another capture to share."""
        self._require_open()
        if self._pool is None:
            self._pool = Pool()
        return self._pool

    def begin(self, pool: Pool | None = None, stream: Any = None, mode: str | None = None) -> int:
        """Start recording, as `capture` does. Follow with `end()`, or with `reset()` to discard the capture."""
        self._require_open()
        if self._scope is not None:
            raise GraphError("This graph is already being captured.")
        if self._executable is not None:
            raise GraphError("This graph already holds a capture. Call its reset() first, or make a new Graph.")
        if not isinstance(pool, Pool | None):
            raise InputError(f"pool must be a graphreplay.Pool or None, not {pool!r}.")
        mode = self._mode if mode is None else checked_mode(mode)
        pool, framework, device = pool or self.pool, CombinedFramework(), self._device
        if mode == "relaxed" and not framework.keeps_memory(device):
            mode = "thread_local"  # in which CUDA refuses such an allocation
        handle = framework.current_stream(device) if stream is None else stream_handle(stream)
        with contextlib.ExitStack() as exits:
            if handle in streams.LEGACY_STREAMS:
                if stream is not None:
                    raise InputError("The default stream cannot be captured. Pass another, or None for a private one.")
                handle = exits.enter_context(private_stream(device))
            session = CaptureSession(framework, framework.stream_capture(device, pool), device, handle, mode, stream)
            self._scope = CaptureScope(
                self, functools.partial(self._close_capture, framework, session, exits.pop_all())
            )
        self._pool, self._stream = pool, handle
        return handle

    def end(self) -> None:
        """Stop recording. If this raises, the graph is empty and the stream usable."""
        self._require_open()
        if self._scope is None:
            raise GraphError("This graph is not being captured, so there is nothing to end.")
        self._scope.end(keep=True)

    def _close_capture(
        self, framework: CombinedFramework, session: CaptureSession, exits: contextlib.ExitStack, keep: bool
    ) -> None:
        with exits:
            self._scope = None
            if keep:
                self._executable = session.finish()
                self._launch = devices.launching_on(self._device, self._executable.launch)
                self._replay = framework.on_current_stream(self._device, self._launch)
            else:
                session.abort()

    def replay(self, stream: Any = None) -> None:
        """Launch the graph on `stream`, by default the current one."""
        launch = self._launch
        if launch is None:
            raise self._emptiness("replay")
        if stream is None:
            self._replay()
        else:
            launch(stream_handle(stream))

    def to_dot(self, path: str | os.PathLike[str] | None = None) -> str:
        """The graph in Graphviz's DOT language, also written to `path` if there is one."""
        if self._executable is None:
            raise self._emptiness("draw")
        self._executable.require_kernels()
        with devices.on_device(self._device):
            text = graphs.to_dot(self._executable.graph)
        if path is not None:
            Path(path).write_text(text, encoding="utf-8")
        return text

    def schedule_synchronize(self) -> None:
        """Wait for the device once this thread's captures have ended, or now if there are none."""
        schedule_synchronize(self._device)

    def reset(self) -> None:
        """Free the graph, or discard the capture that is under way. It can then be captured anew."""
        self._require_open()
        if self._scope is not None:
            self._scope.end(keep=False)
        self._launch = self._executable = self._pool = None
        self._replay = tuple

    def close(self) -> None:
        """Free the graph for good. Closing twice is harmless."""
        if not self._closed:
            self.reset()
            self._closed = True

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def _require_open(self) -> None:
        if self._closed:
            raise GraphError("This graph is closed. Make a new one.")

    def _emptiness(self, verb: str) -> GraphError:
        self._require_open()
        return GraphError(f"This graph holds nothing to {verb}. Record work first, in `with capture(graph):`.")


@contextlib.contextmanager
def capture(graph: Graph, pool: Pool | None = None, stream: Any = None, mode: str | None = None) -> Iterator[int]:
    """Record the block's GPU work into `graph` without running it. Yields the captured stream's handle.

    `stream=None` captures the current stream, or a private one in place of the default stream.
    If the block raises, the graph stays empty and the exception goes on.
    """
    if not isinstance(graph, Graph):
        raise InputError(f"graph must be a graphreplay.Graph, not {graph!r}.")
    handle = graph.begin(pool, stream, mode)
    try:
        yield handle
    except BaseException:
        if graph._scope is not None:
            graph._scope.end(keep=False)
        raise
    graph.end()
