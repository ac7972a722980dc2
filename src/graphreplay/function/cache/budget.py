"""Limits on warm-ups and captures, which keep a function that never settles from thrashing."""

from collections import Counter, deque
from collections.abc import Hashable
from typing import Any

from graphreplay.reasons import Reason

_REPLAYS_PER_CREDIT = 32
_FIRST_PAUSE, _LONGEST_PAUSE = 16, 16_384
# Readings show when the cause is gone, so with them a blind retry can wait this long.
_PAUSE_WITH_READINGS = 1024
STEADY_CALLS = 6
_LONGEST_CYCLE = 16  # in calls

MOST_PATHS = 16
# A call that resumes in Python costs as much as a few plain calls, so it takes several replays to pay for one.
_CREDIT, _CREDIT_AFTER_GIVING_UP, _REPLAYS_PER_MISS = 32, 6, 4
_WARM_UP_AT_MOST, _NEW_IN_A_ROW = 4, 12


class Budget:
    """Warm-ups and captures cost a credit. Replays earn it back, and so does a pause that keeps growing.

    A pause ends early once the cause of the waste is gone, which a cheap reading shows by repeating: a reading of the
    signature, or of the state that kept changing. `cycle` is how many different readings may take turns.
    """

    def __init__(self, size: int, cycle: int = 1, retry_credits: int = 3) -> None:
        self._size = self._credit = size
        self._replays_counted = 0
        self._pause = _FIRST_PAUSE
        self._resumes_at: int | None = None
        self._readings: deque[tuple[Any, int]] = deque(maxlen=cycle)  # each with the count of plain calls
        self._retry_credits = retry_credits
        self._steady_since = self._replays_at_retry = 0
        self._has_retried = False
        self.patience = STEADY_CALLS  # the calls for which readings must repeat

    @property
    def is_spent(self) -> bool:
        return self._credit == 0

    def allows(self, replays: int, plain_calls: int, reading: Any = None) -> bool:
        """Whether a slow call may be made now, given these totals so far."""
        earned = (replays - self._replays_counted) // _REPLAYS_PER_CREDIT
        if earned:
            self._replays_counted += earned * _REPLAYS_PER_CREDIT
            self._credit = min(self._credit + earned, self._size)
            if self._credit == self._size:
                self._pause = _FIRST_PAUSE
        if self._credit == 0 and not (reading is not None and self._retries(reading, replays, plain_calls)):
            pause = self._pause if reading is None else max(self._pause, _PAUSE_WITH_READINGS)
            if self._resumes_at is None:
                self._resumes_at = plain_calls + pause
            if plain_calls < self._resumes_at:
                return False
            self._credit, self._pause = 1, min(4 * pause, _LONGEST_PAUSE)
        self._resumes_at = None
        return True

    def _retries(self, reading: Any, replays: int, plain_calls: int) -> bool:
        readings = self._readings
        repeats = bool(readings) and readings[-1][0] == reading
        repeats = repeats or any(plain_calls - when <= _LONGEST_CYCLE and each == reading for each, when in readings)
        readings.append((reading, plain_calls))
        if not repeats:
            self._steady_since = plain_calls
            return False
        if replays - self._replays_at_retry >= self._retry_credits * _REPLAYS_PER_CREDIT:
            self.patience = min(self.patience, STEADY_CALLS)
        if plain_calls - self._steady_since < self.patience:
            return False
        # Until replays have paid for this retry, the next needs more evidence.
        self.patience = min(max(4 * self.patience, STEADY_CALLS), _LONGEST_PAUSE)
        self._credit, self._replays_at_retry, self._has_retried = self._retry_credits, replays, True
        return True

    def retry_promptly(self) -> None:
        """The first retry needs only one repeat."""
        if not self._has_retried:
            self.patience = 1

    def start_spent(self, patience: int) -> None:
        """Start with no credit, because a similar signature has used all of its own."""
        self._credit, self.patience, self._has_retried = 0, patience, True

    def spend(self) -> None:
        self._credit = max(self._credit - 1, 0)
        self._readings.clear()

    def refund(self, credits: int) -> None:
        self._credit += credits

    def exhaust(self) -> None:
        self._credit = 0


class PathBudget:
    """Counts the calls that leave a graph at a break for a path with no graph, to capture the path or give up."""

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
