"""A program's graph as plain data, for reports: its nodes, their order, and the code that made them."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from graphreplay.ir.program import Opaque, Program, pieces_of
from graphreplay.ir.source import Source


class Node(NamedTuple):
    op: str  # empty for a kernel that no op made
    kernel: str  # or the node's kind, such as "memcpy". Empty in rehearsal.
    source: Source
    after: tuple[int, ...]  # the positions of the earlier nodes that it waits for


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
        labels = {n: ("" if isinstance(x, Opaque) else x.name, x.source) for x in piece for n in x.nodes}
        for index, (kernel, earlier) in enumerate(graph):
            op, source = labels.get(index, ("", Source()))
            whole.append(Node(op, kernel, source, tuple(sorted(start + each for each in earlier)) or host))
        awaited = {each for node in whole[start:] for each in node.after}
        ends = tuple(index for index in range(start, len(whole)) if index not in awaited) or host
    return tuple(whole)
