"""Undoing a call's writes to older memory and its use of generators."""

from collections.abc import Sequence
from typing import Any

import torch

from graphreplay.frameworks.torch import private
from graphreplay.frameworks.torch.arrays import is_dense, on_storage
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

    def restore(self) -> None:
        # Where views overlap, the earliest copy has the original values.
        for view, copy in reversed(self._copies):
            if view.untyped_storage().nbytes():
                view.copy_(copy)
        for generator, state in self._generators:
            generator.set_state(state)


class Trial(Tracer):
    def __init__(self, device_type: str) -> None:
        super().__init__(device_type)
        self._backups = Backups()

    def before_method(self, tensor: torch.Tensor, name: str) -> None:
        if name == "data_ptr":
            self.before_compiled([tensor])

    def before_compiled(self, written: Sequence[Any]) -> None:
        with private.untraced():
            for tensor in written:
                if private.storage_id(tensor) not in self.fresh:
                    self._backups.save(whole_of(tensor))

    def execute(self, step: Step) -> Any:
        self._backups.save_for(step, self)
        return step.run()

    def written(self) -> list[Any]:
        return list({private.storage_id(each): whole_of(each) for each in self._backups.views.values()}.values())

    def untouched(self, arrays: Sequence[Any]) -> list[Any]:
        written = set(map(private.storage_id, self._backups.views.values()))
        return [each for each in arrays if is_dense(each) and private.storage_id(each) not in written]

    def undo(self) -> None:
        self._backups.restore()
