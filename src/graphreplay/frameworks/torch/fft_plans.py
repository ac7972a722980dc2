"""Telling whether PyTorch may have freed a cuFFT plan. A graph launches a plan's kernels, but does not keep it alive.

PyTorch frees plans when its cache is cleared, shrunk or full, and gives no sign of the first two. So the two functions
behind `torch.backends.cuda.cufft_plan_cache` are wrapped, once a graph has used a plan.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator

from graphreplay.frameworks.torch import private
from graphreplay.reasons import refuse
from graphreplay.runtime.hints import CaptureHints, NeedsWarmup

FIX = "Raise torch.backends.cuda.cufft_plan_cache.max_size, or clear that cache."

_losses = 0


def is_full(device: int) -> bool:
    return private.fft_plan_count(device) >= private.fft_plan_limit(device)


@contextlib.contextmanager
def _counting_losses(device: int) -> Iterator[None]:
    global _losses
    count, was_full = private.fft_plan_count(device), is_full(device)
    yield
    _losses += was_full or private.fft_plan_count(device) < count


@functools.cache
def _watch_the_cache() -> None:
    private.around_freeing_fft_plans(_counting_losses)


def are_kept(device: int) -> Callable[[], bool]:
    """A test that the cache still has all the plans that it has now."""
    _watch_the_cache()
    losses = _losses
    return lambda: _losses == losses and not is_full(device)


def note_unseen(found: CaptureHints) -> None:
    """After a call. A custom op or an extension may run a transform that no op shows."""
    device = found.device
    is_on_gpu = device is not None and device.type == "cuda"
    if found.uses_foreign_code and is_on_gpu and private.fft_plan_count(device.index):
        found.fft_plans_are_kept = found.fft_plans_are_kept or are_kept(device.index)


def require_kept(found: CaptureHints, device: int) -> None:
    """Raises unless the plans that this call used are all still there."""
    if found.fft_plans_are_kept is None or found.fft_plans_are_kept():
        return
    if is_full(device):
        raise refuse("ambient", "the cache of cuFFT plans is full, and may free one under a graph", FIX)
    raise NeedsWarmup
