"""One capture from begin to end, and the executable that it yields."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any

from graphreplay.driver import devices, graphs, streams
from graphreplay.errors import CaptureError
from graphreplay.graph import cleanup
from graphreplay.graph.combined_framework import CombinedFramework
from graphreplay.graph.framework import Framework, StreamCapture
from graphreplay.reasons import refuse

_LOCK_SECONDS = 30

# Graphed functions share capture streams, and PyTorch 2.11 its generators' capture state.
capture_stream_lock = threading.RLock()


@contextlib.contextmanager
def lock_capture_streams() -> Iterator[None]:
    if not capture_stream_lock.acquire(timeout=_LOCK_SECONDS):
        raise refuse("capture_failed", "another thread's capture did not end")
    try:
        yield
    finally:
        capture_stream_lock.release()


class GraphExec(cleanup.Finalized):
    """A graph ready to launch. It is freed when dropped, after `wait` has seen its last launch finish."""

    def __init__(self, device: int, stream_capture: StreamCapture, graph: int) -> None:
        self._device = device
        self.wait: Callable[[], None] | None = None
        self.keep_alive: list[object] = []
        self.graph = graph
        self.closers: list[Callable[[], None]] = [stream_capture.close]
        self.launch, self.require_kernels = stream_capture.instantiate(), stream_capture.require_kernels

    def finalize(self) -> None:
        closers, wait, keep_alive = self.closers, self.wait, self.keep_alive

        def teardown() -> None:
            if wait is not None:
                wait()
            for close in closers:
                close()
            keep_alive.clear()

        cleanup.after_all_captures(self._device, teardown)


class CaptureSession:
    """Begins a capture. Each of the three ways to end it puts the stream and the device back."""

    def __init__(
        self,
        framework: Framework | CombinedFramework,
        stream_capture: StreamCapture,
        device: int,
        stream: int,
        mode: str,
        original: Any = None,
    ) -> None:
        self._stream_capture, self._device, self.stream = stream_capture, device, stream
        current = framework.current_stream(device)
        with contextlib.ExitStack() as restore:
            # A relaxed capture does not mind a graph being freed.
            restore.enter_context(cleanup.deferred(pause_collector=mode != "relaxed"))
            restore.enter_context(devices.on_device(device))
            if streams.capture_status(stream) != "none":
                raise CaptureError("The stream is already being captured. End that capture, or pass another stream.")
            if current != stream and streams.capture_status(current) == "none":
                streams.order(current, stream)
                # A capture may queue real work as it begins, and the first launch must follow that.
                restore.callback(streams.order_if_possible, stream, current)
            restore.enter_context(framework.using_stream(device, stream, original))
            stream_capture.begin(stream, mode)
            self._restore = restore.pop_all()

    def finish(self) -> GraphExec:
        with self._ending():
            return GraphExec(self._device, self._stream_capture, self._stream_capture.end())

    def finish_detached(self, use: Callable[[int], None]) -> None:
        """End the capture, and call `use` with its graph, which is freed afterwards."""
        with self._ending():
            graph = self._stream_capture.detach()
            cleanup.after_own_capture(self._device, self._stream_capture.close)
            cleanup.after_own_capture(self._device, functools.partial(graphs.destroy, graph))
            with streams.relaxed():
                use(graph)

    @contextlib.contextmanager
    def _ending(self) -> Iterator[None]:
        """Teardown that is asked for inside waits for the end of the block."""
        with self._restore:
            try:
                yield
            except BaseException as error:
                cleanup.after_own_capture(self._device, self._stream_capture.close)
                if isinstance(error, RuntimeError):
                    raise CaptureError(f"CUDA rejected the capture: {error}") from error
                raise

    def abort(self) -> None:
        with self._restore:
            # The error that made the caller abort is the one to report.
            with contextlib.suppress(RuntimeError):
                self._stream_capture.end()
            cleanup.after_own_capture(self._device, self._stream_capture.close)
