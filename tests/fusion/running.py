"""Recording a function, fusing it, and running its kernels with no trial that could set them aside."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from fusion import host
from graphreplay.frameworks.torch.cuda import fused
from graphreplay.frameworks.torch.fusion.lowering import lower
from graphreplay.frameworks.torch.interpreter import Interpreter
from graphreplay.frameworks.torch.ops import step_of
from graphreplay.frameworks.torch.recorder import Recorder
from graphreplay.ir.program import Fused
from graphreplay.passes.fusion import grouping
from graphreplay.passes.redundancy import without_dead_ops, without_repeated_ops


class _Recording(TorchDispatchMode):
    def __init__(self, device):
        super().__init__()
        self.recorder = Recorder(device)

    def __torch_dispatch__(self, overload, types, args=(), kwargs=None):
        step = step_of(overload, args, kwargs or {}, self.recorder.device.type)
        result = step.run()
        if step.op.is_recorded:
            self.recorder.add_op(step, result)
        return result


class _Kernels(Interpreter):
    def allocate(self, size):
        return torch.full((size,), 0xFF, dtype=torch.uint8, device=self._device).untyped_storage()

    def run_fused(self, group):
        self.launch(group, self.storage)


class Compiled:
    """`function` takes these tensors and returns a list of tensors. It runs once here, which gives `expected`."""

    def __init__(self, function, *tensors):
        self._device, before = tensors[0].device, [each.untyped_storage().clone() for each in tensors]
        with _Recording(self._device) as recording, torch.no_grad():
            outputs = function(*tensors)
        self.expected = [*outputs, *tensors]
        self.recorded, _ = recording.recorder.finish(self.expected)
        self._before = dict(zip((view.buffer for view in self.recorded.outputs[len(outputs) :]), before, strict=True))
        self.program = grouping.fuse(without_repeated_ops(without_dead_ops(self.recorded)), lower)
        self.groups = [each for each in self.program.body if isinstance(each, Fused)]
        self.kernels = [kernel for group in self.groups for kernel in group.kernels]

    def run(self, change=lambda tensors: None):
        """The results, and then the tensors that it was given, from their first values or from changed ones."""
        interpreter = _Kernels(self.program, {buffer: x.clone() for buffer, x in self._before.items()}, self._device)
        interpreter.launch = host.launcher(self.groups) if self._device.type == "cpu" else self._launch
        change([interpreter.tensor(view) for view in self.program.outputs if view.buffer in self._before])
        with interpreter.running():
            interpreter.run(self.program.body)
        return [interpreter.tensor(view) for view in self.program.outputs]

    def _launch(self, group, storage_of):
        fused.launch(group, self._device.index, storage_of, may_start_early=True)


def differing(got, expected):
    """Which elements have other bits. Of two float64 NaNs that meet, PyTorch's own kernels pass on either."""
    if expected.dtype is torch.float64:
        got = torch.where(got.isnan() & expected.isnan(), expected, got)
    bits = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[expected.itemsize]
    return got.view(bits) != expected.view(bits)
