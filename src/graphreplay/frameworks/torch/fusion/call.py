"""An op's arguments by name, which is how rules read them."""

from collections.abc import Callable
from typing import Any

import torch

from graphreplay.ir.program import View
from graphreplay.passes.fusion.loop import Loop, Store, type_of
from graphreplay.passes.fusion.views import Position, broadcast


class Call(dict[str, Any]):
    """`target` is the op's first result, or the tensor that it writes."""

    target: View
    results: Any
    is_in_place: bool
    is_for_list: bool
    default_dtype: torch.dtype
    approximation: tuple[int, ...]

    def store(self, value: Callable[[Loop, Position], str]) -> list[Store]:
        return [Store(self.target, value)]


Stores = list[Store] | None  # None for arguments that a rule does not cover
Rule = Callable[[Call], Stores]


def math_type(dtype: torch.dtype) -> str:
    """The type that PyTorch computes in."""
    return "float32" if dtype in (torch.float16, torch.bfloat16) else type_of(dtype)


def operand(loop: Loop, value: Any, position: Position, dtype: torch.dtype) -> str:
    """A view, which is broadcast to the position, or a number, as a value of that dtype."""
    if isinstance(value, View):
        text, kind = loop.read(value, broadcast(value, position)), type_of(value.dtype)
    else:
        text, kind = number(loop, value, dtype), math_type(dtype)
    return text if kind == type_of(dtype) else loop.let(type_of(dtype), f"cast<{type_of(dtype)}>({text})")


def number(loop: Loop, value: Any, dtype: torch.dtype) -> str:
    """In the type that PyTorch computes in, so it is not rounded to 16 bits."""
    value = value.item() if isinstance(value, torch.Tensor) else value
    return loop.number(
        math_type(dtype), value if dtype.is_floating_point else bool(value) if dtype is torch.bool else int(value)
    )


def rounded(loop: Loop, target: View, text: str) -> str:
    return loop.let(type_of(target.dtype), f"cast<{type_of(target.dtype)}>({text})")
