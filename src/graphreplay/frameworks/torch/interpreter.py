"""Running a program's instructions as PyTorch ops."""

import contextlib
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch

from graphreplay.frameworks.torch import private, private_autograd
from graphreplay.frameworks.torch.tensors import collapsed, layout_of, on_storage
from graphreplay.frameworks.torch.training import collectives
from graphreplay.ir.program import (
    BYTE,
    Block,
    Break,
    Buffer,
    Cond,
    Fused,
    Instruction,
    Op,
    Program,
    View,
    While,
    leaves,
    mentions,
)

_LITERAL, _COPY_OF_LITERAL = torch.ops.aten.lift_fresh.default, torch.ops.aten.lift_fresh_copy.default


def tensor_on(storage: Any, view: View) -> torch.Tensor:
    dtype = torch.uint8 if view.dtype is BYTE else view.dtype
    tensor = on_storage(storage, dtype, view.offset, view.shape, view.strides)
    if view.is_conjugated or view.is_negated:
        private.set_conjugated(tensor, view.is_conjugated)
        private.set_negated(tensor, view.is_negated)
    return tensor


def tensor_leaves(values: Any) -> list[Any]:
    """What stands for each tensor among an op's arguments or results."""
    return [each for each in leaves(values) if isinstance(each, View | torch.Tensor)]


def results_without_running(
    instruction: Op | Break, given: list[torch.Tensor] | None, memory_of: Callable[[Buffer], Any]
) -> Any:
    """What a recorded op returns if it is `given` these tensors, with its new results on that memory."""
    recorded_arguments = tensor_leaves([instruction.args, list(instruction.kwargs.values())])
    pairs = [] if given is None else list(zip(recorded_arguments, given, strict=True))

    def result(recorded: Any) -> Any:
        if type(recorded) in (list, tuple):
            return type(recorded)(map(result, recorded))
        if type(recorded) is not View:
            return recorded.clone() if isinstance(recorded, torch.Tensor) else recorded
        if recorded.buffer in instruction.makes:
            return tensor_on(memory_of(recorded.buffer), recorded)
        # One of the op's own tensors, which it may have resized.
        tensor = next(tensor for view, tensor in pairs if view is recorded)
        if tensor.shape != recorded.shape:
            tensor.resize_(recorded.shape).as_strided_(recorded.shape, recorded.strides)
        return tensor

    return result(instruction.results)


class Interpreter:
    """The buffers in `fixed` keep that memory, so an op's result is copied there.

    Any other buffer takes the memory of the result that makes it, and unless it escapes, frees it after its last use.
    """

    def __init__(self, program: Program, fixed: dict[Buffer, Any], device: torch.device) -> None:
        self.storages, self._device = dict(fixed), device
        self._fixed, self._kept = set(fixed), {*fixed, *program.escaping}
        self._tensors: dict[Buffer, dict[View, torch.Tensor]] = {}
        self._mentions = Counter(mentions([*program.setup, *program.body]))
        self._freeable: dict[Instruction, list[Buffer]] = {}
        self._changed_dtype = False

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """The recorded ops are those below autograd and autocast. No tensor here needs a gradient."""
        default_dtype = torch.get_default_dtype()
        try:
            with torch.inference_mode(False), torch.autocast(self._device.type, enabled=False), private.unobserved():
                yield
        finally:
            if self._changed_dtype:
                torch.set_default_dtype(default_dtype)

    def run(self, block: Block) -> None:
        """Inside `running`."""
        if block and block[0] not in self._freeable:
            local = {buffer for buffer, count in Counter(mentions(block)).items() if count == self._mentions[buffer]}
            local -= self._kept
            self._freeable.update((each, list(local.intersection(mentions([each])))) for each in block)
        users = Counter(buffer for each in block for buffer in self._freeable[each])
        for instruction in self.order(block):
            self.execute(instruction)
            for buffer in self._freeable[instruction]:
                users[buffer] -= 1
                if not users[buffer]:
                    self._free(buffer)

    def order(self, block: Block) -> Iterable[Instruction]:
        return block

    def execute(self, instruction: Instruction) -> None:
        if isinstance(instruction, Op):
            if not instruction.is_on_host:
                self._run_op(instruction)
        elif isinstance(instruction, Fused):
            self.run_fused(instruction)
        elif isinstance(instruction, Cond):
            self.run(instruction.bodies[int(self.tensor(instruction.operands[0]))])
        elif isinstance(instruction, While):
            rounds = 0
            while self.tensor(instruction.operands[min(rounds, 1)]) and rounds != instruction.limit:
                self.run(instruction.body)
                rounds += 1
        else:
            raise AssertionError(f"{instruction.name} cannot be interpreted.")

    def run_fused(self, group: Fused) -> None:
        """Op by op, and then without the results that its kernels would not store."""
        for op in group.ops:
            self._run_op(op)
        for buffer in {each for op in group.ops for each in op.makes}.difference(group.makes):
            self._free(buffer)

    def _free(self, buffer: Buffer) -> None:
        self.storages.pop(buffer, None)
        self._tensors.pop(buffer, None)

    def _run_op(self, op: Op) -> None:
        private_autograd.set_grad_enabled(op.grad_mode)
        if op.default_dtype not in (None, torch.get_default_dtype()):
            self._changed_dtype = True
            torch.set_default_dtype(op.default_dtype)
        kwargs = {name: self.values(value) for name, value in op.kwargs.items()}
        self.call(op, _COPY_OF_LITERAL if op.target is _LITERAL else op.target, self.values(op.args), kwargs)

    def call(self, op: Op, target: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if target.namespace == "c10d":
            collectives.communicate(target, args, kwargs)
        else:
            self.bind(op, op.results, target(*args, **kwargs))

    def values(self, value: Any) -> Any:
        if type(value) is View:
            return self.tensor(value)
        return type(value)([self.values(each) for each in value]) if type(value) in (list, tuple) else value

    def tensor(self, view: View) -> torch.Tensor:
        tensors = self._tensors.setdefault(view.buffer, {})
        if (tensor := tensors.get(view)) is None:
            tensor = tensors[view] = tensor_on(self.storage(view.buffer), view)
        return tensor

    def storage(self, buffer: Buffer) -> Any:
        """One that nothing has made, such as a result of a `Cond` whose first body is skipped, gets new memory."""
        if buffer not in self.storages:
            self._adopt(buffer, self.allocate(buffer.nbytes))
        return self.storages[buffer]

    def allocate(self, size: int) -> Any:
        """A storage. A tensor would be filled with a kernel under deterministic algorithms."""
        return torch.UntypedStorage(size, device=self._device)

    def fix(self, buffer: Buffer) -> int:
        """Before the first run. Returns the address at which the buffer stays."""
        self._fixed.add(buffer)
        self._kept.add(buffer)
        return int(self.storage(buffer).data_ptr())

    def bind(self, op: Op, recorded: Any, result: Any) -> None:
        """Gives the buffers that the op makes their values."""
        if type(recorded) in (list, tuple):
            for each, part in zip(recorded, result, strict=True):
                self.bind(op, each, part)
        elif type(recorded) is View and recorded.buffer in op.makes:
            if recorded.buffer in self._fixed or layout_of(result) != recorded[1:]:
                collapsed(self.tensor(recorded)).copy_(result if 0 not in recorded.strides else collapsed(result))
            else:
                self._adopt(recorded.buffer, result.untyped_storage())
                self._tensors[recorded.buffer] = {recorded: result}

    def _adopt(self, buffer: Buffer, storage: Any) -> None:
        if storage.nbytes() < buffer.nbytes:
            # The call went on to resize it.
            storage.resize_(buffer.nbytes)
        self.storages[buffer], buffer.address = storage, storage.data_ptr()
