"""Ops on constants alone, such as those that build a causal mask, run once instead of on every replay."""

import math
import re
from typing import Any

import torch

from graphreplay.frameworks.torch import private
from graphreplay.frameworks.torch.ops import tensors_in
from graphreplay.frameworks.torch.tracing import Step

# Constants stay allocated, where other results would share the pool.
_LARGEST, _TOTAL = 4 << 20, 16 << 20
# Running one of these on another stream would allocate a second cuBLAS workspace.
_USES_WORKSPACE = re.compile("mm|mv|dot|conv|attention")


class Folding:
    """Knows which storages hold constants. If one turns out not to stay constant, `spoiled` is set."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._constants: set[int] = set()
        self.used: dict[int, Any] = {}  # by the graph, so they are kept
        self.folded = self._used_bytes = 0
        self.spoiled = False

    def is_constant(self, tensor: torch.Tensor) -> bool:
        # A host tensor that gets this far was made from constants.
        return tensor.device != self._device or private.storage_id(tensor) in self._constants

    def can_fold(self, step: Step) -> bool:
        op = step.op
        if op.name == "lift_fresh":
            # NumPy's memory is guarded as state, but never reset.
            return bool(step.args[0].untyped_storage().resizable()) and step.args[0].nbytes <= _LARGEST
        if not op.is_understood or op.is_seeded or "empty" in op.name or not all(map(self.is_constant, step.tensors)):
            return False
        if _USES_WORKSPACE.search(op.name) or any(private.storage_id(each) in self.used for each in step.written):
            return False
        return _likely_bytes(step) <= _LARGEST and self._used_bytes < _TOTAL

    def add(self, result: Any) -> None:
        self.folded += 1
        for tensor in tensors_in([result]):
            self._constants.add(private.storage_id(tensor))
            self.spoiled |= tensor.untyped_storage().nbytes() > 2 * _LARGEST

    def note_recorded(self, step: Step) -> list[torch.Tensor]:
        """An op is going into the graph. Returns the constants that it writes, which each replay must first reset."""
        reset = []
        for tensor in step.written:
            storage = private.storage_id(tensor)
            if storage in self._constants:
                self.spoiled |= storage in self.used
                self._keep(tensor)
                self._constants.remove(storage)
                reset.append(tensor)
        for tensor in step.tensors:
            if private.storage_id(tensor) in self._constants:
                self._keep(tensor)
        return reset

    def _keep(self, tensor: torch.Tensor) -> None:
        if private.storage_id(tensor) not in self.used:
            self.used[private.storage_id(tensor)] = tensor.untyped_storage()
            self._used_bytes += tensor.untyped_storage().nbytes()

    def forget(self, step: Step, result: Any) -> None:
        """A new storage may have been given the id of a constant that is gone."""
        given = set(map(private.storage_id, step.tensors))
        self._constants -= {private.storage_id(each) for each in tensors_in([result])} - given


def _likely_bytes(step: Step) -> float:
    """Generous, since the size of a result is known only once it is made."""
    shapes = [each.shape for each in step.tensors]
    sizes = step.op.argument("size", step.args, step.kwargs)
    numbers = [abs(each) for each in step.args if isinstance(each, int | float)]
    if sizes is not None:
        return 4 * math.prod(sizes)
    if step.op.name == "scalar_tensor":
        return 8
    if not shapes:
        return 8 * math.prod(numbers[:1] * 2 if step.op.name == "eye" else [max(numbers, default=1)])
    rank = max(map(len, shapes))
    return 4 * math.prod(max(shape[-axis] for shape in shapes if len(shape) >= axis) for axis in range(1, rank + 1))
