"""Copies for undoing a call's writes to older memory and its use of generators."""

from typing import Any

import torch

from graphreplay.frameworks.torch import private
from graphreplay.frameworks.torch.arrays import on_storage
from graphreplay.frameworks.torch.tracing import Step, Tracer, default_generator


class Views(dict[tuple[Any, ...], torch.Tensor]):
    """Plain views of distinct tensors. Another thread may own the rest of their storages."""

    def add(self, tensor: torch.Tensor) -> torch.Tensor | None:
        """The new view, or None if there is one already."""
        strides = tensor.stride()
        shape = tuple(size if stride else min(size, 1) for size, stride in zip(tensor.shape, strides, strict=True))
        layout = tensor.dtype, int(tensor.storage_offset()), shape, strides
        key = private.storage_id(tensor), *layout
        if key in self:
            return None
        with private.untraced(), torch.inference_mode(False):
            return self.setdefault(key, on_storage(tensor.untyped_storage(), *layout))


def whole_of(tensor: torch.Tensor) -> torch.Tensor:
    storage = tensor.untyped_storage()
    return on_storage(storage, tensor.dtype, 0, (storage.nbytes() // tensor.itemsize,), (1,))


class Backups:
    """Copies of older memory and of generator states, taken before a call first changes them."""

    def __init__(self) -> None:
        self.views = Views()
        self._copies: list[tuple[torch.Tensor, torch.Tensor]] = []
        self._generators: list[tuple[torch.Generator, torch.Tensor]] = []

    def save(self, tensor: torch.Tensor) -> None:
        if (view := self.views.add(tensor)) is not None:
            self._copies.append((view, view.clone()))

    def save_generator(self, generator: torch.Generator) -> None:
        if not any(private.same_generator(generator, each) for each, _ in self._generators):
            self._generators.append((generator, generator.get_state()))

    def save_for(self, step: Step, tracer: Tracer) -> None:
        for tensor in step.written:
            if private.storage_id(tensor) not in tracer.fresh and not step.op.changes_metadata:
                self.save(tensor)
        if step.op.draws(step.args, step.kwargs):
            device = torch.device(step.kwargs.get("device") or (step.tensors[0].device if step.tensors else "cpu"))
            self.save_generator(step.op.argument("generator", step.args, step.kwargs) or default_generator(device))

    def drop_copies(self) -> None:
        self._copies.clear()

    def restore(self) -> None:
        # Where views overlap, the earliest copy has the original values.
        for view, copy in reversed(self._copies):
            if view.untyped_storage().nbytes():
                view.copy_(copy)
        for generator, state in self._generators:
            generator.set_state(state)
