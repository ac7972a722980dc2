"""Devices and their primary contexts, which every framework shares."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

from graphreplay.driver.api import DriverError, bindings, call, has_context

_NAME_BYTES = 256


def device_count() -> int:
    return int(call("cuDeviceGetCount"))


def device_names() -> list[str]:
    buffers = (call("cuDeviceGetName", _NAME_BYTES, call("cuDeviceGet", n)) for n in range(device_count()))
    return [buffer.partition(b"\0")[0].decode(errors="replace") for buffer in buffers]


@functools.cache
def _primary_context(device: int) -> Any:
    return call("cuDevicePrimaryCtxRetain", call("cuDeviceGet", device))


def current_device() -> int:
    return int(call("cuCtxGetDevice")) if has_context() else 0


def ensure_context(device: int) -> None:
    """A new thread has no context until the CUDA runtime happens to give it one."""
    if not has_context():
        set_device(device)


def set_device(device: int) -> None:
    call("cuCtxSetCurrent", _primary_context(device))


@contextlib.contextmanager
def on_device(device: int) -> Iterator[None]:
    call("cuCtxPushCurrent", _primary_context(device))
    try:
        yield
    finally:
        call("cuCtxPopCurrent")


def synchronize(device: int) -> None:
    with on_device(device):
        call("cuCtxSynchronize")


def _attribute(device: int, name: str) -> int:
    attribute = getattr(bindings().CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
    return int(call("cuDeviceGetAttribute", attribute, call("cuDeviceGet", device)))


@functools.cache
def has_clusters(device: int) -> bool:
    return bool(_attribute(device, "CLUSTER_LAUNCH"))


@functools.cache
def architecture(device: int) -> int:
    """Such as 90, for compute capability 9.0."""
    return 10 * _attribute(device, "COMPUTE_CAPABILITY_MAJOR") + _attribute(device, "COMPUTE_CAPABILITY_MINOR")


def launching_on(device: int, launch: Callable[[int], None]) -> Callable[[int], None]:
    """Makes a launch independent of the current device, at no cost where there is only one."""
    if device_count() > 1:
        return on_device(device)(launch)

    def launch_with_context(stream: int) -> None:
        try:
            launch(stream)
        except DriverError:
            if has_context():
                raise
            ensure_context(device)
            launch(stream)

    return launch_with_context


@functools.cache
def memory_bandwidth(device: int) -> float:
    """The peak, in bytes per second. 0 if the driver does not say."""
    try:
        kilohertz, bits = _attribute(device, "MEMORY_CLOCK_RATE"), _attribute(device, "GLOBAL_MEMORY_BUS_WIDTH")
    except DriverError:
        return 0.0
    return float(2 * 1000 * kilohertz * bits / 8)
