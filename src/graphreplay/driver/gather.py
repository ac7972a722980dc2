"""A kernel that copies many buffers into one, for the host time of a single launch."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from graphreplay.driver.api import DriverError, bindings
from graphreplay.driver.kernels import load_kernel, parameter_table

GRAIN = 16  # addresses, offsets and sizes are multiples of it
Chunk = tuple[int, int, int]  # the source's address, the offset in the destination, and the size

_THREADS, _BYTES_PER_BLOCK = 256, 16 << 10
# Each block copies one row of the table.
_SOURCE = f"""
.version 6.3
.target sm_75
.address_size 64
.visible .entry gather(.param .u64 table_argument, .param .u64 destination_argument) {{
    .reg .pred done;
    .reg .b32 index, a, b, c, d;
    .reg .b64 piece, source, destination, offset, size, from, to;
    ld.param.u64 piece, [table_argument];
    ld.param.u64 destination, [destination_argument];
    mov.u32 index, %ctaid.x;
    mad.wide.u32 piece, index, 24, piece;
    ld.global.u64 source, [piece];
    ld.global.u64 offset, [piece + 8];
    ld.global.u64 size, [piece + 16];
    add.u64 destination, destination, offset;
    mov.u32 index, %tid.x;
    mul.wide.u32 offset, index, {GRAIN};
next:
    setp.ge.u64 done, offset, size;
    @done ret;
    add.u64 from, source, offset;
    add.u64 to, destination, offset;
    ld.global.v4.u32 {{a, b, c, d}}, [from];
    st.global.v4.u32 [to], {{a, b, c, d}};
    add.u64 offset, offset, {GRAIN * _THREADS};
    bra next;
}}
"""


@functools.cache
def kernel(device: int) -> Any:
    """None where the driver cannot compile it."""
    try:
        return load_kernel(device, _SOURCE, b"gather")
    except DriverError:
        return None


def table_of(chunks: Sequence[Chunk]) -> list[Chunk]:
    return [
        (source + start, offset + start, min(size - start, _BYTES_PER_BLOCK))
        for source, offset, size in chunks
        for start in range(0, size, _BYTES_PER_BLOCK)
    ]


def launcher(function: Any, table: int, rows: int) -> Callable[[int, int], None]:
    """A function of a destination and a stream, for a table in device memory. Its caller serializes the calls."""
    launch_kernel = bindings().cuLaunchKernel
    values, parameters = parameter_table(table, 0)

    def launch(destination: int, stream: int) -> None:
        values[1] = destination
        (status,) = launch_kernel(function, rows, 1, 1, _THREADS, 1, 1, 0, stream, parameters, 0)
        if status:
            raise DriverError("cuLaunchKernel", status)

    return launch
