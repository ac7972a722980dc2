"""Allocating, filling and copying device memory."""

from collections.abc import Callable

from graphreplay.driver.api import DriverError, bindings, call


def allocate(size: int) -> int:
    return int(call("cuMemAlloc", size))


def free(address: int) -> None:
    call("cuMemFree", address)


def _attribute(name: str, address: int) -> int | None:
    """None for memory that CUDA does not know."""
    attribute = getattr(bindings().CUpointer_attribute, f"CU_POINTER_ATTRIBUTE_{name}")
    try:
        return int(call("cuPointerGetAttribute", attribute, address))
    except DriverError as error:
        if error.name == "CUDA_ERROR_INVALID_VALUE":
            return None
        raise


def allocation_around(address: int) -> tuple[int, int] | None:
    """None for an address that lies in no device memory."""
    status, start, size = bindings().cuMemGetAddressRange(address)
    if status:
        return None
    # Memory that is mapped in chunks, as expandable segments are, may go on to the end of its reservation.
    reserved, reserved_size = (_attribute(name, address) for name in ("RANGE_START_ADDR", "RANGE_SIZE"))
    if not (reserved and reserved_size):
        return int(start), int(start) + size
    return min(int(start), reserved), max(int(start) + size, reserved + reserved_size)


def is_pinned(address: int) -> bool:
    return _attribute("MEMORY_TYPE", address) == int(bindings().CUmemorytype.CU_MEMORYTYPE_HOST)


def fill(address: int, byte: int, size: int, stream: int) -> None:
    call("cuMemsetD8Async", address, byte, size, stream)


def clear(address: int, size: int, stream: int) -> None:
    fill(address, 0, size, stream)


def read(address: int, size: int) -> bytearray:
    contents = bytearray(size)
    call("cuMemcpyDtoH", contents, address, size)
    return contents


def device_of(address: int) -> int | None:
    return _attribute("DEVICE_ORDINAL", address)


def copy_rows(to: int, to_pitch: int, origin: int, origin_pitch: int, width: int, rows: int, stream: int) -> None:
    if rows == 1:
        call("cuMemcpyDtoDAsync", to, origin, width, stream)
        return
    driver = bindings()
    copy = driver.CUDA_MEMCPY2D()
    copy.srcMemoryType = copy.dstMemoryType = driver.CUmemorytype.CU_MEMORYTYPE_DEVICE
    copy.dstDevice, copy.dstPitch, copy.srcDevice, copy.srcPitch = to, to_pitch, origin, origin_pitch
    copy.WidthInBytes, copy.Height = width, rows
    call("cuMemcpy2DAsync", copy, stream)


def copier() -> Callable[[int, int, int, int], None]:
    """A function of (destination, source, bytes, stream), with every lookup done ahead of the replay path."""
    memcpy = bindings().cuMemcpyDtoDAsync

    def copy(destination: int, source: int, size: int, stream: int) -> None:
        (status,) = memcpy(destination, source, size, stream)
        if status:
            raise DriverError("cuMemcpyDtoDAsync", status)

    return copy


def uploader() -> Callable[[int, int | memoryview, int, int], bool]:
    """The same for a source on the host. Its result says whether the copy was queued."""
    memcpy = bindings().cuMemcpyHtoDAsync
    return lambda destination, source, size, stream: not memcpy(destination, source, size, stream)[0]


def downloader() -> Callable[[int, int, int, int], bool]:
    """The same for a destination on the host."""
    memcpy = bindings().cuMemcpyDtoHAsync
    return lambda destination, source, size, stream: not memcpy(destination, source, size, stream)[0]
