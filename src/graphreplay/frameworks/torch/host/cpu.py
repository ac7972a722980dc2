"""The CPU tensors of a capture on a GPU whose values can differ between replays, and the ops on them."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch

from graphreplay.frameworks.torch import private
from graphreplay.frameworks.torch.checks import host_draw
from graphreplay.frameworks.torch.ops import Step
from graphreplay.frameworks.torch.target import CaptureParts
from graphreplay.frameworks.torch.tensors import has_attributes, layout_of
from graphreplay.ir.host import ARRAYS
from graphreplay.ir.program import Buffer, Kind
from graphreplay.ir.source import site_here, tests_truth
from graphreplay.reasons import Refusal, reason_here
from graphreplay.runtime.host.recorder import HostValue, origin_here

_DIVISIONS = ("div", "floor_divide", "remainder", "fmod")  # which raise for whole numbers and a zero


class CpuTensors:
    def __init__(self, parts: CaptureParts) -> None:
        self._parts, self._host, self._recorder = parts, parts.request.host, parts.recorder
        self._changing = parts.checks.changing
        self._arguments = {id(x): i for i, x in enumerate(parts.request.arguments) if torch.is_tensor(x) and x.is_cpu}
        self._positions: dict[int, tuple[torch.Tensor, int]] = {}  # by the tensor's id
        self.state: list[tuple[torch.Tensor, Refusal]] = []  # each with the refusal if no guard finds it
        self._copied: dict[int, torch.Tensor] = {}  # constants that each replay returns a copy of, by their storage
        # The stage in which each buffer may still be written. Steps of different stages do not keep their order.
        self._writable: dict[Buffer, int] = {}
        self._is_inference = torch.is_inference_mode_enabled()  # around the call, and so around a replay's steps

    def is_on_device(self, value: Any) -> bool:
        device = value.device if torch.is_tensor(value) else value
        return device is not None and device.type == self._parts.device.type

    def in_mode(self, function: Callable[..., Any], is_inference: bool) -> Callable[..., Any]:
        """For a step that makes a tensor, which the call may have done in another inference mode."""
        return function if is_inference == self._is_inference else functools.partial(_in_mode, is_inference, function)

    def can_change(self, tensor: torch.Tensor) -> bool:
        if not tensor.is_cpu or self._parts.device.type == "cpu":
            return False
        return (bool(tensor.numel()) and not self._recorder.is_fresh(tensor)) or self._recorder.find(
            tensor
        ) in self._changing

    def adopt(self, tensor: torch.Tensor, position: int, is_writable: bool = True) -> None:
        """For a tensor that the call has made, and that is this value of the host program."""
        self._positions[id(tensor)] = tensor, position
        if self._recorder.find(tensor) is None:
            self._changing.add(buffer := self._recorder.buffer_of(tensor, Kind.HOST))
            if is_writable:
                self._writable[buffer] = self._host.facts[position].stage

    def _position_of(self, tensor: torch.Tensor) -> int:
        if id(tensor) not in self._positions:
            self._positions[id(tensor)] = tensor, self._find(tensor)
        return self._positions[id(tensor)][1]

    def _find(self, tensor: torch.Tensor) -> int:
        """`.data` and autograd make other tensors on the same memory with no op."""
        place, arguments = (private.storage_id(tensor), layout_of(tensor)), self._parts.request.arguments
        indices = [i for i in self._arguments.values() if private.storage_id(arguments[i]) == place[0]]
        is_older = self._recorder.buffer_of(tensor).kind is not Kind.HOST
        if is_older and tensor.requires_grad:
            self._parts.refuse("cpu_tensor", "it uses a CPU tensor that needs a gradient")
        with private.untraced():
            origin, example = origin_here("cpu_tensor", "an op"), tensor.detach()
        if id(tensor) in self._arguments:
            return self._host.leaf(operator.itemgetter(self._arguments[id(tensor)]), ARRAYS, example, origin)
        if is_older and not indices:
            message = "it uses a CPU tensor that is kept where no guard can see it"
            self.state.append((tensor, Refusal(reason_here("unreachable_tensor", message))))
            return self._host.leaf(lambda: example, None, example, origin)
        known = [*(arguments[i] for i in indices), *(each for each, _ in self._positions.values())]
        twins = [each for each in known if (private.storage_id(each), layout_of(each)) == place]
        if not twins or len(indices) > 1:
            self._parts.refuse("cpu_tensor", "it uses a view of a CPU tensor that was made with no op")
        return self._position_of(twins[0])

    def sent(self, tensor: torch.Tensor) -> int:
        """For one whose values leave for the device, or for NumPy."""
        self._writable.pop(self._recorder.find(tensor), None)  # type: ignore[arg-type]
        return self._position_of(tensor)

    def handed_out(self, value: Any) -> int | None:
        if not (torch.is_tensor(value) and value.is_cpu and self._host.is_on and self._parts.device.type != "cpu"):
            return None
        if type(value) is not torch.Tensor or value.requires_grad or has_attributes(value):
            return None
        if self.can_change(value):
            return self._position_of(value)
        is_alone = value.untyped_storage().resizable() and not private.is_view(value)
        is_alone &= self._copied.setdefault(private.storage_id(value), value) is value
        return self._host.record(self.in_mode(torch.Tensor.clone, value.is_inference()), [value]) if is_alone else None

    def element(self, tensor: torch.Tensor, index: HostValue) -> torch.Tensor | None:
        """`tensor[index]`, for a tensor that is older than the call."""
        if self._recorder.is_fresh(tensor):
            return None
        with private.untraced():
            position = self._host.record(operator.getitem, [HostValue(self._host, self._position_of(tensor)), index])
            self.adopt(result := self._host.facts[position].example.detach(), position)
        return result  # type: ignore[no-any-return]

    def refuse_any(self, step: Step) -> None:
        if any(map(self.can_change, step.tensors)):
            self._parts.refuse("cpu_tensor", f"{step.op.name} uses a CPU tensor, whose values a replay would freeze")

    def run(self, step: Step, with_values: Callable[[Any], Any]) -> tuple[Any, int]:
        """An op that is all on the host. Returns its result, and the position of that."""
        op, host = step.op, self._host
        if step.draws:
            self._parts.refuse(*host_draw(op))
        if op.name == "_pin_memory" or step.kwargs.get("pin_memory"):
            self._parts.refuse("cpu_tensor", "it pins host memory")
        if op.is_foreign or op.is_collective or op.changes_metadata or "out" in step.kwargs or op.name == "as_strided":
            self._parts.refuse("cpu_tensor", f"{op.name} uses a CPU tensor, whose values a replay would freeze")

        def operand(value: Any) -> Any:
            if isinstance(value, list | tuple):
                return list(map(operand, value))
            if not torch.is_tensor(value):
                return with_values(value)
            return HostValue(host, self._position_of(value)) if self.can_change(value) else value.detach().clone()

        with private.untraced():
            args, kwargs = operand(step.args), {name: operand(each) for name, each in step.kwargs.items()}
            is_safe = (
                op.is_view or op.name == "_local_scalar_dense" or not (op.can_trap or op.name.startswith(_DIVISIONS))
            )
            self._require_writable(step)
            function = self.in_mode(step.overload, torch.is_inference_mode_enabled())
            position = host.record(function, args, kwargs, can_fail=not is_safe)
            result, stage, _, _ = host.facts[position]
            for buffer in filter(None, map(self._recorder.find, step.tensors)):
                if self._writable.get(buffer, stage) != stage:
                    del self._writable[buffer]
            self._require_writable(step)
            if step.written:
                return (step.args[0] if torch.is_tensor(result) else result), position
            return self._results(step, position), position

    def _require_writable(self, step: Step) -> None:
        if not all(self._recorder.find(each) in self._writable for each in step.written):
            self._parts.refuse("cpu_tensor", f"{step.op.name} writes to a CPU tensor that a replay could not write")

    def _results(self, step: Step, position: int) -> Any:
        """The call gets other tensors than the examples, which autograd would give a history."""
        host, example = self._host, self._host.facts[position].example
        if type(example) in (list, tuple):
            whole = HostValue(host, position)
            parts = (host.record(operator.getitem, (whole, index), can_fail=False) for index in range(len(example)))
            return type(example)(self._results(step, each) for each in parts)
        if not torch.is_tensor(example):
            return example
        if step.op.sizes_by_values(step.args, step.kwargs):
            host.expect(functools.partial(_has_shape, example.shape), position)
        result = example.detach()
        self.adopt(result, position)
        return result

    def value_read(self, step: Step, position: int) -> Any:
        """A number or a truth value that the call gets as it is, so that the graph is only good for that one."""
        host = self._host
        if type(host.facts[position].example) in (float, complex) and tests_truth(site_here()):
            position = host.record(bool, [HostValue(host, position)], can_fail=False)
        facts = host.facts[position]
        host.facts[position] = facts._replace(has_few_values=type(facts.example) in (bool, int))
        return host.require(position, "it becomes a plain number")

    def finish(self, reached: Sequence[torch.Tensor], saved: Sequence[torch.Tensor]) -> None:
        """`saved` are the tensors that a later backward pass needs."""
        guarded = {private.storage_id(each) for each in reached if each.is_cpu}
        for tensor, refusal in self.state:
            if private.storage_id(tensor) not in guarded:
                raise refusal
        state = {private.storage_id(each) for each, _ in self.state}
        if any(self.can_change(each) and private.storage_id(each) not in state for each in saved):
            self._parts.refuse("cpu_tensor", "its backward pass needs a CPU tensor, whose values a replay would freeze")


def _in_mode(is_inference: bool, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    with torch.inference_mode(is_inference):
        return function(*args, **kwargs)


def _has_shape(shape: torch.Size, tensor: torch.Tensor) -> bool:
    return tensor.shape == shape
