"""The limit on slow calls, which keeps a function that never settles from thrashing."""

_REPLAYS_PER_CREDIT = 32
_FIRST_PAUSE, _LONGEST_PAUSE = 16, 16_384


class Budget:
    """Watched and capturing calls cost a credit. Replays earn it back, and so does a pause that keeps growing."""

    def __init__(self, size: int) -> None:
        self._size = self._credit = size
        self._replays_counted = 0
        self._pause = self._calls_left = _FIRST_PAUSE

    def allows(self, replays: int) -> bool:
        """Ask once for each call that would be slow. `replays` is the total so far."""
        earned = (replays - self._replays_counted) // _REPLAYS_PER_CREDIT
        if earned:
            self._replays_counted += earned * _REPLAYS_PER_CREDIT
            self._credit = min(self._credit + earned, self._size)
            if self._credit == self._size:
                self._pause = self._calls_left = _FIRST_PAUSE
        if self._credit > 0:
            return True
        self._calls_left -= 1
        if self._calls_left > 0:
            return False
        self._pause = self._calls_left = min(4 * self._pause, _LONGEST_PAUSE)
        return True

    def spend(self) -> None:
        self._credit = max(self._credit - 1, 0)

    def exhaust(self) -> None:
        self._credit = 0
