"""The rehearsal backend's entry points."""

import functools

import torch

from graphreplay.frameworks.torch.ambient import is_recording
from graphreplay.frameworks.torch.backend import TorchBackend
from graphreplay.frameworks.torch.capture import TorchCapture
from graphreplay.graph.pool import Pool
from graphreplay.rehearsal.memory import HostMemory
from graphreplay.rehearsal.target import RehearsalTarget


class RehearsalCaptureContext:
    def __init__(self, pool: Pool | None) -> None:
        self.record = functools.partial(TorchCapture, HostMemory(torch.device("cpu")), RehearsalTarget)

    def trim(self) -> None:
        pass


class RehearsalBackend(TorchBackend):
    name = "rehearsal"
    capture_context = RehearsalCaptureContext
    is_capturing, synchronize = staticmethod(is_recording), staticmethod(lambda: None)

    def __init__(self) -> None:
        super().__init__("cpu")
