"""What a capture refuses of an op or a tensor, on a GPU and in rehearsal alike."""

import sys
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch

from graphreplay.frameworks.torch import private
from graphreplay.frameworks.torch.ops import OpInfo, Step
from graphreplay.frameworks.torch.recorder import Recorder
from graphreplay.frameworks.torch.tensors import has_attributes, has_gaps, is_dense
from graphreplay.frameworks.torch.training import collectives
from graphreplay.ir.program import Buffer, Kind
from graphreplay.reasons import Refusal, Refusals, reason_among, stack_places

IN_BODY = "in a body of cond, switch or while_loop"
_WAITS = {"_cuda_synchronize", "_accelerator_synchronizeDevice", "_cuda_emptyCache"}
_STREAM_WAITS = {"synchronize", "query", "elapsed_time"}


class Checks:
    """`reached` are the tensors that the guards had found when the capture began."""

    def __init__(self, recorder: Recorder, refuse: Refusals, reached: Sequence[torch.Tensor]) -> None:
        self._recorder, self._refuse = recorder, refuse
        self.reached = {private.storage_id(each) for each in reached if is_dense(each)}
        # Older memory that ops used: a tensor on it, and where in the code that was.
        self._outside: dict[Buffer, tuple[torch.Tensor, list[tuple[str, int]]]] = {}
        self.left_in_bodies: set[Buffer] = set()  # a replay may skip the op that makes them
        self.parallel_modules: dict[int, Any] = {}
        # Older memory that needs no guard: what PyTorch keeps in C++, such as their buckets, and uploads.
        self.unguarded: list[torch.Tensor] = []
        self.changing: set[Buffer] = set()  # on the host, with other values in each replay

    def note_used(self, tensors: Iterable[torch.Tensor]) -> None:
        for tensor in tensors:
            buffer = self._recorder.buffer_of(tensor)
            if buffer.kind is Kind.STATE and buffer not in self._outside:
                places = [] if private.storage_id(tensor) in self.reached else stack_places(sys._getframe())
                self._outside[buffer] = tensor, places
                if places and self.parallel_modules and collectives.is_reducer_at_work():
                    self.unguarded.append(tensor)
            elif buffer in self.left_in_bodies:
                self._refuse("conditional", f"it uses a tensor that was made {IN_BODY}, but not returned")

    def before_op(self, step: Step) -> None:
        op, recorder = step.op, self._recorder
        self.note_used(step.tensors)
        for tensor in step.written:
            if self._is_host_array(tensor):
                self._refuse("host_array", f"{op.name} writes to a host array")
            if recorder.is_fresh(tensor):
                continue
            # Reshaping a temporary view is harmless. If it is not temporary, the checks after the call notice.
            if _reshapes(step, tensor) and not private.is_view(tensor):
                message = f"{op.name} changes the shape or storage of a tensor that outlives the call"
                self._refuse("tensor_metadata", message)
            is_tracked = torch.is_grad_enabled() and any(each.requires_grad for each in step.tensors)
            if is_tracked and not (op.writes_statistics or op.is_collective):
                message = f"{op.name} writes a value that needs a gradient to a tensor that outlives the call"
                self._refuse("gradients", message)
        if op.name == "as_strided" and recorder.kind_of(step.args[0]) is Kind.INPUT:
            has_offset = op.argument("storage_offset", step.args, step.kwargs) is not None
            if has_offset or has_gaps(step.args[0]):
                self._refuse("tensor_metadata", "as_strided may reach beyond an argument's own elements")

    def _is_host_array(self, tensor: torch.Tensor) -> bool:
        """Whether it is on NumPy's memory."""
        return self._recorder.kind_of(tensor) is Kind.HOST and not tensor.untyped_storage().resizable()

    def host_dependence(self, step: Step) -> None:
        op = step.op
        if op.reads_on_host:
            self.host_read(step.tensors[0], "item() or a test of its truth" if "scalar" in op.name else op.name)
        if op.sizes_by_values(step.args, step.kwargs):
            self._refuse(*value_sized(op))

    def host_read(self, tensor: torch.Tensor, how: str) -> None:
        if tensor.device.type == self._recorder.device.type:
            self._refuse("host_read", f"it reads a device value on the host with {how}, which a replay would freeze")
        if not self._recorder.is_fresh(tensor) or self._recorder.find(tensor) in self.changing:
            self._refuse("cpu_tensor", f"it reads a CPU tensor with {how}, whose values a replay would freeze")

    def not_dense(self, op: OpInfo) -> None:
        self._refuse(*not_dense(op))

    def handed_out(self, tensors: Sequence[torch.Tensor], verb: str) -> None:
        """For tensors that each replay must make anew."""
        for tensor in tensors:
            if type(tensor) is not torch.Tensor or not is_dense(tensor) or tensor.is_neg() or has_attributes(tensor):
                self._refuse("unsupported_tensor", f"it {verb} a tensor subclass, or a tensor with attributes")
            if private.is_zero_tensor(tensor):
                self._refuse("unsupported_tensor", f"it {verb} a tensor of zeros that has no memory")
            if tensor.device != self._recorder.device:
                self._refuse("cpu_tensor", f"it {verb} a new tensor on {tensor.device}")
            if self._is_host_array(tensor):
                self._refuse("host_array", f"it {verb} a view of a host array")

    def outside_memory(self, guarded: set[int], is_accounted_for: Callable[[torch.Tensor], bool]) -> None:
        """After the call. All older memory that it used must be among these storages, or be accounted for."""
        for tensor, places in self._outside.values():
            if private.storage_id(tensor) not in guarded and tensor.numel() and not is_accounted_for(tensor):
                message = f"it uses a tensor of shape {tuple(tensor.shape)} that is kept where no guard can see it"
                raise Refusal(reason_among("unreachable_tensor", message, places))


# A warm-up foresees these too. Each gives the kind and the message of a reason.


def value_sized(op: OpInfo) -> tuple[str, str]:
    return "dynamic_shape", f"the shape that {op.name} works with depends on the values in a tensor"


def not_dense(op: OpInfo) -> tuple[str, str]:
    return "unsupported_tensor", f"{op.name} works on a sparse, nested or quantized tensor"


def host_draw(op: OpInfo) -> tuple[str, str]:
    return "host_random", f"it draws random numbers on the CPU with {op.name}"


def wait_in(builtin: Any) -> tuple[str, str] | None:
    name, owner = builtin.__name__, type(builtin.__self__)
    if name in _WAITS or (name in _STREAM_WAITS and issubclass(owner, torch.Stream | torch.Event | torch.cuda.Event)):
        return "host_read", f"it waits for the device with {name.rpartition('_')[2]}()"
    return None


def _reshapes(step: Step, tensor: torch.Tensor) -> bool:
    """An `out=` argument with no elements is about to be resized."""
    resized = tensor.numel() == 0 and any(tensor is each for each in step.kwargs.values())
    return step.op.changes_metadata or resized
