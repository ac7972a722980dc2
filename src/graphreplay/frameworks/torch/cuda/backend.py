"""The CUDA backend for PyTorch. It also takes the adapted libraries' arrays."""

import functools
import operator
import weakref
from collections.abc import Callable, Sequence
from types import CodeType
from typing import Any

import torch

from graphreplay.backend import Capture
from graphreplay.driver import devices
from graphreplay.driver.api import DriverError
from graphreplay.frameworks.adapted.arrays import AdaptedArrays
from graphreplay.frameworks.adapted.backend import AdaptedCaptureContext
from graphreplay.frameworks.torch import private
from graphreplay.frameworks.torch.arrays import TorchArrays
from graphreplay.frameworks.torch.backend import TorchBackend
from graphreplay.frameworks.torch.capture import TorchCapture
from graphreplay.frameworks.torch.cuda import allocator, self_test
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
from graphreplay.runtime.hints import CaptureHints, CaptureRequest
from graphreplay.runtime.inputs import NO_ROOM

_TORCH = TorchArrays()


def _by_its_library(name: str) -> Any:
    for_tensors = getattr(_TORCH, name)

    def method(self: "MixedArrays", array: Any, *others: Any, **keywords: Any) -> Any:
        chosen = for_tensors if isinstance(array, torch.Tensor) else getattr(self._adapted, name)
        return chosen(array, *others, **keywords)

    return method


class MixedArrays(TorchArrays):
    """Tensors and the adapted libraries' arrays, as one kind."""

    placement, put_back, words, linked, not_copied, write_count = map(
        _by_its_library, ("placement", "put_back", "words", "linked", "not_copied", "write_count")
    )
    describe, copy, alias, before_writes, write, resized, narrowed = map(
        _by_its_library, ("describe", "copy", "alias", "before_writes", "write", "resized", "narrowed")
    )
    scale_of, scaled_difference, difference = map(_by_its_library, ("scale_of", "scaled_difference", "difference"))

    def __init__(self) -> None:
        self._adapted = AdaptedArrays()
        self.refresh()

    def refresh(self) -> None:
        adapted = self._adapted
        adapted.refresh()
        self.array_types, self.launchers = _TORCH.array_types + adapted.array_types, adapted.launchers
        self.framework_modules = _TORCH.framework_modules + adapted.framework_modules
        self.internals = _TORCH.internals + adapted.internals

    def is_compiler(self, code: CodeType, module: dict[str, Any]) -> bool:
        return self._adapted.is_compiler(code, module) or _TORCH.is_compiler(code, module)

    def is_adapted(self, array: Any) -> bool:
        return not isinstance(array, torch.Tensor)

    def objection(self, name: str) -> Any:
        return self._adapted.objection(name)

    def attributes_of(self, value: object) -> Any:
        return self._adapted.attributes_of(value) or _TORCH.attributes_of(value)

    def understands(self, value: object) -> bool:
        return super().understands(value) or self._adapted.understands(value)

    def format(self, description: tuple[Any, ...]) -> dict[str, str]:
        return (self._adapted if isinstance(description[1], type) else _TORCH).format(description)

    def matcher(self, arrays: Sequence[Any]) -> Callable[..., bool]:
        if not any(map(self.is_adapted, arrays)):
            return super().matcher(arrays)
        if all(map(self.is_adapted, arrays)):
            return self._adapted.matcher(arrays)
        classes, expected = list(map(type, arrays)), list(map(self.describe, arrays))
        return lambda *given: (
            all(map(operator.is_, map(type, given), classes))
            and list(map(self.describe, given)) == expected
            and len(set(map(id, given))) == len(given)
        )

    # These serve eager functions, which a call with adapted arrays cannot have.

    def shares_memory(self, array: Any, others: Sequence[Any]) -> bool:
        return not self.is_adapted(array) and super().shares_memory(array, tensors_in(others))

    def probe(self, arrays: Sequence[Any]) -> Callable[[], tuple[list[bool], bool]]:
        return (self._adapted if any(map(self.is_adapted, arrays)) else _TORCH).probe(arrays)


@functools.cache
def missing_gpu() -> str | None:
    if torch.version.cuda is None:
        return "this build of PyTorch has no CUDA support"
    return None if torch.cuda.device_count() else "PyTorch finds no NVIDIA driver or no GPU"


def is_in_use() -> bool:
    return bool(torch.cuda.is_initialized())


class CudaCaptureContext:
    """Only graphs hold the memory, so that it goes with the last of them."""

    def __init__(self, pool: Pool | None) -> None:
        self._is_shared = pool is not None
        self._queues: dict[int, CaptureQueue]
        self._memory: weakref.WeakValueDictionary[int, PrivatePool]
        self._unshared: weakref.WeakValueDictionary[int, PrivatePool] = weakref.WeakValueDictionary()
        self._adapted = AdaptedCaptureContext(pool)
        # Functions that share memory share the launch queue too, which orders their launches.
        own: Any = {}, weakref.WeakValueDictionary()
        self._queues, self._memory = own if pool is None else pool._shared(("graphed functions", 0), lambda: own)

    def trim(self) -> None:
        for device in self._queues:
            cleanup.after_all_captures(device, torch.cuda.empty_cache)

    def record(self, request: CaptureRequest) -> Capture:
        arrays, hints = [*request.arguments, *request.reached], request.hints
        if len(tensors := tensors_in(arrays)) < len(arrays):
            ExternalLibraries(hints).note((), arrays, frozenset())
        if hints.has_external and hints.has_run and not hints.reaches_torch and hints.device is None:
            return self._adapted.record(request)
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
            return TorchCapture(memory, functools.partial(CudaTarget, queue, pool), request)
        except (torch.OutOfMemoryError, DriverError):
            raise refuse("out_of_memory", NO_ROOM) from None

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
