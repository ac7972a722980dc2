"""The package's own kernels: loading one, passing it parameters, and those that copy arguments and results."""

import ctypes
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

from graphreplay.driver import devices, streams
from graphreplay.driver.api import DriverError, bindings, call

_THREADS = 256


def load_kernel(device: int, code: str | bytes, name: bytes) -> Any:
    """From PTX or a cubin, also during a capture. It stays loaded for good."""
    with devices.on_device(device), streams.relaxed():
        image = code.encode() + b"\0" if isinstance(code, str) else code
        return call("cuModuleGetFunction", call("cuModuleLoadData", image), name)


def parameter_table(*values: int) -> tuple[Any, int]:
    """For cuLaunchKernel: an array that starts with these 64-bit values, and the address of its pointers to them.

    The values can be changed between launches. The address is valid while the array lives.
    """
    count = len(values)
    array = (ctypes.c_uint64 * (2 * count))(*values)
    array[count:] = [ctypes.addressof(array) + 8 * index for index in range(count)]
    return array, ctypes.addressof(array) + 8 * count


def launch(function: Any, blocks: int, threads: int, values: Sequence[int], stream: int, starts_early: bool) -> None:
    """One that `starts_early` must itself wait for the kernel before it, with `griddepcontrol.wait`."""
    driver, (_array, parameters) = bindings(), parameter_table(*values)
    config, attribute = driver.CUlaunchConfig(), driver.CUlaunchAttribute()
    config.gridDimX, config.blockDimX, config.hStream = blocks, threads, driver.CUstream(stream)
    config.gridDimY = config.gridDimZ = config.blockDimY = config.blockDimZ = 1
    if starts_early:
        attribute.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
        attribute.value.programmaticStreamSerializationAllowed = 1
        config.attrs, config.numAttrs = [attribute], 1
    call("cuLaunchKernelEx", config, function, parameters, 0)


# Copying an argument in, and later copying back only the elements that have changed since. Its other elements may be
# another stream's to write meanwhile.

ChangeTransfer = Callable[[int, int], None]  # the caller's address, stream

_ROUNDS = 4
_STEPS = {
    "load": (
        "ld.global.b{bits} value, [argument]; st.global.b{bits} [copy], value; st.global.b{bits} [original], value;"
    ),
    "store": (
        "ld.global.b{bits} value, [copy]; ld.global.b{bits} old, [original]; "
        "setp.ne.b{register} test, value, old; @test st.global.b{bits} [argument], value;"
    ),
}


def _transfer_source(name: str, width: int) -> str:
    """Each block takes `_ROUNDS` runs of `_THREADS` elements of this many bytes."""
    register = max(8 * width, 16)
    advance = " ".join(f"add.u64 {each}, {each}, offset;" for each in ("argument", "copy", "original"))
    round_ = f"""
    add.u64 position, position, offset;
    setp.ge.u64 test, position, size;
    @test ret;
    {advance}
    {_STEPS[name].format(bits=8 * width, register=register)}
    mov.u64 offset, {width * _THREADS};"""
    return f"""
.version 6.3
.target sm_75
.address_size 64
.visible .entry transfer(.param .u64 first, .param .u64 second, .param .u64 third, .param .u64 fourth) {{
    .reg .pred test;
    .reg .b32 index;
    .reg .b{register} value, old;
    .reg .b64 argument, copy, original, size, offset, position;
    ld.param.u64 argument, [first];
    ld.param.u64 copy, [second];
    ld.param.u64 original, [third];
    ld.param.u64 size, [fourth];
    mov.u32 index, %ctaid.x;
    mul.wide.u32 offset, index, {width * _THREADS * _ROUNDS};
    mov.u32 index, %tid.x;
    mad.wide.u32 offset, index, {width}, offset;
    mov.u64 position, 0;{round_ * _ROUNDS}
    ret;
}}
"""


@functools.cache
def _transfer_kernel(device: int, name: str, width: int) -> Any:
    return load_kernel(device, _transfer_source(name, width), b"transfer")


def change_transfers(
    device: int, copy: int, original: int, size: int, itemsize: int
) -> tuple[ChangeTransfer, ChangeTransfer]:
    """The load fills both `copy` and `original`. The store writes where they differ. Their caller serializes calls."""
    launch_kernel, width = bindings().cuLaunchKernel, math.gcd(itemsize, copy, original, size, 8)
    values, parameters = parameter_table(0, copy, original, size)

    def launcher(name: str) -> ChangeTransfer:
        usual = _transfer_kernel(device, name, width)

        def launch(address: int, stream: int) -> None:
            # A view of packed records can start anywhere.
            function, step = (_transfer_kernel(device, name, 1), 1) if address % width else (usual, width)
            values[0], blocks = address, -(-size // (step * _THREADS * _ROUNDS))
            (status,) = launch_kernel(function, blocks, 1, 1, _THREADS, 1, 1, 0, stream, parameters, 0)
            if status:
                raise DriverError("cuLaunchKernel", status)

        return launch

    return launcher("load"), launcher("store")


# Copying many buffers into one, for the host time of a single launch.

GATHER_GRAIN = 16  # addresses, offsets and sizes are multiples of it
Chunk = tuple[int, int, int]  # the source's address, the offset in the destination, and the size

_BYTES_PER_BLOCK = 16 << 10
# Each block copies one row of the table.
_GATHER_SOURCE = f"""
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
    mul.wide.u32 offset, index, {GATHER_GRAIN};
next:
    setp.ge.u64 done, offset, size;
    @done ret;
    add.u64 from, source, offset;
    add.u64 to, destination, offset;
    ld.global.v4.u32 {{a, b, c, d}}, [from];
    st.global.v4.u32 [to], {{a, b, c, d}};
    add.u64 offset, offset, {GATHER_GRAIN * _THREADS};
    bra next;
}}
"""


@functools.cache
def gather_kernel(device: int) -> Any:
    """None where the driver cannot compile it."""
    try:
        return load_kernel(device, _GATHER_SOURCE, b"gather")
    except DriverError:
        return None


def gather_table(chunks: Sequence[Chunk]) -> list[Chunk]:
    return [
        (source + start, offset + start, min(size - start, _BYTES_PER_BLOCK))
        for source, offset, size in chunks
        for start in range(0, size, _BYTES_PER_BLOCK)
    ]


def gather_launcher(function: Any, table: int, rows: int) -> Callable[[int, int], None]:
    """A function of a destination and a stream, for a table in device memory. Its caller serializes the calls."""
    launch_kernel = bindings().cuLaunchKernel
    values, parameters = parameter_table(table, 0)

    def launch(destination: int, stream: int) -> None:
        values[1] = destination
        (status,) = launch_kernel(function, rows, 1, 1, _THREADS, 1, 1, 0, stream, parameters, 0)
        if status:
            raise DriverError("cuLaunchKernel", status)

    return launch
