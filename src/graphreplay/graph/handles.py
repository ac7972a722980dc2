"""Turning the user's devices, streams and capture modes into the driver's, and a cache of private streams."""

import contextlib
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from graphreplay.driver import api, devices, streams
from graphreplay.errors import InputError
from graphreplay.graph.framework import active_framework

# Reused, because libraries keep a workspace for every stream that they have seen.
_idle_streams: defaultdict[tuple[int, str], list[int]] = defaultdict(list)


def checked_mode(mode: str) -> str:
    if mode not in streams.CAPTURE_MODES:
        raise InputError(f"mode must be one of {streams.CAPTURE_MODES}, not {mode!r}.")
    return mode


def device_index(device: Any) -> int:
    """Raises UnsupportedError on a machine without a GPU."""
    api.bindings()
    kind, _, index = (f"cuda:{device}" if type(device) is int else str(device or "cuda")).partition(":")
    if kind == "cuda" and not index:
        return active_framework().current_device()
    count = devices.device_count()
    if kind != "cuda" or not index.isdigit() or int(index) >= count:
        raise InputError(f"device must name one of this machine's {count} CUDA devices, not {device!r}.")
    return int(index)


def stream_handle(stream: Any) -> int:
    protocol = getattr(stream, "__cuda_stream__", None)
    if protocol is not None:
        return int((protocol() if callable(protocol) else protocol)[1])
    handle = next((getattr(stream, name) for name in ("cuda_stream", "native_handle") if hasattr(stream, name)), stream)
    if isinstance(handle, bool | float) or not hasattr(handle, "__int__") or int(handle) < 0:
        raise InputError(f"stream must be a CUDA stream or its handle, not {stream!r}.")
    return int(handle)


@contextlib.contextmanager
def private_stream(device: int, purpose: str = "work") -> Iterator[int]:
    """A stream only ever serves one purpose."""
    try:
        stream = _idle_streams[device, purpose].pop()
    except IndexError:
        with devices.on_device(device):
            stream = streams.create_stream()
    try:
        yield stream
    finally:
        _idle_streams[device, purpose].append(stream)
