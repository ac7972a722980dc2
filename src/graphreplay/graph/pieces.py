"""Launching a graph in pieces, with host calls between them."""

from collections.abc import Callable, Sequence

from graphreplay.driver import graphs, nodes
from graphreplay.errors import CaptureError
from graphreplay.graph.clone import GraphClone

HostCall = tuple[int, Callable[[], object]]  # how many nodes had been captured before it, and what to call


def in_pieces(graph: int, calls: Sequence[HostCall], closers: list[Callable[[], None]]) -> Callable[[int], None]:
    """Nodes are listed in the order they were made, so consecutive runs of them can be launched one after another."""
    if any(source > target for source, target in nodes.edge_positions(graph, nodes.nodes_of(graph))):
        raise CaptureError("the driver does not list a graph's nodes in the order they were made")
    steps: list[tuple[Callable[[int], None] | None, Callable[[], object] | None]] = []
    start = 0
    for end, call in [*calls, (graphs.node_count(graph), None)]:
        launch = None
        if start < end:
            piece = GraphClone(graph)
            closers.append(piece.close)
            for node in (*piece.nodes[:start], *piece.nodes[end:]):
                nodes.destroy_node(node)
            piece.instantiate()
            launch = piece.launch
        steps.append((launch, call))
        start = end

    def launch_all(stream: int) -> None:
        for launch, call in steps:
            if launch is not None:
                launch(stream)
            if call is not None:
                call()

    return launch_all
