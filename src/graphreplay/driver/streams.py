"""Streams, events and stream capture."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from graphreplay.driver.api import DriverError, bindings, call

LEGACY_STREAMS = (0, 1)
CAPTURE_MODES = ("global", "thread_local", "relaxed")


def create_stream(blocking: bool = False) -> int:
    flags = bindings().CUstream_flags
    return int(call("cuStreamCreate", int(flags.CU_STREAM_DEFAULT if blocking else flags.CU_STREAM_NON_BLOCKING)))


def is_blocking(stream: int) -> bool:
    """Whether it and the default stream wait for each other."""
    return not int(call("cuStreamGetFlags", stream)) & int(bindings().CUstream_flags.CU_STREAM_NON_BLOCKING)


def synchronize(stream: int) -> None:
    call("cuStreamSynchronize", stream)


def waiter() -> Callable[[int], bool]:
    """`synchronize` for the replay path. Its result says whether all went well."""
    wait = bindings().cuStreamSynchronize
    return lambda stream: not wait(stream)[0]


class Event:
    """An event without timing. Its owner closes it, or keeps it for the life of the process."""

    def __init__(self) -> None:
        driver = bindings()
        self._handle = call("cuEventCreate", int(driver.CUevent_flags.CU_EVENT_DISABLE_TIMING))
        self._record = driver.cuEventRecord

    def record(self, stream: int) -> None:
        (status,) = self._record(self._handle, stream)
        if status:
            raise DriverError("cuEventRecord", status)

    def make_stream_wait(self, stream: int) -> None:
        call("cuStreamWaitEvent", stream, self._handle, 0)

    def synchronize(self) -> None:
        call("cuEventSynchronize", self._handle)

    def is_done(self) -> bool:
        return not bindings().cuEventQuery(self._handle)[0]

    def close(self) -> None:
        call("cuEventDestroy", self._handle)


def order(first: int, then: int) -> None:
    """Make the work queued next on `then` wait for what is queued on `first`."""
    event = Event()
    try:
        event.record(first)
        event.make_stream_wait(then)
    finally:
        event.close()


def order_if_possible(first: int, then: int) -> None:
    if capture_status(first) == capture_status(then) == "none":
        order(first, then)


def _mode(name: str) -> Any:
    return getattr(bindings().CUstreamCaptureMode, f"CU_STREAM_CAPTURE_MODE_{name.upper()}")


def begin_capture(stream: int, mode: str) -> None:
    call("cuStreamBeginCapture", stream, _mode(mode))


def end_capture(stream: int) -> int:
    return int(call("cuStreamEndCapture", stream))


def capture_status(stream: int) -> str:
    """One of "none", "active" and "invalidated", or "blocked" for the default stream beside a blocking capture."""
    try:
        return str(call("cuStreamIsCapturing", stream).name).rpartition("_")[2].lower()
    except DriverError as error:
        if error.name == "CUDA_ERROR_STREAM_CAPTURE_IMPLICIT":
            return "blocked"
        raise


def blocking_stream_is_capturing() -> bool:
    return capture_status(LEGACY_STREAMS[1]) == "blocked"


def graph_under_capture(stream: int) -> int:
    # The results that follow the graph differ between cuda-bindings 12 and 13.
    status, _, graph, *_ = call("cuStreamGetCaptureInfo", stream)
    if not status.name.endswith("ACTIVE"):
        raise DriverError("stream capture", "CUDA_ERROR_STREAM_CAPTURE_INVALIDATED")
    return int(graph)


@contextlib.contextmanager
def relaxed() -> Iterator[None]:
    """Let this thread allocate and wait, whatever is being captured."""
    previous = call("cuThreadExchangeStreamCaptureMode", _mode("relaxed"))
    try:
        yield
    finally:
        call("cuThreadExchangeStreamCaptureMode", previous)
