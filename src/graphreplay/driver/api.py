"""Loading the driver, and checking what it returns."""

import functools
from typing import Any

from graphreplay.errors import GraphError, UnsupportedError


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
    return driver, None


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
