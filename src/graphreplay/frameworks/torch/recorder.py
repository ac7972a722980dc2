"""Writing a call's ops into a program."""

import contextlib
import itertools
import weakref
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

import torch

from graphreplay.frameworks.torch import private, private_autograd, private_settings
from graphreplay.frameworks.torch.ops import Step, tensors_in
from graphreplay.frameworks.torch.tensors import layout_of
from graphreplay.ir.program import Block, Break, Buffer, Instruction, Kind, Op, Program, Read, View, buffers_of
from graphreplay.ir.source import Source, source_here
from graphreplay.runtime.inputs import StaticInputs


class Recorder:
    """Each storage is one buffer. It refers to them weakly, so that the allocator can reuse their memory."""

    def __init__(self, device: torch.device) -> None:
        self.device, self.program = device, Program()
        self.buffers: list[Buffer] = []
        self._block = self.program.body
        self._known: dict[int, tuple[weakref.ref[Any], Buffer]] = {}  # by ids, which later storages can get again
        self._counts: Counter[Kind] = Counter()
        self.is_substituting = False

    # Buffers

    def add_inputs(self, inputs: StaticInputs) -> None:
        """The number of such a buffer is that of its group."""
        for number, group in enumerate(inputs.groups):
            for tensor in tensors_in(inputs.arrays[index] for index in group):
                self.buffer_of(tensor, Kind.INPUT).number = number

    def find(self, tensor: torch.Tensor) -> Buffer | None:
        entry = self._known.get(private.storage_id(tensor))
        return entry[1] if entry is not None and entry[0]() is not None else None

    def buffer_of(self, tensor: torch.Tensor, kind: Kind = Kind.STATE) -> Buffer:
        """The kind is for one that is met for the first time."""
        if (buffer := self.find(tensor)) is None:
            storage = tensor.untyped_storage()
            has_memory = tensor.device == self.device and not private.is_zero_tensor(tensor)
            kind = Kind.HOST if kind is Kind.TEMPORARY and not has_memory else kind
            buffer = Buffer(kind, self._counts[kind], storage.nbytes(), storage.data_ptr() if has_memory else 0)
            self._counts[kind] += 1
            self._known[private.storage_id(tensor)] = weakref.ref(storage), buffer
            self.buffers.append(buffer)
        return buffer

    def kind_of(self, tensor: torch.Tensor) -> Kind:
        buffer = self.find(tensor)
        return Kind.STATE if buffer is None else buffer.kind

    def is_fresh(self, tensor: torch.Tensor) -> bool:
        return self.kind_of(tensor) in (Kind.TEMPORARY, Kind.HOST)

    def make(self, tensors: Iterable[torch.Tensor]) -> tuple[Buffer, ...]:
        """Returns the temporaries that are new among these results."""
        made = [self.buffer_of(each, Kind.TEMPORARY) for each in tensors if self.find(each) is None]
        return tuple(each for each in made if each.kind is Kind.TEMPORARY)

    def storages(self) -> dict[Buffer, Any]:
        """Of the buffers that are still alive."""
        return {buffer: storage for ref, buffer in self._known.values() if (storage := ref()) is not None}

    def live(self) -> list[Buffer]:
        """The temporaries that the rest of the call could still use."""
        return [_follow(*each) for each in self.storages().items() if each[0].kind is Kind.TEMPORARY]

    def view_of(self, tensor: torch.Tensor) -> View:
        return View(_follow(self.buffer_of(tensor), tensor.untyped_storage()), *layout_of(tensor))

    def convert(self, value: Any, views: dict[int, View]) -> Any:
        """Each tensor on the device becomes a view, which is added to `views` by the tensor's id."""
        if isinstance(value, list | tuple):
            return (list if isinstance(value, list) else tuple)([self.convert(each, views) for each in value])
        if not isinstance(value, torch.Tensor):
            return value
        if id(value) not in views:
            if private.is_zero_tensor(value):
                return value.detach()
            if value.device != self.device or self.kind_of(value) is Kind.HOST:
                # The call may go on to change it.
                return value.detach().clone()
            views[id(value)] = self.view_of(value)
        return views[id(value)]

    # Instructions

    def add(self, instruction: Instruction) -> None:
        instruction.is_substitute = self.is_substituting and not isinstance(instruction, Break)
        self._block.append(instruction)

    def latest(self, count: int) -> Block:
        """The last instructions of the present block, apart from ops on the host."""
        on_device = (each for each in reversed(self._block) if not each.is_on_host)
        return list(itertools.islice(on_device, count))[::-1]

    def add_op(self, step: Step, result: Any) -> Op:
        """For an op that has just run."""
        info, views = step.op, dict[int, View]()
        # A literal is made without an op, and then shown to this one.
        args = (step.args[0].detach().clone(),) if info.name == "lift_fresh" else self.convert(step.args, views)
        kwargs = {name: self.convert(value, views) for name, value in step.kwargs.items()}
        operands, makes = tuple(views.values()), self.make(tensors_in([result]))
        results = None if info.is_collective else self.convert(result, views)
        if not views:
            return self.add_host_op(step)
        op = Op(name=info.name, source=source_here(), target=step.overload, args=args, kwargs=kwargs, results=results)
        op.operands, op.makes, op.writes = operands, makes, tuple(views[id(x)] for x in step.written if id(x) in views)
        # Ops such as zeros_like take only a shape from their argument.
        op.reads = () if info.name.endswith("_like") or info.name.startswith("new_") else operands
        op.is_understood = info.is_understood or info.name == "lift_fresh"
        op.draws, op.can_trap, op.calls_library = step.draws, info.can_trap, not info.is_simple
        op.grad_mode, op.is_in_backward = torch.is_grad_enabled(), private_autograd.is_in_backward()
        op.default_dtype = torch.get_default_dtype()
        op.settings = private_settings.convolution_settings() if info.name == "convolution" else None
        self.add(op)
        return op

    def add_host_op(self, step: Step) -> Op:
        self.add(op := Op(name=step.op.name, source=Source(), target=step.overload, is_on_host=True))
        return op

    @contextlib.contextmanager
    def substituting(self) -> Iterator[None]:
        """For ops that the plain call does not run."""
        outer, self.is_substituting = self.is_substituting, True
        try:
            yield
        finally:
            self.is_substituting = outer

    def add_replaced(self, step: Step, result: Any) -> None:
        """After the substitutes that gave this op's result. A call that resumes skips it like any other."""
        views = dict[int, View]()
        op = Op(name=step.op.name, source=Source(), target=step.overload, args=self.convert(step.args, views))
        op.kwargs = {name: self.convert(value, views) for name, value in step.kwargs.items()}
        op.operands, op.writes = tuple(views.values()), tuple(views[id(each)] for each in step.written)
        op.results = self.convert(result, views)
        op.makes = tuple({each.buffer for each in views.values()} - {each.buffer for each in op.operands})
        self.add_host_op(step).replaced = op

    def add_read(self, step: Step, copy: torch.Tensor) -> None:
        read = Read(name=step.op.name, source=Source(), target=step.overload, operands=(self.view_of(copy),))
        self.add_host_op(step).replaced = read

    @contextlib.contextmanager
    def into(self, block: Block) -> Iterator[None]:
        outer, self._block = self._block, block
        try:
            yield
        finally:
            self._block = outer

    def finish(self, outputs: Iterable[torch.Tensor]) -> tuple[Program, dict[Buffer, Any]]:
        """With the storages that are alive, which keeps the collector from freeing one that escapes."""
        program, storages = self.program, self.storages()
        program.outputs = [self.view_of(each) for each in outputs]
        program.escaping = buffers_of(program.body).intersection(self.live())
        return program, storages


def _follow(buffer: Buffer, storage: Any) -> Buffer:
    """A storage that is resized gets other memory."""
    if (address := storage.data_ptr()) != buffer.address:
        buffer.has_moved |= buffer.nbytes > 0
        buffer.address, buffer.nbytes = address, max(buffer.nbytes, storage.nbytes())
    return buffer
