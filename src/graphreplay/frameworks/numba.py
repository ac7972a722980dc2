"""The adapter for Numba's CUDA target, which has no current stream and no allocator that a capture can replace."""

import contextlib
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

import numpy as np
from numba import cuda
from numba.cuda.cudadrv.devicearray import DeviceNDArray

from graphreplay.graph.adapters import DEFINES_KERNEL, Adapter, Memory, Objection
from graphreplay.graph.handles import stream_handle
from graphreplay.graph.layouts import Layout
from graphreplay.reasons import within

_ON_DEVICE = "Keep the data in a device array, and copy it outside the graphed function."
_NO_WAIT = "Wait after the call. Give kernels other libraries' arrays as they are, not through as_cuda_array()."
_ALLOCATE = "Allocate that array outside the graphed function, or with CuPy or PyTorch."
_OBJECTIONS: dict[str, Objection] = {
    "device_to_host": ("host_read", "it copies a Numba array to the host", _ON_DEVICE),
    "host_to_device": ("host_array", "it copies a host array to the device", _ON_DEVICE),
    "synchronize": ("host_read", "it waits for the device with synchronize()", _NO_WAIT),
    "memalloc": ("foreign_code", "it allocates memory through Numba, which a graph cannot keep", _ALLOCATE),
}
_LAUNCH = "_Kernel.launch"
_TAKE_A_STREAM = (_LAUNCH, "device_to_device", "device_memset")


class NumbaAdapter(Adapter):
    array_type = DeviceNDArray
    packages = ("numba.cuda", "numba_cuda")

    def allocate(self, size: int) -> tuple[int, object]:
        block = cuda.device_array(size, np.uint8)
        return block.device_ctypes_pointer.value, block

    def view(self, layout: Layout, owner: object) -> Any:
        interface = {"shape": layout.shape, "strides": layout.strides, "data": (layout.address, False)}
        return cuda.from_cuda_array_interface(interface | {"typestr": layout.dtype, "version": 3}, owner, sync=False)

    def layout(self, array: Any) -> Layout | None:
        address = array.device_ctypes_pointer.value or 0
        device = array.gpu_data.context.device.id if address else cuda.get_current_device().id
        return Layout(address, array.shape, array.strides, array.dtype, int(device))

    @contextlib.contextmanager
    def capturing(self, allocate: Callable[[int], Memory], keep: Callable[[object], None]) -> Iterator[None]:
        with contextlib.ExitStack() as exits:
            # A Numba that cannot start has nothing to free, and must not stop another library's capture.
            with contextlib.suppress(Exception):
                exits.enter_context(cuda.defer_cleanup())
            yield

    def objection(self, name: str) -> Objection | None:
        return _OBJECTIONS.get(name.rpartition(".")[2]) if ".cudadrv.driver." in name else None

    def _objection_at(self, frame: FrameType) -> Objection | None:
        if frame.f_code.co_qualname == _LAUNCH and any(isinstance(each, np.ndarray) for each in frame.f_locals["args"]):
            return "host_array", "it gives a Numba kernel a host array", _ON_DEVICE
        caller = str(frame.f_back and frame.f_back.f_globals.get("__name__"))
        if frame.f_code.co_qualname == "jit" and not within(caller, ("numba", "numba_cuda")):
            return DEFINES_KERNEL
        return super()._objection_at(frame)

    def _stream_of_launch(self, frame: FrameType) -> int | None:
        return stream_handle(frame.f_locals["stream"]) if frame.f_code.co_qualname in _TAKE_A_STREAM else None
