"""The seed of memory-efficient attention's dropout, which PyTorch keeps on the device only during a capture.

Outside one, its backward pass reads the seed through a host pointer. So an eager backward pass that follows a captured
forward pass must be given a copy on the host, or the process crashes.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch

from graphreplay.frameworks.torch import private
from graphreplay.frameworks.torch.ops import op_of, tensors_in

FORWARD = ("_scaled_dot_product_efficient_attention", "_efficient_attention_forward")
_BACKWARD = ("_scaled_dot_product_efficient_attention_backward", "_efficient_attention_backward")
_RESULTS, _ARGUMENTS = slice(2, 4), ("philox_seed", "philox_offset")
FIX = "Call scaled_dot_product_attention instead, or graph the whole step with no branch on a tensor."

# As the latest eager call showed, in case a release keeps them on the device throughout.
_plainly_on_host = True


def seeds_in(results: Any) -> list[torch.Tensor]:
    return list(results[_RESULTS])


def may_be_seeds(results: Any, device_type: str) -> bool:
    """For a custom op, inside which the attention cannot be seen."""
    return any(
        each.dim() == 0 and each.dtype in (torch.int64, torch.uint64) and each.device.type == device_type
        for each in tensors_in([results])
    )


def note_plain(results: Any) -> None:
    global _plainly_on_host
    _plainly_on_host = seeds_in(results)[0].is_cpu


def as_plain(results: Any) -> Any:
    """A captured forward op's results, as an eager one would have returned them."""
    return (*results[: _RESULTS.start], *map(_placed, seeds_in(results)), *results[_RESULTS.stop :])


def _placed(seed: torch.Tensor) -> torch.Tensor:
    with private.untraced():
        return seed.cpu() if _plainly_on_host else seed


def _with_plain_seeds(overload: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if isinstance(overload, private.OpOverload) and (op := op_of(overload, "cuda")).name in _BACKWARD:
        named = zip(op.argument_names, args, strict=False)
        args = tuple(_placed(each) if name in _ARGUMENTS else each for name, each in named)
    return overload(*args, **kwargs)


@contextlib.contextmanager
def backward_pass(outer: Callable[[], contextlib.AbstractContextManager[object]]) -> Iterator[None]:
    """For a backward pass through a capture's own autograd graph, inside `outer`."""
    with outer(), contextlib.nullcontext() if private.is_capturing() else private.DispatchMode(_with_plain_seeds):
        yield
