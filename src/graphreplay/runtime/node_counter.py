"""Telling which instruction each node of a graph under capture belongs to."""

from collections.abc import Callable
from typing import Any

from graphreplay.driver import graphs, nodes, streams
from graphreplay.ir.program import Instruction, Opaque
from graphreplay.ir.source import Source, source_here

COMPILED, FOREIGN = "compiled code", "foreign code"  # a compiler says what its kernels write


class NodeCounter:
    """The driver lists nodes in the order they were made. Those that no instruction claims become an opaque launch."""

    def __init__(self, stream: int) -> None:
        self._graph = streams.graph_under_capture(stream)
        self._claims: list[Instruction] = []
        self.count = 0

    def take(self) -> range:
        """The nodes that are new since the last time."""
        before, self.count = self.count, graphs.node_count(self._graph)
        return range(before, self.count)

    def claim(self, instruction: Instruction) -> None:
        instruction.nodes = self.take()
        self._claims.append(instruction)

    def flush(self, source: Source | None, name: str = FOREIGN) -> Opaque | None:
        """For when no op is running. With no `source`, the present line stands for it."""
        if not (added := self.take()):
            return None
        self._claims.append(launch := Opaque(name=name, source=source or source_here(), nodes=added))
        return launch

    def handles(self, is_wanted: Callable[[Instruction], object]) -> list[tuple[Instruction, list[Any]]]:
        wanted = list(filter(is_wanted, self._claims))
        found = nodes.nodes_of(self._graph) if wanted else []
        return [(each, found[each.nodes.start : each.nodes.stop]) for each in wanted]
