"""Replaying a program on the CPU, in the orders that a rewired graph could take."""

import itertools
import json
import random
from collections.abc import Iterable
from typing import Any

import torch

from graphreplay.frameworks.torch.interpreter import Interpreter
from graphreplay.ir.picture import Picture, picture_of
from graphreplay.ir.program import Block, Break, Buffer, Instruction, Kind, Program, buffers_of, pieces_of, walk
from graphreplay.passes import dependencies
from graphreplay.passes.footprints import footprints_of

_BEYOND_ALL_MEMORY = 1 << 60


class Player(Interpreter):
    """Each instruction is one node. Buffers that anything else can see keep their addresses, as in a CUDA graph."""

    def __init__(self, program: Program, storages: dict[Buffer, Any]) -> None:
        used = buffers_of([*program.setup, *program.body])
        super().__init__(program, {each: storages[each] for each in used & storages.keys()}, torch.device("cpu"))
        self._program, self.pieces = program, pieces_of(program.body)
        self._blocks = [*self.pieces, *(block for each in walk(program.body) for block in each.blocks)]
        self._nodes = {id(x): [y for y in x if not y.is_on_host] for x in self._blocks}
        for nodes in self._nodes.values():
            for index, instruction in enumerate(nodes):
                instruction.nodes = range(index, index + 1)
        for instruction in program.body:
            if isinstance(instruction, Break):
                instruction.addresses = tuple(self.fix(each.buffer) for each in instruction.live)
        self._before: dict[int, dependencies.Predecessors] = {}
        self._random = random.Random(0)
        self.play(program.setup)

    def play(self, block: Block, stream: int = 0) -> None:
        with self.running():
            self.run(block)

    def allocate(self, size: int) -> Any:
        """Full of NaN, so that a pass whose program reads a buffer before it is written gives wrong results."""
        return torch.full((size,), 0xFF, dtype=torch.uint8, device=self._device).untyped_storage()

    def shuffle(self) -> None:
        temporaries = list(buffers_of(self._program.body) - self.storages.keys())
        # They get their memory anew on each replay, so none overlaps another.
        starts = itertools.accumulate((each.nbytes for each in temporaries), initial=_BEYOND_ALL_MEMORY)
        for buffer, start in zip(temporaries, starts, strict=False):
            buffer.address = start
        self._before = {id(block): dependencies.predecessors(footprints_of(block)) for block in self._blocks}

    def order(self, block: Block) -> Iterable[Instruction]:
        if id(block) not in self._before:
            return block
        return map(self._nodes[id(block)].__getitem__, dependencies.random_order(self._before[id(block)], self._random))

    def node_count(self) -> int:
        return sum(map(len, self._nodes.values()))

    def holdings(self) -> dict[int, int]:
        return {id(each): each.nbytes for each in list(self.storages) if each.kind is Kind.TEMPORARY}

    def _predecessors(self, block: Block) -> dependencies.Predecessors:
        return self._before.get(id(block)) or [[index - 1][:index] for index in range(len(self._nodes[id(block)]))]

    def picture(self) -> Picture:
        return picture_of(self._program, ([("", each) for each in self._predecessors(piece)] for piece in self.pieces))

    def to_dot(self) -> str:
        lines = []
        for block in self._blocks:
            nodes, before = enumerate(self._nodes[id(block)]), enumerate(self._predecessors(block))
            lines += ["digraph rehearsal {", *(f"  {index} [label={json.dumps(each.name)}];" for index, each in nodes)]
            lines += [*(f"  {each} -> {index};" for index, earlier in before for each in sorted(earlier)), "}"]
        return "\n".join([*lines, ""])
