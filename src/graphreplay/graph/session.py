"""One stream capture from begin to end, the executable that it yields, and the nesting of manual captures."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any

from graphreplay.driver import devices, graphs, streams
from graphreplay.errors import CaptureError, GraphError
from graphreplay.graph import cleanup
from graphreplay.graph.combined_framework import CombinedFramework
from graphreplay.graph.framework import Framework, StreamCapture, active_framework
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


class _Thread(threading.local):
    def __init__(self) -> None:
        self.scopes: list[CaptureScope] = []
        self.devices_to_synchronize: set[int] = set()


_thread = _Thread()


class CaptureScope:
    """A manual capture that is open on this thread. They end innermost first.

    `close(keep)` ends the capture. `owner` is None if the capture is someone else's.
    """

    def __init__(self, owner: Any, close: Callable[[bool], None]) -> None:
        self.owner, self._close = owner, close
        self._abandoned = False
        _thread.scopes.append(self)

    def end(self, keep: bool) -> None:
        scopes = _thread.scopes
        if self not in scopes:
            raise GraphError("A capture must end on the thread that began it.")
        if self is not scopes[-1]:
            # Its streams can be put back only after theirs.
            self._abandoned = True
            if keep:
                raise GraphError("Captures must end innermost first. This one is discarded once the inner ones end.")
            return
        try:
            scopes.pop()._close(keep and not self._abandoned)
        finally:
            while scopes and scopes[-1]._abandoned:
                scopes.pop()._close(False)
            if self.owner is not None:
                _synchronize_if_asked()


def current_capture() -> Any:
    """The `Graph` or `UpdatingGraph` of this thread's outermost capture, or None."""
    return next((scope.owner for scope in _thread.scopes if scope.owner is not None), None)


def innermost_capture() -> Any:
    return _thread.scopes[-1].owner if _thread.scopes else None


def schedule_synchronize(device: int) -> None:
    _thread.devices_to_synchronize.add(device)
    _synchronize_if_asked()


def _synchronize_if_asked() -> None:
    """Waiting for the device would invalidate any capture that is still open."""
    asked = _thread.devices_to_synchronize
    if asked and not _thread.scopes and not active_framework().is_capturing():
        while asked:
            devices.synchronize(asked.pop())
