"""How scaled_dot_product_attention is called, in a form in which a capture can be compared with a plain call."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from graphreplay.frameworks.torch import private
from graphreplay.frameworks.torch.tensors import is_dense

ATTENTION: Callable[..., Any] = torch.nn.functional.scaled_dot_product_attention


class Operand(NamedTuple):
    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    requires_grad: bool


class AttentionCall(NamedTuple):
    """Its arguments, with their names and defaults."""

    query: Any
    key: Any
    value: Any
    attn_mask: Any = None
    dropout_p: Any = 0.0
    is_causal: bool = False
    scale: Any = None
    enable_gqa: bool = False

    def described(self) -> "AttentionCall":
        """All that the choice of a kernel depends on. It holds no tensor."""
        with private.unobserved():
            return AttentionCall(*map(_described, self))


def _described(value: Any) -> Any:
    if not isinstance(value, torch.Tensor):
        return value
    if not is_dense(value):
        return object()  # like no other
    return Operand(value.dtype, tuple(value.shape), value.stride(), value.requires_grad)
