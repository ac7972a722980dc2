"""Backing up tensors and generators, with PyTorch's own ops."""

import functools
from collections.abc import Callable

import torch

from graphreplay.frameworks.torch import private
from graphreplay.frameworks.torch.ops import Step
from graphreplay.frameworks.torch.tensors import on_storage
from graphreplay.frameworks.torch.tracer import default_generator
from graphreplay.runtime.backups import Backups, Restore


def whole_of(tensor: torch.Tensor) -> torch.Tensor:
    storage = tensor.untyped_storage()
    return on_storage(storage, tensor.dtype, 0, (storage.nbytes() // tensor.itemsize,), (1,))


def save_tensor(backups: Backups, tensor: torch.Tensor) -> None:
    """Only its own elements. Another thread may own the rest of its storage."""
    strides = tensor.stride()
    shape = tuple(size if stride else min(size, 1) for size, stride in zip(tensor.shape, strides, strict=True))
    layout = tensor.dtype, int(tensor.storage_offset()), shape, strides

    def back_up() -> Restore:
        with private.untraced(), torch.inference_mode(False):
            view = on_storage(tensor.untyped_storage(), *layout)
            copy = view.clone()
        return lambda: view.untyped_storage().nbytes() and view.copy_(copy)

    backups.add((private.storage_id(tensor), *layout), back_up)


def save_for(backups: Backups, step: Step, is_fresh: Callable[[torch.Tensor], bool]) -> list[torch.Tensor]:
    """Saves the generator that the op uses, and the older tensors that it writes, which it returns."""
    older = [] if step.op.changes_metadata else [each for each in step.written if not is_fresh(each)]
    for tensor in older:
        save_tensor(backups, tensor)
    if step.draws:
        device = torch.device(step.kwargs.get("device") or (step.tensors[0].device if step.tensors else "cpu"))
        generator = step.op.argument("generator", step.args, step.kwargs) or default_generator(device)
        backups.add(
            private.generator_id(generator), lambda: functools.partial(generator.set_state, generator.get_state())
        )
    return older
