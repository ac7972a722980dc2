"""Private pools of PyTorch's allocator."""

import contextlib
import functools
import threading
from collections import deque
from collections.abc import Iterator
from typing import Any

import torch

from graphreplay.driver import device_memory, streams
from graphreplay.frameworks.torch import private
from graphreplay.frameworks.torch.cuda import allocator
from graphreplay.frameworks.torch.cuda.current_stream import using_stream
from graphreplay.graph import cleanup
from graphreplay.graph.arena import Arena
from graphreplay.graph.pool import Pool
from graphreplay.ir.spans import Region, Span


class PrivatePool(cleanup.Finalized):
    """A private pool of PyTorch's allocator. It stays valid while this object lives, with or without graphs."""

    def __init__(self, device: int, is_shared: bool = False) -> None:
        self._device, self.is_shared, self._bytes = device, is_shared, 0
        self.id = torch.cuda.graph_pool_handle()
        self._retired: deque[tuple[Any, streams.Event | None]] = deque()
        self._retiring = threading.RLock()
        self._body_pool: PrivatePool | None = None
        with torch.inference_mode(False):
            self._scratch = torch.empty(1, dtype=torch.uint8, device=torch.device("cuda", device))
        private.begin_allocating_from(device, self.id)
        private.end_allocating_from(device, self.id)
        self._held = True

    @classmethod
    def of(cls, pool: Pool, device: int) -> "PrivatePool":
        found: PrivatePool = pool._shared(("torch", device), lambda: cls(device))
        return found

    @contextlib.contextmanager
    def allocating(self) -> Iterator[None]:
        private.begin_allocating_from(self._device, self.id)
        try:
            yield
        finally:
            private.end_allocating_from(self._device, self.id)
            private.release_pool(self._device, self.id)

    @functools.cached_property
    def arena(self) -> Arena:
        """For other libraries' arrays, in the same graphs."""
        return Arena(self._device)

    def body_pool(self) -> "PrivatePool":
        """A second pool with the same life. The allocator cannot route two ways into one."""
        if self._body_pool is None:
            self._body_pool = PrivatePool(self._device)
        return self._body_pool

    def measure(self) -> Region:
        """Its segments, whose size `holdings` gives from now on."""
        found = [each for pool in (self, self._body_pool) if pool for each in private.pool_segments(pool.id)]
        segments = Region((each["address"], each["address"] + each["total_size"]) for each in found)
        self._bytes = sum(end - start for start, end in segments)
        return segments

    def holdings(self) -> dict[int, int]:
        return {id(self): self._bytes} | self.arena.holdings()

    def blocks(self) -> list[Span]:
        """The allocations that are in use."""
        blocks = [block for segment in private.pool_segments(self.id) for block in segment["blocks"]]
        return [(each["address"], each["address"] + each["size"]) for each in blocks if each["state"] != "inactive"]

    def add_trivial_node(self, stream: int) -> None:
        """PyTorch warns about a graph with no nodes."""
        device_memory.clear(self._scratch.data_ptr(), 1, stream)

    @contextlib.contextmanager
    def clearing_runtime_error(self) -> Iterator[None]:
        """For ending a capture, with its stream current. The caller's stream then waits for this launch.

        A library that broke the capture may leave its error behind. PyTorch raises it, once, at its next launch.
        """
        try:
            yield
        except RuntimeError:
            with contextlib.suppress(RuntimeError), private.untraced():
                self._scratch.fill_(1)
            raise

    def retire(self, graph: Any, last_use: streams.Event | None) -> None:
        """Keeps one graph: PyTorch's pinned-memory allocator asserts if a pool is used after its last graph is gone."""
        retired = self._retired
        retired.append((graph, last_use))
        with self._retiring:
            while len(retired) > 1 and ((event := retired[0][1]) is None or event.is_done()):
                _reset(*retired.popleft())

    def finalize(self) -> None:
        if not hasattr(self, "_held"):
            return
        device, pool, retired = self._device, self.id, self._retired

        def teardown() -> None:
            if retired:
                while retired:
                    _reset(*retired.popleft())
                private.forget_pinned_pools()
            private.release_pool(device, pool)
            # The allocator never reuses a released pool's memory, and has no call to free just that.
            if allocator.is_native() and private.pool_segments(pool):
                torch.cuda.empty_cache()

        cleanup.after_all_captures(device, teardown)


def _reset(graph: Any, last_use: streams.Event | None) -> None:
    if last_use is not None:
        last_use.synchronize()
        last_use.close()
    graph.reset()


@functools.cache
def library_memory(device: int) -> PrivatePool:
    """Holds the capture streams' cuBLAS workspaces for good: PyTorch frees them while graphs still use them."""
    return PrivatePool(device)


def prepare_libraries(device: int, stream: int) -> None:
    """cuBLAS sets itself up for each thread and stream on first use, which must not be during capture."""
    with using_stream(device, stream), torch.autocast("cuda", enabled=False), library_memory(device).allocating():
        square = torch.empty(16, 16, dtype=torch.float32, device=torch.device("cuda", device))
        torch.mm(square, square)
        torch.addmm(square[0], square, square)
