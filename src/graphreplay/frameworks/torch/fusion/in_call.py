"""Fusing while the call itself is captured again, for programs that no interpreter can run.

A Triton launch or a custom op cannot be repeated without the Python around it. So that Python runs once more, and the
ops of each planned group only hand back memory for their results, until the last of them launches the group's kernels.
"""

import dataclasses
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple, NoReturn

import torch

from graphreplay.frameworks.torch.interpreter import results_without_running, tensor_leaves
from graphreplay.frameworks.torch.ops import Step, tensors_in
from graphreplay.frameworks.torch.recorder import Recorder
from graphreplay.ir.program import Block, Buffer, Fused, Instruction, Op, Program, View, mentions, walk
from graphreplay.passes.editing import key_of, with_blocks
from graphreplay.passes.fusion.grouping import group_of
from graphreplay.passes.fusion.loop import PACK_ALIGNMENT


class FusionPlan(NamedTuple):
    program: Program  # with groups of neighbouring ops
    kernels: int  # without them
    notes: list[str]


class FusingCall:
    """`give_up` is called if the ops do not come as they were planned."""

    def __init__(self, plan: FusionPlan, recorder: Recorder, give_up: Callable[[], NoReturn]) -> None:
        self.plan, self._recorder, self._give_up = plan, recorder, give_up
        self._ahead: list[tuple[Op, Fused | None]] = []
        for each in walk(plan.program.body):
            if isinstance(each, Fused):
                self._ahead += [(op, each) for op in each.ops]
            elif isinstance(each, Op) and not each.is_on_host:
                self._ahead.append((each, None))
        self._ahead.reverse()
        self._storages: dict[Buffer, Any] = {}  # for the open group, by its planned buffers
        self._open: list[Op] = []
        self._replacements: dict[Instruction, Block] = {}

    def run(self, step: Step) -> Any:
        """For an op that will be recorded. `after` must follow."""
        if not self._ahead or self._ahead[-1][0].target is not step.overload:
            self._give_up()
        planned, group = self._ahead[-1]
        if group is None:
            return step.run()
        views = tensor_leaves([planned.args, list(planned.kwargs.values())])
        if len(views) != len(step.tensors):
            self._give_up()
        device = self._recorder.device
        result = results_without_running(planned, step.tensors, lambda x: torch.UntypedStorage(x.nbytes, device=device))
        pairs = zip([*views, *tensor_leaves(planned.results)], [*step.tensors, *tensors_in([result])], strict=True)
        self._storages.update((view.buffer, x.untyped_storage()) for view, x in pairs if isinstance(view, View))
        return result

    def after(self, op: Op, launch: Callable[[Fused, Callable[[Buffer], Any]], None]) -> None:
        planned, group = self._ahead.pop()
        if group is None:
            return
        self._open.append(op)
        self._replacements[op] = []
        if key_of(op, _name) != key_of(planned, _name):
            self._give_up()
        if planned is group.ops[-1]:
            if self._recorder.latest(len(self._open)) != self._open:
                self._give_up()
            launch(group, self._storages.__getitem__)
            fused = group_of(self._open, set(mentions(self._open)))
            fused.kernels, self._replacements[op] = group.kernels, [fused]
            self._storages, self._open = {}, []

    def applied(self, program: Program) -> Program:
        """The recorded program, with the groups in the place of their ops."""

        def replaced(block: Block) -> Block:
            result = [x for each in block for x in self._replacements.get(each, [each])]
            return [with_blocks(each, list(map(replaced, each.blocks))) for each in result]

        if self._open:
            self._give_up()
        for op, groups in self._replacements.items():
            for group in groups:
                group.nodes = op.nodes
        return dataclasses.replace(program, body=replaced(program.body))


def _name(buffer: Buffer) -> Hashable:
    return buffer.kind, buffer.number, buffer.address % PACK_ALIGNMENT
