"""From the order between units to the edges between their nodes."""

from collections.abc import Collection, Sequence

from graphreplay.passes.dependencies import Predecessors
from graphreplay.passes.trace import Unit

Edge = tuple[int, int]


def rewired(units: Sequence[Unit], before: Predecessors, captured: Collection[Edge]) -> set[Edge]:
    """Edges inside a unit stay. Between units, every last node of one leads to every first node of the other."""
    owner = {node: index for index, unit in enumerate(units) for node in unit.nodes}
    edges = {(source, target) for source, target in captured if owner[source] == owner[target]}
    sources, targets = {source for source, _ in edges}, {target for _, target in edges}
    lasts = [[node for node in unit.nodes if node not in sources] for unit in units]
    for unit, earlier in zip(units, before, strict=True):
        firsts = [node for node in unit.nodes if node not in targets]
        edges.update((source, target) for each in earlier for source in lasts[each] for target in firsts)
    return edges


def follows_trace(units: Sequence[Unit], node_count: int, captured: Collection[Edge]) -> bool:
    """Whether the driver lists the nodes in the order they were made, which is how units know theirs."""
    if [node for unit in units for node in unit.nodes] != list(range(node_count)):
        return False
    return all(source < target for source, target in captured)
