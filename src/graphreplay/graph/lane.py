"""Ordering for graphs that share memory but are launched on different streams."""

import functools
import threading

from graphreplay.driver import devices, streams


class Lane:
    """Runs its launches one after another. Hold `lock` from `enter` to `leave`."""

    def __init__(self, device: int) -> None:
        self.device = device
        self.lock = threading.RLock()
        self.last_stream: int | None = None
        with devices.on_device(device):
            self._finished = streams.Event()
        # Recorded after every launch: by the time another stream needs it, this one may be gone or capturing.
        self.leave = self._finished.record

    def enter(self, stream: int) -> None:
        # Handle 2 names a different stream in each thread.
        if stream != self.last_stream or stream == 2:
            self._finished.hold_back(stream)
            self.last_stream = stream

    def wait(self) -> None:
        self._finished.synchronize()


class CaptureLane(Lane):
    """A lane with streams to capture on. Libraries keep a workspace per stream, which its graphs all share."""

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

    @functools.cached_property
    def side_stream(self) -> int:
        """For real work during a capture."""
        return self._new_stream()


_lanes: dict[tuple[int, int], CaptureLane] = {}


def lane_for(device: int, callers_stream: int) -> CaptureLane:
    """One lane per calling stream: functions used on different streams overlap, as their plain calls would."""
    key = device, callers_stream
    return _lanes.get(key) or _lanes.setdefault(key, CaptureLane(device))
