"""What a capture did, in terms of graph nodes and addresses."""

from dataclasses import dataclass, field

from graphreplay.ir.spans import Span

# No memory lies here. Random ops all write it, which keeps them in order.
GENERATOR: Span = (0, 1)


@dataclass
class Unit:
    """The nodes of one op, or of a stretch of foreign code. One that is not understood may touch anything."""

    name: str
    nodes: range
    reads: list[Span] = field(default_factory=list)
    writes: list[Span] = field(default_factory=list)
    understood: bool = False
    calls_library: bool = False


@dataclass
class Allocation:
    """A block of the graph's pool, and the units during which it was in use."""

    span: Span
    first: int
    last: int
