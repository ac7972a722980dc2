"""The rehearsal backend's entry points."""

from collections.abc import Sequence
from typing import Any

import torch

from graphreplay.backend import Capture
from graphreplay.frameworks.torch.backend import TorchBackend
from graphreplay.frameworks.torch.capture import TorchCapture
from graphreplay.frameworks.torch.capturing import is_recording
from graphreplay.graph.pool import Pool
from graphreplay.rehearsal.memory import HostMemory
from graphreplay.rehearsal.target import RehearsalTarget
from graphreplay.runtime.hints import CaptureHints


class RehearsalCaptureContext:
    def __init__(self, optimize: bool, pool: Pool | None, short_trials: bool) -> None:
        self._optimize, self._memory = optimize, HostMemory(torch.device("cpu"))

    def record(self, arrays: Sequence[Any], pinned: set[int], reached: Sequence[Any], hints: CaptureHints) -> Capture:
        return TorchCapture(self._memory, RehearsalTarget, arrays, pinned, reached, hints, self._optimize)

    def trim(self) -> None:
        pass


class RehearsalBackend(TorchBackend):
    name = "rehearsal"
    capture_context = RehearsalCaptureContext
    is_capturing, synchronize = staticmethod(is_recording), staticmethod(lambda: None)

    def __init__(self) -> None:
        super().__init__("cpu")
