"""PyTorch's part in the manual graphs: its streams, allocator, generators and tensors. Its ops are not traced."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from graphreplay.driver import nodes, streams
from graphreplay.errors import CaptureError, GraphError, UnsupportedError
from graphreplay.frameworks.torch import fft_plans, private
from graphreplay.frameworks.torch.cuda import allocator, self_test
from graphreplay.frameworks.torch.cuda.current_stream import using_stream
from graphreplay.frameworks.torch.cuda.pools import PrivatePool, prepare_libraries
from graphreplay.frameworks.torch.cuda.stream_capture import GeneratorsTaken, PooledCapture, SeededCapture
from graphreplay.frameworks.torch.ops import op_of
from graphreplay.frameworks.torch.tensors import is_dense
from graphreplay.graph.framework import Framework, PeakMemory, StreamCapture
from graphreplay.graph.layouts import ArrayFacts
from graphreplay.graph.pool import Pool
from graphreplay.reasons import FIXES

_PLANS_ARE_GONE = (
    "PyTorch may have freed a cuFFT plan that this graph launches, since its plan cache was cleared, shrunk or filled. "
    "Call the graph's reset(), warm up, and capture it again."
)


def refusing_random_ops(why: str) -> private.DispatchMode:
    def handle(overload: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if isinstance(overload, private.OpOverload) and op_of(overload, "cuda").draws(args, kwargs):
            raise CaptureError(f"{overload} draws random numbers, which {why}.")
        return overload(*args, **kwargs)

    return private.DispatchMode(handle)


class ManualCapture(StreamCapture):
    """PyTorch's own capture, unless another capture holds its generators."""

    def __init__(self, device: int, pool: PrivatePool, inside_capture: bool) -> None:
        super().__init__()
        self._device, self._pool, self._inside_capture = device, pool, inside_capture
        self._faults = self_test.faults(device)
        if self._faults.capture:
            raise UnsupportedError(f"{self._faults.capture}. {FIXES['version']}")
        self._chosen: StreamCapture = SeededCapture(device, pool)
        self._modes = contextlib.ExitStack()
        self._has_fft_plans: Callable[[], bool] = lambda: True

    def begin(self, stream: int, mode: str) -> None:
        # A cached cast would be read at an address that autocast frees, or be cached without its values.
        torch.clear_autocast_cache()
        if not private.IS_TESTED_ON_GPU:
            # Some releases free the workspaces of one graph together with another.
            with streams.relaxed():
                prepare_libraries(self._device, stream)
        no_draws = self._faults.random and f"cannot be captured here: {self._faults.random}"
        try:
            if self._inside_capture and private.DRIVER_CAN_CAPTURE:
                raise GeneratorsTaken
            self._chosen.begin(stream, mode)
        except GeneratorsTaken:
            self._chosen = PooledCapture(self._pool)
            self._chosen.begin(stream, mode)
            # They would read the other capture's seed and repeat their numbers.
            no_draws = "only the first of two open captures can do"
        if no_draws:
            self._modes.enter_context(refusing_random_ops(no_draws))

    def _stop(self) -> None:
        self._modes.close()
        torch.clear_autocast_cache()

    def end(self) -> int:
        self._stop()
        self._graph = self._chosen.end()
        return self._graph

    def detach(self) -> int:
        self._stop()
        return self._chosen.detach()

    def launch_detached(self, launch: Callable[[int], None], stream: int) -> None:
        self._chosen.launch_detached(launch, stream)

    def instantiate(self) -> Callable[[int], None]:
        launch = self._chosen.instantiate()
        names = map(nodes.name_of, nodes.nodes_of(self._graph)) if private.fft_plan_count(self._device) else ()
        # Nothing can be told of a cache that was full from the start.
        if not any("fft" in name.lower() for name in names) or not (are_kept := fft_plans.are_kept(self._device))():
            return launch
        self._has_fft_plans = are_kept

        def checked_launch(stream: int) -> None:
            self.require_kernels()
            launch(stream)

        return checked_launch

    def require_kernels(self) -> None:
        if not self._has_fft_plans():
            raise GraphError(_PLANS_ARE_GONE)

    def close(self) -> None:
        self._chosen.close()


class TorchFramework(Framework):
    current_device = staticmethod(private.current_device)
    current_stream = staticmethod(private.current_raw_stream)
    using_stream = staticmethod(using_stream)
    keeps_memory = staticmethod(allocator.keeps_memory)

    def __init__(self) -> None:
        torch.cuda.init()

    def is_capturing(self) -> bool:
        return private.current_raw_stream(private.CURRENT_DEVICE) != 0 and private.is_capturing()

    def stream_capture(self, device: int, pool: Pool) -> StreamCapture:
        return ManualCapture(device, PrivatePool.of(pool, device), self.is_capturing())

    def allocating(self, device: int, pool: Pool, stream: int) -> contextlib.AbstractContextManager[object]:
        prepare_libraries(device, stream)
        torch.clear_autocast_cache()
        return PrivatePool.of(pool, device).allocating()

    @contextlib.contextmanager
    def peak_memory(self, device: int) -> Iterator[PeakMemory]:
        if not allocator.is_native() or self_test.faults(device).history:
            yield PeakMemory()
            return
        with private.allocator_history():
            yield allocator.PeakMemoryFromHistory(device)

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


def find_framework() -> Framework | None:
    return TorchFramework() if torch.cuda.is_initialized() or torch.cuda.is_available() else None
