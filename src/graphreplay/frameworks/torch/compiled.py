"""What code made by torch.compile or TorchScript depends on. The Python that it was made from no longer runs."""

import re
import sys
import traceback
from collections.abc import Callable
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


class _List(tuple[Any, ...]):
    """TorchScript gives a new list on each read. As tuples, two reads compare by their items."""

    __slots__ = ()


class _Dict(tuple[Any, ...]):
    __slots__ = ()


def _frozen(value: Any) -> Any:
    if isinstance(value, dict):
        return _Dict((key, _frozen(item)) for key, item in value.items())
    if type(value) in (list, tuple):
        return (_List if type(value) is list else tuple)(map(_frozen, value))
    return value


def _thawed(value: Any) -> Any:
    if type(value) is _Dict:
        return {key: _thawed(item) for key, item in value}
    if type(value) in (_List, tuple):
        return (list if type(value) is _List else tuple)(map(_thawed, value))
    return value


def attributes_of(value: object) -> tuple[Callable[[], dict[str, Any]], Callable[[str, Any], None]] | None:
    """For a TorchScript module, whose attributes live in C++."""
    module = private.script_module_of(value)
    if module is None:
        return None

    def read() -> dict[str, Any]:
        attributes = private.script_attributes(module)
        return {name: _frozen(each) for name, each in attributes if private.script_module_of(each) is None}

    def write(path: str, new: Any) -> None:
        *parents, name = path.split(".")
        owner = module
        for parent in parents:
            owner = owner.getattr(parent)
        owner.setattr(name, _thawed(new))

    return read, write
