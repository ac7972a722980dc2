"""What a captured forward pass saves for its backward pass, and the copies that let several passes await theirs."""

import operator
import threading
import weakref
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from graphreplay.frameworks.torch import private, private_autograd
from graphreplay.frameworks.torch.tensors import has_attributes, is_dense, on_storage
from graphreplay.frameworks.torch.training.deferral import ResultUses
from graphreplay.reasons import refuse
from graphreplay.runtime.executable import Executable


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
        self.outer_hooks = private_autograd.saved_tensor_hooks_kind()
        self.saved: weakref.WeakSet[SavedTensor] = weakref.WeakSet()
        self.wrote = self.wrote_since_saving = False
        self.drops_attributes = self._are_paused = False
        # Python code can also keep tensors for later, without telling autograd.
        self.storages: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()

    def hooks(self) -> torch.autograd.graph.saved_tensors_hooks:
        return torch.autograd.graph.saved_tensors_hooks(self._pack, SavedTensor.unpack)

    def pause_hooks(self) -> None:
        """For the moment in which a `torch.func` transform makes sure that there are none. These do it no harm."""
        if (private_autograd.saved_tensor_hooks() or [None])[0] == self._pack:
            self.hooks().__exit__()
            self._are_paused = True

    def resume_hooks(self) -> None:
        if self._are_paused:
            self._are_paused = False
            private.allow_saved_tensor_hooks()
            self.hooks().__enter__()

    def _pack(self, tensor: torch.Tensor) -> SavedTensor:
        if self.outer_hooks == "other":
            raise refuse("gradients", "it is called under saved-tensor hooks, which expect to see each tensor")
        if private.is_transformed(tensor):
            # For the transform's own backward pass, which is over before the call ends.
            return SavedTensor(private.without_own_history(tensor), 0, 0)
        if not is_dense(tensor):
            raise refuse("unsupported_tensor", "it saves a sparse, nested or quantized tensor for its backward pass")
        with private.unobserved():
            saved = SavedTensor(tensor.detach(), private.version_of(tensor), private_autograd.next_node_number() - 1)
        if not private.is_zero_tensor(tensor):
            self.saved.add(saved)
        self.drops_attributes |= has_attributes(tensor)
        self.wrote_since_saving = False
        return saved

    def note_write(self) -> None:
        """To memory that outlives the call."""
        self.wrote = self.wrote_since_saving = True

    def note(self, made: Iterable[torch.Tensor]) -> None:
        for tensor in made:
            if not private.is_zero_tensor(tensor):
                self.storages[private.storage_id(tensor)] = tensor.untyped_storage()


def without_version_checks() -> torch.autograd.graph.saved_tensors_hooks:
    return torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, lambda tensor: tensor)


SECOND_BACKWARD = (
    "Trying to backward through the graph a second time: the saved tensors of this graphed call have been freed. "
    "Specify retain_graph=True in the first backward pass."
)
_version = operator.attrgetter(private.VERSION_NAME)


class ForwardPass:
    """One forward pass. It lives as long as the autograd nodes of its results."""

    __slots__ = ("__weakref__", "checkpointed", "copy", "deferred", "has_derivatives", "open", "versions")

    def __init__(self, stages: int, weights: Sequence[torch.Tensor], checkpointed: bool) -> None:
        self.open = (1 << stages) - 1  # the stages whose backward pass may still come
        self.versions = list(map(_version, weights))
        self.checkpointed = checkpointed
        self.has_derivatives = False
        self.copy: torch.Tensor | None = None
        self.deferred: ResultUses | None = None

    def needs_copy(self) -> bool:
        return self.copy is None and (self.has_derivatives or (bool(self.open) and not self.checkpointed))

    def overwritten(self, weights: Sequence[torch.Tensor]) -> list[int]:
        versions = list(map(_version, weights))
        if versions == self.versions or self.checkpointed:
            return []
        return [index for index, (old, new) in enumerate(zip(self.versions, versions, strict=True)) if old != new]


class Activations:
    """The memory holds one pass's values. They are copied out only when another pass needs it first.

    Use it inside a `with` block, which orders threads and streams.
    """

    def __init__(self, storages: Sequence[Any], executable: Executable) -> None:
        with torch.inference_mode(False):
            self.views = [on_storage(each, torch.uint8, 0, (each.nbytes(),), (1,)) for each in storages]
        self._sizes = [len(each) for each in self.views]
        self._queue, self._current_stream = executable.queue, executable.current_stream
        self._lock = threading.RLock()
        self._owner: weakref.ref[ForwardPass] | None = None

    def __enter__(self) -> None:
        self._lock.acquire()
        try:
            if (stream := self._current_stream()) or self._queue.last_stream != 0:
                with self._queue.lock:
                    self._queue.enter(stream)
        except BaseException:
            self._lock.release()
            raise

    def __exit__(self, *error: object) -> None:
        try:
            if stream := self._current_stream():
                with self._queue.lock:
                    self._queue.enter(stream)
                    self._queue.leave(stream)
        finally:
            self._lock.release()

    def copy(self) -> torch.Tensor:
        return torch.cat(self.views) if self.views else torch.empty(0)

    def evict(self) -> None:
        replay = None if self._owner is None else self._owner()
        if replay is not None and replay.needs_copy():
            replay.copy = self.copy()
        self._owner = None

    def assign(self, replay: ForwardPass) -> None:
        self._owner = weakref.ref(replay)

    def restore(self, replay: ForwardPass) -> None:
        if self._owner is not None and self._owner() is replay:
            return
        if replay.copy is None:
            raise RuntimeError(SECOND_BACKWARD)
        self.evict()
        if self.views:
            private.copy_all(self.views, list(replay.copy.split(self._sizes)))
            if replay.copy.is_cuda:
                replay.copy.record_stream(torch.cuda.current_stream(replay.copy.device))
        self.assign(replay)
