"""Loading the package's own kernels, and passing them parameters."""

import ctypes
from typing import Any

from graphreplay.driver import devices, streams
from graphreplay.driver.api import call


def load_kernel(device: int, source: str, name: bytes) -> Any:
    """From PTX, also during a capture. It stays loaded for good."""
    with devices.on_device(device), streams.relaxed():
        return call("cuModuleGetFunction", call("cuModuleLoadData", source.encode() + b"\0"), name)


def parameter_table(*values: int) -> tuple[Any, int]:
    """For cuLaunchKernel: an array that starts with these 64-bit values, and the address of its pointers to them.

    The values can be changed between launches. The address is valid while the array lives.
    """
    count = len(values)
    array = (ctypes.c_uint64 * (2 * count))(*values)
    array[count:] = [ctypes.addressof(array) + 8 * index for index in range(count)]
    return array, ctypes.addressof(array) + 8 * count
