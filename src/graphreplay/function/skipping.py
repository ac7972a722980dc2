"""During a long run of fallbacks, choosing the few calls whose signatures are still looked up."""

from collections.abc import Callable
from typing import Any

from graphreplay.function.cache.budget import STEADY_CALLS
from graphreplay.reasons import Reason

# A test, much cheaper than a lookup, of whether the cause of the fallbacks may be gone. It takes a call's arguments.
Peek = Callable[[tuple[Any, ...], dict[str, Any]], bool]

_FALLBACKS_BEFORE_SKIPPING, _LONGEST_STRIDE = 32, 256
# It takes two looks to see that these have ended.
_ENDED_BY_A_REPEAT = ("changing_state", "changing_signature", "too_many_graphs", "raises")
# What a look costs for each value among the arguments, and what looks may take from each call.
_SECONDS_PER_VALUE, _SECONDS_FOR_LOOKS, _SHARE_FOR_LOOKS = 0.5e-6, 5e-6, 0.02


class Skipping:
    """Looks or peeks come often enough that a graph replays within 16 calls once the cause is gone."""

    def __init__(self) -> None:
        self.fallbacks = self.skips = 0
        self._stride = 1
        self._peek: Peek | None = None

    @property
    def is_routine(self) -> bool:
        return self.fallbacks >= _FALLBACKS_BEFORE_SKIPPING

    def plan(self, reason: Reason, values: int, plain_seconds: float, peek: Peek | None) -> None:
        """After a routine fallback, whose arguments held this many values."""
        affordable = values * _SECONDS_PER_VALUE / (_SECONDS_FOR_LOOKS + _SHARE_FOR_LOOKS * plain_seconds)
        shortest = STEADY_CALLS if reason.kind in _ENDED_BY_A_REPEAT else 2 * STEADY_CALLS
        self._stride, self._peek = min(max(int(affordable), shortest), _LONGEST_STRIDE), peek
        strides = 1 if peek is None else min(self.fallbacks, _LONGEST_STRIDE) // self._stride
        self.skips = max(strides, 1) * self._stride - 1
        self.fallbacks += self.skips

    def skip(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        """For a call that comes while `skips` are left."""
        left, peek = self.skips, self._peek
        self.skips = left - 1
        if left % self._stride or peek is None or not peek(args, kwargs):
            return True
        # The next call is looked at too, since a signature is only known to repeat at its second look.
        self.skips, self.fallbacks = 0, _FALLBACKS_BEFORE_SKIPPING - 1
        return False
