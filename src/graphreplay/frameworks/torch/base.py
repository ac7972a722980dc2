"""The part of a backend that is the same on the GPU and in rehearsal."""

import torch

from graphreplay.backend import Arrays, Checkpoint
from graphreplay.frameworks.torch import ambient, private
from graphreplay.frameworks.torch.arrays import TorchArrays
from graphreplay.frameworks.torch.flow.resumption import Resumption
from graphreplay.frameworks.torch.flow.script import Progress
from graphreplay.frameworks.torch.tracing import Tracer
from graphreplay.frameworks.torch.trial import DryRun


class TorchBackend:
    arrays: Arrays = TorchArrays()

    def __init__(self, device_type: str) -> None:
        self._device_type = device_type
        settings = ambient.Ambient(device_type)
        self.ambient_names, self.ambient, self.restore_ambient = settings.names, settings.read, settings.restore
        self.ambient_matcher = settings.matcher
        self.obstacle = ambient.obstacle
        self.may_be_in_checkpoint, self.is_profiling = private.saved_tensor_hooks, private.is_profiling
        self.labelled = torch.profiler.record_function

    def checkpoint(self) -> Checkpoint | None:
        found = private.checkpoint_frame()
        return found and Checkpoint(*found)

    def tracer(self) -> Tracer:
        return Tracer(self._device_type)

    def dry_run(self, stop: bool) -> DryRun:
        return DryRun(self._device_type, stop)

    def resumption(self, progress: Progress) -> Resumption:
        return Resumption(progress)
