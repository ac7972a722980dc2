"""Conditional nodes, and the kernel that sets their condition."""

import functools
from typing import Any

from graphreplay.driver.api import DriverError, bindings, call, driver_version, version_text
from graphreplay.driver.kernels import load_kernel, parameter_table

_FIRST_VERSIONS = {"WHILE": 12040, "IF": 12080, "SWITCH": 12080}  # an IF always has an ELSE here
# Reads a byte or a word. With a counter, it also takes one off that, and chooses 0 once none is left.
_SOURCE = """
.version 7.0
.target sm_75
.address_size 64
.extern .func cudaGraphSetConditional(.param .b64 handle, .param .b32 value);
.visible .entry set_conditional(.param .u64 handle_argument, .param .u64 choice_argument, .param .u64 width_argument,
                                .param .u64 counter_argument) {
    .reg .pred test;
    .reg .b32 value;
    .reg .b64 handle, choice, width, counter, left;
    ld.param.u64 handle, [handle_argument];
    ld.param.u64 choice, [choice_argument];
    ld.param.u64 width, [width_argument];
    ld.param.u64 counter, [counter_argument];
    setp.eq.u64 test, width, 1;
    @test ld.global.u8 value, [choice];
    @!test ld.global.u32 value, [choice];
    setp.eq.u64 test, counter, 0;
    @test bra set;
    ld.global.s64 left, [counter];
    setp.le.s64 test, left, 0;
    @test mov.u32 value, 0;
    sub.s64 left, left, 1;
    st.global.s64 [counter], left;
set:
    {
        .param .b64 first;
        .param .b32 second;
        st.param.b64 [first], handle;
        st.param.b32 [second], value;
        call.uni cudaGraphSetConditional, (first, second);
    }
    ret;
}
"""


@functools.cache
def _kernel(device: int) -> Any:
    return load_kernel(device, _SOURCE, b"set_conditional")


def unsupported_cause(kind: str, device: int) -> str | None:
    first, version = _FIRST_VERSIONS[kind], driver_version()
    if version < first:
        needed, found = version_text(first), version_text(version)
        return f"its conditional node needs a driver for CUDA {needed}, and this one is for {found}"
    try:
        _kernel(device)
    except DriverError as error:
        return f"the driver cannot load the kernel that steers conditional nodes ({error.name})"
    return None


def create_handle(graph: int) -> Any:
    return call("cuGraphConditionalHandleCreate", graph, call("cuCtxGetCurrent"), 0, 0)


def set_conditional(device: int, stream: int, handle: Any, choice: int, width: int, counter: int) -> None:
    """`choice` and `counter` are addresses, and `counter` may be 0."""
    _owner, parameters = parameter_table(int(handle), choice, width, counter)
    call("cuLaunchKernel", _kernel(device), 1, 1, 1, 1, 1, 1, 0, stream, parameters, 0)


def _no_edge_data() -> list[None]:
    """cuda-bindings 13 takes edge data beside each list of nodes, and 12 does not. Our edges have none."""
    return [] if hasattr(bindings(), "cuGraphAddNode_v2") else [None]


def add_node(graph: int, after: list[Any], handle: Any, kind: str, size: int) -> tuple[Any, list[int]]:
    """Returns the node and its bodies, which it owns."""
    driver = bindings()
    parameters = driver.CUgraphNodeParams()
    parameters.type = driver.CUgraphNodeType.CU_GRAPH_NODE_TYPE_CONDITIONAL
    parameters.conditional.handle = handle
    parameters.conditional.type = getattr(driver.CUgraphConditionalNodeType, f"CU_GRAPH_COND_TYPE_{kind}")
    parameters.conditional.size = size
    parameters.conditional.ctx = call("cuCtxGetCurrent")
    node = call("cuGraphAddNode", graph, after, *_no_edge_data(), len(after), parameters)
    return node, [int(each) for each in parameters.conditional.phGraph_out[:size]]


def capture_node(stream: int, handle: Any, kind: str, size: int) -> list[int]:
    """As `add_node`, at the end of what the stream has captured."""
    _, _, graph, after, *_, count = call("cuStreamGetCaptureInfo", stream)
    node, bodies = add_node(graph, list(after[:count]), handle, kind, size)
    replace = bindings().CUstreamUpdateCaptureDependencies_flags.CU_STREAM_SET_CAPTURE_DEPENDENCIES
    call("cuStreamUpdateCaptureDependencies", stream, [node], *_no_edge_data(), 1, int(replace))
    return bodies
