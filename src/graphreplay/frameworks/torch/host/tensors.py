"""Following values between the host and the device during a capture.

Ops on CPU tensors whose values can change go into the host program. What goes to the device is copied into memory that
the graph reads, and what the host reads is copied aside by the graph.
"""

import functools
import operator
from collections.abc import Callable, Hashable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch

from graphreplay.frameworks.torch import private
from graphreplay.frameworks.torch.flow.break_recorder import BreakRecorder
from graphreplay.frameworks.torch.flow.conditional_recorder import ConditionalRecorder
from graphreplay.frameworks.torch.host import numbers, operands
from graphreplay.frameworks.torch.host.cpu import CpuTensors
from graphreplay.frameworks.torch.interception import proceed
from graphreplay.frameworks.torch.ops import UPLOADERS, Step, frozen, tensors_in
from graphreplay.frameworks.torch.target import CaptureParts, CaptureTarget
from graphreplay.frameworks.torch.tensors import has_memory, is_dense
from graphreplay.frameworks.torch.training.rules import AutogradRules
from graphreplay.ir.program import Buffer
from graphreplay.ir.source import CallSite, site_here
from graphreplay.runtime.hints import Retry
from graphreplay.runtime.host.recorder import Framework, HostValue, Origin, examples, fixed, host_values_in, origin_here
from graphreplay.runtime.host.stand_ins import Array, is_number, stand_in_for

_PLAIN = (torch.Tensor, torch.nn.Parameter)
_IN_AN_OP = "it is given to {}, which takes no changing number"
_UNLIKE_PLAIN = "after it has {}, where its graph cannot be cut"


class HostTensors(Framework):
    constructors = (
        *(torch.tensor, torch.as_tensor, torch.asarray, torch.from_numpy, torch.Tensor),
        *(torch.FloatTensor, torch.DoubleTensor, torch.LongTensor, torch.IntTensor, torch.BoolTensor),
    )

    def __init__(
        self, parts: CaptureParts, target: CaptureTarget, breaks: BreakRecorder, conditionals: ConditionalRecorder
    ) -> None:
        self._parts, self._target, self._breaks, self._conditionals = parts, target, breaks, conditionals
        self._host, self._recorder = parts.request.host, parts.recorder
        self._cpu, self._placeholders = CpuTensors(parts), numbers.Placeholders(self._host, self._new_on_device)
        self.ops_run: list[Any] = []
        self._is_replacing = False
        self._unmet: set[float] = set()  # the placeholders that no op has shown yet
        # For the function that is running: whether it wants a stand-in for a read, and the data for its tensor.
        self._wants_number, self._latest_read, self._data = False, None, []  # type: tuple[bool, int | None, list[Any]]
        # In rehearsal a tensor and a NumPy array may share memory. These buffers would.
        self._shared: set[Buffer | None] = set()
        self._listed: dict[Buffer | None, torch.Tensor] = {}  # which tolist() has read with no op

    def position_of(self, value: Any) -> int | None:
        return self._cpu.handed_out(value)

    def graph_break(self, outcome: Callable[[], Hashable], expected: Hashable) -> None:
        self._breaks.host_stage(outcome, expected)

    def _new_on_device(self, example: torch.Tensor) -> torch.Tensor:
        self._parts.checks.unguarded.append(tensor := self._target.upload(example))
        return tensor

    # Ops

    def execute(self, step: Step, mode: AbstractContextManager[Any]) -> Any:
        """Runs other ops in the place of this one, under the dispatch mode. NotImplemented if it needs none."""
        if self._listed or self._shared:
            self._check_writes(step)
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
            return functools.partial(self._literal, step) if self._data else None
        numbers = [each for each in (*step.args, *step.kwargs.values()) if self._placeholders.position_of(each)]
        self._unmet.difference_update(numbers)
        is_on_device = any(map(self._cpu.is_on_device, (*step.tensors, step.kwargs.get("device"))))
        is_read = name == "_local_scalar_dense" and self._wants_number
        if step.downloads or (is_read and is_on_device):
            return functools.partial(self._read, step)
        if not (numbers or any(map(self._cpu.can_change, step.tensors))):
            return None
        if not (is_on_device or self._parts.device.type == "cpu"):
            return functools.partial(self._on_host, step)
        if name in UPLOADERS and not step.op.is_masked_fill(step.args, step.kwargs):
            return None if any(each.is_cpu for each in step.written) else functools.partial(self._uploading, step)
        return functools.partial(self._with_operands, step)

    def _check_writes(self, step: Step) -> None:
        written = set(map(self._recorder.find, step.written))
        if not written.isdisjoint(self._shared):
            self._parts.refuse("host_array", f"{step.op.name} writes to a tensor that shares a NumPy array's memory")
        if not written.isdisjoint(self._listed):
            self._breaks.unlike_plain = _UNLIKE_PLAIN.format("changed a tensor that it read with tolist()")

    def _log(self, step: Step) -> None:
        if (
            self._host.met_numbers
            and step.op.is_recorded
            and not (private.is_in_backward() or self._recorder.is_substituting)
        ):
            values = examples([self._with_values(each) for each in (*step.args, *step.kwargs.values())])
            # An argument that has its default, which is mostly 1, is left out of the op's.
            self.ops_run.append(
                (site_here(), step.op.name, [repr(float(x)) for x in values if is_number(x) and x != 1])
            )

    def _with_values(self, value: Any) -> Any:
        position = self._placeholders.position_of(value)
        return value if position is None else HostValue(self._host, position)

    def _on_host(self, step: Step) -> Any:
        result, position = self._cpu.run(step, self._with_values)
        if step.op.name == "_local_scalar_dense" and self._wants_number:
            self._latest_read = position
        elif not (tensors_in([result]) or result is None):
            result = self._cpu.value_read(step, position)
        if step.op.is_recorded:
            self._recorder.add_host_op(step)
        return result

    def _uploaded(self, tensor: Any) -> Any:
        if isinstance(tensor, list | tuple):
            return list(map(self._uploaded, tensor))
        if not (torch.is_tensor(tensor) and self._cpu.can_change(tensor)):
            return tensor
        return self._upload(self._cpu.sent(tensor))

    def _upload(self, position: int) -> torch.Tensor:
        copy = self._new_on_device(self._host.facts[position].example)
        self._host.upload(functools.partial(_send, copy), position)
        return copy

    def _uploading(self, step: Step) -> Any:
        return step.overload(*map(self._uploaded, step.args), **step.kwargs)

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
        result = NotImplemented
        if positions and not any(
            map(self._cpu.can_change, tensors_in(x for x in given.values() if type(x) is not operands.Operand))
        ):
            with self._recorder.substituting():
                result = operands.substitute(step.overload, step.op.name, given)
        if result is NotImplemented:
            self._cpu.refuse_any(step)
            host.give_up({x for each in positions for x in host.facts[each].origins}, _IN_AN_OP.format(step.op.name))
        with private.untraced():
            self._recorder.add_replaced(step, result)
        return result

    def _literal(self, step: Step) -> torch.Tensor:
        """The tensor that a constructor has just made from data with stand-ins."""
        data, tensor, host = self._data.pop(), step.args[0], self._host
        make = torch.from_numpy if type(data) is Array and not tensor.untyped_storage().resizable() else None
        make = make or functools.partial(torch.tensor, dtype=tensor.dtype, device="cpu")
        with private.untraced():
            position = host.record(make, [data], can_fail=not tensor.is_floating_point())
        if self._parts.device.type == "cpu":
            with self._recorder.substituting():
                tensor = self._upload(position).clone()
            if make is torch.from_numpy:
                self._shared.add(self._recorder.find(tensor))
        else:
            self._cpu.adopt(tensor, position, may_be_written=make is not torch.from_numpy)
        self._recorder.add_host_op(step)
        return tensor  # type: ignore[no-any-return]

    # Reads

    def _read(self, step: Step) -> Any:
        tensor, site = step.args[0], site_here()
        example: Any
        if step.downloads:
            example = self._guess(tensor, step.kwargs.get("dtype"), step.kwargs.get("memory_format"))
            is_plain = example.dtype is tensor.dtype and not (
                step.kwargs.get("non_blocking") or step.kwargs.get("memory_format")
            )
            read = torch.Tensor.cpu if is_plain else functools.partial(step.overload, **step.kwargs)
            position, copy = self._copy_aside(tensor, read, example, origin_here("host_read", "a copy to the CPU"))
            with private.untraced():
                self._cpu.adopt(example := example.detach(), position, may_be_written=True)
        else:
            seen, kind = self._breaks.value_in_warmup(site), float if tensor.is_floating_point() else int
            example = seen[0] if seen and type(seen[0]) is kind else kind(1)
            origin = (
                origin_here("host_read", "item()") if kind is float else functools.partial(self._read_plainly, site)
            )
            self._latest_read, copy = self._copy_aside(tensor, torch.Tensor.item, example, origin)
        self._recorder.add_read(step, copy)
        return example

    def _guess(self, tensor: torch.Tensor, dtype: Any = None, memory_format: Any = None) -> torch.Tensor:
        """Its copy on the host, with the values that the warm-up found there."""
        seen = self._breaks.value_in_warmup(site_here())
        with private.untraced():
            guess = torch.ones_like(
                tensor, device="cpu", dtype=dtype, memory_format=memory_format or torch.preserve_format
            )
            return guess.copy_(seen[0]) if seen and torch.is_tensor(seen[0]) and seen[0].shape == guess.shape else guess

    def _copy_aside(self, tensor: torch.Tensor, read: Any, example: Any, origin: Origin) -> tuple[int, torch.Tensor]:
        if self._conditionals.open_bodies:
            self._parts.checks.host_read(tensor, "a read in a body of cond, switch or while_loop")
        with self._recorder.substituting(), torch.no_grad():
            copy = tensor.detach().clone()
        with private.untraced():
            return self._host.read(read, frozen(copy), example, origin), copy

    def _read_plainly(self, site: CallSite, how: str) -> None:
        """Whole numbers often repeat, so a graph can break there and expect the same one."""
        self._parts.hints.plain_reads.add(site)
        raise Retry

    def number_in(self, value: Any) -> Any:
        if not (self._is_followed(value) and value.numel() == 1):
            return value
        self._wants_number = not (value.dtype is torch.bool or value.is_complex())
        self._wants_number &= site_here() not in self._parts.hints.plain_reads
        try:
            number = functools.partial(torch.Tensor.item, value)()
        finally:
            position, self._latest_read, self._wants_number = self._latest_read, None, False
        return number if position is None else stand_in_for(self._host, position)

    def _is_followed(self, value: Any) -> bool:
        if not (self._host.is_on and type(value) in _PLAIN and is_dense(value)) or private.is_batched(value):
            return False
        return self._cpu.is_on_device(value) or self._cpu.can_change(value)

    def before_builtin(self, builtin: Any) -> None:
        tensor, name = builtin.__self__, builtin.__name__
        if name not in ("item", "tolist", "numpy") or not issubclass(type(tensor), torch.Tensor):
            return
        if self._is_followed(tensor):
            self._parts.interceptor.intercept(builtin, self._convert)
        elif name != "item":
            self._parts.checks.host_read(tensor, f"{name}()")

    def _convert(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        tensor, name, host = args[0], function.__name__, self._host
        if name == "item":
            return self.number_in(tensor) if tensor.numel() == 1 else function(tensor)
        if (
            name == "numpy"
            and not kwargs.get("force")
            and (tensor.is_cuda or (tensor.requires_grad and torch.is_grad_enabled()))
        ):
            self._parts.checks.host_read(tensor, "numpy()")  # which raises in the plain call
        convert = operator.methodcaller(name)
        if self._parts.device.type != "cpu":
            position = self._cpu.sent(tensor.cpu())
            with private.untraced():
                return stand_in_for(host, host.record(convert, [HostValue(host, position)], can_fail=False))
        if name == "numpy" and not self._recorder.is_fresh(tensor):
            self._parts.checks.host_read(tensor, "numpy()")
        with private.untraced():
            example = convert(self._guess(tensor))
        position, _ = self._copy_aside(tensor, convert, example, origin_here("host_read", f"{name}()"))
        self._listed[self._recorder.find(tensor)] = tensor
        self._shared.update([self._recorder.find(tensor)] * (name == "numpy"))
        return stand_in_for(host, position)

    # Functions that are given a stand-in

    def call(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        name, how = numbers.name_of(function), _IN_AN_OP.format(getattr(function, "__name__", function))
        if any(function is each for each in self.constructors) and args and not host_values_in([args[1:], kwargs]):
            return self._construct(function, args, kwargs)
        arguments: dict[int | str, Any] = dict([*enumerate(args), *kwargs.items()])
        tensors = tensors_in(each for each in arguments.values() if not issubclass(type(each), HostValue))
        needs_gradient = torch.is_grad_enabled() and any(each.requires_grad for each in tensors)
        found: dict[int | str, Any] = {}
        if all(type(each) in _PLAIN and is_dense(each) for each in tensors):
            if name == "setitem" and issubclass(type(args[2]), HostValue) and type(args[2]) is not Array:
                return self._assign(function, *args)
            if not (needs_gradient and self._parts.hints.keeps_history and numbers.keeps_number(name, arguments)):
                found = self._placeholders.given_to(name, arguments, needs_gradient)
            elif not kwargs and (result := self._scaled(function, name, args)) is not None:
                return result
        arguments = fixed({key: each for key, each in arguments.items() if key not in found}, how) | found
        self._unmet.update(found.values())
        result = proceed(function, *(arguments[i] for i in range(len(args))), **{key: arguments[key] for key in kwargs})
        for placeholder in self._unmet:
            fixed(self._with_values(placeholder), how)
            self._host.give_up(self._host.origins, how)
        return result

    def _unlike_plain(self, what: str) -> None:
        self._breaks.unlike_plain = _UNLIKE_PLAIN.format(what)
        self.ops_run.append((site_here(), None, None))

    def _scaled(self, function: Any, name: str, args: Sequence[Any]) -> torch.Tensor | None:
        if function.__name__.startswith("__i") or function.__name__ == f"{name}_":
            return None
        if not all(self._cpu.is_on_device(each) for each in args if not issubclass(type(each), HostValue)):
            return None
        result = self._placeholders.scaled(name, args)
        self._unlike_plain("scaled a result that needs a gradient by a changing number")
        return result

    def _assign(self, function: Any, tensor: torch.Tensor, key: Any, value: HostValue) -> None:
        if not self._cpu.is_on_device(tensor):
            return proceed(function, tensor, fixed(key), fixed(value))  # type: ignore[no-any-return]
        number = self._placeholders.operand(value._position, value._example).on_device(tensor.dtype)
        self._unlike_plain("assigned a changing number to a tensor")
        return proceed(function, tensor, fixed(key, "it is used as an index"), number)  # type: ignore[no-any-return]

    def _construct(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        self._data.append(args[0])
        try:
            result = function(examples(args[0]), *args[1:], **kwargs)
        finally:
            unused, self._data = self._data, []
        # As in `torch.Tensor(size)`.
        fixed(unused, _IN_AN_OP.format(function.__name__))
        return result

    def finish(self, reached: Sequence[Any], autograd: AutogradRules) -> None:
        tensors = [each for each in reached if issubclass(type(each), torch.Tensor) and has_memory(each)]
        self._cpu.finish(tensors, [each.tensor for each in autograd.saving.saved])


def _send(destination: torch.Tensor, source: torch.Tensor) -> None:
    """From pageable memory, the driver has taken the values by the time that the call returns."""
    destination.copy_(source, non_blocking=not source.is_pinned())
