"""An editable copy of a captured graph. Nodes are known by their position in the original."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from graphreplay.driver import graphs, nodes
from graphreplay.driver.parameters import Kernel, Parameters, parameters_of

Edge = tuple[int, int]


class GraphClone:
    """Its owner closes it. Closing twice is harmless."""

    def __init__(self, original: int) -> None:
        self.graph = nodes.clone(original)
        self._executable = 0
        self.nodes = [nodes.find_in_clone(node, self.graph) for node in nodes.nodes_of(original)]
        self._parameters: dict[int, Parameters | None] = {}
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

    def parameters(self, node: int) -> Parameters | None:
        if node not in self._parameters:
            self._parameters[node] = parameters_of(self.nodes[node])
        return self._parameters[node]

    def words(self, node: int) -> Sequence[int] | None:
        parameters = self.parameters(node)
        return None if parameters is None else parameters.words

    def is_kernel(self, node: int) -> bool:
        return isinstance(self.parameters(node), Kernel)

    def prioritize(self, chosen: Iterable[int]) -> None:
        nodes.raise_priority([self.nodes[node] for node in chosen if nodes.kind_of(self.nodes[node]) == "kernel"])
        self._prioritized = True

    def instantiate(self) -> None:
        self._executable = graphs.instantiate(self.graph, self._prioritized)
        self.launch = graphs.launcher(self._executable)

    def editor(self, node: int) -> tuple[memoryview, Callable[[], None]]:
        """The words of a kernel, and a function that gives them to the executable."""
        parameters = self.parameters(node)
        assert isinstance(parameters, Kernel)
        return parameters.words, parameters.setter(self._executable)

    def to_dot(self) -> str:
        return graphs.to_dot(self.graph)

    def close(self) -> None:
        executable, graph, self._executable, self.graph = self._executable, self.graph, 0, 0
        graphs.destroy(graph, executable)
