"""Whether results differ from others by no more than rounding explains."""

from collections.abc import Iterable, Sequence

import torch

from graphreplay.frameworks.torch.arrays import TF32_TOLERANCE, tolerance_of
from graphreplay.frameworks.torch.private_settings import uses_tf32

# A mask's filling would otherwise set the scale.
_HUGE = 3e4
# A result that cancels, such as the gradient of a key's bias, is all error. It is measured against the others.
_LEAST_SCALE = 1 / 32
# A near tie can change an argmax or a comparison, and a value at the edge of its type can overflow.
_MOST_FLIPPED = 1 / 32


def tolerance_for(dtypes: Iterable[torch.dtype]) -> float:
    return max(tolerance_of(dtypes), TF32_TOLERANCE * uses_tf32("matmul"))


def are_close(pairs: Sequence[tuple[torch.Tensor, torch.Tensor]], tolerance: float) -> bool:
    """Each pair is a result and what it should be. The tolerance is a share of a tensor's largest value."""
    pairs = [(got, wanted) for got, wanted in pairs if wanted.numel()]
    if not pairs:
        return True
    errors, scales, flips = torch.stack([_measures(*each) for each in pairs]).cpu().T.tolist()
    # With no floats to vouch for the rest, not even one element may flip.
    least, spare = _LEAST_SCALE * max(scales), int(any(scales))
    if any(count > max(spare, _MOST_FLIPPED * x.numel()) for count, (x, _) in zip(flips, pairs, strict=True)):
        return False
    return all(error <= tolerance * max(scale, least) for error, scale in zip(errors, scales, strict=True))


def _measures(got: torch.Tensor, wanted: torch.Tensor) -> torch.Tensor:
    """The largest error, the largest value, and the count of elements that differ in kind."""
    if wanted.is_complex():
        got, wanted = torch.view_as_real(got), torch.view_as_real(wanted)
    if not wanted.is_floating_point():
        flips = (got != wanted).sum().float()
        return torch.stack([torch.zeros_like(flips), torch.zeros_like(flips), flips])
    got, wanted = got.float(), wanted.float()
    sizes = wanted.abs()
    is_usual = (sizes < _HUGE) & got.isfinite()
    is_alike = is_usual | got.isclose(wanted, _MOST_FLIPPED, equal_nan=True)
    error, scale = (each.where(is_usual, 0).max() for each in ((got - wanted).abs(), sizes))
    return torch.stack([error, scale, (~is_alike).sum().float()])
