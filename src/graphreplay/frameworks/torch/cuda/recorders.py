"""The ways to capture PyTorch's ops: with its generators, or with only its memory."""

import contextlib
import functools
import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch

from graphreplay.driver import graphs, streams
from graphreplay.errors import CaptureError
from graphreplay.frameworks.torch import private
from graphreplay.frameworks.torch.cuda.current import using_stream
from graphreplay.frameworks.torch.cuda.pools import PrivateMemory, prepare_libraries
from graphreplay.frameworks.torch.ops import op_of
from graphreplay.frameworks.torch.tracing import default_generator
from graphreplay.graph.framework import DriverRecorder, Recorder, discard_capture
from graphreplay.graph.lane import Lane

# PyTorch 2.11 keeps one capture state for each generator, which a second capture would overwrite.
_generators = threading.Lock()


@functools.cache
def random_lane(device: int) -> Lane:
    """All graphs read a generator's offset from one place on the device, and beginning a capture resets it."""
    return Lane(device)


class _GeneratorsTaken(CaptureError):
    pass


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


class _RecorderWithoutRandomOps(PooledDriverRecorder):
    """Beside another capture, they would read that one's seed and repeat their numbers."""

    def begin(self, stream: int, mode: str) -> None:
        super().begin(stream, mode)
        self._allocating.enter_context(refusing_random_ops("only the first of two open captures can do"))


def refusing_random_ops(why: str) -> private.DispatchMode:
    def handle(overload: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if isinstance(overload, private.OpOverload) and op_of(overload, "cuda").draws(args, kwargs):
            raise CaptureError(f"{overload} draws random numbers, which {why}.")
        return overload(*args, **kwargs)

    return private.DispatchMode(handle)


class TorchRecorder:
    """PyTorch's own capture. Only its replay gives random ops their seed and offset.

    With `draws=None`, the first launch shows whether there are any.
    """

    def __init__(
        self, device: int, part: PrivateMemory, generators: Sequence[torch.Generator] = (), draws: bool | None = None
    ) -> None:
        self._device, self._part, self._generators, self._draws = device, part, generators, draws
        self._graph: Any = None
        self._stream = 0
        self._ending = contextlib.ExitStack()

    def begin(self, stream: int, mode: str) -> None:
        with contextlib.ExitStack() as ending:
            if private.DRIVER_CAN_CAPTURE:
                if not _generators.acquire(blocking=False):
                    raise _GeneratorsTaken("another stream's capture holds PyTorch's CUDA generators")
                ending.callback(_generators.release)
            take_a_turn = random_lane(self._device).ordering(lambda stream: None)
            take_a_turn(stream)
            ending.callback(take_a_turn, stream)
            self._stream, self._torch_stream = stream, torch.cuda.current_stream(self._device)
            self._default_state = default_generator(torch.device("cuda", self._device)).graphsafe_get_state()
            # The generator's seed and offset tensors are made here, and later updated outside inference mode.
            with torch.inference_mode(False):
                graph = torch.cuda.CUDAGraph(keep_graph=True)
                for generator in self._generators:
                    graph.register_generator_state(generator)
                graph.capture_begin(pool=self._part.id, capture_error_mode=mode)
            self._graph, self._ending = graph, ending.pop_all()

    def _on_own_stream(self) -> contextlib.AbstractContextManager[object]:
        is_current = torch.cuda.current_stream() == self._torch_stream
        return contextlib.nullcontext() if is_current else torch.cuda.stream(self._torch_stream)

    def end(self) -> int:
        stream = self._stream
        with self._ending, self._on_own_stream():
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

    def detach(self) -> int:
        """PyTorch is left with a graph of one node, whose replay still advances the generators."""
        with self._ending, self._on_own_stream():
            try:
                return streams.end_capture(self._stream)
            finally:
                self._recover()

    def launch_detached(self, launch: Callable[[int], None], stream: int) -> None:
        self.seeding(launch)(stream)

    def seeding(self, launch: Callable[[int], None]) -> Callable[[int], None]:
        """PyTorch's replay, of a graph that does no work, still sets the seed and offset that this launch reads."""

        def seeded_launch(stream: int) -> None:
            self._replay(stream)
            launch(stream)

        self._graph.instantiate()
        return random_lane(self._device).ordering(seeded_launch)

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

    def _replay(self, stream: int) -> None:
        if stream == private.current_raw_stream(self._device):
            self._graph.replay()
        else:
            with using_stream(self._device, stream):
                self._graph.replay()

    def instantiate(self) -> Callable[[int], None]:
        self._graph.instantiate()
        raw_launch = graphs.launcher(self._graph.raw_cuda_graph_exec())
        replay = random_lane(self._device).ordering(self._replay)
        if self._draws is not None or private.CAPTURE_FINDS_GENERATORS:
            return raw_launch if self._draws is False else replay

        def launch(stream: int) -> None:
            if self._draws is False:
                raw_launch(stream)
            elif self._draws:
                replay(stream)
            else:
                offset = self._default_state.get_offset()
                replay(stream)
                self._draws = self._default_state.get_offset() != offset

        return launch

    def close(self) -> None:
        graph, self._graph = self._graph, None
        if graph is not None:
            self._part.retire(graph)


class ManualRecorder:
    """For work that nobody has looked at: PyTorch's own capture, unless another capture is open."""

    def __init__(self, device: int, part: PrivateMemory, inside_capture: bool) -> None:
        self._device, self._part = device, part
        beside = inside_capture and private.DRIVER_CAN_CAPTURE
        self._chosen: Recorder = _RecorderWithoutRandomOps(part) if beside else TorchRecorder(device, part)

    def begin(self, stream: int, mode: str) -> None:
        # A cached cast would be read at an address that autocast frees, or be cached without its values.
        torch.clear_autocast_cache()
        if private.GRAPHS_FREE_WORKSPACES:
            with streams.relaxed():
                prepare_libraries(self._device, stream)
        try:
            self._chosen.begin(stream, mode)
        except _GeneratorsTaken:
            self._chosen = _RecorderWithoutRandomOps(self._part)
            self._chosen.begin(stream, mode)

    def end(self) -> int:
        torch.clear_autocast_cache()
        return self._chosen.end()

    def detach(self) -> int:
        torch.clear_autocast_cache()
        return self._chosen.detach()

    def launch_detached(self, launch: Callable[[int], None], stream: int) -> None:
        self._chosen.launch_detached(launch, stream)

    def instantiate(self) -> Callable[[int], None]:
        return self._chosen.instantiate()

    def close(self) -> None:
        self._chosen.close()
