"""What code made by torch.compile depends on. The Python that it was made from no longer runs."""

import re
import sys
import traceback
from types import CodeType, FrameType
from typing import Any

import torch

from graphreplay.frameworks.torch import private, triton
from graphreplay.reasons import GENERATED

_COMPILERS = ("torch._dynamo.convert_frame", "triton.compiler")
_INDUCTOR_OUTPUT = "torch._inductor.runtime.compile_tasks"


def is_compiler(code: CodeType, module: dict[str, Any]) -> bool:
    is_dynamo_guard = code.co_name == "guard" and code.co_filename == GENERATED and "G" in module
    return is_dynamo_guard or (str(module.get("__name__")).startswith(_COMPILERS) and code.co_qualname != triton.RUNNER)


def source_of(code: CodeType) -> tuple[CodeType, set[str], set[str]] | None:
    """For rewritten code: the original, and the names and the globals in the compiler's conditions on it."""
    if "torch._dynamo.utils" not in sys.modules:
        return None
    found = private.compiled_guards(code)
    if found is None:
        return None
    original, guards = found
    conditions = "\n".join(line.partition("  #")[0] for line in guards.splitlines())
    names = re.findall(r"(?:\.|\['|'|\[\")([^\W\d]\w*)", conditions)
    return original, set(names), set(re.findall(r"\bG\['(\w+)'\]", conditions))


def written_by(frame: FrameType) -> list[torch.Tensor] | None:
    if frame.f_code.co_qualname != private.INDUCTOR_ENTRY:
        return None
    return [each for each in private.inductor_writes(frame.f_locals) if isinstance(each, torch.Tensor)]


def running_code() -> object:
    """The compiled graph that this thread is in. Dropping it unloads its kernels."""
    frames = (
        frame
        for frame, _ in traceback.walk_stack(sys._getframe())
        if frame.f_code.co_qualname == private.INDUCTOR_ENTRY
    )
    return next((frame.f_locals["self"] for frame in frames), None)


def constants_of(module: dict[str, Any]) -> list[torch.Tensor]:
    if not str(module.get("__name__")).startswith(_INDUCTOR_OUTPUT):
        return []
    return [value for value in module.values() if isinstance(value, torch.Tensor)]
