"""Kernels that copy an argument in, and later copy back only the elements that have changed since.

Its other elements may be another stream's to write meanwhile.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

from graphreplay.driver.api import DriverError, bindings
from graphreplay.driver.kernels import load_kernel, parameter_table

Transfer = Callable[[int, int], None]  # the caller's address, stream

_THREADS, _ROUNDS = 256, 4
_STEPS = {
    "load": (
        "ld.global.b{bits} value, [argument]; st.global.b{bits} [copy], value; st.global.b{bits} [original], value;"
    ),
    "store": (
        "ld.global.b{bits} value, [copy]; ld.global.b{bits} old, [original]; "
        "setp.ne.b{register} test, value, old; @test st.global.b{bits} [argument], value;"
    ),
}


def source(name: str, width: int) -> str:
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
def _kernel(device: int, name: str, width: int) -> Any:
    return load_kernel(device, source(name, width), b"transfer")


def transfers(device: int, copy: int, original: int, size: int, itemsize: int) -> tuple[Transfer, Transfer]:
    """The load fills both `copy` and `original`. The store writes where they differ. Their caller serializes calls."""
    launch_kernel, width = bindings().cuLaunchKernel, math.gcd(itemsize, copy, original, size, 8)
    values, parameters = parameter_table(0, copy, original, size)

    def launcher(name: str) -> Transfer:
        usual = _kernel(device, name, width)

        def launch(address: int, stream: int) -> None:
            # A view of packed records can start anywhere.
            function, step = (_kernel(device, name, 1), 1) if address % width else (usual, width)
            values[0], blocks = address, -(-size // (step * _THREADS * _ROUNDS))
            (status,) = launch_kernel(function, blocks, 1, 1, _THREADS, 1, 1, 0, stream, parameters, 0)
            if status:
                raise DriverError("cuLaunchKernel", status)

        return launch

    return launcher("load"), launcher("store")
