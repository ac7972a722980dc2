"""Deciding whether a graph is so much slower than the plain call that it should not be used."""

import time
from collections.abc import Callable
from typing import Any

from graphreplay.backend import Backend, Program

# A graph loses if it is slower by more than both of these.
_RATIO, _SECONDS = 1.2, 50e-6
# No plain call issues its kernels faster.
_SECONDS_PER_LAUNCH = 2e-6
_PLAIN_CALLS = 3


def _loses(graphed: float, plain: float) -> bool:
    return graphed > _RATIO * plain and graphed > plain + _SECONDS


class Probation:
    """Times a few of the user's own calls, run plainly. Most graphs beat any possible plain call, and skip this."""

    def __init__(self, graphed_seconds: float) -> None:
        self._graphed = graphed_seconds
        self._plain: list[float] = []

    @classmethod
    def for_program(cls, program: Program, python_seconds: float) -> "Probation | None":
        seconds = program.seconds + python_seconds
        best_plain = max(program.kernel_seconds, _SECONDS_PER_LAUNCH * program.nodes)
        return cls(seconds) if program.seconds and _loses(seconds, best_plain) else None

    def time(self, plain_call: Callable[[], Any], backend: Backend) -> Any:
        backend.synchronize()
        start = time.perf_counter()
        result = plain_call()
        backend.synchronize()
        self._plain.append(time.perf_counter() - start)
        return result

    @property
    def is_cleared(self) -> bool:
        return bool(self._plain) and not _loses(self._graphed, min(self._plain))

    @property
    def verdict(self) -> str | None:
        if len(self._plain) < _PLAIN_CALLS or self.is_cleared:
            return None
        return f"a replay takes {self._graphed * 1e6:,.0f} microseconds, and a plain call {min(self._plain) * 1e6:,.0f}"
