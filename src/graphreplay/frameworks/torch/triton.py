"""Recognizing Triton's launches, which are no ops."""

from collections.abc import Iterable
from types import FrameType
from typing import Any, NamedTuple

import torch

from graphreplay.frameworks.torch.ops import tensors_in
from graphreplay.frameworks.torch.triton_ir import access_modes

# Every launch ends in the last of these, which is given the stream.
_LAUNCHES = ("JITFunction.run", "CudaLauncher.__call__")
# The one function of Triton's compiler that launches.
RUNNER = "CompiledKernel.__getitem__.<locals>.runner"


class TritonLaunch(NamedTuple):
    tensors: list[torch.Tensor]
    stream: int | None  # if it is known yet
    kernels: list[object]  # dropping one unloads its code


def launch_in(frame: FrameType) -> TritonLaunch | None:
    """If this frame of Triton's is about to launch a kernel."""
    if frame.f_code.co_qualname not in _LAUNCHES:
        return None
    variables, caller = frame.f_locals, frame.f_back
    values = [*variables["args"], *variables.get("kwargs", {}).values()]
    # Descriptors and reinterpreted tensors wrap theirs.
    tensors = tensors_in(each if isinstance(each, torch.Tensor) else getattr(each, "base", each) for each in values)
    is_called_by_triton = caller is not None and caller.f_code.co_qualname in (RUNNER, *_LAUNCHES)
    around = caller.f_locals.values() if caller is not None and is_called_by_triton else ()
    return TritonLaunch(tensors, variables.get("stream"), list(filter(_is_kernel, around)))


def _is_kernel(value: object) -> bool:
    return type(value).__name__ == "CompiledKernel"


def access_modes_of(values: Iterable[Any]) -> dict[int, list[str]]:
    """For the kernels among these whose IR tells. The keys are the handles of their CUDA functions."""
    texts = {each.function: each.asm.get("ttir") for each in filter(_is_kernel, values)}
    return {function: modes for function, ir in texts.items() if ir and (modes := access_modes(ir))}


def is_tuning(frame: FrameType) -> bool:
    return frame.f_code.co_qualname == "Autotuner._bench"
