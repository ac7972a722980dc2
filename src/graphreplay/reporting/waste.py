"""Whether a function keeps capturing graphs that replay a few times, and are then left for new ones."""

from collections import deque
from typing import Protocol

from graphreplay.reasons import Reason

WASTED_RUN = 7  # graphs in a row
PAYING_REPLAYS = 64  # as many as earn back the credits for a warm-up and a capture
_PAUSE = 64  # plain calls between two captures end a run, since those have a reason of their own


class _Count(Protocol):
    replays: int
    last_used: int  # the function's count of replays at that time


class Waste:
    def __init__(self) -> None:
        self._recent: deque[tuple[_Count, int]] = deque(maxlen=WASTED_RUN)  # with the function's replays before each
        self._plain_calls = 0
        self.reason: Reason | None = None

    def add(self, count: _Count, replays: int, plain_calls: int) -> bool:
        """For a new graph. True if the run is long enough to need a reason."""
        if plain_calls - self._plain_calls > _PAUSE:
            self._recent.clear()
        self._plain_calls = plain_calls
        self._recent.append((count, replays - count.replays))
        return len(self._recent) == WASTED_RUN

    def present_reason(self, replays: int) -> Reason | None:
        """Judged for each report, since a graph may have come back into use, or the captures may have ended."""
        recent = list(self._recent)
        if len(recent) < WASTED_RUN or any(count.replays >= PAYING_REPLAYS for count, _ in recent):
            return None
        if any(count.last_used > later for (count, _), (_, later) in zip(recent, recent[2:], strict=False)):
            return None
        # The captures have ended once three more would have come at their pace.
        first, last = recent[0][1], recent[-1][1]
        return self.reason if replays - last <= (last - first) / 2 else None
