"""Ordering for graphs that share memory but are launched on different streams."""

import functools
import threading
from collections.abc import Callable

from graphreplay.driver import devices, streams


class Queue:
    """Runs its launches one after another. Hold `lock` from `enter` to `leave`. On the CPU that is all it takes."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.last_stream: int | None = 0

    def enter(self, stream: int, may_be_new: bool = False) -> None:
        pass

    def leave(self, stream: int) -> None:
        pass


class LaunchQueue(Queue):
    def __init__(self, device: int) -> None:
        super().__init__()
        self.device, self.last_stream = device, None
        with devices.on_device(device):
            self._finished = streams.Event()

    def enter(self, stream: int, may_be_new: bool = False) -> None:
        # Handle 2 names a different stream in each thread, and a new stream may have a destroyed one's handle.
        if stream != self.last_stream or stream == 2 or may_be_new:
            if self.last_stream == 0:
                self._finished.record(0)
            self._finished.make_stream_wait(stream)
            self.last_stream = stream

    def leave(self, stream: int) -> None:
        # By the time another stream has to wait, this one may be gone or capturing. The default stream never is.
        if stream:
            self._finished.record(stream)

    def wait(self) -> None:
        """Takes no lock, so that a finalizer can call it."""
        if self.last_stream == 0:
            streams.synchronize(0)
        self._finished.synchronize()

    def ordering(self, launch: Callable[[int], None]) -> Callable[[int], None]:
        def ordered_launch(stream: int) -> None:
            with self.lock:
                self.enter(stream)
                launch(stream)
                self.leave(stream)

        return ordered_launch


class CaptureQueue(LaunchQueue):
    """A queue with streams to capture on. Libraries keep a workspace per stream, which its graphs all share."""

    def _new_stream(self, blocking: bool = False) -> int:
        with devices.on_device(self.device):
            return streams.create_stream(blocking)

    @functools.cached_property
    def stream(self) -> int:
        return self._new_stream()

    @functools.cached_property
    def blocking_stream(self) -> int:
        """While this one is captured, CUDA rejects work on the default stream, from every thread."""
        return self._new_stream(blocking=True)

    @functools.cache  # noqa: B019 - queues live for good
    def body_stream(self, depth: int) -> int:
        """For the bodies of conditional nodes that are inside this many others."""
        return self._new_stream()

    @functools.cached_property
    def side_stream(self) -> int:
        """For real work during a capture."""
        return self._new_stream()


_queues: dict[tuple[int, int], CaptureQueue] = {}


def queue_for(device: int, callers_stream: int) -> CaptureQueue:
    """One queue per calling stream: functions used on different streams overlap, as their eager calls would."""
    key = device, callers_stream
    return _queues.get(key) or _queues.setdefault(key, CaptureQueue(device))
