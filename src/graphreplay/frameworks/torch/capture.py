"""Capturing a call of PyTorch code, on a GPU or in rehearsal. This hands each event to the part that deals with it."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from types import FrameType
from typing import Any

import torch

from graphreplay.frameworks.torch import attention, private, private_autograd, private_training, triton
from graphreplay.frameworks.torch.ambient import this_thread
from graphreplay.frameworks.torch.attention_calls import ATTENTION
from graphreplay.frameworks.torch.checks import Checks
from graphreplay.frameworks.torch.finish import Finisher
from graphreplay.frameworks.torch.flow.break_recorder import BreakRecorder
from graphreplay.frameworks.torch.flow.conditional_recorder import ConditionalRecorder
from graphreplay.frameworks.torch.hidden_reads import HiddenReads
from graphreplay.frameworks.torch.host.tensors import HostTensors
from graphreplay.frameworks.torch.masks import ConstantMasks
from graphreplay.frameworks.torch.memory import TensorMemory
from graphreplay.frameworks.torch.native_tensors import NativeTensors
from graphreplay.frameworks.torch.ops import OpInfo, Step, tensors_in
from graphreplay.frameworks.torch.recomputation import KeptDraws
from graphreplay.frameworks.torch.recorder import Recorder
from graphreplay.frameworks.torch.strides import StrideUses
from graphreplay.frameworks.torch.target import CaptureParts, CaptureTarget
from graphreplay.frameworks.torch.tensors import is_dense
from graphreplay.frameworks.torch.tracer import OpTracer
from graphreplay.frameworks.torch.training import collectives
from graphreplay.frameworks.torch.training.rules import AutogradRules
from graphreplay.ir.program import Kind, Opaque
from graphreplay.ir.source import source_here
from graphreplay.reasons import reason_here
from graphreplay.runtime.executable import Executable
from graphreplay.runtime.hints import CaptureRequest, NeedsWarmup, Retry
from graphreplay.runtime.inputs import StaticInputs
from graphreplay.runtime.node_counter import COMPILED


class TorchCapture(OpTracer):
    def __init__(
        self, memory: TensorMemory, make_target: Callable[[CaptureParts], CaptureTarget], request: CaptureRequest
    ) -> None:
        device, (arguments, pinned, reached, hints, *_) = memory.torch_device, request
        super().__init__(device.type, stop=True)
        self._hints, self._recorder = hints, Recorder(device)
        tensors = tensors_in(reached) if hints.has_external else reached
        checks = self._checks = Checks(self._recorder, self.refuse, tensors)
        self._hidden_reads = HiddenReads(checks.host_read, self.interceptor)
        self._masks = ConstantMasks(request, self._recorder)
        parts = CaptureParts(
            *(device, request, hints, self.found, self.refuse, self.libraries),
            *(self._recorder, checks, self.interceptor, memory),
        )
        target = self._target = make_target(parts)
        self._native, self._strides, self._draws = NativeTensors(parts), StrideUses(arguments), KeptDraws(parts)

        # An argument that shares memory with written state cannot be copied.
        shared = checks.reached & hints.written_storages
        pinned = pinned | {i for i, x in enumerate(arguments) if torch.is_tensor(x) and private.storage_id(x) in shared}
        if target.external is not None:
            theirs = (each for each in arguments if not torch.is_tensor(each))
            pinned = target.external.pin(request._replace(pinned=pinned), theirs)
        inputs = StaticInputs(arguments, pinned, memory)
        self.static_inputs = inputs.arrays
        self._recorder.add_inputs(inputs)
        target.fill(inputs.arrays, arguments)

        self._autograd = AutogradRules(hints, arguments, inputs, tensors)
        self._conditionals = conditionals = ConditionalRecorder(parts, target)
        self._breaks = BreakRecorder(parts, target, self._autograd, conditionals)
        self._host = request.host.framework = HostTensors(parts, target, self._breaks, self._conditionals)
        self.ops_run: Sequence[Any] = self._host.ops_run
        self._finisher = Finisher(parts, target, self._autograd, self._breaks, self._masks, inputs, tensors)
        self.is_on_device, self.switch, self.loop = conditionals.is_on_device, conditionals.switch, conditionals.loop
        self.prepare_break = self._breaks.prepare_call

    def begin(self, exits: contextlib.ExitStack) -> None:
        # A cached cast would be read at an address that autocast frees, or be cached without its values.
        torch.clear_autocast_cache()
        exits.callback(torch.clear_autocast_cache)
        exits.callback(self._restore_settings)
        exits.callback(collectives.finish_reducers, self._checks.parallel_modules.values())
        self._native.begin(exits)
        self._autograd.begin(exits)
        self._target.begin(exits)
        exits.callback(setattr, this_thread, "recording", False)
        this_thread.recording = True
        exits.enter_context(private.visible_literals())
        exits.enter_context(self._hidden_reads.in_literals)
        self._watch_literals()
        super().begin(exits)
        self._breaks.begin(exits)

    def __exit__(self, *error: Any) -> None:
        self.exits.__exit__(*error)

    def _restore_settings(self) -> None:
        self.refuse.first = self.refuse.first or self.settings.objection()
        self.settings.restore()

    def _watch_literals(self) -> None:
        if self._hints.makes_hidden_literals:
            self._hidden_reads.watch_literals()

    def note_hidden_literal(self) -> None:
        if not self._hints.makes_hidden_literals:
            self._hints.makes_hidden_literals = True
            raise Retry

    @contextlib.contextmanager
    def suspended(self) -> Iterator[None]:
        # Or the wrapped methods would pass for the call's own assignments.
        was_watching = self._hidden_reads.watches_literals()
        self._hidden_reads.in_literals.close()
        try:
            with super().suspended():
                yield
        finally:
            if was_watching:
                self._watch_literals()

    # Ops

    def is_fresh(self, tensor: torch.Tensor) -> bool:
        return self._recorder.is_fresh(tensor)

    def refuse_tensor(self, op: OpInfo) -> None:
        self._checks.not_dense(op)

    def _dispatch(self, overload: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self.stashes_generators:
            return self._draws.dispatch(super()._dispatch, overload, args, kwargs)
        return super()._dispatch(overload, args, kwargs)

    def execute(self, step: Step) -> Any:
        op, recorder = step.op, self._recorder
        is_literal = op.name == "lift_fresh"
        if not is_literal:
            self._native.before_op(step)
            self._strides.before_op(step)
        if (result := self._host.execute(step, self._mode)) is not NotImplemented:
            return result
        if not is_literal:
            self._checks.before_op(step)
        elif step.args[0].is_cpu and not step.args[0].untyped_storage().resizable():
            recorder.buffer_of(step.args[0], Kind.HOST)  # on NumPy's memory
        if step.written and not all(map(recorder.is_fresh, step.written)):
            self._autograd.saving.note_write()
        if op.reads_on_host and step.gives_a_value(self.device_type):
            return self._breaks.read(step)
        self._breaks.before_op(step)
        self._conditionals.before_op(step)
        if step.has_no_values or not self._target.admit(step):
            if op.is_recorded:
                recorder.add_host_op(step)
            return step.run()
        result = self._target.record(step)
        if op.is_foreign and step.overload not in self._hints.seedless_ops and attention.may_be_seeds(result, "cuda"):
            message = f"{op.name} may return the seed of an attention's dropout, which a capture moves to the device"
            finisher = self._finisher
            finisher.hidden_seed = finisher.hidden_seed or reason_here("foreign_code", message, attention.FIX)
        return result

    def note_made(self, tensors: list[torch.Tensor]) -> None:
        self._recorder.make(tensors)
        self._native.note_made(tensors)
        if self._hints.keeps_history:
            self._autograd.saving.note(tensors)

    # Code that is no op

    def before_builtin(self, builtin: Any, frame: FrameType) -> None:
        super().before_builtin(builtin, frame)
        self._autograd.before_builtin(builtin.__name__)
        self._native.note_builtin(builtin.__name__)
        self._draws.before_builtin(builtin.__name__, frame)
        if private.is_materializing(frame):
            raise NeedsWarmup
        module, modules = private_training.parallel_module_of(frame), self._checks.parallel_modules
        if module is not None and id(module) not in modules:
            collectives.prepare_reducer(module, None if self._hints.device is None else self._hints.accumulates)
            modules[id(module)] = module
        if builtin.__name__.startswith("_to_dlpack") and getattr(frame.f_locals.get("self"), "is_cpu", False):
            self._checks.host_read(frame.f_locals["self"], "DLPack")
        self._target.before_builtin(builtin)
        self._host.reads.before_builtin(builtin)
        self._hidden_reads.before(builtin)

    def after_builtin(self, builtin: Any) -> None:
        super().after_builtin(builtin)
        self._autograd.saving.resume_hooks()

    def before_attention(self) -> None:
        if self._masks.is_on:
            self.interceptor.intercept(ATTENTION, self._masks.attend)

    def before_method(self, tensor: torch.Tensor, name: str) -> None:
        super().before_method(tensor, name)
        if name in ("apply_", "map_", "map2_"):
            self._checks.host_read(tensor, f"{name}()")
        elif name in ("stride", "is_set_to"):
            self._strides.note_read(tensor)
        elif (
            name in ("storage_offset", "untyped_storage")
            and is_dense(tensor)
            and self._recorder.kind_of(tensor) is Kind.INPUT
        ):
            self.refuse("tensor_metadata", "it asks where an argument lies in its storage")
        self._target.before_method(tensor, name)

    def before_backward(self, frame: FrameType) -> None:
        request, kind_of = private_autograd.backward_request(frame), self._recorder.kind_of
        self._target.before_backward(self._autograd.before_backward(request, lambda x: kind_of(x) is not Kind.STATE))

    def note_libraries(self) -> None:
        self._target.note_libraries()

    def expect_foreign_code(self) -> None:
        self._target.expect_foreign_code()

    def before_internal(self, frame: FrameType) -> None:
        self._target.before_internal(frame)
        super().before_internal(frame)

    def before_triton(self, launch: triton.TritonLaunch) -> None:
        super().before_triton(launch)
        self._target.before_triton(launch)

    def before_compiled(self, written: Sequence[Any]) -> None:
        self._target.before_compiled()
        super().before_compiled(written)
        with private.untraced():
            views = tuple(map(self._recorder.view_of, written))
        self._recorder.add(Opaque(name=COMPILED, source=source_here(), operands=views, writes=views))

    def after_compiled(self) -> None:
        super().after_compiled()
        self._target.after_compiled()

    # For the decorator

    @property
    def break_count(self) -> int:
        return self._breaks.count

    def break_for_call(self, given: Sequence[Any], examples: Sequence[Any], kept: Sequence[Any]) -> list[Any]:
        with self.suspended():
            results = self._breaks.call(given, examples, kept)
            self.note_made(results)
        return results

    def explain(self, error: Exception) -> tuple[str, str] | None:
        if (known := self._target.explain(error)) is not None:
            return known
        if isinstance(error, torch.OutOfMemoryError):
            return "out_of_memory", "capturing it ran out of memory"
        if "leaf Variable that requires grad" in str(error):
            return "gradients", "it writes in place to an older tensor that needs a gradient"
        return None

    def finish(
        self, outputs: Sequence[Any], lasting: Sequence[bool], reached: Sequence[Any], gradients: set[int]
    ) -> Executable:
        self._host.finish(reached, self._autograd)
        target, found, conditions = self._target, self.found, self._native.finish()
        if self.stashes_generators:
            target.around_backward = self._draws.finish(target.around_backward, self._hints.has_flow)
        target.note_state(reached)
        executable = self._finisher.finish(
            outputs, lasting, reached, gradients, self.settings.conditions() | conditions, self.only_dense_math
        )
        target.attach(executable)
        if self._host.reads_state:
            executable.early = None  # Only the guards know that its memory is still there.
        has_other_code = found.uses_foreign_code or found.runs_compiled_code or self._hints.has_external
        is_seen = not (has_other_code or executable.has_flow or self._autograd.backward_runs_python)
        executable.stride_test = self._strides.test(outputs, is_seen)
        return executable
