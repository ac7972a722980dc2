"""A program's instructions in terms of graph nodes and addresses, which is how scheduling and rebinding read them."""

from dataclasses import dataclass, field

from graphreplay.ir.program import Block, Instruction, Op
from graphreplay.ir.spans import Span

# No memory lies here. Random ops all write it, which keeps them in order.
_GENERATOR: Span = (0, 1)


@dataclass
class Footprint:
    """The nodes of one instruction, and the memory that they use. One that is not understood may touch anything."""

    name: str
    nodes: range
    reads: list[Span] = field(default_factory=list)
    writes: list[Span] = field(default_factory=list)
    understood: bool = False
    calls_library: bool = False


@dataclass
class Allocation:
    """A block of the graph's pool, and the positions of the footprints during which it was in use."""

    span: Span
    first: int
    last: int


def footprints_of(block: Block) -> list[Footprint]:
    """One for each instruction that has nodes."""
    return [_footprint(each) for each in block if each.nodes]


def _footprint(instruction: Instruction) -> Footprint:
    written = [*instruction.writes, *(each.whole() for each in instruction.makes)]
    reads, writes = ([x.span for x in views if 0 not in x.shape] for views in (instruction.reads, written))
    has_moved = any(each.buffer.has_moved for each in (*instruction.operands, *written))
    footprint = Footprint(
        instruction.name, instruction.nodes, reads, writes, instruction.is_understood and not has_moved
    )
    if isinstance(instruction, Op):
        footprint.calls_library = instruction.calls_library
        writes += [_GENERATOR] * instruction.draws
    return footprint
