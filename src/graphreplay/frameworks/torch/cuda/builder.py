"""Building CUDA graphs by stream capture: one for each piece of a program, with the bodies of its conditional nodes."""

import contextlib
import functools
import itertools
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch

from graphreplay.driver import nodes, streams
from graphreplay.errors import UnsupportedError
from graphreplay.frameworks.torch import private
from graphreplay.frameworks.torch.brancher import ConditionalNode
from graphreplay.frameworks.torch.cuda import fused, self_test
from graphreplay.frameworks.torch.cuda.allocations import AllocationHistory
from graphreplay.frameworks.torch.cuda.conditional_bodies import CudaNode
from graphreplay.frameworks.torch.cuda.framework import TorchFramework
from graphreplay.frameworks.torch.cuda.pools import PrivatePool, library_memory, prepare_libraries
from graphreplay.frameworks.torch.cuda.stream_capture import PooledCapture, SeededCapture, random_queue
from graphreplay.frameworks.torch.ops import Step, frozen
from graphreplay.frameworks.torch.target import CaptureParts
from graphreplay.frameworks.torch.tracer import default_generator, is_among
from graphreplay.frameworks.torch.training import collectives
from graphreplay.graph import cleanup
from graphreplay.graph.clone import HostCall, in_pieces
from graphreplay.graph.framework import StreamCapture
from graphreplay.graph.launch_queue import CaptureQueue
from graphreplay.graph.session import CaptureSession, GraphExec, lock_capture_streams
from graphreplay.ir.program import Buffer, Cond, Fused, Instruction, Op, Opaque, While
from graphreplay.ir.source import Source, source_here
from graphreplay.ir.spans import Span
from graphreplay.reasons import Refusal, reason_among, refuse, stack_places
from graphreplay.runtime.executable import Launch
from graphreplay.runtime.external.external_capture import is_alone
from graphreplay.runtime.hints import Retry
from graphreplay.runtime.node_counter import FOREIGN, NodeCounter

CANNOT_UNDO = "it calls code whose effects a trial launch could not undo"


class GraphBuilder:
    """Serves one pass over the ops, whether they come from the call or from the interpreter."""

    def __init__(self, parts: CaptureParts, queue: CaptureQueue, pool: PrivatePool) -> None:
        self._hints, self._refuse, self._recorder = parts.hints, parts.refuse, parts.recorder
        self._optimize, self._queue, self._pool, self._device = parts.request.optimize, queue, pool, queue.device
        self.graphs: list[GraphExec] = []  # of the pieces
        self.launches: list[Launch] = []
        self._counters: list[NodeCounter] = []  # of all pieces and bodies
        self.opaque: list[Opaque] = []
        self.host_calls: list[HostCall] = []  # collectives and records of events, between its nodes
        self.history: AllocationHistory | None = None
        self.workspaces: list[Span] = []
        self.fault: str | None = None  # why it can get no trial
        self.uses_other_streams = self.is_in_op = False
        self.body_stream: int | None = None
        # What the next nodes that no op claims are put down to.
        self.foreign_name = FOREIGN
        self.foreign_source: Source | None = None
        self._session: CaptureSession | None = None
        self._bodies: list[object] = []  # which keep the handles of their nodes valid
        # Code that was handed a tensor must add nodes of its own. By the tensor's storage, or None.
        self._awaited: dict[int | None, tuple[str, list[tuple[str, int]]]] = {}

    def prepare(self, exits: contextlib.ExitStack) -> None:
        """Chooses the stream, and sets up what cannot be set up during a capture."""
        queue, hints, device = self._queue, self._hints, self._device
        exits.enter_context(lock_capture_streams())
        # Freeing a graph can free the cuBLAS workspace that is set up here.
        exits.enter_context(cleanup.deferred(pause_collector=False))
        self.rejects_default_stream = hints.uses_foreign_code and is_alone()
        self.stream = queue.blocking_stream if self.rejects_default_stream else queue.stream
        if hints.uses_libraries or hints.uses_foreign_code or not hints.has_run:
            prepare_libraries(device, self.stream)
        for depth in range(hints.depth):
            self._pool.body_pool()
            prepare_libraries(device, queue.body_stream(depth))
        if hints.uses_foreign_code:
            # Backups must see the work that is already queued.
            streams.order(private.current_raw_stream(device), queue.side_stream)

    def begin(self, exits: contextlib.ExitStack) -> None:
        hints, device = self._hints, self._device
        if hints.draws or not private.DRIVER_CAN_CAPTURE:
            # Keeps other threads' random replays away until this capture has ended.
            exits.enter_context(random_queue(device).lock)
        self.fault = "it has control flow" if hints.has_flow else self_test.faults(device).history
        if not self.fault and self._optimize and hints.may_get_trials:
            # Now, since PyTorch may free one before the passes run, and the graph would still use it.
            self.workspaces = library_memory(device).blocks()
            self.history = AllocationHistory(device, self.stream, exits)
        else:
            self.fault = self.fault or CANNOT_UNDO
        exits.push(self._end_piece)
        self._begin_piece()

    def _begin_piece(self) -> None:
        hints, device = self._hints, self._device
        self._capture: StreamCapture = PooledCapture(self._pool)
        if hints.draws or not private.DRIVER_CAN_CAPTURE:
            default = default_generator(torch.device("cuda", device))
            own = [each for each in hints.generators if each.device.type == "cuda" and not is_among(each, [default])]
            self._capture = SeededCapture(device, self._pool, own)
        # With no warm-up, libraries such as cuDNN have yet to set themselves up, which the stricter modes forbid.
        mode = "thread_local" if hints.device is not None else "relaxed"
        self._session = CaptureSession(TorchFramework(), self._capture, device, self.stream, mode)
        if self.history is not None:
            # Not sooner: what a capture allocates as it begins belongs to no op.
            self.history.advance(0)
        self._count_on(self.stream)

    def _count_on(self, stream: int) -> None:
        self._counter = NodeCounter(stream)
        self._counters.append(self._counter)

    def _end_piece(self, kind: Any = None, error: BaseException | None = None, traceback: Any = None) -> None:
        session, self._session = self._session, None
        if session is None:
            return
        try:
            if error is None and self.is_active():
                self._check_awaited(None)
        except BaseException:
            session.abort()
            raise
        if error is None:
            self.graphs.append(graph := session.finish())
            graph.wait = self._queue.wait
            graph.keep_alive.append(self._pool)
            self.launches.append(graph.launch if self._counter.count else lambda stream: None)
            draws = isinstance(self._capture, SeededCapture) and self._capture.draws
        else:
            session.abort()
            draws = "not in capture mode" in str(error)
        if draws and not self._hints.draws:
            # No op showed it.
            self._hints.draws = True
            raise Retry

    def is_active(self) -> bool:
        return streams.capture_status(self.stream) == "active"

    def next_piece(self) -> None:
        if private.current_raw_stream(self._device) != self.stream:
            self._refuse("other_stream", "it stops for the host while a stream of its own is current")
        try:
            self._end_piece()
            self._begin_piece()
        except RuntimeError as error:
            self._refuse("capture_failed", f"its graph cannot be cut here: {error}")

    # Ops

    def run(self, step: Step, runner: Callable[[Step], Any] = Step.run) -> Any:
        """`place` must follow."""
        self.flush()
        self.uses_other_streams |= private.current_raw_stream(self._device) != (self.body_stream or self.stream)
        if self.history is not None:
            self.history.before(step)
        if step.op.is_collective:
            kwargs = {name: frozen(value) for name, value in step.kwargs.items()}
            call = functools.partial(collectives.communicate, step.overload, frozen(step.args), kwargs)
            self.host_calls.append((self._counter.count, call))
            self.fault = self.fault or "a trial launch could not run its collectives"
            return collectives.completed_result(step)
        self.is_in_op = True
        try:
            return runner(step)
        finally:
            self.is_in_op = False

    def place(self, instruction: Op | Opaque, step: Step, result: Any) -> None:
        """Gives the instruction the nodes that the op has added."""
        self._counter.claim(instruction)
        if self.history is not None:
            is_in_backward = isinstance(instruction, Op) and instruction.is_in_backward
            self.history.after(step, result, bool(instruction.nodes), is_in_backward)
        if instruction.nodes and self._awaited:
            self._check_awaited([each for each in step.tensors if each.is_cuda])

    def launch_fused(self, group: Fused, storage_of: Callable[[Buffer], Any]) -> None:
        fused.launch(group, self._device, storage_of, may_start_early=self.body_stream is None)

    def add_fused(self, group: Fused, storage_of: Callable[[Buffer], Any]) -> None:
        self.flush()
        made = list(map(storage_of, group.makes))
        self.launch_fused(group, storage_of)
        self._counter.claim(group)
        if self.history is not None:
            given = [storage_of(each.buffer) for each in group.operands if group.ops[-1].is_in_backward]
            self.history.note(given, made)
            self.history.advance(bool(group.nodes))

    # Code that is no op

    def flush(self) -> None:
        """For between ops: any node that is new came from other code."""
        if (launch := self._counter.flush(self.foreign_source, self.foreign_name)) is not None:
            self._recorder.add(launch)
            self.opaque.append(launch)
            self._awaited.clear()
            if self.history is not None:
                # A foreign launch gets a footprint for each node.
                self.history.advance(len(launch.nodes) if launch.name == FOREIGN else 1)

    def expect_launch(self, tensor: torch.Tensor | None, what: str) -> None:
        self.flush()
        self.foreign_source = source_here()
        storage = None if tensor is None else private.storage_id(tensor)
        self._awaited.setdefault(storage, (what, stack_places(sys._getframe())))

    def _check_awaited(self, tensors: list[torch.Tensor] | None) -> None:
        """Raises if a launch is still awaited on one of these tensors, or with None, on any."""
        self.flush()
        storages = self._awaited if tensors is None else map(private.storage_id, tensors)
        for what, places in (self._awaited[storage] for storage in storages if storage in self._awaited):
            message = f"{what}, but no kernel of that code reached the capturing stream"
            raise Refusal(reason_among("other_stream", message, places))

    # Conditional nodes

    def add_node(self, instruction: Cond | While, choice: torch.Tensor) -> ConditionalNode:
        self.flush()
        if self.body_stream is not None:
            self._check_awaited(None)
        branches = len(instruction.bodies) if isinstance(instruction, Cond) else None
        limit = instruction.limit if isinstance(instruction, While) else None
        try:
            node = CudaNode(self._queue, self._pool, choice, branches, limit, self._in_body)
        except UnsupportedError as error:
            raise refuse("conditional", str(error), "Update the NVIDIA driver, or use Python's if and while.") from None
        self._bodies.append(node.body_graphs)
        self._counter.claim(instruction)
        if self.body_stream is not None:
            # A body is split around a nested node, which is a node of neither part.
            self._counter.count += 1
            self._count_on(self.body_stream)

        def again(flag: torch.Tensor) -> None:
            self.flush()
            node.again(flag)
            self._counter.take()

        return ConditionalNode(node.body, again)

    @contextlib.contextmanager
    def _in_body(self, stream: int) -> Iterator[None]:
        self.flush()
        outer = self._counter, self._awaited, self.body_stream
        self._awaited, self.body_stream = {}, stream
        self._count_on(stream)
        try:
            yield
            self._check_awaited(None)
            if outer[0].take():
                self._refuse("other_stream", "it launches on another stream than the conditional node that it is in")
        finally:
            self._counter, self._awaited, self.body_stream = outer

    # After the capture

    def node_count(self) -> int:
        return sum(each.count for each in self._counters)

    def is_chain(self) -> bool:
        """Whether each node waits for the one before it, as those of one stream do."""
        pieces = [(each.graph, nodes.nodes_of(each.graph)) for each in self.graphs]
        return all({*itertools.pairwise(range(len(x)))} <= {*nodes.edge_positions(graph, x)} for graph, x in pieces)

    def note_kernels(self) -> None:
        for op, handles in self.handles(lambda each: isinstance(each, Op)):
            assert isinstance(op, Op)
            op.kernels = frozenset(map(nodes.identity_of, handles))

    def handles(self, is_wanted: Callable[[Instruction], bool]) -> list[tuple[Instruction, list[Any]]]:
        return [each for counter in self._counters for each in counter.handles(is_wanted)]

    def last_launch(self) -> Launch:
        if not self.host_calls:
            return self.launches[-1]
        try:
            return self.seeded(in_pieces(self.graphs[-1].graph, self.host_calls, self.graphs[-1].closers))
        except RuntimeError as error:
            raise refuse("capture_failed", f"its graph cannot be cut at its collectives: {error}") from None

    def seeded(self, launch: Launch) -> Launch:
        """For a launch that replaces that of the last graph."""
        return self._capture.seeding(launch) if isinstance(self._capture, SeededCapture) else launch
