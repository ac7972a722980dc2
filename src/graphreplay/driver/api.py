"""Loading the driver, and checking what it returns."""

import functools
from typing import Any

from graphreplay.errors import GraphError, UnsupportedError

_OLDEST_DRIVER, FIRST_WITH_EDGE_DATA = 12000, 12030


class DriverError(GraphError):
    """A driver call failed."""

    def __init__(self, call: str, status: Any) -> None:
        self.name: str = getattr(status, "name", str(status))
        super().__init__(f"{call} failed with {self.name}")


@functools.cache
def _load() -> tuple[Any, str | None]:
    try:
        from cuda.bindings import driver
    except ImportError as error:
        return None, f"cuda-bindings cannot be imported ({error})"
    try:
        (status,) = driver.cuInit(0)
    except (RuntimeError, OSError) as error:
        return None, f"no NVIDIA driver was found ({str(error).splitlines()[0]})"
    if status:
        return None, f"the NVIDIA driver found no usable GPU ({status.name})"
    # The calls of cuda-bindings 13 take edge data, and so need a driver that has it.
    is_12 = hasattr(driver, "cuGraphGetEdges_v2")
    needed, (_, version) = _OLDEST_DRIVER if is_12 else FIRST_WITH_EDGE_DATA, driver.cuDriverGetVersion()
    if version < needed:
        cause = f"the NVIDIA driver is for CUDA {version_text(version)}, and {version_text(needed)} is needed"
        return None, cause if version < _OLDEST_DRIVER else f"{cause} with this cuda-bindings (12.9 needs only 12.0)"
    return driver, None


def driver_version() -> int:
    """The newest CUDA that it runs, such as 12080."""
    return int(call("cuDriverGetVersion"))


def version_text(version: int) -> str:
    return f"{version // 1000}.{version % 1000 // 10}"


def has_context() -> bool:
    """Whether this thread uses CUDA already. Asking does not start CUDA, which would break a later fork."""
    get_current = _context_getter()
    if get_current is None:
        return False
    status, context = get_current()
    return not status and bool(int(context))


@functools.cache
def _context_getter() -> Any:
    try:
        from cuda.bindings import driver

        driver.cuCtxGetCurrent()
    except (ImportError, RuntimeError, OSError):
        return None
    return driver.cuCtxGetCurrent


def unsupported_cause() -> str | None:
    return _load()[1]


def bindings() -> Any:
    driver, cause = _load()
    if cause is not None:
        raise UnsupportedError(f"CUDA graphs are not available: {cause}.")
    return driver


def call(name: str, *args: Any) -> Any:
    """Call the driver. Returns its one result, or a list when there are several."""
    status, *results = getattr(bindings(), name)(*args)
    if status:
        raise DriverError(name, status)
    return results[0] if len(results) == 1 else results
