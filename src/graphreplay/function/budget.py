"""The limit on slow calls, which keeps a function that never settles from thrashing."""

_REPLAYS_PER_CREDIT = 32
_FIRST_PAUSE, _LONGEST_PAUSE = 16, 16_384


class Budget:
    """Watched and capturing calls cost a credit. Replays earn it back, and so does a pause that keeps growing."""

    def __init__(self, size: int) -> None:
        self._size = self._credit = size
        self._replays_counted = 0
        self._pause = _FIRST_PAUSE
        self._resumes_at: int | None = None

    def allows(self, replays: int, plain_calls: int) -> bool:
        """Whether a slow call may be made now, given these totals so far."""
        earned = (replays - self._replays_counted) // _REPLAYS_PER_CREDIT
        if earned:
            self._replays_counted += earned * _REPLAYS_PER_CREDIT
            self._credit = min(self._credit + earned, self._size)
            if self._credit == self._size:
                self._pause = _FIRST_PAUSE
        if self._credit == 0:
            if self._resumes_at is None:
                self._resumes_at = plain_calls + self._pause
            if plain_calls < self._resumes_at:
                return False
            self._pause = min(4 * self._pause, _LONGEST_PAUSE)
        self._resumes_at = None
        return True

    def spend(self) -> None:
        self._credit = max(self._credit - 1, 0)

    def refund(self, credits: int) -> None:
        self._credit += credits

    def exhaust(self) -> None:
        self._credit = 0
