"""The rehearsal backend's entry points."""

from collections.abc import Sequence
from typing import Any

import torch

from graphreplay.frameworks.torch.backend import TorchBackend
from graphreplay.frameworks.torch.capture import TorchCapture
from graphreplay.frameworks.torch.capturing import is_recording
from graphreplay.graph.pool import Pool
from graphreplay.rehearsal.memory import HostMemory
from graphreplay.rehearsal.target import RehearsalTarget
from graphreplay.runtime.hints import CaptureHints


class RehearsalBackend(TorchBackend):
    name = "rehearsal"

    def __init__(self) -> None:
        super().__init__("cpu")

    def is_capturing(self) -> bool:
        return is_recording()

    def synchronize(self) -> None:
        pass

    def capture_context(self, optimize: bool, pool: Pool | None, short_trials: bool) -> "RehearsalCaptureContext":
        return RehearsalCaptureContext(optimize)


class RehearsalCaptureContext:
    def __init__(self, optimize: bool) -> None:
        self._optimize = optimize

    def record(
        self, arrays: Sequence[Any], pinned: set[int], reached: Sequence[Any], hints: CaptureHints
    ) -> TorchCapture:
        return TorchCapture(
            HostMemory(torch.device("cpu")), RehearsalTarget, arrays, pinned, reached, hints, self._optimize
        )

    def trim(self) -> None:
        pass
