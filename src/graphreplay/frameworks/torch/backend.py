"""The part of a backend that is the same on the GPU and in rehearsal."""

import torch

from graphreplay.backend import Arrays, Checkpoint
from graphreplay.frameworks.torch import ambient, private
from graphreplay.frameworks.torch.arrays import TorchArrays
from graphreplay.frameworks.torch.dry_run import TorchDryRun
from graphreplay.frameworks.torch.flow.resumption import Progress, ResumedCall
from graphreplay.frameworks.torch.tracer import OpTracer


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

    def tracer(self) -> OpTracer:
        return OpTracer(self._device_type)

    def dry_run(self, stop: bool) -> TorchDryRun:
        return TorchDryRun(self._device_type, stop)

    def resumption(self, progress: Progress) -> ResumedCall:
        return ResumedCall(progress)
