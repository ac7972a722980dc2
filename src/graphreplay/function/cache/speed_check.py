"""Decides whether a graph is so much slower than the plain call that it should not be used."""

import math
import operator
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

from graphreplay.backend import Backend
from graphreplay.runtime.executable import Executable
from graphreplay.tuning import TUNING

# A graph loses if it is slower by more than both of these.
_RATIO = 1.2
# For the estimate: few plain calls issue their kernels faster.
_SECONDS_PER_LAUNCH = 3e-6
_LEAST_CALLS, _MOST_CALLS = 4, 12  # of each kind
# On a shared GPU both kinds of call mostly wait for their turn, so a loss counts only beyond this many spreads.
_SPREADS = 3


def _loses(graphed: float, plain: float) -> bool:
    return graphed > _RATIO * plain and graphed > plain + TUNING.tolerated_loss_seconds


def could_lose(executable: Executable, arrays: Sequence[Any], guard_seconds: float) -> bool:
    """A graph can lose only through its copies and its guards. Most have too little of both, and are not timed."""
    copy_seconds = executable.copy_seconds(arrays)
    kernel_seconds = executable.kernel_seconds or 0.0
    best_plain = max(kernel_seconds, _SECONDS_PER_LAUNCH * executable.nodes)
    return _loses(kernel_seconds + copy_seconds + guard_seconds, best_plain)


def times_parts(backend: Backend) -> bool:
    """Small losses add up over a function's parts, so each must be timed as a gain. Rehearsal's times say nothing."""
    return backend.name != "rehearsal" and TUNING.tolerated_loss_seconds < math.inf


class SpeedCheck:
    """Times a few of the user's own calls, replayed and plain in turns. Noise only adds, so the fastest count."""

    def __init__(self, guard_seconds: float, must_gain: bool = False) -> None:
        self._guard_seconds, self._loses = guard_seconds, operator.gt if must_gain else _loses
        self._replayed: list[float] = []
        self._plain: list[float] = []

    def time(self, replay: Callable[[], Any], plain_call: Callable[[], Any], backend: Backend) -> Any:
        call, times = (replay, self._replayed) if len(self._replayed) == len(self._plain) else (plain_call, self._plain)
        backend.synchronize()
        start = time.perf_counter()
        result = call()
        backend.synchronize()
        times.append(time.perf_counter() - start + self._guard_seconds * (call is replay))
        return result

    @property
    def is_cleared(self) -> bool:
        if len(self._plain) >= _MOST_CALLS:
            return self.verdict is None
        # The first plain call after a capture refills the allocator's cache.
        return len(self._plain) > 1 and not self._loses(min(self._replayed), min(self._plain))

    @property
    def verdict(self) -> str | None:
        if len(self._plain) < _LEAST_CALLS:
            return None
        replayed, plain = min(self._replayed), min(self._plain)
        spread = max(statistics.median(times) - min(times) for times in (self._replayed, self._plain))
        if not self._loses(replayed - _SPREADS * spread, plain):
            return None
        return f"a replay takes {replayed * 1e6:,.0f} microseconds, and a plain call {plain * 1e6:,.0f}"
