"""Proving that an op on images gives the same bits in the channels-last layout."""

from collections.abc import Iterator

import torch

from graphreplay.frameworks.torch.fusion.trial import KINDS_OF_VALUES, fill_floats
from graphreplay.frameworks.torch.interpreter import Interpreter
from graphreplay.frameworks.torch.memory import bytes_of
from graphreplay.ir.program import Op, Program, View, leaves
from graphreplay.passes.fusion.views import channels_last

_ENOUGH_FILTERS = 64
_PIXEL = 37.3  # which fills the mantissa, and lifts rounding errors into the range of float16
_OCTAVES = 6


def keeps_bits(op: Op, device: torch.device) -> bool:
    """Its first argument is the image, and only its first result is compared."""
    generator, differences = torch.Generator(device).manual_seed(0), []
    tensors = {at: _empty(each, device) for at, each in enumerate(op.args) if isinstance(each, View)}
    moved = {at: _empty(channels_last(op.args[at]), device) for at, x in tensors.items() if _differs(x)}
    with Interpreter(Program(), {}, device).running():
        torch.set_grad_enabled(op.grad_mode)
        for _ in _filled(op, tensors, generator):
            copies = {at: each.copy_(tensors[at]) for at, each in moved.items()}
            calls = ([own.get(at, each) for at, each in enumerate(op.args)] for own in (tensors, tensors | copies))
            first, second = (next(leaves(op.target(*args, **op.kwargs))) for args in calls)
            if _differs(second):
                return False  # PyTorch has no kernel for that layout.
            differences.append((bytes_of(first) != bytes_of(second)).any())
    return not torch.stack(differences).any().cpu()


def _differs(tensor: torch.Tensor) -> bool:
    return tensor.dim() == 4 and not tensor.is_contiguous(memory_format=torch.channels_last)


def _empty(view: View, device: torch.device) -> torch.Tensor:
    return torch.empty_strided(view.shape, view.strides, dtype=view.dtype, device=device)


def _filled(op: Op, tensors: dict[int, torch.Tensor], generator: torch.Generator) -> Iterator[None]:
    """Gives them new values for each round."""
    for kind in range(KINDS_OF_VALUES):
        for at, tensor in tensors.items():
            fill_floats(tensor.view(-1), kind, generator, turn=at)
        yield
    if op.name != "convolution":
        return
    # Rounding a sum to 16 bits mostly hides its order. Where the terms cancel, only the order's errors are left.
    tensors[0].fill_(_PIXEL)
    filters = tensors[1].flatten(1)
    first, second = filters[:, : filters.shape[1] // 2], filters[:, (filters.shape[1] + 1) // 2 :]
    for turn in range(2 * -(-_ENOUGH_FILTERS // len(filters))):
        for at in tensors.keys() - {0}:
            tensors[at].zero_()
        first.normal_(generator=generator).mul_(second.uniform_(-_OCTAVES, _OCTAVES, generator=generator).exp2_())
        # Flipped, a pair is in two taps of the filter. Otherwise it is in one, and so also cancels beside padding.
        second.copy_(-first.flip(1) if turn % 2 else -first)
        yield
