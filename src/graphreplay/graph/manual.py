"""Graphs that the user captures and replays."""

import contextlib
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from graphreplay.driver import api, devices, streams
from graphreplay.errors import GraphError, InputError
from graphreplay.graph.framework import Framework, NoFramework, active_framework
from graphreplay.graph.pool import Pool
from graphreplay.graph.session import Executable, Session

# Reused, because libraries keep a workspace for every stream that they have seen.
_idle_streams: defaultdict[int, list[int]] = defaultdict(list)


def is_supported() -> bool:
    """Whether this machine can capture and replay CUDA graphs."""
    return api.unsupported_cause() is None


class Graph:
    """GPU work recorded once and launched many times, on the memory that it was recorded with."""

    def __init__(self, device: Any = None, mode: str = "thread_local") -> None:
        self._mode = _checked_mode(mode)
        api.bindings()
        self._device = _device_index(device)
        self._framework: Framework = NoFramework()
        self._pool: Pool | None = None
        self._session: Session | None = None
        self._executable: Executable | None = None
        self._private_stream: int | None = None

    @property
    def pool(self) -> Pool:
        """The pool that holds this graph's memory. Pass it to another capture to share."""
        if self._pool is None:
            self._pool = Pool()
        return self._pool

    def replay(self, stream: Any = None) -> None:
        """Launch the graph on `stream`, by default the current one."""
        executable, framework, device = self._executable, self._framework, self._device
        if executable is None:
            raise GraphError("This graph holds nothing to replay. Record work first, in `with capture(graph):`.")
        handle = framework.current_stream(device) if stream is None else _stream_handle(stream)
        with devices.on_device(device):
            executable.launch(handle)

    def reset(self) -> None:
        """Free the graph. It can then be captured anew."""
        if self._session is not None:
            raise GraphError("This graph is being captured. Leave its `with capture(graph):` block first.")
        self._executable = self._pool = None

    def _begin(self, pool: Pool | None, stream: Any, mode: str | None) -> int:
        if self._session is not None:
            raise GraphError("This graph is already being captured.")
        if self._executable is not None:
            raise GraphError("This graph already holds a capture. Call its reset() first, or make a new Graph.")
        if not isinstance(pool, Pool | None):
            raise InputError(f"pool must be a graphreplay.Pool or None, not {pool!r}.")
        mode = self._mode if mode is None else _checked_mode(mode)
        pool = pool or self.pool
        framework = active_framework()
        handle = self._stream_to_capture(framework, stream)
        try:
            self._session = Session(framework, framework.recorder(self._device, pool), self._device, handle, mode)
        except BaseException:
            self._leave()
            raise
        self._framework, self._pool = framework, pool
        return handle

    def _stream_to_capture(self, framework: Framework, stream: Any) -> int:
        handle = framework.current_stream(self._device) if stream is None else _stream_handle(stream)
        if handle not in streams.LEGACY_STREAMS:
            return handle
        if stream is not None:
            raise InputError("The default stream cannot be captured. Pass another stream, or None for a private one.")
        try:
            self._private_stream = _idle_streams[self._device].pop()
        except IndexError:
            with devices.on_device(self._device):
                self._private_stream = streams.create_stream()
        return self._private_stream

    def _end(self, keep: bool) -> None:
        assert self._session is not None
        try:
            if keep:
                self._executable = self._session.finish()
            else:
                self._session.abort()
        finally:
            self._leave()

    def _leave(self) -> None:
        if self._private_stream is not None:
            _idle_streams[self._device].append(self._private_stream)
        self._session = self._private_stream = None


@contextlib.contextmanager
def capture(graph: Graph, pool: Pool | None = None, stream: Any = None, mode: str | None = None) -> Iterator[int]:
    """Record the block's GPU work into `graph` without running it. Yields the captured stream's handle.

    `stream=None` captures the current stream, or a private one in place of the default stream.
    If the block raises, the graph stays empty and the exception goes on.
    """
    if not isinstance(graph, Graph):
        raise InputError(f"graph must be a graphreplay.Graph, not {graph!r}.")
    handle = graph._begin(pool, stream, mode)
    try:
        yield handle
    except BaseException:
        graph._end(keep=False)
        raise
    graph._end(keep=True)


def _checked_mode(mode: str) -> str:
    if mode not in streams.CAPTURE_MODES:
        raise InputError(f"mode must be one of {streams.CAPTURE_MODES}, not {mode!r}.")
    return mode


def _device_index(device: Any) -> int:
    kind, _, index = (f"cuda:{device}" if type(device) is int else str(device or "cuda")).partition(":")
    if kind == "cuda" and not index:
        return active_framework().current_device()
    count = devices.device_count()
    if kind != "cuda" or not index.isdigit() or int(index) >= count:
        raise InputError(f"device must name one of this machine's {count} CUDA devices, not {device!r}.")
    return int(index)


def _stream_handle(stream: Any) -> int:
    if hasattr(stream, "__cuda_stream__"):
        return int(stream.__cuda_stream__()[1])
    handle = getattr(stream, "cuda_stream", stream)
    if isinstance(handle, bool | float) or not hasattr(handle, "__int__") or int(handle) < 0:
        raise InputError(f"stream must be a CUDA stream or its handle, not {stream!r}.")
    return int(handle)
