"""What a framework lends to a capture: its current stream, its allocator and its random state."""

import contextlib
from collections.abc import Callable
from typing import Protocol

from graphreplay.driver import devices, graphs, streams
from graphreplay.driver.api import DriverError
from graphreplay.graph.pool import Pool


class Recorder(Protocol):
    """Owns one graph, from the start of its capture until `close`."""

    def begin(self, stream: int, mode: str) -> None: ...

    def end(self) -> int:
        """End the capture, even an invalid one, and return the graph or raise."""

    def instantiate(self) -> Callable[[int], None]:
        """Return a function that launches the graph on a stream."""

    def close(self) -> None: ...


class Framework(Protocol):
    def current_device(self) -> int: ...

    def current_stream(self, device: int) -> int: ...

    def is_capturing(self) -> bool: ...

    def using_stream(self, device: int, stream: int) -> contextlib.AbstractContextManager[object]: ...

    def recorder(self, device: int, pool: Pool) -> Recorder: ...


class DriverRecorder:
    """A capture made with the driver alone."""

    def __init__(self) -> None:
        self._stream = self._graph = self._executable = 0

    def begin(self, stream: int, mode: str) -> None:
        streams.begin_capture(stream, mode)
        self._stream = stream

    def end(self) -> int:
        self._graph = streams.end_capture(self._stream)
        return self._graph

    def instantiate(self) -> Callable[[int], None]:
        self._executable = graphs.instantiate(self._graph)
        return graphs.launcher(self._executable)

    def close(self) -> None:
        executable, graph, self._executable, self._graph = self._executable, self._graph, 0, 0
        if executable:
            graphs.destroy_executable(executable)
        if graph:
            graphs.destroy_graph(graph)


def discard_capture(stream: int) -> None:
    """End whatever capture the stream is in. Ending an invalid one reports an error, and ends it too."""
    with contextlib.suppress(DriverError):
        graphs.destroy_graph(streams.end_capture(stream))


class NoFramework:
    """Raw launches: the caller names the stream and owns the memory."""

    def current_device(self) -> int:
        return devices.current_device()

    def current_stream(self, device: int) -> int:
        return 0

    def is_capturing(self) -> bool:
        return False

    def using_stream(self, device: int, stream: int) -> contextlib.AbstractContextManager[object]:
        return contextlib.nullcontext()

    def recorder(self, device: int, pool: Pool) -> Recorder:
        return DriverRecorder()


# Adapters register here, because imports only point down. A finder answers once its framework is imported.
finders: list[Callable[[], Framework | None]] = []


def active_framework() -> Framework:
    return next((framework for find in finders if (framework := find())), NoFramework())
