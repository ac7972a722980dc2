"""Reading a CUDA graph's kernels and edges from the driver."""

from collections.abc import Sequence
from typing import Any

from graphreplay.driver import devices, nodes, streams
from graphreplay.ir.picture import Topology


def topology_of(device: int, graph: int, handles: Sequence[Any] = ()) -> Topology:
    """For a clone, `handles` has its nodes in the original's order."""
    with devices.on_device(device), streams.relaxed():
        handles = handles or nodes.nodes_of(graph)
        after: list[list[int]] = [[] for _ in handles]
        for source, target in nodes.edge_positions(graph, handles):
            if source < target:
                after[target].append(source)
        return list(zip(map(nodes.name_of, handles), after, strict=True))
