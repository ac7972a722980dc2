"""Graphs and their executables."""

import os
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from graphreplay.driver.api import DriverError, bindings, call


def node_count(graph: int) -> int:
    return int(call("cuGraphGetNodes", graph, 0)[1])


def add_child(graph: int, after: list[Any], child: int) -> Any:
    """The node gets a copy of the child."""
    return call("cuGraphAddChildGraphNode", graph, after or None, len(after), child)


def instantiate(graph: int, use_node_priority: bool = False, frees_its_allocations: bool = False) -> int:
    """With the last, a launch first frees what the allocation nodes of the one before it left."""
    flags = bindings().CUgraphInstantiate_flags
    chosen = use_node_priority * int(flags.CUDA_GRAPH_INSTANTIATE_FLAG_USE_NODE_PRIORITY)
    chosen |= frees_its_allocations * int(flags.CUDA_GRAPH_INSTANTIATE_FLAG_AUTO_FREE_ON_LAUNCH)
    return int(call("cuGraphInstantiate", graph, chosen))


def update(executable: int, graph: int) -> bool:
    """Give the executable this graph's parameters. False if CUDA refuses, as it does for another topology."""
    try:
        call("cuGraphExecUpdate", executable, graph)
    except DriverError as error:
        if error.name == "CUDA_ERROR_GRAPH_EXEC_UPDATE_FAILURE":
            return False
        raise
    return True


def to_dot(graph: int) -> str:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "graph.dot")
        call("cuGraphDebugDotPrint", graph, os.fsencode(path), 1)  # verbose
        return path.read_text(encoding="utf-8", errors="replace")


def launcher(executable: int) -> Callable[[int], None]:
    """A function of a stream, with every lookup done ahead of the replay path."""
    driver = bindings()
    handle, launch_graph = driver.CUgraphExec(executable), driver.cuGraphLaunch

    def launch(stream: int) -> None:
        (status,) = launch_graph(handle, stream)
        if status:
            raise DriverError("cuGraphLaunch", status)

    return launch


def destroy(graph: int = 0, executable: int = 0) -> None:
    """Either may be 0, for none."""
    if executable:
        call("cuGraphExecDestroy", executable)
    if graph:
        call("cuGraphDestroy", graph)
