"""Following values between the host and the device during a capture.

This takes the ops that meet them. What goes to the device is copied into memory that the graph reads.
"""

import functools
from collections.abc import Callable, Hashable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch

from graphreplay.frameworks.torch import private, private_autograd
from graphreplay.frameworks.torch.flow.break_recorder import BreakRecorder
from graphreplay.frameworks.torch.flow.conditional_recorder import ConditionalRecorder
from graphreplay.frameworks.torch.host import numbers, operands
from graphreplay.frameworks.torch.host.cpu import CpuTensors
from graphreplay.frameworks.torch.host.functions import CONSTRUCTORS, IN_AN_OP, Functions
from graphreplay.frameworks.torch.host.indexing import IndexedViews
from graphreplay.frameworks.torch.host.reads import Reads
from graphreplay.frameworks.torch.host.transfers import Transfers
from graphreplay.frameworks.torch.ops import UPLOADERS, Step, tensors_in
from graphreplay.frameworks.torch.target import CaptureParts, CaptureTarget
from graphreplay.frameworks.torch.tensors import has_memory, is_dense
from graphreplay.frameworks.torch.training.rules import AutogradRules
from graphreplay.ir.source import site_here
from graphreplay.runtime.host.recorder import Framework, HostValue, examples
from graphreplay.runtime.host.stand_ins import Array, is_number


class HostTensors(Framework):
    constructors = CONSTRUCTORS

    def __init__(
        self, parts: CaptureParts, target: CaptureTarget, breaks: BreakRecorder, conditionals: ConditionalRecorder
    ) -> None:
        self._parts, self._breaks = parts, breaks
        # A bound method would make a cycle, and keep the capture's memory until the next collection.
        self._new_on_device = functools.partial(_new_on_device, parts, target)
        self._host, self._recorder = parts.request.host, parts.recorder
        self._cpu, self._placeholders = CpuTensors(parts), numbers.Placeholders(self._host, self._new_on_device)
        self._transfers, self._handed_out = Transfers(self._host, self._cpu, parts.memory), set[int | None]()
        self.reads = Reads(parts, self._cpu, self._transfers, breaks, conditionals)
        self.ops_run: list[Any] = []
        self._views = IndexedViews(self._host, self._recorder)
        self._functions = Functions(parts, self._cpu, self._placeholders, self._views, breaks, self.ops_run)
        self._is_replacing = False

    def call(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        return self._functions.call(function, args, kwargs)

    @property
    def reads_state(self) -> bool:
        """Whether the host program reads a CPU tensor in the state."""
        return bool(self._cpu.state)

    def number_in(self, value: Any) -> Any:
        return self.reads.number_in(value)

    def position_of(self, value: Any) -> int | None:
        if torch.is_tensor(value) and is_dense(value):
            self._views.check_handed_out(value)
            if self._recorder.find(value) in self.reads.shared:
                self._parts.refuse("host_array", "it returns or stores a tensor that shares a NumPy array's memory")
        self._handed_out.add(position := self._cpu.handed_out(value))
        return position

    def graph_break(self, outcome: Callable[[], Hashable], expected: Hashable) -> None:
        self._breaks.host_stage(outcome, expected)

    def execute(self, step: Step, mode: AbstractContextManager[Any]) -> Any:
        """Runs other ops in the place of this one, under the dispatch mode. NotImplemented if it needs none."""
        self.reads.check_writes(step)
        self._views.check_writes(step.written)
        if not self._host.is_on or self._is_replacing:
            return NotImplemented
        self._log(step)
        if (substitute := self._substitute_for(step)) is None:
            return NotImplemented
        self._is_replacing = True
        try:
            with mode:
                return substitute()
        finally:
            self._is_replacing = False

    def _substitute_for(self, step: Step) -> Callable[[], Any] | None:
        if (name := step.op.name) == "lift_fresh":
            return functools.partial(self._literal, step) if self._functions.data else None
        numbers = [each for each in (*step.args, *step.kwargs.values()) if self._placeholders.position_of(each)]
        self._functions.unmet.difference_update(numbers)
        is_on_device = any(map(self._cpu.is_on_device, (*step.tensors, step.kwargs.get("device"))))
        if step.downloads:
            return functools.partial(self.reads.download, step)
        if name == "_local_scalar_dense" and self.reads.wants_number and is_on_device:
            return functools.partial(self.reads.number, step)
        if not (numbers or any(map(self._cpu.can_change, step.tensors))):
            return None
        if not (is_on_device or self._parts.device.type == "cpu"):
            return functools.partial(self._on_host, step)
        if name in UPLOADERS and not step.op.is_masked_fill(step.args, step.kwargs):
            return None if any(each.is_cpu for each in step.written) else functools.partial(self._uploading, step)
        return functools.partial(self._with_operands, step)

    def _log(self, step: Step) -> None:
        is_own = step.op.is_recorded and not (private_autograd.is_in_backward() or self._recorder.is_substituting)
        if self._host.met_values and is_own:
            values = examples([self._with_values(each) for each in (*step.args, *step.kwargs.values())])
            # An argument that has its default, which is mostly 1, is left out of the op's.
            found: list[Any] = [repr(float(each)) for each in values if is_number(each) and each != 1]
            found += [each for each in values if type(each) in (bool, str)]
            self.ops_run.append((site_here(), step.op.name, found, list(map(self._identity_of, step.tensors))))

    def _identity_of(self, tensor: torch.Tensor) -> Any:
        """The same in another capture of the call."""
        storage = private.storage_id(self._views.base_of(tensor))
        return tensor.shape, storage if storage in self._parts.checks.reached else None

    def _with_values(self, value: Any) -> Any:
        position = self._placeholders.position_of(value)
        return value if position is None else HostValue(self._host, position)

    def _on_host(self, step: Step) -> Any:
        if step.op.name == "detach_" and not step.args[0].requires_grad:
            result, position = step.args[0], 0  # A constructor ends with this, and in inference mode it is seen.
        else:
            result, position = self._cpu.run(step, self._with_values)
        if step.op.name == "_local_scalar_dense" and self.reads.wants_number:
            self.reads.position = position
        elif not (tensors_in([result]) or result is None):
            result = self._cpu.value_read(step, position)
        if step.op.is_recorded:
            self._recorder.add_host_op(step)
        return result

    def _upload(self, position: int, may_be_async: bool = False) -> torch.Tensor:
        copy = self._new_on_device(self._host.facts[position].example)
        with private.untraced():
            self._transfers.upload(position, copy, may_be_async)
        return copy

    def _uploading(self, step: Step) -> Any:
        def uploaded(value: Any) -> Any:
            if isinstance(value, list | tuple):
                return list(map(uploaded, value))
            if not (torch.is_tensor(value) and self._cpu.can_change(value)):
                return value
            return self._upload(self._cpu.sent(value), bool(step.op.argument("non_blocking", step.args, step.kwargs)))

        return step.overload(*map(uploaded, step.args), **step.kwargs)

    def _with_operands(self, step: Step) -> Any:
        host, positions = self._host, []

        def operand(value: Any) -> Any:
            if (position := self._placeholders.position_of(value)) is not None:
                example = type(value)(host.facts[position].example)
            elif torch.is_tensor(value) and not value.dim() and self._cpu.can_change(value):
                position, example = self._cpu.sent(value), value
            else:
                return value
            positions.append(position)
            return self._placeholders.operand(position, example)

        named = dict(zip(step.op.argument_names, step.args, strict=False)) | step.kwargs
        given = {name: operand(each) for name, each in named.items()}
        result, others = NotImplemented, tensors_in(x for x in given.values() if type(x) is not operands.Operand)
        if positions and step.overload.namespace == "aten" and not any(map(self._cpu.can_change, others)):
            with self._recorder.substituting():
                result = operands.substitute(step.overload, step.op.name, given)
        if result is NotImplemented:
            self._cpu.refuse_any(step)
            host.give_up(host.origins_of(positions), IN_AN_OP.format(step.op.name))
        with private.untraced():
            self._recorder.add_replaced(step, result)
        return result

    def _literal(self, step: Step) -> torch.Tensor:
        """The tensor that a constructor has just made from data with stand-ins."""
        data, tensor, host = self._functions.data.pop(), step.args[0], self._host
        make = torch.from_numpy if type(data) is Array and not tensor.untyped_storage().resizable() else None
        make = make or functools.partial(torch.tensor, dtype=tensor.dtype, device="cpu")
        with private.untraced():
            position = host.record(
                self._cpu.in_mode(make, tensor.is_inference()), [data], can_fail=not tensor.is_floating_point()
            )
        if type(data) is Array:
            self._transfers.arrays[position] = data._example
        if self._parts.device.type == "cpu":
            with self._recorder.substituting():
                tensor = self._upload(position).clone()
            if make is torch.from_numpy:
                self.reads.shared.add(self._recorder.find(tensor))
        else:
            self._cpu.adopt(tensor, position, is_writable=make is not torch.from_numpy)
        self._recorder.add_host_op(step)
        return tensor  # type: ignore[no-any-return]

    def finish(self, reached: Sequence[Any], autograd: AutogradRules) -> None:
        found = self._parts.found
        if found.uses_foreign_code or found.runs_compiled_code or self._parts.hints.calls_eagerly:
            self._views.check_unseen_writes()
        tensors = [each for each in reached if issubclass(type(each), torch.Tensor) and has_memory(each)]
        self._cpu.finish(tensors, [each.tensor for each in autograd.saving.saved])
        self._transfers.finish(self._handed_out)


def _new_on_device(parts: CaptureParts, target: CaptureTarget, example: torch.Tensor) -> torch.Tensor:
    parts.checks.unguarded.append(tensor := target.upload(example))
    return tensor
