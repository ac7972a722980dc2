"""What a captured forward pass keeps for its backward pass."""

import weakref
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch

from graphreplay.frameworks.torch import private
from graphreplay.frameworks.torch.tensors import has_attributes, is_dense
from graphreplay.reasons import refuse


@dataclass(eq=False)
class SavedTensor:
    tensor: torch.Tensor
    version: int
    node_number: int

    def unpack(self) -> torch.Tensor:
        return self.tensor


class SavedTensors:
    """Under saved-tensor hooks autograd checks no versions, so its graph outlives the updates of the weights."""

    def __init__(self) -> None:
        self.outer_hooks = private.saved_tensor_hooks_kind()
        self.saved: weakref.WeakSet[SavedTensor] = weakref.WeakSet()
        self.wrote = self.wrote_since_saving = False
        self.drops_attributes = False
        # Python code can also keep tensors for later, without telling autograd.
        self.storages: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()

    def hooks(self) -> torch.autograd.graph.saved_tensors_hooks:
        return torch.autograd.graph.saved_tensors_hooks(self._pack, SavedTensor.unpack)

    def _pack(self, tensor: torch.Tensor) -> SavedTensor:
        if self.outer_hooks == "other":
            raise refuse("gradients", "it is called under saved-tensor hooks, which expect to see each tensor")
        if not is_dense(tensor):
            raise refuse("unsupported_tensor", "it saves a sparse, nested or quantized tensor for its backward pass")
        with private.unobserved():
            saved = SavedTensor(tensor.detach(), private.version_of(tensor), private.next_node_number() - 1)
        self.saved.add(saved)
        self.drops_attributes |= has_attributes(tensor)
        self.wrote_since_saving = False
        return saved

    def note_write(self) -> None:
        """To memory that outlives the call."""
        self.wrote = self.wrote_since_saving = True

    def note(self, made: Iterable[torch.Tensor]) -> None:
        for tensor in made:
            self.storages[private.storage_id(tensor)] = tensor.untyped_storage()


def without_version_checks() -> torch.autograd.graph.saved_tensors_hooks:
    return torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, lambda tensor: tensor)
