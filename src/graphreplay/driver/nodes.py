"""A graph's nodes and edges."""

import contextlib
import ctypes
import functools
import itertools
from collections.abc import Hashable, Sequence
from typing import Any

from graphreplay.driver import device_memory, devices, streams
from graphreplay.driver.api import FIRST_WITH_EDGE_DATA, DriverError, bindings, call, driver_version
from graphreplay.ir.picture import Topology

_ATTRIBUTE_BYTES = 64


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


def name_of(node: Any) -> str:
    """A kernel's name, where the driver tells it, and otherwise the node's kind."""
    if (kind := kind_of(node)) == "kernel":
        with contextlib.suppress(RuntimeError):
            name: bytes = call("cuFuncGetName", call("cuGraphKernelNodeGetParams", node).func)
            return name.decode(errors="replace")
    return kind


def identity_of(node: Any) -> Hashable:
    """The same for two nodes of one kind, and for kernel nodes, of one kernel and grid."""
    if (kind := kind_of(node)) == "kernel":
        with contextlib.suppress(RuntimeError):
            launch = call("cuGraphKernelNodeGetParams", node)
            return int(launch.func), launch.gridDimX, launch.gridDimY, launch.gridDimZ
    return kind


def copies_with_host(node: Any) -> bool:
    copy, types = call("cuGraphMemcpyNodeGetParams", node), bindings().CUmemorytype
    for kind, address in (copy.srcMemoryType, int(copy.srcDevice)), (copy.dstMemoryType, int(copy.dstDevice)):
        # A copy by unified address does not say where its ends are.
        is_unified = kind == types.CU_MEMORYTYPE_UNIFIED
        if (
            kind == types.CU_MEMORYTYPE_HOST
            or device_memory.is_pinned(address)
            or (is_unified and device_memory.device_of(address) is None)
        ):
            return True
    return False


def clone(graph: int) -> tuple[int, list[Any]]:
    """The copy, and its nodes in the order of the original's."""
    copy = int(call("cuGraphClone", graph))
    return copy, [call("cuGraphNodeFindInClone", node, copy) for node in nodes_of(graph)]


def destroy_node(node: Any) -> None:
    call("cuGraphDestroyNode", node)


def edge_positions(graph: int, handles: Sequence[Any]) -> list[tuple[int, int]]:
    """Each edge's source and target, as positions among the handles. Right with every release of cuda-bindings."""
    position = {int(node): index for index, node in enumerate(handles)}
    # Before 13, only this entry point copes with edges that have data.
    has_data = driver_version() >= FIRST_WITH_EDGE_DATA and hasattr(bindings(), "cuGraphGetEdges_v2")
    name = "cuGraphGetEdges_v2" if has_data else "cuGraphGetEdges"
    count = call(name, graph, 0)[-1]
    pairs = zip(*call(name, graph, count)[:2], strict=True) if count else ()
    return [(position[int(source)], position[int(target)]) for source, target in pairs]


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
        try:
            call("cuGraphKernelNodeSetAttribute", node, driver.CUkernelNodeAttrID.CU_LAUNCH_ATTRIBUTE_PRIORITY, value)
        except DriverError as error:
            # The driver refuses this for some of cuDNN's kernels, which then keep their priority.
            if error.name != "CUDA_ERROR_INVALID_VALUE":
                raise


@functools.cache
def _attribute_getter() -> Any:
    """Through ctypes, since cuda-bindings builds a dozen objects for each answer."""
    address, _ = call("cuGetProcAddress", b"cuGraphKernelNodeGetAttribute", 12000, 0)
    return ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_int, ctypes.c_void_p)(int(address))


def cluster_shapes(graph: int, device: int) -> bytes:
    """Equal for two graphs whose kernels, in order, have the same cluster shapes."""
    if not devices.has_clusters(device):
        return b""
    driver, found = bindings(), nodes_of(graph)
    values = ctypes.create_string_buffer(_ATTRIBUTE_BYTES * len(found))
    attribute = itertools.repeat(int(driver.CUkernelNodeAttrID.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION))
    places = itertools.count(ctypes.addressof(values), _ATTRIBUTE_BYTES)
    statuses = set(map(_attribute_getter(), map(int, found), attribute, places))
    # Nodes of other kinds have no such attribute.
    for status in statuses - {int(driver.CUresult.CUDA_SUCCESS), int(driver.CUresult.CUDA_ERROR_INVALID_VALUE)}:
        raise DriverError("cuGraphKernelNodeGetAttribute", driver.CUresult(status))
    return b"".join(values.raw[offset::_ATTRIBUTE_BYTES] for offset in (0, 4, 8))


def topology_of(device: int, graph: int, handles: Sequence[Any] = ()) -> Topology:
    """For a clone, `handles` has its nodes in the original's order."""
    with devices.on_device(device), streams.relaxed():
        handles = handles or nodes_of(graph)
        after: list[list[int]] = [[] for _ in handles]
        for source, target in edge_positions(graph, handles):
            if source < target:
                after[target].append(source)
        return list(zip(map(name_of, handles), after, strict=True))
