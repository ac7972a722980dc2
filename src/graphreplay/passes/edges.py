"""From the order between footprints to the edges between their nodes."""

from collections.abc import Collection, Sequence

from graphreplay.passes.dependencies import Predecessors
from graphreplay.passes.footprints import Footprint

Edge = tuple[int, int]


def rewired(footprints: Sequence[Footprint], before: Predecessors, captured: Collection[Edge]) -> set[Edge]:
    """Edges inside a footprint stay. Between two, every last node of one leads to every first node of the other."""
    owner = {node: index for index, footprint in enumerate(footprints) for node in footprint.nodes}
    edges = {(source, target) for source, target in captured if owner[source] == owner[target]}
    sources, targets = {source for source, _ in edges}, {target for _, target in edges}
    lasts = [[node for node in footprint.nodes if node not in sources] for footprint in footprints]
    for footprint, earlier in zip(footprints, before, strict=True):
        firsts = [node for node in footprint.nodes if node not in targets]
        edges.update((source, target) for each in earlier for source in lasts[each] for target in firsts)
    return edges


def matches_nodes(footprints: Sequence[Footprint], node_count: int, captured: Collection[Edge]) -> bool:
    """Whether the driver lists the nodes in the order they were made, which is how footprints know theirs."""
    if [node for footprint in footprints for node in footprint.nodes] != list(range(node_count)):
        return False
    return all(source < target for source, target in captured)
