"""PyTorch's streams, allocator, generators and tensors, lent to the manual graphs."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from graphreplay.frameworks.torch import private
from graphreplay.frameworks.torch.arrays import is_dense
from graphreplay.frameworks.torch.cuda import allocator, self_test
from graphreplay.frameworks.torch.cuda.current_stream import using_stream
from graphreplay.frameworks.torch.cuda.manual import ManualCapture
from graphreplay.frameworks.torch.cuda.meter import HistoryMeter
from graphreplay.frameworks.torch.cuda.pools import PrivatePool, prepare_libraries
from graphreplay.graph.arrays import ArrayFacts
from graphreplay.graph.framework import BlindMeter, Framework, Meter, StreamCapture
from graphreplay.graph.pool import Pool


class TorchFramework:
    def __init__(self) -> None:
        torch.cuda.init()

    def current_device(self) -> int:
        return private.current_device()

    def current_stream(self, device: int) -> int:
        return private.current_raw_stream(device)

    def is_capturing(self) -> bool:
        return private.current_raw_stream(private.CURRENT_DEVICE) != 0 and private.is_capturing()

    def using_stream(self, device: int, stream: int, original: Any = None) -> contextlib.AbstractContextManager[object]:
        return using_stream(device, stream, original)

    def keeps_memory(self, device: int) -> bool:
        return allocator.keeps_memory(device)

    def stream_capture(self, device: int, pool: Pool) -> StreamCapture:
        return ManualCapture(device, PrivatePool.of(pool, device), self.is_capturing())

    def allocating(self, device: int, pool: Pool, stream: int) -> contextlib.AbstractContextManager[object]:
        prepare_libraries(device, stream)
        torch.clear_autocast_cache()
        return PrivatePool.of(pool, device).allocating()

    @contextlib.contextmanager
    def meter(self, device: int) -> Iterator[Meter]:
        if not allocator.is_native() or self_test.faults(device).history:
            yield BlindMeter()
            return
        with private.allocator_history():
            yield HistoryMeter(device)

    def facts_of(self, array: Any) -> ArrayFacts | None:
        if not isinstance(array, torch.Tensor) or not is_dense(array):
            return None
        has_data = not array.is_meta and (array.numel() == 0 or array.untyped_storage().nbytes() > 0)
        return ArrayFacts(tuple(array.shape), str(array.dtype).removeprefix("torch."), str(array.device), has_data)

    def copy_arrays(self, targets: Sequence[Any], sources: Sequence[Any], device: int, stream: int) -> bool:
        if not all(isinstance(each, torch.Tensor) for each in (*targets, *sources)):
            return False
        pairs = [(target, source) for target, source in zip(targets, sources, strict=True) if target is not source]
        overwritten = {private.storage_id(target) for target, _ in pairs}
        is_current = stream == private.current_raw_stream(device)
        with contextlib.nullcontext() if is_current else using_stream(device, stream), torch.inference_mode():
            safe = [source.clone() if private.storage_id(source) in overwritten else source for _, source in pairs]
            for (target, source), values in zip(pairs, safe, strict=True):
                target.copy_(values)
                if not is_current:
                    # The caller may drop it before this stream gets to the copy.
                    source.record_stream(torch.cuda.current_stream(device))
        return True


def framework() -> Framework | None:
    return TorchFramework() if torch.cuda.is_initialized() or torch.cuda.is_available() else None
