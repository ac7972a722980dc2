"""Counting the turns that no graph of a signature was captured for, to learn the common ones or give up."""

from collections import Counter
from collections.abc import Hashable

from graphreplay.reasons import Reason

MOST_PATHS = 16
# A call that goes on plainly costs a few plain ones, so it takes several replays to pay for one.
_CREDIT, _CREDIT_AFTER_GIVING_UP, _REPLAYS_PER_MISS = 32, 6, 4
# How many new outcomes in a row make it into the report, and how many end the attempt.
_NEW_NUMBERS, _NEW_TRUTHS, _NEW_AT_MOST = 4, 6, 12


class Forks:
    def __init__(self) -> None:
        self._counts: Counter[Hashable] = Counter()
        self._credit: float = _CREDIT
        self._new_in_a_row = 0
        self.refusal: Reason | None = None  # why one of the paths cannot be captured

    def hit(self) -> None:
        self._new_in_a_row = 0
        if self._credit < _CREDIT:
            self._credit += 1 / _REPLAYS_PER_MISS

    def miss(self, path: Hashable) -> int:
        """How often this path has been taken."""
        if len(self._counts) > 16 * MOST_PATHS:
            self._counts.clear()
        self._counts[path] += 1
        self._credit -= 1
        self._new_in_a_row = self._new_in_a_row + 1 if self._counts[path] == 1 else 0
        return self._counts[path]

    def looks_endless(self, outcome: Hashable) -> bool:
        return self._new_in_a_row >= (_NEW_TRUTHS if type(outcome) is bool else _NEW_NUMBERS)

    def gives_up(self) -> bool:
        if self._credit > 0 and self._new_in_a_row < _NEW_AT_MOST:
            return False
        self._credit, self._new_in_a_row = _CREDIT_AFTER_GIVING_UP, 0
        return True
