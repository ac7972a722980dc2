"""Each library's current stream, and the one for launchers that have none."""

import contextlib
import logging
import threading
from collections.abc import Iterable, Iterator

from graphreplay.driver import api, streams
from graphreplay.graph import adapters
from graphreplay.graph.framework import active_framework

_log = logging.getLogger("graphreplay")


class _Thread(threading.local):
    capture_stream: int | None = None  # the stream of the innermost capture
    requests = 0
    has_context = False  # a new thread has none until the CUDA runtime happens to give it one


this_thread = _Thread()


class StreamHandle(int):
    """An int that also has the CUDA stream protocol."""

    __slots__ = ()

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, int(self)


def current_stream() -> int:
    """The handle of the stream to launch on, for launchers such as Numba and cuda-bindings that have no current one.

    During a capture it is the captured stream. Otherwise it is PyTorch's or CuPy's current one, or 0 for the default.
    """
    this_thread.requests += 1
    return StreamHandle(stream_to_launch_on())


def stream_to_launch_on() -> int:
    capture_stream = this_thread.capture_stream
    framework = active_framework()
    found = [framework.current_stream(framework.current_device()), *library_streams()]
    if capture_stream is not None:
        found = [each for each in found if _is_capturing(each)] or [capture_stream]
    return next(filter(None, found), 0)


def library_streams(among: Iterable[adapters.Adapter] | None = None) -> list[int]:
    if among is None:
        # Asking a library that has yet to use the GPU could start CUDA, or fail for the lack of it.
        among = adapters.active if adapters.present() and api.has_context() else ()
    try:
        return [stream for each in among if (stream := each.current_stream()) is not None]
    except Exception:
        before = len(adapters.active)
        if len(working_adapters()) == before:
            raise
        return library_streams()


def working_adapters() -> list[adapters.Adapter]:
    """Drops the adapters of libraries that import but cannot start, as one built for a newer driver does."""
    for adapter in list(adapters.present()):
        try:
            adapter.current_stream()
        except Exception:
            _log.info("%s cannot use the GPU, and is left out.", adapter.packages[0], exc_info=True)
            adapters.active[:] = [each for each in adapters.active if each is not adapter]
    return list(adapters.active)


def _is_capturing(stream: int | None) -> bool:
    return bool(stream) and stream not in streams.LEGACY_STREAMS and streams.capture_status(stream or 0) != "none"


def is_capturing() -> bool:
    """Whether work that this thread launches through an adapted library or `current_stream` joins a capture."""
    if adapters.active and any(map(_is_capturing, filter(None, library_streams(adapters.active)))):
        return True
    return this_thread.capture_stream is not None and _is_capturing(this_thread.capture_stream)


@contextlib.contextmanager
def using_capture_stream(stream: int, to: Iterable[adapters.Adapter]) -> Iterator[None]:
    with contextlib.ExitStack() as exits:
        exits.callback(setattr, this_thread, "capture_stream", this_thread.capture_stream)
        this_thread.capture_stream = stream
        for adapter in to:
            exits.enter_context(adapter.using_stream(stream))
        yield


@contextlib.contextmanager
def ordered_with(others: Iterable[int], stream: int) -> Iterator[None]:
    """The block's work on `stream` follows what the others have queued, and they wait for it."""
    others = [each for each in set(others) if each != stream and not _is_capturing(each)]
    for each in others:
        streams.order_if_possible(each, stream)
    try:
        yield
    finally:
        for each in others:
            streams.order_if_possible(stream, each)


def wait() -> None:
    """For the work queued on all current streams."""
    framework = active_framework()
    for stream in {framework.current_stream(framework.current_device()), *library_streams()}:
        streams.synchronize(stream)
