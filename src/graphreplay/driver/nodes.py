"""A graph's nodes and edges."""

import functools
from collections.abc import Sequence
from typing import Any

from graphreplay.driver.api import bindings, call


@functools.cache
def edge_data_fault() -> str | None:
    """Why edges cannot be edited here. Removing one takes its data."""
    from cuda import bindings as package

    version = str(getattr(package, "__version__", "0"))
    if tuple(int(part) for part in version.split(".")[:3] if part.isdigit()) < (13, 3, 1):
        return f"cuda-bindings {version} returns corrupt edge data; 13.3.1 and later do not"
    return None


def nodes_of(graph: int) -> list[Any]:
    return list(call("cuGraphGetNodes", graph, call("cuGraphGetNodes", graph, 0)[1])[0])


def kind_of(node: Any) -> str:
    """Such as "kernel", "memcpy" or "mem_alloc"."""
    return str(call("cuGraphNodeGetType", node).name).removeprefix("CU_GRAPH_NODE_TYPE_").lower()


def clone(graph: int) -> int:
    return int(call("cuGraphClone", graph))


def find_in_clone(node: Any, graph: int) -> Any:
    return call("cuGraphNodeFindInClone", node, graph)


def destroy_node(node: Any) -> None:
    call("cuGraphDestroyNode", node)


def edges_of(graph: int) -> list[tuple[Any, Any, Any]]:
    """Each edge's source, target and data."""
    count = call("cuGraphGetEdges", graph, 0)[-1]
    return list(zip(*call("cuGraphGetEdges", graph, count)[:3], strict=True)) if count else []


def remove_edges(graph: int, edges: Sequence[tuple[Any, Any, Any]]) -> None:
    if edges:
        call("cuGraphRemoveDependencies", graph, *map(list, zip(*edges, strict=True)), len(edges))


def add_edges(graph: int, edges: Sequence[tuple[Any, Any]]) -> None:
    if edges:
        call("cuGraphAddDependencies", graph, *map(list, zip(*edges, strict=True)), None, len(edges))


def raise_priority(kernel_nodes: Sequence[Any]) -> None:
    driver = bindings()
    value = driver.CUkernelNodeAttrValue()
    value.priority = call("cuCtxGetStreamPriorityRange")[1]
    for node in kernel_nodes:
        call("cuGraphKernelNodeSetAttribute", node, driver.CUkernelNodeAttrID.CU_LAUNCH_ATTRIBUTE_PRIORITY, value)
