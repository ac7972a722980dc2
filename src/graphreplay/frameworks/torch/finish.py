"""From a recorded call to an executable: the last checks, the passes, and the plan for inputs and results."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from graphreplay.driver import devices
from graphreplay.frameworks.torch import attention, private, private_settings
from graphreplay.frameworks.torch.arrays import tolerance_of
from graphreplay.frameworks.torch.flow.break_recorder import BreakRecorder
from graphreplay.frameworks.torch.masks import ConstantMasks
from graphreplay.frameworks.torch.ops import op_of, tensors_in
from graphreplay.frameworks.torch.rewrites import FAST
from graphreplay.frameworks.torch.target import CaptureParts, CaptureTarget
from graphreplay.frameworks.torch.tensors import has_gaps, has_memory, storage_span
from graphreplay.frameworks.torch.tracer import default_generator, is_among
from graphreplay.frameworks.torch.training.rules import AutogradRules
from graphreplay.ir.program import Fused, Kind, Op, Opaque, Program, buffers_of, walk
from graphreplay.ir.spans import Region, Span
from graphreplay.reasons import Reason, refuse
from graphreplay.runtime.executable import Executable
from graphreplay.runtime.inputs import NO_ROOM, StaticInputs
from graphreplay.runtime.results import Results
from graphreplay.tuning import TUNING

_DETACH = "Pass and return only PyTorch's own tensors, or call it under torch.no_grad()."
_NOTES = {"fusion": "fused", "layouts": "channels-last"}  # as the report names these passes


class Finisher:
    """Made before the call."""

    def __init__(
        self,
        parts: CaptureParts,
        target: CaptureTarget,
        autograd: AutogradRules,
        breaks: BreakRecorder,
        masks: ConstantMasks,
        inputs: StaticInputs,
        reached: Sequence[torch.Tensor],
    ) -> None:
        self._parts, self._target, self._autograd, self._breaks = parts, target, autograd, breaks
        arguments, self._inputs, self._masks = parts.request.arguments, inputs, masks
        older = filter(has_memory, (*reached, *tensors_in(inputs.arrays)))
        self._versions = {id(each): private.version_of(each) for each in older}
        self.hidden_seed: Reason | None = None  # an objection, should plain code come to use it
        tensors = tensors_in(arguments)
        self._has_other_arrays = len(tensors) < len(arguments)
        if self._has_other_arrays and torch.is_grad_enabled() and any(each.requires_grad for each in tensors):
            message = "a tensor that needs a gradient is passed beside other libraries' arrays"
            raise refuse("gradients", message, _DETACH)

    def finish(
        self,
        outputs: Sequence[Any],
        lasting: Sequence[bool],
        reached: Sequence[Any],
        gradients: set[int],
        conditions: dict[str, Callable[[], bool]],
        only_dense_math: bool,
    ) -> Executable:
        parts, autograd, inputs = self._parts, self._autograd, self._inputs
        recorder, found = parts.recorder, parts.found
        captured = self._captured = self._target.finish()
        # A backward pass that only hands its gradient on is nobody's mistake.
        captured.check(inputs, is_idle=found.device is None and not autograd.is_backward)
        outputs = self._checked_outputs(outputs)
        state = self._checked_state(reached)
        (recorded, alive), is_foreign = recorder.finish(tensors_in(outputs)), captured.has_foreign_work()
        is_opaque = is_foreign or found.uses_foreign_code or found.runs_compiled_code
        unmasked = self._masks.finish(is_opaque or autograd.backward_runs_python)
        written = {view.buffer for each in walk(recorded.body) for view in each.writes}
        changed = [each for each in state if recorder.find(each) in written]
        changed_inputs = [index for each in written if each.kind is Kind.INPUT for index in inputs.groups[each.number]]
        external = self._target.external
        spans = _spans_of(state) if external is None else external.state()
        writes = captured.find_writes(inputs, spans) if is_foreign else None
        changes = inputs.reached_by(writes, spans) if is_foreign else (set(changed_inputs), _spans_of(changed))
        self._plan_inputs(recorded, is_opaque, spans, *changes)

        kernels = captured.node_count(recorded)
        program, is_rewritten, notes = self._optimized(recorded, is_opaque)
        if parts.request.optimize == FAST and not any(each.startswith((FAST, f"not {FAST}")) for each in notes):
            notes.append(f"not {FAST}: {self._why_exact(is_opaque)}")
        pieces = captured.load(program, alive, is_rewritten)
        # A borrowed result may be written by the caller, come back as an argument, or be read by the backward pass.
        copies_all = autograd.retained is not None or self._breaks.count > 0 or bool(is_foreign and inputs.written)
        constants = buffers_of(program.setup) - {view.buffer for each in program.body for view in each.writes}
        lasting = [
            copies_all or lasting[position] or (torch.is_tensor(each) and recorder.find(each) in constants)
            for position, each in enumerate(outputs)
        ]
        executable = captured.executable(inputs, Results(outputs, lasting, gradients, inputs, self._is_new), outputs)
        if any(isinstance(each, Fused) for each in walk(program.body)):
            notes.append(f"fused: {kernels} kernels became {executable.nodes}")
        executable.passes += unmasked + notes
        executable.written_state = list(filter(self._counts_write, changed))
        counted = changed_inputs if torch.is_inference_mode_enabled() else sorted(inputs.written)
        executable.written_inputs = [index for index in counted if self._counts_write(inputs.arrays[index])]
        if only_dense_math and (writes is not None or not (is_foreign or found.uses_foreign_code)):
            executable.unused_settings = private_settings.LAYER_SETTINGS
            if not any(isinstance(each, Op) and each.calls_library for each in walk(program.body)):
                executable.unused_settings |= private_settings.BLAS_SETTINGS
        if not autograd.runs_backward:
            executable.unused_settings |= {"anomaly detection"}
        executable.draws, executable.needs_warm_up = found.draws, is_opaque or bool(unmasked)
        has_effects = changed or changed_inputs or found.draws or self._breaks.communicates
        executable.is_pure = not (has_effects or is_foreign or found.uses_foreign_code)
        executable.tolerance = max(executable.tolerance, tolerance_of(_dtypes(recorded)))
        executable.conditions |= conditions
        executable.input_tests += autograd.input_tests()
        executable.has_flow = bool(self._breaks.count or parts.hints.depth)
        storages = _storages_of(state)
        executable.keep_alive += [inputs, storages]

        if parts.request.optimize and executable.nodes and inputs.accepts(parts.request.arguments):
            executable = captured.improve(executable, outputs, storages)
        captured.require_checked(executable)
        self._breaks.attach(executable, pieces)
        autograd.attach(executable, outputs, set(map(private.storage_id, state)))
        if parts.device.type == "cuda" and parts.device.index != private.current_device():
            # The current device is part of the signature.
            executable.run = devices.on_device(parts.device.index)(executable.run)
        return executable

    def _checked_outputs(self, outputs: Sequence[Any]) -> list[Any]:
        """With any that a backward pass needs too."""
        parts, target, tensors = self._parts, self._target, tensors_in(outputs)
        has_other_arrays = self._has_other_arrays or len(tensors) < len(outputs)
        if has_other_arrays and any(each.requires_grad for each in tensors):
            raise refuse("gradients", "a result that needs a gradient comes with other libraries' arrays", _DETACH)
        parts.checks.handed_out(tensors, "returns or stores")
        for output in outputs:
            if target.external is not None and not torch.is_tensor(output):
                target.external.check_array(output, "returns or stores")
        around = target.around_backward
        if any(isinstance(x, Op) and x.draws and x.name in attention.FORWARD for x in parts.recorder.program.body):
            around = functools.partial(attention.backward_pass, around)
        further = self._autograd.inspect([] if has_other_arrays else tensors, around)
        parts.checks.note_used([*tensors, *further])
        if self.hidden_seed and parts.hints.draws and (self._autograd.retained or self._breaks.count):
            parts.refuse.add(self.hidden_seed)
        return [*outputs, *further]

    def _checked_state(self, reached: Sequence[Any]) -> list[torch.Tensor]:
        """The guarded tensors on the device. Arguments that are used in place are guarded by their address."""
        parts, device = self._parts, self._parts.device
        known = [default_generator(device), *(each for each in reached if type(each) is torch.Generator)]
        if not all(is_among(each, known) for each in parts.found.generators):
            parts.refuse("generator_state", "it draws from a generator that it makes, or that no guard can see")
        if self._inputs.were_altered():
            parts.refuse("tensor_metadata", "it changes the shape, storage or attributes of a tensor argument")
        candidates = (*reached, *self._inputs.arrays, *parts.checks.unguarded)
        tensors = (x for x in candidates if issubclass(type(x), torch.Tensor) and has_memory(x) and x.device == device)
        state = [each for each in tensors if parts.recorder.kind_of(each) is not Kind.INPUT]
        parts.checks.outside_memory(set(map(private.storage_id, state)), self._captured.is_accounted_for)
        return state

    def _plan_inputs(
        self, program: Program, is_opaque: bool, state: list[Span], written: set[int], writable: list[Span]
    ) -> None:
        """The graph may write to the `writable` part of the state, and to the `written` arguments."""
        inputs, external = self._inputs, self._target.external
        # A backward pass, or a kernel that is no op, may use one unseen.
        if self._autograd.retained is None and not is_opaque:
            used = {*buffers_of(program.body), *(each.buffer for each in program.outputs)}
            numbers = {each.number for each in used if each.kind is Kind.INPUT}
            inputs.drop(group[0] for at, group in enumerate(inputs.groups) if len(group) == 1 and at not in numbers)
        # With control flow, a replay may skip the op that overwrites an argument.
        overwritten = set() if self._breaks.count or self._parts.hints.depth else _overwritten(program, inputs)
        try:
            inputs.plan(written, overwritten, Region(state), Region(writable))
        except torch.OutOfMemoryError:
            raise refuse("out_of_memory", NO_ROOM) from None
        if external is not None:
            external.require_accepted(inputs, self._parts.request.arguments)

    def _optimized(self, program: Program, is_opaque: bool) -> tuple[Program, bool, list[str]]:
        """With whether it has to be interpreted to become a graph, and notes for the report."""
        hints, captured, passes = self._parts.hints, self._captured, TUNING.passes
        if not self._parts.request.optimize:
            return program, False, []
        notes = [f"not {note}: {hints.given_up[name]}" for name, note in _NOTES.items() if name in hints.given_up]
        if self._parts.request.optimize == FAST:
            passes |= {FAST}
        if hints.has_flow:
            passes &= {"fusion"}
        passes = passes.difference(hints.given_up)
        if self._autograd.backward_runs_python:
            passes -= {"folding"}  # That Python may write to a constant.
        if not (is_opaque or hints.uses_foreign_code or any(isinstance(x, Opaque) for x in program.body)):
            if (obstacle := captured.obstacle_to_rewriting()) is None:
                rewritten, own = captured.rewritten(program, passes)
                return rewritten, rewritten is not program, own + notes
            if captured.rewritten(program, passes & {"folding"})[1]:
                notes.append(f"not folded: {obstacle}")
        program, own = captured.fused_in_call(program) if "fusion" in passes else (program, [])
        return program, False, own + notes

    def _why_exact(self, is_opaque: bool) -> str:
        hints = self._parts.hints
        if fault := hints.given_up.get(FAST) or hints.given_up.get("fusion"):
            return fault
        if hints.has_flow:
            return "it has control flow"
        if is_opaque or hints.uses_foreign_code:
            return "it launches kernels that are no ops"
        return self._captured.obstacle_to_rewriting() or "there is no quicker kernel for any of its ops"

    def _is_new(self, output: Any) -> bool:
        is_made = torch.is_tensor(output) and self._parts.recorder.is_fresh(output)
        return is_made or self._captured.is_new(output)

    def _counts_write(self, array: Any) -> bool:
        """Running statistics and writes through `.data` leave a tensor's version alone."""
        if not torch.is_tensor(array):
            return False
        return torch.is_inference_mode_enabled() or self._versions.get(id(array)) != private.version_of(array)


def _overwritten(program: Program, inputs: StaticInputs) -> set[int]:
    """The static inputs of which an op writes every element."""
    ops = (each for each in program.body if isinstance(each, Op) and each.writes)
    views = [view for op in ops if op_of(op.target, "cuda").writes_every_element for view in op.writes]
    return {
        index
        for view in views
        if view.buffer.kind is Kind.INPUT and not has_gaps(view)
        for index in inputs.groups[view.buffer.number]
        if inputs.spans.get(index) == view.span and torch.is_tensor(inputs.arrays[index])
        if not has_gaps(inputs.arrays[index])
    }


def _dtypes(program: Program) -> set[torch.dtype]:
    """Of the temporaries."""
    views = (*program.outputs, *(view for each in walk(program.body) for view in each.operands))
    return {each.dtype for each in views if each.buffer.kind is Kind.TEMPORARY}


def _storages_of(tensors: Sequence[torch.Tensor]) -> list[Any]:
    return list({private.storage_id(each): each.untyped_storage() for each in tensors}.values())


def _spans_of(tensors: Sequence[torch.Tensor]) -> list[Span]:
    return list(map(storage_span, _storages_of(tensors)))
