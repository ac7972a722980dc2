"""A program's graph as plain data, for reports: its nodes, their order, and the code that made them."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from graphreplay.ir.program import Fused, Instruction, Opaque, Program, pieces_of
from graphreplay.ir.source import Source


class Fusion(NamedTuple):
    """The ops that a generated kernel stands for, and its code."""

    ops: tuple[tuple[str, Source], ...]
    code: str


class Node(NamedTuple):
    op: str  # empty for a kernel that no op made
    kernel: str  # or the node's kind, such as "memcpy". Empty in rehearsal.
    source: Source
    after: tuple[int, ...]  # the positions of the earlier nodes that it waits for
    fusion: Fusion | None = None


Picture = tuple[Node, ...]
Topology = Sequence[tuple[str, Iterable[int]]]  # each node's kernel, and the earlier nodes that it waits for


def picture_of(program: Program, graphs: Iterable[Topology]) -> Picture:
    """There is a graph for each piece. A node for the host's turn stands between each two."""
    whole: list[Node] = []
    ends: tuple[int, ...] | None = None
    for piece, graph in zip(pieces_of(program.body), graphs, strict=True):
        if ends is not None:
            whole.append(Node("stop for the host", "", Source(), ends))
        start = len(whole)
        host = (start - 1,) if start else ()
        labels = {number: _label(each) for each in piece for number in each.nodes}
        for index, (kernel, earlier) in enumerate(graph):
            after = tuple(sorted(start + each for each in earlier)) or host
            whole.append(labels.get(index, Node("", "", Source(), ()))._replace(kernel=kernel, after=after))
        awaited = {each for node in whole[start:] for each in node.after}
        ends = tuple(index for index in range(start, len(whole)) if index not in awaited) or host
    return tuple(whole)


def _label(instruction: Instruction) -> Node:
    node = Node("" if isinstance(instruction, Opaque) else instruction.name, "", instruction.source, ())
    if not isinstance(instruction, Fused):
        return node
    ops = tuple((op.name, op.source) for op in instruction.ops)
    return node._replace(fusion=Fusion(ops, "\n".join(each.code for each in instruction.kernels)))
