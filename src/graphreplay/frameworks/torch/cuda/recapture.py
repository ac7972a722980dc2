"""Capturing a program a second time, by interpreting it. This is how a rewritten program becomes a graph.

Editing the first graph would not do: its memory was laid out for the ops as they first ran.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

from graphreplay.driver import devices, streams
from graphreplay.errors import CaptureError
from graphreplay.frameworks.torch import private, tensor_words
from graphreplay.frameworks.torch.cuda.builder import GraphBuilder
from graphreplay.frameworks.torch.interpreter import Interpreter
from graphreplay.frameworks.torch.ops import step_of
from graphreplay.ir.program import (
    Break,
    Buffer,
    Cond,
    Fused,
    Instruction,
    Kind,
    Op,
    Opaque,
    Program,
    While,
    buffers_of,
    walk,
)


def obstacle(program: Program, first: GraphBuilder) -> str | None:
    """Why an interpreter could not do what the call did."""
    instructions, buffers = list(walk(program.body)), buffers_of(program.body)
    made = {buffer for each in instructions for buffer in each.makes}
    if first.uses_other_streams:
        return "it uses streams of its own"
    if any(isinstance(each, Opaque) for each in instructions):
        return "it launches kernels that are no ops"
    if any(each.has_moved or (each.kind is Kind.TEMPORARY and each not in made) for each in buffers):
        return "it resizes a tensor, or makes one without an op"
    return None if tensor_words.can_swap_memory() else "this PyTorch lays out its storages in an unknown way"


class Recapture(Interpreter):
    def __init__(self, program: Program, storages: dict[Buffer, Any], device: torch.device) -> None:
        older = {buffer: storage for buffer, storage in storages.items() if buffer.kind is not Kind.TEMPORARY}
        super().__init__(program, older, device)
        self._program, self._index = program, device.index
        self._escaping = {buffer: storages[buffer] for buffer in program.escaping}
        self._builder: GraphBuilder | None = None

    def capture(self, builder: GraphBuilder) -> list[Any]:
        """The tensors that escaped the first capture end up on the second one's memory. Returns the constants.

        The ops' `kernels` must be those of the first capture. Raises CaptureError if the second launches others.
        """
        program = self._program
        ops = [each for each in walk(program.body) if isinstance(each, Op)]
        expected = {op: kernels for op in ops if (kernels := (op.origin or op).kernels) is not None}
        with devices.on_device(self._index), self.running():
            self.run(program.setup)
            streams.synchronize(private.current_raw_stream(self._index))
            with self._without_escaping_memory(), contextlib.ExitStack() as exits:
                self._builder = builder
                builder.prepare(exits)
                builder.begin(exits)
                self.run(program.body)
        builder.note_kernels()
        # A setting that the call changed for a while, such as TF32, is no part of the program.
        for op, kernels in expected.items():
            is_part = op.origin is not None and op.kernels and op.kernels <= kernels
            if op.kernels != kernels and not is_part:
                raise CaptureError(f"{op.name} launched other kernels")
        if builder.opaque:
            raise CaptureError("kernels were launched between its ops")
        return [self.storages[each] for each in buffers_of(program.setup) & self.storages.keys()]

    @contextlib.contextmanager
    def _without_escaping_memory(self) -> Iterator[None]:
        """Or the pool would hold results and saved activations twice."""
        sizes = {buffer: storage.nbytes() for buffer, storage in self._escaping.items()}
        try:
            for storage in self._escaping.values():
                storage.resize_(0)
            yield
        except BaseException:
            for buffer, storage in self._escaping.items():
                storage.resize_(sizes[buffer])
            raise
        for buffer, storage in self._escaping.items():
            tensor_words.swap_memory(storage, self.storage(buffer))
            self.storages[buffer] = storage

    def execute(self, instruction: Instruction) -> None:
        builder = self._builder
        if builder is None or isinstance(instruction, Op | Fused):
            super().execute(instruction)
        elif isinstance(instruction, Break):
            instruction.addresses = tuple(self.storage(each.buffer).data_ptr() for each in instruction.live)
            for buffer in instruction.makes:
                self.storage(buffer)
            builder.next_piece()
        else:
            assert isinstance(instruction, Cond | While)
            node = builder.add_node(instruction, self.tensor(instruction.operands[0]))
            for index, block in enumerate(instruction.blocks):
                with node.body(index):
                    self.run(block)
                    if isinstance(instruction, While):
                        node.again(self.tensor(instruction.operands[1]))

    def run_fused(self, group: Fused) -> None:
        assert self._builder is not None
        self._builder.add_fused(group, self.storage)

    def call(self, op: Op, target: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if self._builder is None:
            super().call(op, target, args, kwargs)
            return
        step = step_of(target, args, kwargs, "cuda")
        result = self._builder.run(step)
        self.bind(op, op.results, result)
        self._builder.place(op, step, result)
