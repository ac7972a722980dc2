"""The runtime's copies, between host addresses."""

import ctypes
import math
from typing import Any

import numpy as np

from graphreplay.driver import kernels
from graphreplay.frameworks.torch.memory import Gather, TensorMemory
from graphreplay.runtime.memory import Copy


class HostMemory(TensorMemory):
    @property
    def copy(self) -> Copy:
        return lambda destination, source, size, stream: ctypes.memmove(destination, source, size)

    def change_transfers(
        self, copy: int, size: int, itemsize: int
    ) -> tuple[kernels.ChangeTransfer, kernels.ChangeTransfer, object]:
        def elements(address: int) -> Any:
            return np.frombuffer(memoryview((ctypes.c_char * size).from_address(address)), f"u{math.gcd(itemsize, 8)}")

        now = elements(copy)
        before = np.empty_like(now)

        def load(address: int, stream: int) -> None:
            now[:] = elements(address)
            before[:] = now

        def store(address: int, stream: int) -> None:
            np.copyto(elements(address), now, where=now != before)

        return load, store, before

    def gatherer(self, pieces: list[kernels.Chunk]) -> Gather:
        def copy_all(destination: int, stream: int) -> None:
            for source, offset, size in pieces:
                ctypes.memmove(destination + offset, source, size)

        return copy_all
