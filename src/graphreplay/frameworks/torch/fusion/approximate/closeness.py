"""Whether results differ from others by no more than rounding explains."""

import math
from collections.abc import Iterable, Sequence

import torch

from graphreplay.frameworks.torch.arrays import TF32_TOLERANCE, tolerance_of
from graphreplay.frameworks.torch.private_settings import uses_tf32

# A mask's filling would otherwise set the scale.
_HUGE = 3e4
# A result that cancels, such as the gradient of a key's bias, is all error. So this share of all elements may be off
# by more than the tolerance, up to that share of the largest value in any result.
_MOST_OUTLIERS, _LARGEST_OUTLIER = 1 / 64, 1 / 256
# A near tie can change an argmax or a comparison.
_MOST_FLIPPED = 1 / 32


def tolerance_for(dtypes: Iterable[torch.dtype]) -> float:
    return max(tolerance_of(dtypes), TF32_TOLERANCE * uses_tf32("matmul"))


def are_close(pairs: Sequence[tuple[torch.Tensor, torch.Tensor]], tolerance: float) -> bool:
    """Each pair is a result and what it should be. The tolerance is a share of a tensor's largest value."""
    pairs = [(torch.view_as_real(x), torch.view_as_real(y)) if y.is_complex() else (x, y) for x, y in pairs]
    floats = [(got, wanted) for got, wanted in pairs if wanted.is_floating_point() and wanted.numel()]
    for got, wanted in (each for each in pairs if not each[1].is_floating_point()):
        # With no floats to vouch for the rest, not even one element may flip.
        if (got != wanted).sum().cpu() > max(bool(floats), _MOST_FLIPPED * wanted.numel()):
            return False
    if not floats:
        return True
    outliers, errors, scales = torch.stack([_measures(*each, tolerance) for each in floats]).cpu().T.tolist()
    are_few = sum(outliers) <= _MOST_OUTLIERS * sum(wanted.numel() for _, wanted in floats)
    return bool(are_few and max(errors) <= _LARGEST_OUTLIER * max(scales))


def _measures(got: torch.Tensor, wanted: torch.Tensor, tolerance: float) -> torch.Tensor:
    """The count of outliers, the largest error of one, and the largest value."""
    # A value at the edge of its type may overflow.
    limit = torch.finfo(wanted.dtype if wanted.itemsize < 4 else torch.float32).max
    got, wanted = (each.float().clamp(-limit, limit) for each in (got, wanted))
    errors = (got - wanted).abs().nan_to_num(math.inf, math.inf).masked_fill(got.isnan() & wanted.isnan(), 0)
    sizes = wanted.abs().nan_to_num(0)
    scale = sizes.where(sizes < _HUGE, 0).max()
    is_outlier = errors > tolerance * sizes.maximum(scale)
    return torch.stack([is_outlier.sum().float(), errors.where(is_outlier, 0).max(), scale])
