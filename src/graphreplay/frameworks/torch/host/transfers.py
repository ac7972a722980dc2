"""A replay's copies between the host and the device.

PyTorch's copy of a small tensor takes twice as long as the driver call inside it. So these make that call themselves,
or need none, and leave every unusual case to PyTorch.
"""

import functools
import operator
from collections.abc import Callable, Container
from typing import Any

import torch

from graphreplay.driver import device_memory, streams
from graphreplay.frameworks.torch import private, private_settings
from graphreplay.frameworks.torch.host.cpu import CpuTensors
from graphreplay.frameworks.torch.memory import TensorMemory
from graphreplay.frameworks.torch.private import CURRENT_DEVICE, current_raw_stream
from graphreplay.frameworks.torch.tensors import on_storage
from graphreplay.graph.clone import ALIGNMENT
from graphreplay.runtime.host.recorder import HostRecorder, Origin

TO_ARRAY = operator.methodcaller("numpy")

# Kernels write to the host more slowly than a copy does, and pinned memory is scarce.
_LARGEST_DOWNLOAD = 64 << 10
_NUMPY_DTYPES = (torch.float16, torch.float32, torch.float64, torch.int32, torch.int64, torch.uint8, torch.bool)


class Transfers:
    """Those of one capture."""

    def __init__(self, host: HostRecorder, cpu: CpuTensors, memory: TensorMemory) -> None:
        self._host, self._cpu, self._memory, device = host, cpu, memory, memory.torch_device
        # The driver's default stream is that of the current device, which is part of the signature.
        self._is_direct = device.type == "cuda" and device.index == private.current_device()
        self._uploads: list[tuple[int, _Upload]] = []  # each with the position of its tensor on the host
        self._downloads: list[tuple[int, _Download]] = []
        self.arrays: dict[int, Any] = {}  # the examples of the NumPy arrays that tensors were made from, by position

    def upload(self, position: int, destination: torch.Tensor, may_be_async: bool) -> None:
        example, send = self._host.facts[position].example, functools.partial(_send, destination, may_be_async)
        is_plain = not (example.is_conj() or example.is_neg() or private.is_zero_tensor(example))
        if self._is_direct and is_plain and destination.is_contiguous() and destination.numel():
            self._uploads.append((position, upload := _Upload(destination, send)))
            self._host.upload(upload.from_tensor, position)
        else:
            self._host.upload(send, position)

    def download(self, source: torch.Tensor, example: Any, origin: Origin) -> int:
        """`cpu()` or `item()`, as the example is a tensor or a number. The source has no gaps."""
        download = _Download(source) if self._is_direct and 0 < source.nbytes <= _LARGEST_DOWNLOAD else None
        if torch.is_tensor(example):
            read = self._cpu.in_mode(download.to_tensor if download else torch.Tensor.cpu, example.is_inference())
        else:
            read = download.to_number if download else torch.Tensor.item
        position = self._host.read(read, source, example, origin)
        if download:
            self._downloads.append((position, download))
        return position

    def finish(self, handed_out: Container[int | None]) -> None:
        """After the capture. Tensors that only lie between a NumPy array and the device are left out."""
        program = self._host.program
        for position, download in self._downloads:
            download.prepare(self._memory)
            if position not in handed_out and download.suits_arrays:
                program.merge(position, TO_ARRAY, download.to_array)
        # Each replay waits for a download, and so for all that it has queued before its launch.
        for position, upload in self._uploads if self._downloads else ():
            upload.is_awaited = not self._host.facts[position].stage
            if upload.is_awaited and position not in handed_out and upload.suits(self.arrays.get(position)):
                program.merge(position, upload.from_tensor, upload.from_array)


def _send(destination: torch.Tensor, may_be_async: bool, source: torch.Tensor) -> None:
    """From pageable memory, the driver has taken the values by the time that the call returns."""
    destination.copy_(source, non_blocking=may_be_async or not source.is_pinned())


class _Upload:
    def __init__(self, destination: torch.Tensor, by_pytorch: Callable[[torch.Tensor], None]) -> None:
        self._address, self._size = destination.data_ptr(), destination.nbytes
        self._shape, self._dtype = tuple(destination.shape), destination.dtype
        self._by_pytorch, self._copy = by_pytorch, device_memory.uploader()
        # A copy from pinned memory only starts now. Unless it is awaited, PyTorch must see to that memory.
        self.is_awaited = False

    def from_tensor(self, source: torch.Tensor) -> None:
        fits = source.dtype is self._dtype and source.shape == self._shape and source.is_contiguous()
        is_safe, stream = fits and (self.is_awaited or not source.is_pinned()), current_raw_stream(CURRENT_DEVICE)
        if not (is_safe and self._copy(self._address, source.data_ptr(), self._size, stream)):
            self._by_pytorch(source)

    def suits(self, array: Any) -> bool:
        is_alike = array is not None and (f"torch.{array.dtype}", array.shape) == (str(self._dtype), self._shape)
        return is_alike and array.flags.c_contiguous

    def from_array(self, array: Any) -> None:
        """For one that is like an example that suits."""
        memory = array.data
        fits = memory.c_contiguous and memory.nbytes == self._size
        if not (fits and self._copy(self._address, memory, self._size, current_raw_stream(CURRENT_DEVICE))):
            self._by_pytorch(torch.from_numpy(array.copy()))


class _Download:
    """Goes through pinned memory of its own, in which a graph can leave its result."""

    def __init__(self, source: torch.Tensor) -> None:
        self._source = source

    def prepare(self, memory: TensorMemory) -> None:
        source = vars(self).pop("_source")
        self._size, layout = source.nbytes, (source.dtype, 0, source.shape, source.stride())
        with streams.relaxed(), torch.inference_mode(False):
            size = -(-self._size // ALIGNMENT) * ALIGNMENT
            block = torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=True)
            self._address, self._pinned = block.data_ptr(), on_storage(block.untyped_storage(), *layout)
            mapped = on_storage(private.borrowed_storage(self._address, source.device, self._size), *layout)
        if self._address % ALIGNMENT == 0:
            memory.always_hand_out(source, mapped, owner=block)
        self._copy, self._wait = device_memory.downloader(), streams.waiter()
        self._array = self._pinned.numpy() if source.dtype in _NUMPY_DTYPES else None

    @property
    def suits_arrays(self) -> bool:
        return self._array is not None and self._array.copy().strides == self._array.strides

    def _arrive(self, source: torch.Tensor) -> None:
        """PyTorch is left to raise if a kernel has failed, and to report a wait if it was asked to."""
        address, stream = source.data_ptr(), current_raw_stream(CURRENT_DEVICE)
        if address != self._address and not self._copy(self._address, address, self._size, stream):
            self._pinned.copy_(source)
        elif private_settings.sync_debug_mode() or not self._wait(stream):
            torch.cuda.current_stream().synchronize()

    def to_tensor(self, source: torch.Tensor) -> torch.Tensor:
        self._arrive(source)
        return self._pinned.clone()

    def to_array(self, source: torch.Tensor) -> Any:
        self._arrive(source)
        return self._array.copy()  # type: ignore[union-attr]

    def to_number(self, source: torch.Tensor) -> Any:
        self._arrive(source)
        return self._pinned.item()
