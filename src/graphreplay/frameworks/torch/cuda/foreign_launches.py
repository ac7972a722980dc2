"""What other libraries' kernels in a PyTorch graph write, and whether that allows the graph a trial."""

from collections.abc import Sequence
from typing import Any

import torch

from graphreplay.driver import devices, streams
from graphreplay.frameworks.torch import triton
from graphreplay.frameworks.torch.cuda.builder import CANNOT_UNDO, GraphBuilder
from graphreplay.frameworks.torch.ops import op_of
from graphreplay.frameworks.torch.target import CaptureParts
from graphreplay.ir.program import Block, Buffer, Instruction, Op, Opaque, walk
from graphreplay.ir.spans import Region
from graphreplay.runtime.external import audit
from graphreplay.runtime.node_counter import COMPILED, FOREIGN


class ForeignLaunches:
    def __init__(self) -> None:
        # One instruction for each node of each foreign launch, once all are understood.
        self.launches: dict[Instruction, Block] = {}
        self._fault: str | None = CANNOT_UNDO

    def find_writes(
        self, parts: CaptureParts, builder: GraphBuilder, kept: list[object], blocks: Region
    ) -> Region | None:
        """All that the graph may write, if that can be told. An address stands for its whole one of the `blocks`."""
        body = list(walk(parts.recorder.program.body))
        if parts.found.takes_addresses or any(each.name == COMPILED or is_custom_op(each) for each in body):
            return None
        opaque, modes = builder.handles(is_unknown_launch), triton.access_modes_of(kept)
        with devices.on_device(parts.device.index), streams.relaxed():
            found = audit.launches_of(opaque, parts.hints.adapters, modes, blocks, blocks)
        launches = [launch for each in found.values() for launch in each]
        self._fault = audit.unknown_writer(launches)
        if self._fault:
            return None
        self.launches = found
        return Region(view.span for each in (*body, *launches) for view in each.writes)

    def split(self, body: Block) -> Block:
        return [launch for each in body for launch in self.launches.get(each, [each])]

    def obstacle(
        self, builder: GraphBuilder, arrays: Sequence[Any], body: Block, backed_up: set[Buffer], own: Region
    ) -> str | None:
        """Why the graph gets no trial. It takes or returns the `arrays`, and nothing else uses its `own` memory."""
        if self._fault:
            return self._fault
        if not builder.is_chain():
            return "it uses streams of its own"
        if not all(map(torch.is_tensor, arrays)):
            return "it takes or returns other libraries' arrays beside PyTorch's ops"
        views = (x for each in body for x in each.writes if x.buffer not in backed_up and 0 not in x.shape)
        return None if all(own.covers(*each.span) for each in views) else "another library may write to its state"


def is_unknown_launch(instruction: Instruction) -> bool:
    return isinstance(instruction, Opaque) and instruction.name == FOREIGN


def is_custom_op(instruction: Instruction) -> bool:
    return isinstance(instruction, Op) and op_of(instruction.target, "cuda").is_foreign
