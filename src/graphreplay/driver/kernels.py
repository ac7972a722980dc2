"""Loading the package's own kernels."""

from typing import Any

from graphreplay.driver import devices, streams
from graphreplay.driver.api import call


def load_kernel(device: int, source: str, name: bytes) -> Any:
    """From PTX, also during a capture. It stays loaded for good."""
    with devices.on_device(device), streams.relaxed():
        return call("cuModuleGetFunction", call("cuModuleLoadData", source.encode() + b"\0"), name)
