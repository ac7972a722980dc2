"""Following a plain call so that its device effects can be listed and undone."""

from collections.abc import Sequence
from types import FrameType
from typing import Any

import torch

from graphreplay.frameworks.torch import indices, private, private_autograd, private_training, triton
from graphreplay.frameworks.torch.backups import save_for, save_tensor, whole_of
from graphreplay.frameworks.torch.memory import adapter_for
from graphreplay.frameworks.torch.ops import OpInfo, Step
from graphreplay.frameworks.torch.tensors import is_dense
from graphreplay.frameworks.torch.tracer import OpTracer
from graphreplay.frameworks.torch.training.autograd_graph import history_of_pass
from graphreplay.reasons import REAL_CALLS, refuse
from graphreplay.runtime.backups import Backups

# A loop that ends on the true values may never end on padding.
_MOST_READS = 4096


class TorchDryRun(OpTracer):
    """With `stop`, what could not be undone raises Refusal before it happens."""

    def __init__(self, device_type: str, stop: bool) -> None:
        super().__init__(device_type, stop)
        self._backups = Backups()
        self._written: dict[int, torch.Tensor] = {}  # by storage
        self._external: dict[str, Any] = {}  # all that other libraries' kernels could write
        self._first_node = private_autograd.next_node_number()
        self._reads = 0
        self._versions: dict[int, tuple[torch.Tensor, int]] = {}
        self._without_gradients: list[torch.Tensor] = []

    def note_libraries(self) -> None:
        if self.device_type == "cuda":
            self._external |= self.libraries.back_up_for_dry_run(self._backups, adapter_for, self.refuse.stop)

    def before_triton(self, launch: triton.TritonLaunch) -> None:
        super().before_triton(launch)
        self._save_storages(launch.tensors)

    def _stop_at(self, kind: str, message: str) -> None:
        if self.refuse.stop:
            raise refuse(kind, f"{message}, which a dry run could not undo", REAL_CALLS)

    def refuse_tensor(self, op: OpInfo) -> None:
        if op.written:
            self._stop_at("unsupported_tensor", f"{op.name} writes to a sparse, nested or quantized tensor")

    def before_builtin(self, builtin: Any, frame: FrameType) -> None:
        if private_training.parallel_module_of(frame) is not None:
            self._stop_at("collective", "it uses DistributedDataParallel")
        if private.is_materializing(frame):
            self._stop_at("tensor_metadata", "it sets up a lazy module")
        super().before_builtin(builtin, frame)

    def before_backward(self, frame: FrameType) -> None:
        super().before_backward(frame)
        request = private_autograd.backward_request(frame)
        history = history_of_pass(request.roots if request else ())
        if any(private_autograd.node_number(node) < self._first_node for node in history.nodes):
            self._stop_at("gradients", "its backward pass goes on into history from before the call")
        self._without_gradients += [node.variable for node in history.accumulators if node.variable.grad is None]

    def before_method(self, tensor: torch.Tensor, name: str) -> None:
        super().before_method(tensor, name)
        if name == "data_ptr":
            self._save_storages([tensor])

    def before_compiled(self, written: Sequence[Any]) -> None:
        super().before_compiled(written)
        self._save_storages(written)

    def _save_storages(self, tensors: Sequence[torch.Tensor]) -> None:
        for tensor in tensors:
            if not self.is_fresh(tensor):
                save_tensor(self._backups, self._note_written(tensor))

    def _note_written(self, tensor: torch.Tensor) -> torch.Tensor:
        with private.untraced():
            return self._written.setdefault(private.storage_id(tensor), whole_of(tensor))

    def execute(self, step: Step) -> Any:
        self._reads += step.op.reads_on_host
        if self.refuse.stop and self._reads > _MOST_READS:
            raise refuse("host_read", "a loop goes on and on in a dry run", REAL_CALLS)
        if self.refuse.stop:
            # Its arguments may be padded or made up, so a bad index need not be the caller's mistake.
            indices.require_in_range(step)
        if step.op.is_collective:
            self._stop_at("collective", f"it communicates with {step.op.name}")
        for tensor in step.written:
            if not self.is_fresh(tensor):
                if step.op.changes_metadata and not private.is_view(tensor):
                    self._stop_at("tensor_metadata", f"{step.op.name} reshapes a tensor that outlives the call")
                if not tensor.is_inference():
                    self._versions.setdefault(id(tensor), (tensor, private.version_of(tensor)))
        for tensor in save_for(self._backups, step, self.is_fresh):
            self._note_written(tensor)
        return super().execute(step)

    def written(self) -> dict[str, Any]:
        wholes = map(whole_of, self._written.values())
        return self._external | {f"of {len(whole):,} elements at {whole.data_ptr():#x}": whole for whole in wholes}

    def untouched(self, arrays: Sequence[Any]) -> list[Any]:
        if self.found.has_external:
            return []
        return [each for each in arrays if is_dense(each) and private.storage_id(each) not in self._written]

    def undo(self) -> None:
        self.settings.restore()
        backups, self._backups = self._backups, Backups()
        backups.restore()
        # Those that are state have got their old gradients back by now, but arguments have not.
        for leaf in self._without_gradients:
            if leaf.grad is not None and is_dense(leaf.grad) and self.is_fresh(leaf.grad):
                leaf.grad = None
        # A backward pass that is still to come would take a higher count for an overwritten value.
        private.set_versions(list(self._versions.values())[::-1])
        self._without_gradients.clear()
        self._versions.clear()
