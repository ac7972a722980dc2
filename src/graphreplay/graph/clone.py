"""Editable copies of a captured graph, for rewiring it, rebinding its addresses and launching it in pieces."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from graphreplay.driver import graphs, nodes
from graphreplay.driver.parameters import KernelParameters, NodeParameters, parameters_of
from graphreplay.errors import CaptureError

Edge = tuple[int, int]


class GraphClone:
    """Nodes are known by their position in the original. Its owner closes it. Closing twice is harmless."""

    def __init__(self, original: int) -> None:
        self.graph, self.nodes = nodes.clone(original)
        self._executable = 0
        self._parameters: dict[int, NodeParameters | None] = {}
        self._prioritized = False
        self.launch: Callable[[int], None]

    def _edges(self) -> dict[Edge, tuple[Any, Any, Any]]:
        position = {int(node): index for index, node in enumerate(self.nodes)}
        return {(position[int(edge[0])], position[int(edge[1])]): edge for edge in nodes.edges_of(self.graph)}

    def edges(self) -> set[Edge]:
        return set(self._edges())

    def set_edges(self, wanted: set[Edge]) -> None:
        """Edges that stay keep their data, such as cuBLAS's leave to start a kernel early."""
        present = self._edges()
        nodes.remove_edges(self.graph, [edge for key, edge in present.items() if key not in wanted])
        added = sorted(wanted - present.keys(), key=lambda edge: (edge[1], -edge[0]))
        nodes.add_edges(self.graph, [(self.nodes[source], self.nodes[target]) for source, target in added])

    def parameters(self, node: int) -> NodeParameters | None:
        if node not in self._parameters:
            self._parameters[node] = parameters_of(self.nodes[node])
        return self._parameters[node]

    def words(self, node: int) -> Sequence[int] | None:
        parameters = self.parameters(node)
        return None if parameters is None else parameters.words

    def is_kernel(self, node: int) -> bool:
        return isinstance(self.parameters(node), KernelParameters)

    def prioritize(self, chosen: Iterable[int]) -> None:
        nodes.raise_priority([self.nodes[node] for node in chosen if nodes.kind_of(self.nodes[node]) == "kernel"])
        self._prioritized = True

    def instantiate(self) -> None:
        self._executable = graphs.instantiate(self.graph, self._prioritized)
        self.launch = graphs.launcher(self._executable)

    def editor(self, node: int) -> tuple[memoryview, Callable[[], None]]:
        """The words of a kernel, and a function that gives them to the executable."""
        parameters = self.parameters(node)
        assert isinstance(parameters, KernelParameters)
        return parameters.words, parameters.setter(self._executable)

    def to_dot(self) -> str:
        return graphs.to_dot(self.graph)

    def close(self) -> None:
        executable, graph, self._executable, self.graph = self._executable, self.graph, 0, 0
        graphs.destroy(graph, executable)


# Libraries choose their kernels by the alignment of each address, up to this many bytes.
ALIGNMENT = 256


class Binding:
    """One buffer's address in the nodes of an executable. `home` is where the capture had it."""

    def __init__(self, clone: GraphClone, home: int, sites: Sequence[tuple[int, int, int]]) -> None:
        self.home = self.address = home
        by_node: dict[int, list[tuple[int, int]]] = {}
        for node, word, offset in sites:
            by_node.setdefault(node, []).append((word, offset))
        self._nodes = [(*clone.editor(node), tuple(places)) for node, places in by_node.items()]

    def move(self, address: int) -> None:
        # Until every node has it, no address is the present one.
        self.address = 0
        for words, apply, places in self._nodes:
            for word, offset in places:
                words[word] = address + offset
            apply()
        self.address = address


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
