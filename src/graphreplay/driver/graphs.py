"""Graphs and their executables."""

from collections.abc import Callable

from graphreplay.driver.api import DriverError, bindings, call


def node_count(graph: int) -> int:
    return int(call("cuGraphGetNodes", graph, 0)[1])


def instantiate(graph: int, use_node_priority: bool = False) -> int:
    flag = bindings().CUgraphInstantiate_flags.CUDA_GRAPH_INSTANTIATE_FLAG_USE_NODE_PRIORITY
    return int(call("cuGraphInstantiate", graph, int(flag) if use_node_priority else 0))


def launcher(executable: int) -> Callable[[int], None]:
    """A function of a stream, with every lookup done ahead of the replay path."""
    driver = bindings()
    handle, launch_graph = driver.CUgraphExec(executable), driver.cuGraphLaunch

    def launch(stream: int) -> None:
        (status,) = launch_graph(handle, stream)
        if status:
            raise DriverError("cuGraphLaunch", status)

    return launch


def destroy_graph(graph: int) -> None:
    call("cuGraphDestroy", graph)


def destroy_executable(executable: int) -> None:
    call("cuGraphExecDestroy", executable)
