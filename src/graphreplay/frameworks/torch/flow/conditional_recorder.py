"""Recording `cond`, `switch` and `while_loop`, and what a capture allows in their bodies."""

import contextlib
from collections.abc import Iterator
from typing import NamedTuple

import torch

from graphreplay.frameworks.torch import private
from graphreplay.frameworks.torch.brancher import ConditionalNode, TensorBrancher, Tensors
from graphreplay.frameworks.torch.checks import IN_BODY
from graphreplay.frameworks.torch.ops import Step
from graphreplay.frameworks.torch.target import CaptureParts, CaptureTarget
from graphreplay.ir.program import Block, Buffer, Cond, Kind, While, walk
from graphreplay.ir.source import source_here
from graphreplay.runtime.hints import Retry


class _OpenBody(NamedTuple):
    block: Block
    first_buffer: int  # the position of the first that the recorder met in it
    results: set[Buffer | None]


class ConditionalRecorder(TensorBrancher):
    def __init__(self, parts: CaptureParts, target: CaptureTarget) -> None:
        self._parts, self._target, self.device = parts, target, parts.device
        self._recorder, self._refuse = parts.recorder, parts.refuse
        self.open_bodies: list[_OpenBody] = []

    def open_node(self, choice: torch.Tensor, branches: int | None, limit: int | None) -> ConditionalNode:
        hints = self._parts.hints
        if len(self.open_bodies) == hints.depth:
            hints.depth += 1
            raise Retry
        if branches is None:
            instruction: Cond | While = While(name="while", source=source_here(), body=[], limit=limit)
        else:
            instruction = Cond(name="switch", source=source_here(), bodies=[[] for _ in range(branches)])
        with self._reading(instruction, choice):
            node = self._target.add_node(instruction, choice)
        self._recorder.add(instruction)

        @contextlib.contextmanager
        def body(index: int) -> Iterator[None]:
            self.open_bodies.append(_OpenBody(instruction.blocks[index], len(self._recorder.buffers), set()))
            with self._recorder.into(instruction.blocks[index]), node.body(index):
                yield
            self._parts.checks.left_in_bodies |= self._made() - self.open_bodies[-1].results
            self.open_bodies.pop()

        def again(flag: torch.Tensor) -> None:
            with self._reading(instruction, flag):
                node.again(flag)

        return ConditionalNode(body, again)

    def _reading(self, instruction: Cond | While, flag: torch.Tensor) -> contextlib.AbstractContextManager[object]:
        """Makes the flag an operand. Ops in the block belong to the node, and are not recorded."""
        self._parts.checks.note_used([flag])
        instruction.reads = instruction.operands = (*instruction.operands, self._recorder.view_of(flag))
        return private.untraced()

    def _made(self) -> set[Buffer]:
        """In the innermost body."""
        met = self._recorder.buffers[self.open_bodies[-1].first_buffer :]
        return {each for each in met if each.kind in (Kind.TEMPORARY, Kind.HOST)}

    def keep_results(self, buffers: Tensors) -> None:
        self.open_bodies[-1].results.update(map(self._recorder.find, buffers))

    def check_values(self, values: Tensors) -> None:
        if torch.is_grad_enabled() and any(each.requires_grad for each in values):
            self._refuse("gradients", "a tensor that goes through cond, switch or while_loop needs a gradient")
        if not all(map(self.is_on_device, values)):
            self._refuse("cpu_tensor", "a tensor that goes through cond, switch or while_loop is on another device")

    def check_round(self, buffers: Tensors, values: Tensors) -> None:
        """In a plain loop the next round gets these values themselves, where the graph has copies."""
        made, written = self._made(), {view.buffer for x in walk(self.open_bodies[-1].block) for view in x.writes}
        own, given = set(map(self._recorder.buffer_of, buffers)), list(map(self._recorder.buffer_of, values))
        shared = {each for each in given if given.count(each) > 1 or not (each in made or each in own)}
        if shared and written & (own | (shared - made)):
            self._refuse("conditional", "the body of a while_loop writes in place to a carry that has another name")

    def before_op(self, step: Step) -> None:
        if not self.open_bodies:
            return
        if step.draws:
            self._refuse("conditional", f"it draws random numbers with {step.op.name} {IN_BODY}")
        if step.op.is_collective:
            self._refuse("collective", f"it communicates with {step.op.name} {IN_BODY}")
        if step.op.changes_metadata and self._recorder.find(step.args[0]) not in self._made():
            self._refuse("conditional", f"{step.op.name} reshapes an older tensor {IN_BODY}")
