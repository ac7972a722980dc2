"""What a capture needs from a framework: its current stream, its allocator and its random state."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from graphreplay.driver import devices, graphs, streams
from graphreplay.driver.api import DriverError
from graphreplay.graph.layouts import ArrayFacts
from graphreplay.graph.pool import Pool

T = TypeVar("T")


class StreamCapture:
    """Owns one graph, from the start of its capture until `close`. This one captures with the driver alone."""

    def __init__(self) -> None:
        self._stream = self._graph = self._executable = 0

    def begin(self, stream: int, mode: str) -> None:
        streams.begin_capture(stream, mode)
        self._stream = stream

    def end(self) -> int:
        """End the capture, even an invalid one, and return the graph or raise."""
        self._graph = streams.end_capture(self._stream)
        return self._graph

    def detach(self) -> int:
        """As `end`, but the graph is the caller's, who launches it once, through `launch_detached`."""
        graph, self._graph = self.end(), 0
        return graph

    def launch_detached(self, launch: Callable[[int], None], stream: int) -> None:
        launch(stream)

    def instantiate(self) -> Callable[[int], None]:
        self._executable = graphs.instantiate(self._graph)
        return graphs.launcher(self._executable)

    def require_kernels(self) -> None:
        """Raise if a library may have unloaded one of the graph's kernels. The driver alone cannot tell."""

    def close(self) -> None:
        executable, graph, self._executable, self._graph = self._executable, self._graph, 0, 0
        graphs.destroy(graph, executable)


def discard_capture(stream: int) -> None:
    """End whatever capture the stream is in. Ending an invalid one reports an error, and ends it too."""
    with contextlib.suppress(DriverError):
        graphs.destroy(streams.end_capture(stream))


class PeakMemory:
    """The peak memory of each of several runs. This one is for memory that no allocator reports, and finds 0.

    That is safe, since CUDA itself refuses a raw allocation during the capture.
    """

    def __init__(self) -> None:
        self._runs = 0

    def measure(self, function: Callable[[], T]) -> T:
        self._runs += 1
        return function()

    def peaks(self) -> list[int]:
        """For each function measured, the most bytes that it had allocated at once."""
        return [0] * self._runs


class Framework:
    """The base class serves raw launches, whose caller names the stream and owns the memory."""

    def current_device(self) -> int:
        return devices.current_device()

    def current_stream(self, device: int, /) -> int:
        return 0

    def is_capturing(self) -> bool:
        return False

    def using_stream(self, device: int, stream: int, original: Any = None) -> contextlib.AbstractContextManager[object]:
        """`original` is the user's object that the handle came from."""
        return contextlib.nullcontext()

    def keeps_memory(self, device: int) -> bool:
        """False if its allocator would hand a graph's memory back to CUDA, which only a relaxed capture allows."""
        return True

    def stream_capture(self, device: int, pool: Pool) -> StreamCapture:
        return StreamCapture()

    def allocating(self, device: int, pool: Pool, stream: int) -> contextlib.AbstractContextManager[object]:
        """Send this thread's allocations to the pool, outside any capture."""
        return contextlib.nullcontext()

    def peak_memory(self, device: int) -> contextlib.AbstractContextManager[PeakMemory]:
        return contextlib.nullcontext(PeakMemory())

    def facts_of(self, array: Any) -> ArrayFacts | None:
        """None unless the array is the framework's."""
        return None

    def copy_arrays(self, targets: Sequence[Any], sources: Sequence[Any], device: int, stream: int) -> bool:
        """False, with nothing copied, unless all are the framework's."""
        return False


# Frameworks register here, because imports only point down. A finder answers once its framework is imported.
finders: list[Callable[[], Framework | None]] = []


def active_framework() -> Framework:
    return next((framework for find in finders if (framework := find())), Framework())
