"""PyTorch's streams, allocator and generators, lent to a capture."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from graphreplay.driver import graphs, memory, streams
from graphreplay.errors import CaptureError
from graphreplay.frameworks.torch import private
from graphreplay.graph import quiet
from graphreplay.graph.framework import DriverRecorder, Framework, Recorder, discard_capture
from graphreplay.graph.pool import Pool
from graphreplay.passes.spans import Region, Span


def using_stream(device: int, stream: int) -> contextlib.AbstractContextManager[object]:
    if stream in streams.LEGACY_STREAMS:
        return torch.cuda.stream(torch.cuda.default_stream(device))
    return torch.cuda.stream(torch.cuda.ExternalStream(stream, device))


class PrivateMemory:
    """A private pool of PyTorch's allocator. It stays valid while this object lives, with or without graphs."""

    def __init__(self, device: int) -> None:
        self._device = device
        self.id = torch.cuda.graph_pool_handle()
        self._anchors: list[Any] = []
        with torch.inference_mode(False):
            self._scratch = torch.empty(1, dtype=torch.uint8, device=torch.device("cuda", device))
        private.begin_allocating_from(device, self.id)
        private.end_allocating_from(device, self.id)
        self._held = True

    @classmethod
    def of(cls, pool: Pool, device: int) -> "PrivateMemory":
        key = "torch", device
        part: PrivateMemory = pool._parts.get(key) or pool._parts.setdefault(key, cls(device))
        return part

    @contextlib.contextmanager
    def allocating(self) -> Iterator[None]:
        private.begin_allocating_from(self._device, self.id)
        try:
            yield
        finally:
            private.end_allocating_from(self._device, self.id)
            private.release_pool(self._device, self.id)

    def segments(self) -> Region:
        return Region(
            (each["address"], each["address"] + each["total_size"]) for each in private.pool_segments(self.id)
        )

    def blocks(self) -> list[Span]:
        """The allocations that are in use."""
        blocks = [block for segment in private.pool_segments(self.id) for block in segment["blocks"]]
        return [(each["address"], each["address"] + each["size"]) for each in blocks if each["state"] != "inactive"]

    def add_trivial_node(self, stream: int) -> None:
        """PyTorch warns about a graph with no nodes."""
        memory.clear(self._scratch.data_ptr(), 1, stream)

    def anchor(self, stream: int, mode: str) -> None:
        """PyTorch's pinned-memory allocator asserts if a pool is used again after its last graph is gone."""
        if not self._anchors:
            graph = torch.cuda.CUDAGraph(keep_graph=True)
            graph.capture_begin(pool=self.id, capture_error_mode=mode)
            try:
                self.add_trivial_node(stream)
            finally:
                graph.capture_end()
            self._anchors.append(graph)

    def __del__(self) -> None:
        if not hasattr(self, "_held"):
            return
        device, pool, anchors = self._device, self.id, self._anchors

        def teardown() -> None:
            if anchors:
                anchors.clear()
                private.forget_pinned_pools()
            private.release_pool(device, pool)
            # The allocator never reuses a released pool's memory, and has no call to free just that.
            if torch.cuda.get_allocator_backend() == "native" and private.pool_segments(pool):
                torch.cuda.empty_cache()

        quiet.when_quiet(device, teardown)


class PooledDriverRecorder(DriverRecorder):
    """A capture that takes only memory from PyTorch, and so cannot hold its random ops."""

    def __init__(self, part: PrivateMemory) -> None:
        super().__init__()
        self._part = part
        self._allocating = contextlib.ExitStack()

    def begin(self, stream: int, mode: str) -> None:
        with contextlib.ExitStack() as stack:
            stack.enter_context(self._part.allocating())
            super().begin(stream, mode)
            self._allocating = stack.pop_all()

    def end(self) -> int:
        with self._allocating:
            return super().end()


class TorchRecorder:
    """PyTorch's own capture. Only its replay gives random ops their seed and offset."""

    def __init__(
        self, device: int, part: PrivateMemory, generators: Sequence[torch.Generator] = (), draws: bool = True
    ) -> None:
        self._device, self._part, self._generators, self._draws = device, part, generators, draws
        self._graph: Any = None
        self._stream = 0

    def begin(self, stream: int, mode: str) -> None:
        self._stream = stream
        # The generator's seed and offset tensors are made here, and later updated outside inference mode.
        with torch.inference_mode(False):
            self._part.anchor(stream, mode)
            self._graph = torch.cuda.CUDAGraph(keep_graph=True)
            for generator in self._generators:
                self._graph.register_generator_state(generator)
            self._graph.capture_begin(pool=self._part.id, capture_error_mode=mode)

    def end(self) -> int:
        stream = self._stream
        with using_stream(self._device, stream):
            if streams.capture_status(stream) != "active":
                self._recover()
                raise CaptureError("an operation that cannot be captured, such as a synchronize, invalidated it")
            if not graphs.node_count(streams.graph_under_capture(stream)):
                self._part.add_trivial_node(stream)
            try:
                self._graph.capture_end()
            except RuntimeError:
                self._recover()
                raise
        return int(self._graph.raw_cuda_graph())

    def _recover(self) -> None:
        """PyTorch restores its allocator and generators only when a capture ends well, so give it one that does."""
        discard_capture(self._stream)
        streams.begin_capture(self._stream, "relaxed")
        try:
            self._part.add_trivial_node(self._stream)
            with contextlib.suppress(RuntimeError):
                self._graph.capture_end()
        finally:
            if streams.capture_status(self._stream) != "none":
                discard_capture(self._stream)

    def instantiate(self) -> Callable[[int], None]:
        self._graph.instantiate()
        if not self._draws:
            return graphs.launcher(self._graph.raw_cuda_graph_exec())
        device, replay = self._device, self._graph.replay

        def launch(stream: int) -> None:
            if stream == private.current_raw_stream(device):
                replay()
            else:
                with using_stream(device, stream):
                    replay()

        return launch

    def close(self) -> None:
        graph, self._graph = self._graph, None
        if graph is not None:
            graph.reset()


class TorchFramework:
    def current_device(self) -> int:
        return torch.cuda.current_device()

    def current_stream(self, device: int) -> int:
        if not torch.cuda.is_initialized():
            torch.cuda.init()
        return private.current_raw_stream(device)

    def is_capturing(self) -> bool:
        return bool(torch.cuda.is_initialized() and private.is_capturing())

    def using_stream(self, device: int, stream: int) -> contextlib.AbstractContextManager[object]:
        return using_stream(device, stream)

    def recorder(self, device: int, pool: Pool) -> Recorder:
        return TorchRecorder(device, PrivateMemory.of(pool, device))


def framework() -> Framework | None:
    return TorchFramework() if torch.cuda.is_available() else None
