"""The part of a backend that is the same on the GPU and in rehearsal."""

import functools

import torch

from graphreplay.backend import Arrays
from graphreplay.frameworks.torch import ambient, private, private_autograd
from graphreplay.frameworks.torch.arrays import TorchArrays
from graphreplay.frameworks.torch.dry_run import TorchDryRun
from graphreplay.frameworks.torch.flow.resumption import ResumedCall
from graphreplay.frameworks.torch.tracer import OpTracer


class TorchBackend:
    arrays: Arrays = TorchArrays()
    resumption = ResumedCall

    def __init__(self, device_type: str) -> None:
        settings = ambient.Ambient(device_type)
        self.ambient_names, self.ambient, self.restore_ambient = settings.names, settings.read, settings.restore
        self.ambient_matcher = settings.matcher
        self.obstacle = ambient.obstacle
        self.may_be_in_checkpoint, self.is_profiling = private_autograd.saved_tensor_hooks, private.is_profiling
        self.labelled, self.checkpoint = torch.profiler.record_function, private_autograd.checkpoint_frame
        self.tracer = functools.partial(OpTracer, device_type)
        self.dry_run = functools.partial(TorchDryRun, device_type)
