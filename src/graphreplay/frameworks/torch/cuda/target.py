"""Recording a call onto a CUDA stream: what that allows of each op, and of code that launches kernels by itself."""

import contextlib
import functools
import gc
from collections.abc import Iterator, Sequence
from types import FrameType
from typing import Any

import torch

from graphreplay.backend import call_unobserved
from graphreplay.driver import streams
from graphreplay.frameworks.torch import compiled, fft_plans, private, triton
from graphreplay.frameworks.torch.backups import save_tensor, whole_of
from graphreplay.frameworks.torch.brancher import ConditionalNode
from graphreplay.frameworks.torch.checks import host_draw, wait_in
from graphreplay.frameworks.torch.cuda import accumulators, self_test
from graphreplay.frameworks.torch.cuda.builder import GraphBuilder
from graphreplay.frameworks.torch.cuda.captured import FinishedCudaCapture
from graphreplay.frameworks.torch.cuda.current_stream import using_stream
from graphreplay.frameworks.torch.cuda.events import TimingEvents
from graphreplay.frameworks.torch.cuda.pools import PrivatePool
from graphreplay.frameworks.torch.fusion.in_call import FusingCall
from graphreplay.frameworks.torch.memory import adapter_for
from graphreplay.frameworks.torch.ops import UPLOADERS, Step, step_of, tensors_in
from graphreplay.frameworks.torch.target import CaptureParts, CaptureTarget
from graphreplay.frameworks.torch.tensors import is_dense
from graphreplay.frameworks.torch.tracer import called_by_trusted_code, is_among, is_extension_function
from graphreplay.graph import adapters, current_streams
from graphreplay.graph.arena import ArenaAllocator
from graphreplay.graph.launch_queue import CaptureQueue
from graphreplay.graph.session import capture_stream_lock
from graphreplay.ir.program import Cond, Kind, Opaque, While
from graphreplay.ir.source import Source, source_here
from graphreplay.reasons import refuse
from graphreplay.runtime.backups import Backups
from graphreplay.runtime.executable import Executable
from graphreplay.runtime.external.external_capture import NO_FLOW, ExternalCapture
from graphreplay.runtime.external.launch_monitor import explanation
from graphreplay.runtime.hints import NeedsWarmup, Retry
from graphreplay.runtime.memory import ArrayMemory
from graphreplay.runtime.node_counter import COMPILED, FOREIGN


class CudaTarget(CaptureTarget):
    def __init__(self, queue: CaptureQueue, pool: PrivatePool, parts: CaptureParts) -> None:
        self._parts, self._hints, self._refuse = parts, parts.hints, parts.refuse
        self._queue, self._pool, self._device = queue, pool, parts.device
        if self._hints.has_external:
            self._hints.uses_foreign_code = True
            by_address = ArrayMemory(queue.device, adapter_for)
            allocator = ArenaAllocator(pool.arena, bool(parts.request.optimize) and self._hints.may_get_trials)
            self.external = ExternalCapture(self._hints, parts.libraries, self._refuse, allocator, by_address)
        self._builder = GraphBuilder(parts, queue, pool)
        plan, self._hints.fusion_plan = self._hints.fusion_plan, None
        give_up = functools.partial(self._hints.give_up, "fusion", "its ops differed between two captures")
        self._fusing = None if plan is None else FusingCall(plan, parts.recorder, give_up)
        self._backups, self._events = Backups(), TimingEvents(parts)
        self._kept: list[object] = []  # for as long as the graph lives
        self._callers_stream = torch.cuda.current_stream(queue.device)
        self._stream_offset: int | None = None
        self._in_backward: contextlib.ExitStack | None = None  # None until the capture has begun

    def begin(self, exits: contextlib.ExitStack) -> None:
        hints, builder, device = self._hints, self._builder, self._queue.device
        if (fault := self_test.faults(device).random) and (hints.draws or hints.uses_foreign_code):
            raise refuse("version", f"it may draw random numbers, and {fault}")
        fft_plans.require_kept(hints, device)
        if hints.collects_garbage:
            # Freeing someone else's graph would break the capture, so leave the body's collection none to find.
            gc.collect()
        builder.prepare(exits)
        self.around_backward = functools.partial(_backward_on, device, builder.stream)
        if hints.accumulates:
            self._stream_offset = accumulators.stream_offset(self._queue)
        if self.external is not None:
            self.external.begin(exits, builder.stream, functools.partial(_enter_line, builder))
        exits.push(self._undo_escapes)
        builder.begin(exits)
        if self.external is not None:
            self.external.watch(exits)
        self._in_backward = exits.enter_context(contextlib.ExitStack())

    def _undo_escapes(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        backups, self._backups = self._backups, Backups()
        if backups and error is not None:
            # A kernel that escaped has run for real, on a stream that we do not know.
            torch.cuda.synchronize(self._device)
            backups.restore()

    def note_state(self, reached: Sequence[Any]) -> None:
        self._events.place(reached, self._builder)

    def attach(self, executable: Executable) -> None:
        self._events.attach(executable)

    def finish(self) -> FinishedCudaCapture:
        # Handed over, so that a second capture can drop it.
        builder = vars(self).pop("_builder")
        return FinishedCudaCapture(
            self._parts, self._queue, self._pool, builder, self.external, self._kept, self._fusing
        )

    # Ops

    def admit(self, step: Step) -> bool:
        op, wanted, parts = step.op, step.kwargs.get("device"), self._parts
        on_device = [tensor for tensor in step.tensors if tensor.is_cuda]
        on_host = [tensor for tensor in step.tensors if not tensor.is_cuda]
        if op.name == "_pin_memory" or step.kwargs.get("pin_memory"):
            self._refuse("cpu_tensor", "it pins host memory")
        if op.name != "lift_fresh" and any(each.numel() and not parts.recorder.is_fresh(each) for each in on_host):
            self._refuse("cpu_tensor", f"{op.name} uses a CPU tensor, whose values a replay would freeze")
        if not on_device and (wanted is None or wanted.type != "cuda"):
            # Host tensors made from constants are constants.
            if step.draws:
                self._refuse(*host_draw(op))
            return False

        self._check_devices(step, on_device)
        parts.checks.host_dependence(step)
        if step.draws:
            self._prepare_generators()
        if op.is_view:
            return False
        if not private.is_capturing():
            self._refuse("other_stream", f"{op.name} runs on a stream that does not wait for the current one")
        if self._builder.body_stream not in (None, private.current_raw_stream(self._queue.device)):
            self._refuse("other_stream", f"{op.name} runs on another stream than the conditional node that it is in")
        return True

    def _check_devices(self, step: Step, on_device: list[torch.Tensor]) -> None:
        op, wanted, device = step.op, step.kwargs.get("device"), self._device
        if (wanted is not None and wanted.type != "cuda") or not all(each.is_cuda for each in step.written):
            if op.name in ("_to_copy", "copy_"):
                self._parts.checks.host_read(on_device[0], "a copy to the CPU")
            self._refuse("cpu_tensor", f"{op.name} makes a CPU tensor from a GPU one")
        others = {each.device for each in on_device} - {device}
        index = None if wanted is None else torch.cuda.current_device() if wanted.index is None else wanted.index
        if wanted is not None and index != device.index:
            others.add(wanted)
        if others:
            self._refuse("several_devices", f"it works on both {device} and {others.pop()}")

    def _prepare_generators(self) -> None:
        hints = self._hints
        new = [each for each in self._parts.found.generators if not is_among(each, hints.generators)]
        if new or not hints.draws:
            hints.draws = True
            hints.generators += new
            raise Retry

    def record(self, step: Step) -> Any:
        op, recorder, builder = step.op, self._parts.recorder, self._builder
        if op.is_foreign:
            self.expect_foreign_code()
            for tensor in step.written:
                self._back_up(tensor)
        if op.name in UPLOADERS and not all(each.is_cuda for each in step.tensors):
            step = self._with_constants(step)
        fusing = self._fusing if op.is_recorded else None
        result = builder.run(step, fusing.run if fusing else Step.run)
        if not all(map(is_dense, tensors_in([result]))):
            self._parts.checks.not_dense(op)
        if not op.is_recorded:
            # Growing a tensor copies its values.
            builder.place(launch := Opaque(name=op.name, source=source_here()), step, result)
            if launch.nodes:
                recorder.add(launch)
            return result
        instruction = recorder.add_op(step, result)
        if fusing:
            fusing.after(instruction, builder.launch_fused)
        builder.place(instruction, step, result)
        has_work = any(x.is_cuda and x.numel() for x in step.tensors) and (step.written or torch.is_tensor(result))
        if op.is_foreign and has_work and not instruction.nodes:
            self._refuse("other_stream", f"no kernel of the custom op {op.name} reached the capturing stream")
        return result

    def _with_constants(self, step: Step) -> Step:
        """Copying from the host is no graph's business, so such values go to the device once, now."""
        stays = step.args[2] if step.op.is_masked_fill(step.args, step.kwargs) else None

        def uploaded(value: Any) -> Any:
            if isinstance(value, list | tuple):
                return [uploaded(each) for each in value]
            if not torch.is_tensor(value) or value.is_cuda or value is stays:
                return value
            self._parts.recorder.buffer_of(constant := self.upload(value), Kind.CONSTANT)
            return constant

        return step_of(step.overload, tuple(map(uploaded, step.args)), step.kwargs, "cuda")

    def upload(self, tensor: torch.Tensor) -> torch.Tensor:
        with self._outside_the_graph(), torch.inference_mode(False):
            self._kept.append(copy := tensor.detach().to(self._device))
        return copy

    @contextlib.contextmanager
    def _outside_the_graph(self) -> Iterator[None]:
        side = self._queue.side_stream
        with streams.relaxed(), using_stream(self._queue.device, side), private.untraced():
            yield
            streams.synchronize(side)

    def next_piece(self) -> None:
        self._builder.next_piece()

    def add_node(self, instruction: Cond | While, choice: torch.Tensor) -> ConditionalNode:
        if self._hints.adapters:
            # Only PyTorch's current stream goes into a body.
            raise refuse("conditional", "it uses cond, switch or while_loop beside other libraries' kernels", NO_FLOW)
        return self._builder.add_node(instruction, choice)

    def before_backward(self, nodes: set[Any]) -> None:
        if self._stream_offset is not None and self._in_backward is not None:
            self._in_backward.enter_context(
                accumulators.on_current_stream(nodes, self._stream_offset, self._callers_stream)
            )

    # Code that is no op

    def ran_code_without_ops(self) -> bool:
        self._builder.flush()
        return bool(self._builder.opaque) or self.external is not None

    def _back_up(self, tensor: torch.Tensor) -> None:
        """A launch that may write it could escape the capture."""
        if not self._builder.rejects_default_stream and self._parts.recorder.kind_of(tensor) is Kind.STATE:
            with self._outside_the_graph():
                save_tensor(self._backups, whole_of(tensor))

    def expect_foreign_code(self) -> None:
        self._parts.found.uses_foreign_code = True
        self._hints.launches_triton |= self._parts.found.launches_triton
        if not self._hints.uses_foreign_code:
            self._hints.uses_foreign_code = True
            if self._in_backward is not None:
                raise Retry

    def note_libraries(self) -> None:
        if self.external is not None:
            self.external.note_reach()
        elif self._parts.libraries.add_to(self._hints):
            raise Retry

    def before_internal(self, frame: FrameType) -> None:
        if triton.is_tuning(frame):
            raise NeedsWarmup
        if self.external is not None:
            self.external.before_internal(frame)

    def before_triton(self, launch: triton.TritonLaunch) -> None:
        stream = private.current_raw_stream(self._queue.device) if launch.stream is None else launch.stream
        if stream in streams.LEGACY_STREAMS or streams.capture_status(stream) == "none":
            message = "it launches a Triton kernel on a stream that does not wait for the current one"
            self._refuse("other_stream", message)
        if not all(each.is_cuda for each in launch.tensors):
            self._refuse("cpu_tensor", "it gives a Triton kernel a CPU tensor")
        self._parts.checks.note_used(launch.tensors)
        self._kept += launch.kernels
        self._builder.flush()
        self._builder.foreign_source = source_here()

    def before_builtin(self, builtin: Any) -> None:
        name, owner = builtin.__name__, builtin.__self__
        if (wait := wait_in(builtin)) is not None:
            self._refuse(*wait)
        if private.is_timing_event(owner):
            self._events.before_method(owner, name, self._builder)
        if builtin is gc.collect and not self._hints.collects_garbage:
            self._hints.collects_garbage = True
            raise Retry
        if is_extension_function(builtin):
            self.expect_foreign_code()
            if not self._builder.rejects_default_stream:
                self._builder.expect_launch(None, f"it calls the extension function {name}()")

    def before_method(self, tensor: torch.Tensor, name: str) -> None:
        if name == "data_ptr" and not called_by_trusted_code():
            if tensor.device != self._device:
                self._refuse("cpu_tensor", f"it takes the address of a tensor on {tensor.device}")
            self.expect_foreign_code()
            self._back_up(tensor)
            self._builder.expect_launch(tensor, "it hands a tensor's address to other code")

    def before_compiled(self) -> None:
        self._kept.append(compiled.running_code())
        self._builder.flush()
        self._builder.foreign_name, self._builder.foreign_source = COMPILED, source_here()

    def after_compiled(self) -> None:
        if self._builder.is_active():
            self._builder.flush()
        self._builder.foreign_name = FOREIGN

    def explain(self, error: Exception) -> tuple[str, str] | None:
        return explanation(error)


def _enter_line(builder: GraphBuilder, line: Source) -> None:
    if not builder.is_in_op and builder.foreign_name == FOREIGN and builder.is_active():
        builder.flush()
        builder.foreign_source = line


@contextlib.contextmanager
def _backward_on(device: int, stream: int) -> Iterator[None]:
    """Autograd runs a node on the stream of its forward pass, so other libraries must launch there too."""
    with capture_stream_lock:
        if all(each == stream for each in current_streams.library_streams()):
            yield
            return
        callers = private.current_raw_stream(device)
        if callers != stream:
            call_unobserved(streams.order, callers, stream)
        with current_streams.using_capture_stream(stream, adapters.active):
            yield
        if callers != stream:
            call_unobserved(streams.order, stream, callers)
