"""The CUDA backend for PyTorch."""

import functools
import weakref
from collections.abc import Sequence
from typing import Any

import torch

from graphreplay.backend import Capture
from graphreplay.driver import devices
from graphreplay.driver.api import DriverError
from graphreplay.frameworks.adapted.backend import AdaptedCaptureContext
from graphreplay.frameworks.torch import private
from graphreplay.frameworks.torch.backend import TorchBackend
from graphreplay.frameworks.torch.capture import TorchCapture
from graphreplay.frameworks.torch.cuda import allocator, self_test
from graphreplay.frameworks.torch.cuda.mixed_arrays import MixedArrays
from graphreplay.frameworks.torch.cuda.pools import PrivatePool
from graphreplay.frameworks.torch.cuda.target import CudaTarget
from graphreplay.frameworks.torch.memory import TensorMemory
from graphreplay.frameworks.torch.ops import tensors_in
from graphreplay.graph import adapters, cleanup, current_streams
from graphreplay.graph.current_streams import this_thread
from graphreplay.graph.launch_queue import CaptureQueue, queue_for
from graphreplay.graph.pool import Pool
from graphreplay.reasons import Refusal, refuse
from graphreplay.runtime.external.libraries import ExternalLibraries
from graphreplay.runtime.hints import CaptureHints


@functools.cache
def missing_gpu() -> str | None:
    if torch.version.cuda is None:
        return "this build of PyTorch has no CUDA support"
    return None if torch.cuda.device_count() else "PyTorch finds no NVIDIA driver or no GPU"


def is_in_use() -> bool:
    return bool(torch.cuda.is_initialized())


class CudaCaptureContext:
    """Only graphs hold the memory, so that it goes with the last of them."""

    def __init__(self, optimize: bool, pool: Pool | None, short_trials: bool) -> None:
        self._optimize, self._is_shared, self._short_trials = optimize, pool is not None, short_trials
        self._queues: dict[int, CaptureQueue]
        self._memory: weakref.WeakValueDictionary[int, PrivatePool]
        self._unshared: weakref.WeakValueDictionary[int, PrivatePool] = weakref.WeakValueDictionary()
        self._adapted = AdaptedCaptureContext(optimize, pool, short_trials)
        # Functions that share memory share the launch queue too, which orders their launches.
        own: Any = {}, weakref.WeakValueDictionary()
        self._queues, self._memory = own if pool is None else pool._shared(("graphed functions", 0), lambda: own)

    def trim(self) -> None:
        for device in self._queues:
            cleanup.after_all_captures(device, torch.cuda.empty_cache)

    def record(self, arrays: Sequence[Any], pinned: set[int], reached: Sequence[Any], hints: CaptureHints) -> Capture:
        tensors = tensors_in([*arrays, *reached])
        if len(tensors) < len(arrays) + len(reached):
            ExternalLibraries(hints).note((), [*arrays, *reached], frozenset())
        if hints.has_external and hints.has_run and not hints.reaches_torch and hints.device is None:
            return self._adapted.record(arrays, pinned, reached, hints)
        found = [hints.device] if hints.device is not None else [array.device for array in tensors if array.is_cuda]
        device = found[0].index if found else private.current_device()
        if device not in self._queues:
            # The pool cannot use the blocks that warm-up left in the cache, nor free them during a capture.
            cleanup.after_all_captures(device, torch.cuda.empty_cache)
        queue = self._queues.setdefault(device, queue_for(device, private.current_raw_stream(device)))
        try:
            if (obstacle := allocator.obstacle(device)) is not None:
                raise Refusal(obstacle)
            if fault := self_test.faults(device).capture:
                raise refuse("version", fault)
            if hints.has_external and device != private.current_device():
                raise refuse("several_devices", f"it mixes libraries on cuda:{device}, which is not current")
            pool = self._pool_for(device, hints)
            memory = TensorMemory(torch.device("cuda", device), pool.arena)
            target = functools.partial(CudaTarget, queue, pool, self._short_trials)
            return TorchCapture(memory, target, arrays, pinned, reached, hints, self._optimize)
        except (torch.OutOfMemoryError, DriverError):
            raise refuse("out_of_memory", "there is no memory for copies of its arguments") from None

    def _pool_for(self, device: int, hints: CaptureHints) -> PrivatePool:
        if hints.keeps_history:
            # Other graphs would overwrite what it saves for its backward pass.
            return PrivatePool(device)
        # Other functions may run during an eager call, and an argument may be another graph's borrowed result.
        pools, is_shared = (self._unshared, False) if hints.has_breaks else (self._memory, self._is_shared)
        return pools.get(device) or pools.setdefault(device, PrivatePool(device, is_shared))


class CudaBackend(TorchBackend):
    name = "cuda"
    capture_context = CudaCaptureContext
    synchronize = staticmethod(current_streams.wait)

    def __init__(self) -> None:
        torch.cuda.init()
        super().__init__("cuda")
        self.arrays = MixedArrays()

    def is_capturing(self) -> bool:
        if not this_thread.has_context:
            devices.ensure_context(private.current_device())
            this_thread.has_context = True
        if adapters.active and current_streams.is_capturing():
            return True
        # The default stream cannot be captured, and asking costs more than this test.
        return private.current_raw_stream(private.CURRENT_DEVICE) != 0 and private.is_capturing()
