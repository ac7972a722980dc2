"""Counting the turns that no graph of a signature was captured for, to learn the common ones or give up."""

from collections import Counter
from collections.abc import Hashable

from graphreplay.reasons import Reason

MOST_PATHS = 16
# A call that goes on plainly costs a few plain ones, so it takes several replays to pay for one.
_CREDIT, _CREDIT_AFTER_GIVING_UP, _REPLAYS_PER_MISS = 32, 6, 4
_WARM_UP_AT_MOST, _NEW_IN_A_ROW = 4, 12


class PathBudget:
    def __init__(self) -> None:
        self._counts: Counter[Hashable] = Counter()
        self._credit: float = _CREDIT
        self._new_in_a_row = 0
        self.reason: Reason | None = None  # for the latest miss
        self.refusal: Reason | None = None  # why one of the paths cannot be captured

    def hit(self) -> None:
        self._new_in_a_row = 0
        if self._credit < _CREDIT:
            self._credit += 1 / _REPLAYS_PER_MISS

    def miss(self, path: Hashable, reason: Reason) -> int:
        """How often this path has been taken."""
        if len(self._counts) > 16 * MOST_PATHS:
            self._counts.clear()
        self._counts[path] += 1
        self._credit -= 1
        self._new_in_a_row = self._new_in_a_row + 1 if self._counts[path] == 1 else 0
        self.reason = self.refusal or reason
        return self._counts[path]

    def learn(self, path: Hashable) -> None:
        """The calls that led to a graph were its warm-up, and cost no credit."""
        self._credit += min(self._counts[path], _WARM_UP_AT_MOST)

    def gives_up(self) -> bool:
        if self._credit > 0 and self._new_in_a_row < _NEW_IN_A_ROW:
            return False
        self._credit, self._new_in_a_row = _CREDIT_AFTER_GIVING_UP, 0
        return True
