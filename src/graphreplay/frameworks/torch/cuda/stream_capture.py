"""The ways to capture PyTorch's ops: with its generators, or with only its memory."""

import contextlib
import functools
import threading
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch

from graphreplay.driver import graphs, nodes, streams
from graphreplay.errors import CaptureError
from graphreplay.frameworks.torch import private
from graphreplay.frameworks.torch.cuda.current_stream import using_stream
from graphreplay.frameworks.torch.cuda.pools import PrivatePool
from graphreplay.frameworks.torch.tracer import default_generator
from graphreplay.graph.framework import StreamCapture, discard_capture
from graphreplay.graph.handles import private_stream
from graphreplay.graph.launch_queue import LaunchQueue

# PyTorch 2.11 keeps one capture state for each generator, which a second capture would overwrite.
_generators = threading.Lock()


@functools.cache
def random_queue(device: int) -> LaunchQueue:
    """All graphs read a generator's offset from one place on the device, and beginning a capture resets it."""
    return LaunchQueue(device)


class GeneratorsTaken(CaptureError):
    pass


class PooledCapture(StreamCapture):
    """A capture that takes only memory from PyTorch, and so cannot hold its random ops."""

    def __init__(self, pool: PrivatePool) -> None:
        super().__init__()
        self._pool = pool
        self._allocating = contextlib.ExitStack()

    def begin(self, stream: int, mode: str) -> None:
        with contextlib.ExitStack() as stack:
            stack.enter_context(self._pool.allocating())
            super().begin(stream, mode)
            self._allocating = stack.pop_all()

    def end(self) -> int:
        with self._pool.clearing_runtime_error(), self._allocating:
            return super().end()


class _Seeding(Exception):
    pass


def _stop_seeding(*op: Any) -> NoReturn:
    raise _Seeding


class SeededCapture(StreamCapture):
    """A capture that PyTorch begins, so that it can hold random ops. Only PyTorch's replay sets their seed and offset.

    PyTorch begins on an idle stream, which the real one joins: as it begins it may use the default stream, and when its
    graph goes it may free the workspaces of the stream that it knows. The driver ends the capture, since PyTorch does
    not recover from an end that fails. PyTorch is left with an empty graph, which is replayed for its seeds.
    """

    def __init__(self, device: int, pool: PrivatePool, generators: Sequence[torch.Generator] = ()) -> None:
        super().__init__()
        self._device, self._pool, self._generators = device, pool, generators
        self._seeds: Any = None  # PyTorch's graph
        self._origin = 0
        self._ending = contextlib.ExitStack()
        self._launched: streams.Event | None = None
        self.draws = False  # known once the capture has ended

    def begin(self, stream: int, mode: str) -> None:
        device = self._device
        with contextlib.ExitStack() as ending:
            if private.DRIVER_CAN_CAPTURE:
                if not _generators.acquire(blocking=False):
                    raise GeneratorsTaken("another stream's capture holds PyTorch's CUDA generators")
                ending.callback(_generators.release)
            origin = self._origin = ending.enter_context(private_stream(device, "origin"))
            join_queue = random_queue(device).ordering(lambda stream: None)
            join_queue(origin)
            ending.callback(join_queue, origin)
            # The generator's seed and offset tensors are made here, and later updated outside inference mode.
            with using_stream(device, origin), torch.inference_mode(False):
                self._seeds = torch.cuda.CUDAGraph(keep_graph=True)
                private.register_generators(self._seeds, self._generators)
                try:
                    self._seeds.capture_begin(pool=self._pool.id, capture_error_mode=mode)
                    if streams.is_blocking(stream):
                        private.set_up_generators([default_generator(torch.device("cuda", device)), *self._generators])
                    streams.order(origin, stream)
                except BaseException:
                    if streams.capture_status(origin) != "none":
                        with contextlib.suppress(RuntimeError):
                            self._end_for_pytorch()
                    raise
            self._stream, self._ending = stream, ending.pop_all()

    def end(self) -> int:
        origin = self._origin
        with self._pool.clearing_runtime_error(), self._ending, using_stream(self._device, origin):
            try:
                if streams.capture_status(self._stream) != "active":
                    raise CaptureError("an operation that cannot be captured, such as a synchronize, invalidated it")
                streams.order(self._stream, origin)
                self._graph = streams.end_capture(origin)
            finally:
                self._end_for_pytorch()
            self.draws = self._would_seed()
        return self._graph

    def _end_for_pytorch(self) -> None:
        """PyTorch restores its allocator and generators only when a capture ends well, so give it one that does."""
        origin = self._origin
        discard_capture(origin)
        streams.begin_capture(origin, "relaxed")
        try:
            self._pool.add_trivial_node(origin)
            self._seeds.capture_end()
        finally:
            if streams.capture_status(origin) != "none":
                discard_capture(origin)

    def _would_seed(self) -> bool:
        """A custom op can draw unseen. A replay then starts by writing a seed, and here it gets no further."""
        for node in nodes.nodes_of(self._seeds.raw_cuda_graph()):
            nodes.destroy_node(node)
        with streams.relaxed():
            self._seeds.instantiate()
            try:
                with private.traced(), private.DispatchMode(_stop_seeding):
                    self._seeds.replay()
            except _Seeding:
                return True
        return False

    def seeding(self, launch: Callable[[int], None]) -> Callable[[int], None]:
        """For a launch of this graph, or of a copy."""
        device, replay = self._device, self._seeds.replay

        def seeded_launch(stream: int) -> None:
            if stream == private.current_raw_stream(device):
                replay()
            else:
                with using_stream(device, stream):
                    replay()
            launch(stream)

        return random_queue(device).ordering(seeded_launch) if self.draws else launch

    def launch_detached(self, launch: Callable[[int], None], stream: int) -> None:
        self.seeding(launch)(stream)
        if self.draws:
            # The launch reads seeds that may be freed with PyTorch's graph.
            self._launched = streams.Event()
            self._launched.record(stream)

    def instantiate(self) -> Callable[[int], None]:
        self._executable = graphs.instantiate(self._graph, use_node_priority=True, frees_its_allocations=True)
        return self.seeding(graphs.launcher(self._executable))

    def close(self) -> None:
        super().close()
        seeds, self._seeds = self._seeds, None
        if seeds is not None:
            self._pool.retire(seeds, self._launched)
