"""Recording a function, fusing it, and running its kernels with no trial that could set them aside."""

import functools

import torch

from fusion import host
from graphreplay.frameworks.torch import private
from graphreplay.frameworks.torch.cuda import fused
from graphreplay.frameworks.torch.fusion.lowering import lower
from graphreplay.frameworks.torch.interpreter import Interpreter
from graphreplay.frameworks.torch.ops import step_of
from graphreplay.frameworks.torch.recorder import Recorder
from graphreplay.ir.program import Fused
from graphreplay.passes.fusion import grouping
from graphreplay.passes.redundancy import without_dead_ops, without_repeated_ops


def _record(recorder, overload, args, kwargs):
    step = step_of(overload, args, kwargs, recorder.device.type)
    result = step.run()
    if step.op.is_recorded:
        recorder.add_op(step, result)
    return result


class _Kernels(Interpreter):
    def allocate(self, size):
        return torch.full((size,), 0xFF, dtype=torch.uint8, device=self._device).untyped_storage()

    def run_fused(self, group):
        self.launch(group, self.storage)


class Compiled:
    """`function` takes these tensors and returns a list of tensors. It runs once here, which gives `expected`."""

    def __init__(self, function, *tensors, rewrite=lambda program: program):
        self._device, before = tensors[0].device, [each.untyped_storage().clone() for each in tensors]
        recorder = Recorder(self._device)
        with private.DispatchMode(functools.partial(_record, recorder)), torch.no_grad():
            outputs = function(*tensors)
        self.expected = [*outputs, *tensors]
        self.recorded, _ = recorder.finish(self.expected)
        self._before = dict(zip((view.buffer for view in self.recorded.outputs[len(outputs) :]), before, strict=True))
        self.program = grouping.fuse(rewrite(without_repeated_ops(without_dead_ops(self.recorded))), lower)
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
