"""Reading a CUDA graph's picture from the driver."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from graphreplay.driver import devices, nodes, streams
from graphreplay.ir.picture import Node, Picture, Source


class Label(NamedTuple):
    nodes: range
    op: str
    source: Source


def picture_of(device: int, graph: int, labels: Sequence[Label], handles: Sequence[Any] = ()) -> Picture:
    """For a clone, `handles` has its nodes in the original's order."""
    by_node = {node: label for label in sorted(labels, key=lambda label: bool(label.op)) for node in label.nodes}
    with devices.on_device(device), streams.relaxed():
        handles = handles or nodes.nodes_of(graph)
        after: list[list[int]] = [[] for _ in handles]
        for source, target in nodes.edge_positions(graph, handles):
            if source < target:
                after[target].append(source)
        names = [nodes.name_of(node) for node in handles]
    unknown = Label(range(0), "", Source())
    return tuple(
        Node(by_node.get(index, unknown).op, name, by_node.get(index, unknown).source, tuple(sorted(after[index])))
        for index, name in enumerate(names)
    )
