"""The CUDA captures that one call is recorded into: its pieces, and the bodies of its conditional nodes."""

import contextlib
import functools
import gc
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from graphreplay.backend import NeedsWarmup, Retry, unwatched
from graphreplay.driver import memory, streams
from graphreplay.errors import UnsupportedError
from graphreplay.frameworks.adapted.visit import is_alone
from graphreplay.frameworks.torch import fft_plans, private
from graphreplay.frameworks.torch.backups import Backups
from graphreplay.frameworks.torch.cuda import accumulators, self_test
from graphreplay.frameworks.torch.cuda.conditionals import CudaNode
from graphreplay.frameworks.torch.cuda.current_stream import using_stream
from graphreplay.frameworks.torch.cuda.escapes import Escapes
from graphreplay.frameworks.torch.cuda.lending import TorchFramework
from graphreplay.frameworks.torch.cuda.pools import PrivatePool, library_memory, prepare_libraries
from graphreplay.frameworks.torch.cuda.stream_capture import PooledCapture, SeededCapture, random_queue
from graphreplay.frameworks.torch.cuda.tracing import Trace
from graphreplay.frameworks.torch.flow.brancher import Node
from graphreplay.frameworks.torch.flow.cuts import Launch
from graphreplay.frameworks.torch.recording import Recording
from graphreplay.frameworks.torch.tracing import Tracer, default_generator
from graphreplay.frameworks.torch.training.retained import Exclusive
from graphreplay.graph import adapters, current
from graphreplay.graph.conditional import Pieces
from graphreplay.graph.framework import StreamCapture
from graphreplay.graph.launch_queue import CaptureQueue
from graphreplay.graph.pictures import Label
from graphreplay.graph.pieces import Call
from graphreplay.graph.session import GraphExec, Session, exclusive, turn
from graphreplay.ir.picture import source_here
from graphreplay.ir.spans import Span
from graphreplay.reasons import refuse

CANNOT_UNDO = "it calls code whose effects a trial launch could not undo"


@contextlib.contextmanager
def _backward_on(device: int, stream: int) -> Iterator[None]:
    """Autograd runs a node on the stream of its forward pass, so other libraries must launch there too."""
    with exclusive:
        if all(each == stream for each in current.library_streams()):
            yield
            return
        callers = private.current_raw_stream(device)
        if callers != stream:
            unwatched(streams.order, callers, stream)
        with current.lending(stream, adapters.active):
            yield
        if callers != stream:
            unwatched(streams.order, stream, callers)


class CudaSessions(Recording):
    def __init__(
        self,
        queue: CaptureQueue,
        part: PrivatePool,
        arrays: Sequence[torch.Tensor],
        pinned: set[int],
        reached: Sequence[torch.Tensor],
        hints: Tracer | None,
        optimize: bool,
        short_trials: bool,
    ) -> None:
        super().__init__(torch.device("cuda", queue.device), arrays, pinned, reached, hints, optimize)
        self._queue, self._part, self._short_trials = queue, part, short_trials
        self._backups = Backups()
        self._graph_exec: GraphExec | None = None
        self._pieces: list[GraphExec] = []  # the earlier ones
        self._labels: list[list[Label]] = []  # for each piece
        self._other_nodes = 0  # in those, and in bodies
        self._session: Session | None = None
        self._body_stream: int | None = None
        self.copy = memory.copier()
        self._escapes: Escapes
        self._trace: Trace
        self._stream_capture: StreamCapture
        self._rejects_default_stream = False
        self._callers_stream = torch.cuda.current_stream(queue.device)
        self._stream_offset: int | None = None
        self._calls: list[Call] = []
        self._convolves = False
        self._workspaces: list[Span] = []
        self._foreign_nodes: list[Any] = []  # of all pieces and bodies, as are the next
        self._custom_op_nodes: list[Any] = []
        self._body_pieces: list[Pieces] = []  # in which some of those lie

    def around_backward(self) -> Exclusive:
        return functools.partial(_backward_on, self._queue.device, self._stream)

    def begin(self, exits: contextlib.ExitStack) -> None:
        queue, hints, device = self._queue, self.hints, self._queue.device
        faults = self_test.faults(device)
        if faults.random and (hints.draws or hints.uses_foreign_code):
            raise refuse("version", f"it may draw random numbers, and {faults.random}")
        if not self.has_fft_plans(hints):
            raise NeedsWarmup
        if hints.collects:
            # Freeing someone else's graph would break the capture, so leave the body's collection none to find.
            gc.collect()
        exits.enter_context(turn())
        self._rejects_default_stream = hints.uses_foreign_code and is_alone()
        stream = self._stream = queue.blocking_stream if self._rejects_default_stream else queue.stream
        if hints.accumulates:
            self._stream_offset = accumulators.stream_offset(queue)
        if hints.uses_libraries or hints.uses_foreign_code:
            prepare_libraries(device, stream)
        for depth in range(hints.depth):
            self._part.body_pool()
            prepare_libraries(device, queue.body_stream(depth))
        if hints.uses_foreign_code:
            # Backups must see the work that is already queued.
            streams.order(private.current_raw_stream(device), queue.side_stream)
        if hints.draws or not private.DRIVER_CAN_CAPTURE:
            # Keeps other threads' random replays away until this capture has ended.
            exits.enter_context(random_queue(device).lock)
        self._trace = Trace(device, stream)
        if hints.has_flow:
            self._trace.fault = "it has control flow"
        elif faults.history:
            self._trace.fault = faults.history
        elif self.optimize and not hints.uses_foreign_code:
            # Now, since PyTorch may free one before the passes run, and the graph would still use it.
            self._workspaces = library_memory(device).blocks()
            self._trace.start(exits)
        else:
            self._trace.fault = CANNOT_UNDO
        self.begin_capturing(exits)

    def has_fft_plans(self, user: Tracer) -> bool:
        """Whether the plans that this call used are all still there."""
        if user.fft_plans_are_kept is None or user.fft_plans_are_kept():
            return True
        if fft_plans.is_full(self._queue.device):
            raise refuse("ambient", "the cache of cuFFT plans is full, and may free one under a graph", fft_plans.FIX)
        return False

    def begin_capturing(self, exits: contextlib.ExitStack) -> None:
        exits.push(self._end)
        self._begin_piece()

    def _begin_piece(self) -> None:
        hints, device, stream = self.hints, self._queue.device, self._stream
        if hints.draws or not private.DRIVER_CAN_CAPTURE:
            self._stream_capture = SeededCapture(device, self._part, self._own_generators())
        else:
            self._stream_capture = PooledCapture(self._part)
        # With no warm-up, libraries such as cuDNN have yet to set themselves up, which the stricter modes forbid.
        mode = "thread_local" if hints.device is not None else "relaxed"
        self._session = Session(TorchFramework(), self._stream_capture, device, stream, mode)
        # Not sooner: what a capture allocates as it begins belongs to no op.
        self._trace.label_next_unit()
        self._escapes = Escapes(stream, self._trace.add_foreign)
        self._labels.append(self._escapes.labels)

    def next_piece(self) -> Launch:
        if private.current_raw_stream(self._queue.device) != self._stream:
            self.refuse("other_stream", "it stops for the host while a stream of its own is current")
        try:
            self._end(None, None, None)
            count = self._escapes.nodes
            self._begin_piece()
        except RuntimeError as error:
            self.refuse("capture_failed", f"its graph cannot be cut here: {error}")
        assert self._graph_exec is not None
        self._graph_exec.keep_alive.append(self._part)
        self._pieces.append(self._graph_exec)
        self._other_nodes += count
        return self._graph_exec.launch if count else lambda stream: None

    def runs_code_without_ops(self) -> bool:
        self._escapes.count_foreign()
        return self._escapes.foreign_nodes > 0 or super().runs_code_without_ops()

    def add_node(self, choice: torch.Tensor, branches: int | None, limit: int | None) -> Node:
        self._escapes.count_foreign()
        if self._body_stream is not None:
            self._check_nodes()
        try:
            node = CudaNode(self._queue, self._part, choice, branches, limit, self._in_body)
        except UnsupportedError as error:
            raise refuse("conditional", str(error), "Update the NVIDIA driver, or use Python's if and while.") from None
        self._body_pieces.append(node.pieces)
        self._escapes.labels.append(Label(self._escapes.count_own(), "switch" if branches else "while", source_here()))
        if self._body_stream is not None:
            self._other_nodes += self._escapes.follow(self._body_stream) + 1
        return node

    def close_loop(self, node: Node, flag: torch.Tensor) -> None:
        self._escapes.count_foreign()
        super().close_loop(node, flag)
        self._escapes.count_own()

    @contextlib.contextmanager
    def _in_body(self, stream: int) -> Iterator[None]:
        outer, outer_stream = self._escapes, self._body_stream
        inner = self._escapes = Escapes(stream, self._trace.add_foreign)
        self._body_stream = stream
        outer.count_foreign()
        try:
            yield
            self._check_nodes()
            if outer.count_own():
                self.refuse("other_stream", "it launches on another stream than the conditional node that it is in")
        finally:
            self._escapes, self._body_stream = outer, outer_stream
        self._other_nodes += inner.nodes
        outer.foreign_nodes += inner.foreign_nodes
        outer.unknown_nodes += inner.unknown_nodes

    def _check_nodes(self) -> None:
        """At the end of a piece or of a body."""
        escapes = self._escapes
        escapes.count_foreign()
        escapes.check()
        self._foreign_nodes += escapes.handles(escapes.unknown_ranges)
        self._custom_op_nodes += escapes.handles(escapes.custom_op_ranges)

    def _own_generators(self) -> list[torch.Generator]:
        default = default_generator(self.target)
        return [
            each
            for each in self.hints.generators
            if each.device.type == "cuda" and not private.same_generator(each, default)
        ]

    def _end(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        session, self._session = self._session, None
        if session is None:
            return
        try:
            if error is None and streams.capture_status(session.stream) == "active":
                self._check_nodes()
        except BaseException:
            self._abort(session)
            raise
        if error is None:
            self._graph_exec = session.finish()
            self._graph_exec.wait = self._queue.wait
            draws = isinstance(self._stream_capture, SeededCapture) and self._stream_capture.draws
        else:
            self._abort(session)
            draws = "not in capture mode" in str(error)
        if draws and not self.hints.draws:
            # No op showed it.
            self.hints.draws = True
            raise Retry(self.hints)

    def _abort(self, session: Session) -> None:
        session.abort()
        if self._backups.views:
            # A kernel that escaped has run for real, on a stream that we do not know.
            torch.cuda.synchronize(self.target)
            self._backups.restore()

    @contextlib.contextmanager
    def _for_real(self) -> Iterator[None]:
        """Run the block's ops now, outside the graph."""
        side = self._queue.side_stream
        with streams.relaxed(), using_stream(self._queue.device, side), private.untraced():
            yield
            streams.synchronize(side)

    def call_between(self, call: Callable[[], None]) -> None:
        self._escapes.count_foreign()
        self._calls.append((self._escapes.nodes, call))
        self._trace.fault = self._trace.fault or "a trial launch could not run its collectives"
