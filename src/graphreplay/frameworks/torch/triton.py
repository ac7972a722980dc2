"""Recognizing Triton's launches, which are no ops."""

from types import FrameType

import torch

from graphreplay.frameworks.torch.ops import tensors_in

_LAUNCHES = ("JITFunction.run", "CompiledKernel.__getitem__.<locals>.runner")


def launched_on(frame: FrameType) -> list[torch.Tensor] | None:
    """If this frame of Triton's is about to launch a kernel: the tensors that it is given."""
    if frame.f_code.co_qualname not in _LAUNCHES:
        return None
    values = [*frame.f_locals["args"], *frame.f_locals.get("kwargs", {}).values()]
    # Descriptors and reinterpreted tensors wrap theirs.
    return tensors_in(each if isinstance(each, torch.Tensor) else getattr(each, "base", each) for each in values)


def is_tuning(frame: FrameType) -> bool:
    return frame.f_code.co_qualname == "Autotuner._bench"
