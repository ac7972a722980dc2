"""What the driver says about itself and its devices."""

from graphreplay.driver import devices
from graphreplay.driver.api import call, driver_version, version_text

_NAME_BYTES = 256
_FIRST_WITH_PARAMETER_INFO = 12040


def cuda_version() -> str:
    """The newest CUDA that the driver runs, such as "12.8"."""
    return version_text(driver_version())


def device_names() -> list[str]:
    buffers = (call("cuDeviceGetName", _NAME_BYTES, call("cuDeviceGet", n)) for n in range(devices.device_count()))
    return [buffer.partition(b"\0")[0].decode(errors="replace") for buffer in buffers]


def parameter_info_fault() -> str | None:
    """Why a kernel's parameters cannot be read here."""
    if driver_version() < _FIRST_WITH_PARAMETER_INFO:
        return f"reading a kernel's parameters needs a driver for CUDA 12.4, and this one is for {cuda_version()}"
    return None
