"""Filling and copying device memory."""

from collections.abc import Callable

from graphreplay.driver.api import DriverError, bindings, call


def fill(address: int, byte: int, size: int, stream: int) -> None:
    call("cuMemsetD8Async", address, byte, size, stream)


def clear(address: int, size: int, stream: int) -> None:
    fill(address, 0, size, stream)


def read(address: int, size: int) -> bytearray:
    contents = bytearray(size)
    call("cuMemcpyDtoH", contents, address, size)
    return contents


def copier() -> Callable[[int, int, int, int], None]:
    """A function of (destination, source, bytes, stream), with every lookup done ahead of the replay path."""
    memcpy = bindings().cuMemcpyDtoDAsync

    def copy(destination: int, source: int, size: int, stream: int) -> None:
        (status,) = memcpy(destination, source, size, stream)
        if status:
            raise DriverError("cuMemcpyDtoDAsync", status)

    return copy
