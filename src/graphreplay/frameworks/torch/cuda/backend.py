"""The CUDA backend for PyTorch."""

import functools
import weakref
from collections.abc import Sequence
from typing import Any

import torch

from graphreplay.backend import Recording
from graphreplay.driver import devices
from graphreplay.frameworks.adapted.backend import AdaptedCaptureContext
from graphreplay.frameworks.torch import private
from graphreplay.frameworks.torch.base import TorchBackend
from graphreplay.frameworks.torch.cuda import allocator, self_test
from graphreplay.frameworks.torch.cuda.mixed import MixedRecording
from graphreplay.frameworks.torch.cuda.mixed_arrays import MixedArrays, tensors_among
from graphreplay.frameworks.torch.cuda.pools import PrivatePool
from graphreplay.frameworks.torch.cuda.recording import CudaRecording
from graphreplay.frameworks.torch.tracing import Tracer
from graphreplay.graph import adapters, current, quiet
from graphreplay.graph.current import this_thread
from graphreplay.graph.launch_queue import CaptureQueue, queue_for
from graphreplay.graph.pool import Pool
from graphreplay.reasons import Refusal, refuse


@functools.cache
def missing_gpu() -> str | None:
    if torch.version.cuda is None:
        return "this build of PyTorch has no CUDA support"
    return None if torch.cuda.device_count() else "PyTorch finds no NVIDIA driver or no GPU"


def is_in_use() -> bool:
    return bool(torch.cuda.is_initialized())


class CudaBackend(TorchBackend):
    name = "cuda"

    def __init__(self) -> None:
        torch.cuda.init()
        super().__init__("cuda")
        self.arrays = MixedArrays()

    def is_capturing(self) -> bool:
        if not this_thread.has_context:
            devices.ensure_context(private.current_device())
            this_thread.has_context = True
        if adapters.active and current.is_capturing():
            return True
        # The default stream cannot be captured, and asking costs more than this test.
        return private.current_raw_stream(private.CURRENT_DEVICE) != 0 and private.is_capturing()

    def synchronize(self) -> None:
        current.wait()

    def capture_context(self, optimize: bool, pool: Pool | None, short_trials: bool) -> "CudaCaptureContext":
        return CudaCaptureContext(optimize, pool, short_trials)


class CudaCaptureContext:
    """Only graphs hold the memory, so that it goes with the last of them."""

    def __init__(self, optimize: bool, pool: Pool | None, short_trials: bool) -> None:
        self._optimize, self._is_shared, self._short_trials = optimize, pool is not None, short_trials
        self._queues: dict[int, CaptureQueue]
        self._memory: weakref.WeakValueDictionary[int, PrivatePool]
        self._unshared: weakref.WeakValueDictionary[int, PrivatePool] = weakref.WeakValueDictionary()
        self._adapted = AdaptedCaptureContext(optimize, pool)
        # Functions that share memory share the lane too, which orders their launches.
        own: Any = {}, weakref.WeakValueDictionary()
        self._queues, self._memory = own if pool is None else pool._parts.setdefault(("graphed functions", 0), own)

    def trim(self) -> None:
        for device in self._queues:
            quiet.when_quiet(device, torch.cuda.empty_cache)

    def record(self, arrays: Sequence[Any], pinned: set[int], reached: Sequence[Any], hints: Any) -> Recording:
        tensors = tensors_among([*arrays, *reached])
        if len(tensors) < len(arrays) + len(reached):
            hints = hints or Tracer("cuda")
            hints.guests.note((), [*arrays, *reached], frozenset())
            hints.guests.forget_arrays()
        has_guests = hints is not None and bool(hints.guests)
        if has_guests and hints.has_run and not hints.guests.meets_torch and hints.device is None:
            return self._adapted.record(arrays, pinned, reached, hints)
        known = [hints.device] if hints is not None and hints.device is not None else []
        found = known or [array.device for array in tensors if array.is_cuda]
        device = found[0].index if found else private.current_device()
        if device not in self._queues:
            # The pool cannot use the blocks that warm-up left in the cache, nor free them during a capture.
            quiet.when_quiet(device, torch.cuda.empty_cache)
        queue = self._queues.setdefault(device, queue_for(device, private.current_raw_stream(device)))
        try:
            if (obstacle := allocator.obstacle(device)) is not None:
                raise Refusal(obstacle)
            if fault := self_test.faults(device).capture:
                raise refuse("version", fault)
            if hints is not None and hints.keeps_history:
                # Other graphs would overwrite what it saves for its backward pass.
                part = PrivatePool(device)
            elif hints is not None and hints.is_cut:
                # Other functions may run during an eager call, and an argument may be another graph's borrowed result.
                part = self._unshared.get(device) or self._unshared.setdefault(device, PrivatePool(device))
            else:
                part = self._memory.get(device) or self._memory.setdefault(device, PrivatePool(device, self._is_shared))
            kind = MixedRecording if has_guests else CudaRecording
            if device != private.current_device():
                if has_guests:
                    raise refuse("several_devices", f"it mixes libraries on cuda:{device}, which is not current")
                kind = _OtherDeviceRecording
            return kind(queue, part, arrays, pinned, reached, hints, self._optimize, self._short_trials)
        except torch.OutOfMemoryError:
            raise refuse("out_of_memory", "there is no memory for copies of its arguments") from None


class _OtherDeviceRecording(CudaRecording):
    """For tensors on a device that is not the current one. The current device is part of the signature."""

    def finish(self, *arguments: Any, **keywords: Any) -> Any:
        executable = super().finish(*arguments, **keywords)
        executable.run = devices.on_device(self.target.index)(executable.run)
        return executable
