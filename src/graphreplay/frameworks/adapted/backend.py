"""The CUDA backend for a process without PyTorch."""

import weakref
from collections.abc import Callable, Hashable
from typing import Any, NoReturn

from graphreplay.backend import Arrays
from graphreplay.driver import devices
from graphreplay.frameworks.adapted.arrays import AdaptedArrays
from graphreplay.frameworks.adapted.capture import AdaptedCapture
from graphreplay.frameworks.adapted.tracer import AdaptedDryRun, AdaptedTracer
from graphreplay.graph import cleanup, current_streams
from graphreplay.graph.arena import Arena
from graphreplay.graph.launch_queue import CaptureQueue, queue_for
from graphreplay.graph.pool import Pool
from graphreplay.runtime.hints import CaptureRequest


class AdaptedCaptureContext:
    """Only graphs hold the memory, so that it goes with the last of them."""

    def __init__(self, pool: Pool | None) -> None:
        self._queues: dict[int, CaptureQueue]
        self._arenas: weakref.WeakValueDictionary[int, Arena]
        own: Any = {}, weakref.WeakValueDictionary()
        self._queues, self._arenas = own if pool is None else pool._shared(("adapted functions", 0), lambda: own)

    def trim(self) -> None:
        pass

    def record(self, request: CaptureRequest) -> AdaptedCapture:
        device = devices.current_device()
        if device not in self._queues:
            # The arena cannot use the blocks that warm-up left in the libraries' caches.
            for adapter in request.hints.adapters:
                cleanup.after_all_captures(device, adapter._trim)
        callers_stream = next(filter(None, current_streams.library_streams()), 0)
        queue = self._queues.setdefault(device, queue_for(device, callers_stream))
        arena = self._arenas.get(device) or self._arenas.setdefault(device, Arena(device))
        return AdaptedCapture(queue, arena, request)


class AdaptedBackend:
    name = "cuda"
    ambient_names: tuple[str, ...] = ("current device",)
    obstacle = checkpoint = staticmethod(lambda: None)
    tracer, dry_run, capture_context = AdaptedTracer, AdaptedDryRun, AdaptedCaptureContext
    synchronize = staticmethod(current_streams.wait)

    def __init__(self) -> None:
        self.arrays: Arrays = AdaptedArrays()
        self.may_be_in_checkpoint: Callable[[], object] = bool
        self.is_profiling: Callable[[], object] = bool

    def ambient(self) -> tuple[Hashable, ...]:
        return (devices.current_device(),)

    def ambient_matcher(self, unused: frozenset[str], /) -> Callable[[], bool]:
        device = devices.current_device()
        return (lambda: True) if devices.device_count() == 1 else lambda: devices.current_device() == device

    def restore_ambient(self, settings: tuple[Any, ...]) -> None:
        if settings != self.ambient():
            devices.set_device(settings[0])

    def is_capturing(self) -> bool:
        if not current_streams.this_thread.has_context:
            devices.ensure_context(0)
            current_streams.this_thread.has_context = True
        return current_streams.is_capturing()

    def resumption(self, progress: Any) -> NoReturn:
        raise AssertionError("These graphs have no breaks.")

    def labelled(self, name: str) -> NoReturn:
        raise AssertionError("There is no profiler to tell.")
