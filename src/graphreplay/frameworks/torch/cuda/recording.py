"""Capturing a call's PyTorch ops into a CUDA graph."""

import contextlib
import functools
import gc
import threading
from collections.abc import Callable, Iterator, Sequence
from types import FrameType
from typing import Any

import torch

from graphreplay.backend import Retry
from graphreplay.driver import devices, graphs, memory, nodes, streams
from graphreplay.errors import UnsupportedError
from graphreplay.frameworks.torch import private
from graphreplay.frameworks.torch.arrays import TF32_TOLERANCE
from graphreplay.frameworks.torch.backups import Backups, whole_of
from graphreplay.frameworks.torch.cuda import accumulators
from graphreplay.frameworks.torch.cuda.conditionals import CudaNode
from graphreplay.frameworks.torch.cuda.current import using_stream
from graphreplay.frameworks.torch.cuda.escapes import Escapes
from graphreplay.frameworks.torch.cuda.gathering import gatherer_for
from graphreplay.frameworks.torch.cuda.lending import TorchFramework
from graphreplay.frameworks.torch.cuda.optimizer import Optimizer
from graphreplay.frameworks.torch.cuda.pools import PrivateMemory, library_memory, prepare_libraries
from graphreplay.frameworks.torch.cuda.recorders import PooledDriverRecorder, TorchRecorder, random_lane
from graphreplay.frameworks.torch.cuda.tracing import Trace
from graphreplay.frameworks.torch.extents import storage_span
from graphreplay.frameworks.torch.flow.brancher import Node
from graphreplay.frameworks.torch.flow.cuts import Launch
from graphreplay.frameworks.torch.outputs import Maker
from graphreplay.frameworks.torch.program import Plan
from graphreplay.frameworks.torch.recording import Recording
from graphreplay.frameworks.torch.tensor_words import storage_matcher
from graphreplay.frameworks.torch.tracing import (
    Step,
    Tracer,
    called_by_trusted_code,
    default_generator,
    is_extension_function,
)
from graphreplay.graph.framework import Recorder
from graphreplay.graph.lane import CaptureLane
from graphreplay.graph.pieces import Call, in_pieces
from graphreplay.graph.session import Executable, Session
from graphreplay.passes.spans import Region
from graphreplay.reasons import refuse

_WAITS = {"_cuda_synchronize", "_accelerator_synchronizeDevice", "_cuda_emptyCache"}
_STREAM_WAITS = {"synchronize", "query", "elapsed_time"}
_UPLOADERS = {"copy_", "index", "index_put", "index_put_", "_index_put_impl_"}
_TURN_SECONDS = 30
_SLOWEST_COPY = 25e9  # bytes per second
_CANNOT_UNDO = "it calls code whose effects a trial launch could not undo"

# Functions share capture streams, and PyTorch 2.11 its generators' capture state.
_turn = threading.RLock()


class CudaRecording(Recording):
    def __init__(
        self,
        lane: CaptureLane,
        part: PrivateMemory,
        arrays: Sequence[torch.Tensor],
        pinned: set[int],
        reached: Sequence[torch.Tensor],
        hints: Tracer | None,
        optimize: bool,
    ) -> None:
        super().__init__(torch.device("cuda", lane.device), arrays, pinned, reached, hints, optimize)
        self._lane, self._part = lane, part
        self._backups = Backups()
        self._executable: Executable | None = None
        self._pieces: list[Executable] = []  # the earlier ones
        self._other_nodes = 0  # in those, and in bodies
        self._session: Session | None = None
        self._body_stream: int | None = None
        self.copy = memory.copier()
        self._escapes: Escapes
        self._trace: Trace
        self._recorder: Recorder
        self._rejects_default_stream = False
        self._callers_stream = torch.cuda.current_stream(lane.device)
        self._stream_offset: int | None = None
        self._calls: list[Call] = []
        self._convolves = False

    @staticmethod
    def exclusive() -> contextlib.AbstractContextManager[object]:
        return _turn

    def begin(self, exits: contextlib.ExitStack) -> None:
        lane, hints, device = self._lane, self.hints, self._lane.device
        if hints.collects:
            # Freeing someone else's graph would break the capture, so leave the body's collection none to find.
            gc.collect()
        if not _turn.acquire(timeout=_TURN_SECONDS):
            self.refuse("capture_failed", "another thread's capture did not end")
        exits.callback(_turn.release)
        # A blocking stream turns a stray launch into an error, but would do the same to innocent threads.
        self._rejects_default_stream = hints.uses_foreign_code and threading.active_count() == 1
        stream = self._stream = lane.blocking_stream if self._rejects_default_stream else lane.stream
        if hints.accumulates:
            self._stream_offset = accumulators.stream_offset(lane)
        if hints.uses_libraries or hints.uses_foreign_code:
            prepare_libraries(device, stream)
        for depth in range(hints.depth):
            self._part.annex()
            prepare_libraries(device, lane.body_stream(depth))
        if hints.uses_foreign_code:
            # Backups must see the work that is already queued.
            streams.order(private.current_raw_stream(device), lane.side_stream)
        if hints.draws or not private.DRIVER_CAN_CAPTURE:
            # Keeps other threads' random replays away until this capture has ended.
            exits.enter_context(random_lane(device).lock)
        self._trace = Trace(device, stream)
        if hints.is_cut or hints.depth:
            self._trace.fault = "it has control flow"
        elif self.optimize and not hints.uses_foreign_code:
            self._trace.start(exits)
        else:
            self._trace.fault = _CANNOT_UNDO
        exits.push(self._end)
        self._begin_piece()

    def _begin_piece(self) -> None:
        hints, device, stream = self.hints, self._lane.device, self._stream
        if hints.draws or not private.DRIVER_CAN_CAPTURE:
            self._recorder = TorchRecorder(device, self._part, self._own_generators(), hints.draws)
        else:
            self._recorder = PooledDriverRecorder(self._part)
        # With no warm-up, libraries such as cuDNN have yet to set themselves up, which the stricter modes forbid.
        mode = "thread_local" if hints.device is not None else "relaxed"
        self._session = Session(TorchFramework(), self._recorder, device, stream, mode)
        # Not sooner: what a capture allocates as it begins belongs to no op.
        self._trace.label_next_unit()
        self._escapes = Escapes(stream, self._trace.add_foreign)

    def next_piece(self) -> Launch:
        if private.current_raw_stream(self._lane.device) != self._stream:
            self.refuse("other_stream", "it stops for the host while a stream of its own is current")
        try:
            self._end(None, None, None)
            count = self._escapes.nodes
            self._begin_piece()
        except RuntimeError as error:
            self.refuse("capture_failed", f"its graph cannot be cut here: {error}")
        assert self._executable is not None
        self._executable.keep_alive.append(self._part)
        self._pieces.append(self._executable)
        self._other_nodes += count
        return self._executable.launch if count else lambda stream: None

    def runs_code_without_ops(self) -> bool:
        self._escapes.count_foreign()
        return self._escapes.foreign_nodes > 0 or super().runs_code_without_ops()

    def add_node(self, choice: torch.Tensor, branches: int | None, limit: int | None) -> Node:
        self._escapes.count_foreign()
        try:
            node = CudaNode(self._lane, self._part, choice, branches, limit, self._in_body)
        except UnsupportedError as error:
            raise refuse("conditional", str(error), "Update the NVIDIA driver, or use Python's if and while.") from None
        self._escapes.count_own()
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
        try:
            yield
            inner.count_foreign()
            inner.check()
        finally:
            self._escapes, self._body_stream = outer, outer_stream
        self._other_nodes += inner.nodes
        outer.foreign_nodes += inner.foreign_nodes
        outer.unknown_nodes += inner.unknown_nodes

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
                self._escapes.count_foreign()
                self._escapes.check()
        except BaseException:
            self._abort(session)
            raise
        if error is None:
            self._executable = session.finish()
            self._executable.wait = self._lane.wait
        else:
            self._abort(session)
            if "not in capture mode" in str(error) and not self.hints.draws:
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
        side = self._lane.side_stream
        with streams.relaxed(), using_stream(self._lane.device, side), private.untraced():
            yield
            streams.synchronize(side)

    def _upload(self, tensor: torch.Tensor) -> torch.Tensor:
        with self._for_real():
            uploaded = tensor.to(self.target)
        self.kept.append(uploaded)
        return uploaded

    def _back_up(self, tensor: torch.Tensor) -> None:
        storage = private.storage_id(tensor)
        if not (self._rejects_default_stream or storage in self.fresh or storage in self.inputs.members):
            with self._for_real():
                self._backups.save(whole_of(tensor))

    def expect_foreign_code(self) -> None:
        super().expect_foreign_code()
        if not self.hints.uses_foreign_code:
            self.hints.uses_foreign_code = True
            if hasattr(self, "_escapes"):
                raise Retry(self.hints)

    def before_builtin(self, builtin: Any, frame: FrameType) -> None:
        name = builtin.__name__
        if name in _WAITS or (
            name in _STREAM_WAITS and isinstance(builtin.__self__, torch.Stream | torch.Event | torch.cuda.Event)
        ):
            self.refuse("host_read", f"it waits for the device with {name.rpartition('_')[2]}()")
        if builtin is gc.collect and not self.hints.collects:
            self.hints.collects = True
            raise Retry(self.hints)
        super().before_builtin(builtin, frame)
        if is_extension_function(builtin):
            self.expect_foreign_code()
            if not self._rejects_default_stream:
                self._escapes.expect_launch(None, f"it calls the extension function {name}()")

    def welcome(self, reached: set[Any]) -> None:
        if self._stream_offset is not None:
            self._exits.enter_context(
                accumulators.on_current_stream(reached, self._stream_offset, self._callers_stream)
            )

    def call_between(self, call: Callable[[], None]) -> None:
        self._escapes.count_foreign()
        self._calls.append((self._escapes.nodes, call))
        self._trace.fault = self._trace.fault or "a trial launch could not run its collectives"

    def before_method(self, tensor: torch.Tensor, name: str) -> None:
        super().before_method(tensor, name)
        if name == "data_ptr" and not called_by_trusted_code():
            if tensor.device != self.target:
                self.refuse("cpu_tensor", f"it takes the address of a tensor on {tensor.device}")
            self.expect_foreign_code()
            self._back_up(tensor)
            self._escapes.expect_launch(tensor, "it hands a tensor's address to other code")

    def before_compiled(self, written: Sequence[Any]) -> None:
        super().before_compiled(written)
        self._escapes.count_foreign()
        self._escapes.in_compiled_code = True

    def after_compiled(self) -> None:
        if streams.capture_status(self._stream) == "active":
            self._escapes.count_foreign()
        self._escapes.in_compiled_code = False

    def before_host_read(self, tensor: torch.Tensor, how: str) -> None:
        if tensor.is_cuda:
            super().before_host_read(tensor, how)
        if private.storage_id(tensor) not in self.fresh:
            self.refuse("cpu_tensor", f"it reads a CPU tensor with {how}, whose values a replay would freeze")

    def admit(self, step: Step) -> bool:
        op, wanted = step.op, step.kwargs.get("device")
        on_device = [tensor for tensor in step.tensors if tensor.is_cuda]
        on_host = [tensor for tensor in step.tensors if not tensor.is_cuda]
        if op.name == "_pin_memory" or step.kwargs.get("pin_memory"):
            self.refuse("cpu_tensor", "it pins host memory")
        if op.name != "lift_fresh" and any(
            each.numel() and private.storage_id(each) not in self.fresh for each in on_host
        ):
            self.refuse("cpu_tensor", f"{op.name} uses a CPU tensor, whose values a replay would freeze")
        if not on_device and (wanted is None or wanted.type != "cuda"):
            # Host tensors made from constants are constants.
            if op.draws(step.args, step.kwargs):
                self.refuse("host_random", f"it draws random numbers on the CPU with {op.name}")
            return False

        self._check_devices(step, on_device)
        self.refuse_host_dependence(step)
        if op.draws(step.args, step.kwargs):
            self._prepare_generators()
        if not op.is_view and not private.is_capturing():
            self.refuse("other_stream", f"{op.name} runs on a stream that does not wait for the current one")
        if self._body_stream not in (None, private.current_raw_stream(self._lane.device)) and not op.is_view:
            self.refuse("other_stream", f"{op.name} runs on another stream than the conditional node that it is in")
        return not op.is_view

    def run_now(self, step: Step) -> Any:
        with self._for_real():
            return step.run()

    def record(self, step: Step) -> Any:
        op, on_device = step.op, [tensor for tensor in step.tensors if tensor.is_cuda]
        self._escapes.count_foreign()
        self._convolves |= "conv" in op.name or "rnn" in op.name
        if op.is_foreign:
            self.expect_foreign_code()
            for tensor in step.written:
                self._back_up(tensor)
        if len(on_device) < len(step.tensors):
            step = self._with_constants(step)
        self._trace.before(step)
        result = self.run(step)
        added = self._escapes.count_own()
        self._trace.add(step, result, added)
        if added:
            self._escapes.check(on_device)
        elif op.is_foreign and any(each.numel() for each in on_device) and (step.written or torch.is_tensor(result)):
            self.refuse("other_stream", f"no kernel of the custom op {op.name} reached the capturing stream")
        return result

    def _check_devices(self, step: Step, on_device: list[torch.Tensor]) -> None:
        op, wanted = step.op, step.kwargs.get("device")
        if (wanted is not None and wanted.type != "cuda") or not all(each.is_cuda for each in step.written):
            if op.name in ("_to_copy", "copy_"):
                self.before_host_read(on_device[0], "a copy to the CPU")
            self.refuse("cpu_tensor", f"{op.name} makes a CPU tensor from a GPU one")
        others = {each.device for each in on_device} - {self.target}
        if (
            wanted is not None
            and (torch.cuda.current_device() if wanted.index is None else wanted.index) != self.target.index
        ):
            others.add(wanted)
        if others:
            self.refuse("several_devices", f"it works on both {self.target} and {others.pop()}")

    def _prepare_generators(self) -> None:
        hints = self.hints
        new = [
            each for each in self.generators if not any(private.same_generator(each, old) for old in hints.generators)
        ]
        if new or not hints.draws:
            hints.draws = True
            hints.generators += new
            raise Retry(hints)

    def _with_constants(self, step: Step) -> Step:
        """Copying from the host is no graph's business, so such values go to the device once, now."""
        if step.op.is_masked_fill(step.args, step.kwargs):
            keep = step.args[2]
        elif step.op.name in _UPLOADERS or step.op.name == "_to_copy":
            keep = None
        else:
            return step

        def uploaded(value: Any) -> Any:
            if isinstance(value, list | tuple):
                return [uploaded(each) for each in value]
            return self._upload(value) if torch.is_tensor(value) and not value.is_cuda and value is not keep else value

        return self.step(step.overload, tuple(map(uploaded, step.args)), step.kwargs)

    def explain(self, error: Exception) -> tuple[str, str] | None:
        text = str(error).lower()
        if "legacy stream" in text or "capture_implicit" in text or "captureimplicit" in text:
            return "other_stream", "it launches a kernel on the default stream, which a replay would leave out"
        if "unjoined" in text:
            return "other_stream", "it leaves work on another stream that the current one never waits for"
        if "captur" in text and ("cuda" in text or "stream" in text):
            return "capture_failed", "CUDA cannot capture what it does: {}"
        return super().explain(error)

    def has_unseen_writes(self) -> bool:
        return self._escapes.unknown_nodes > 0 or (self.uses_foreign_code and self._escapes.foreign_nodes > 0)

    @functools.cached_property
    def _segments(self) -> Region:
        """For after the capture, which is the only time that a pool grows."""
        return self._part.measure()

    def is_pooled(self, storage: Any) -> bool:
        return self._segments.touches(storage.data_ptr(), storage.data_ptr() + 1)

    def plan(self) -> Plan:
        executable, device, count = self._executable, self._lane.device, self._escapes.nodes
        assert executable is not None
        if self.is_idle() and not (count or self._other_nodes):
            self.refuse("no_gpu_work", "it does no GPU work, so its graph would be empty")
        executable.keep_alive.append(self._part)
        launch = executable.launch if count else lambda stream: None
        if self._calls:
            try:
                launch = self._instead(in_pieces(executable.graph, self._calls, executable.closers))
            except RuntimeError as error:
                self.refuse("capture_failed", f"its graph cannot be cut at its collectives: {error}")
        current_stream = functools.partial(private.current_raw_stream, device)
        to_dot = functools.partial(_to_dot, [each.graph for each in (*self._pieces, executable)])
        keep_alive, copy, count = executable.keep_alive, self.copy, count + self._other_nodes
        keep_alive += self._pieces
        gatherer = functools.partial(gatherer_for, self.target, keep_alive)
        plan = Plan(count, self._lane, current_stream, copy, launch, to_dot, keep_alive, executable, gatherer)
        # A copy reads and writes, and may reach only a part of the peak.
        plan.copied_bytes_per_second = max(devices.memory_bandwidth(device) / 8, _SLOWEST_COPY)
        if private.uses_tf32("matmul") or (self._convolves and private.uses_tf32("conv")):
            plan.tolerance = TF32_TOLERANCE
        plan.holdings = self._part.holdings if self._segments else dict
        return plan

    def improve(
        self, plan: Plan, outputs: Sequence[Any], copies: dict[int, Maker], state: list[Any], written: list[Any]
    ) -> Plan:
        executable, trace, device = self._executable, self._trace, self._lane.device
        assert executable is not None
        # The time of a collective says more about the other ranks than about the graph.
        plan.kernel_seconds = None if self._calls else 0.0
        if self.has_unseen_writes():
            trace.fault = _CANNOT_UNDO
        if trace.fault is not None:
            plan.passes.append(f"launched as captured: {trace.fault}")
            return plan
        if plan.lends_results or self._part.is_shared:
            # An argument may be a borrowed result from this pool, in memory that a launch overwrites.
            results = [storage_span(each.untyped_storage()) for each in outputs]
            plan.unbindable = Region([*self._segments, *results])
        elif not (trace.can_trap or written or self.inputs.written or self.hints.draws):
            plan.early = _while_current(device, storage_matcher(state))
        lanes = [self._lane, random_lane(device)] if self.hints.draws else [self._lane]
        optimizer = Optimizer(executable.graph, trace, lanes, library_memory(device).blocks())
        plan = optimizer.improve(plan, self.arrays, self.inputs, outputs, copies, written)
        if optimizer.chosen is not None:
            executable.closers.append(optimizer.chosen.close)
            plan.to_dot = optimizer.chosen.to_dot
            plan.launch = self._instead(plan.launch)
        return plan

    def _instead(self, launch: Callable[[int], None]) -> Callable[[int], None]:
        """For a launch that replaces that of the graph as captured."""
        if not self.hints.draws:
            return launch
        assert isinstance(self._recorder, TorchRecorder) and self._executable is not None
        for node in nodes.nodes_of(self._executable.graph):
            nodes.destroy_node(node)
        return self._recorder.seeding(launch)


def _to_dot(pieces: list[int]) -> str:
    return "".join(map(graphs.to_dot, pieces))


def _while_current(device: int, test: Callable[[], bool] | None) -> Callable[[], bool] | None:
    """Results are allocated on the current device, so that setting cannot wait for the guards."""
    if test is None or torch.cuda.device_count() == 1:
        return test
    return lambda: private.current_device() == device and test()
