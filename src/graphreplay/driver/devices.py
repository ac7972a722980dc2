"""Devices and their primary contexts, which every framework shares."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

from graphreplay.driver.api import call


def device_count() -> int:
    return int(call("cuDeviceGetCount"))


@functools.cache
def _primary_context(device: int) -> Any:
    return call("cuDevicePrimaryCtxRetain", call("cuDeviceGet", device))


def _has_context() -> bool:
    return bool(int(call("cuCtxGetCurrent")))


def current_device() -> int:
    return int(call("cuCtxGetDevice")) if _has_context() else 0


def ensure_context(device: int) -> None:
    """A new thread has no context until the CUDA runtime happens to give it one."""
    if not _has_context():
        call("cuCtxSetCurrent", _primary_context(device))


@contextlib.contextmanager
def on_device(device: int) -> Iterator[None]:
    call("cuCtxPushCurrent", _primary_context(device))
    try:
        yield
    finally:
        call("cuCtxPopCurrent")
