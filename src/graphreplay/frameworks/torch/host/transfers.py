"""A replay's copies between the host and the device.

PyTorch's copy of a small tensor takes twice as long as the driver call inside it. So these make that call themselves,
and leave every unusual case to PyTorch.
"""

import functools
from collections.abc import Callable

import torch

from graphreplay.driver import device_memory
from graphreplay.frameworks.torch import private, private_settings


class Transfers:
    """Those of one graph."""

    def __init__(self, device: torch.device) -> None:
        # The driver's default stream is that of the current device, which is part of the signature.
        self._is_direct = device.type == "cuda" and device.index == private.current_device()
        self._waits = False  # in each replay, for all that was queued before its launch

    def sender(
        self, destination: torch.Tensor, example: torch.Tensor, may_be_async: bool, precedes_launch: bool
    ) -> Callable[[torch.Tensor], None]:
        """For sources that are like the example."""
        by_pytorch = functools.partial(_send, destination, may_be_async)
        is_plain = not (example.is_conj() or example.is_neg() or private.is_zero_tensor(example))
        if not (self._is_direct and is_plain and destination.is_contiguous() and destination.numel()):
            return by_pytorch
        copy, current_stream = device_memory.uploader(), private.current_raw_stream
        address, size, shape, dtype = destination.data_ptr(), destination.nbytes, destination.shape, destination.dtype

        def send(source: torch.Tensor) -> None:
            fits = source.dtype is dtype and source.shape == shape and source.is_contiguous()
            # A copy from pinned memory only starts now, so something must keep the caller from reusing that memory.
            is_safe = fits and ((precedes_launch and self._waits) or not source.is_pinned())
            if not (is_safe and copy(address, source.data_ptr(), size, current_stream(private.CURRENT_DEVICE))):
                by_pytorch(source)

        return send

    def reader(self, example: torch.Tensor) -> Callable[[torch.Tensor], torch.Tensor]:
        """`cpu()`, for tensors with the layout of this one, which has no gaps."""
        if not (self._is_direct and example.numel()):
            return torch.Tensor.cpu
        self._waits, copy, current_stream = True, device_memory.downloader(), private.current_raw_stream
        allocate = functools.partial(private.empty_strided_cpu, tuple(example.shape), example.stride(), example.dtype)
        size, reports_waits = example.nbytes, private_settings.sync_debug_mode

        def read(source: torch.Tensor) -> torch.Tensor:
            result, stream = allocate(), current_stream(private.CURRENT_DEVICE)
            if not reports_waits() and copy(result.data_ptr(), source.data_ptr(), size, stream):
                return result
            return source.cpu()  # which raises the plain call's error if a kernel has failed

        return read

    def number_reader(self, example: torch.Tensor) -> Callable[[torch.Tensor], object]:
        if not self._is_direct:
            return torch.Tensor.item
        read = self.reader(example)
        return lambda source: read(source).item()


def _send(destination: torch.Tensor, may_be_async: bool, source: torch.Tensor) -> None:
    """From pageable memory, the driver has taken the values by the time that the call returns."""
    destination.copy_(source, non_blocking=may_be_async or not source.is_pinned())
