"""Choosing one dimension's bucket sizes from the sizes that its calls have."""

import bisect
import math
from collections import Counter
from collections.abc import Callable

# A new size costs a capture for each size of the other dimensions. So it must have been able to save this share of
# the dimension's padded work, and as much as this many whole calls.
_WORTHWHILE_SHARE, _WORTHWHILE_CALLS = 0.05, 32
_CALLS_BETWEEN_REVIEWS, _CALLS_REMEMBERED = 16, 4096
# Beyond this, padding up to a power of two could cost much time and memory.
_LARGE = 256
_MOST_PRECAPTURED = 5


def _power_of_two(size: int) -> int:
    return 1 << (size - 1).bit_length()


def _round_number(size: int) -> int:
    """There are four from one power of two to the next."""
    step = max(_power_of_two(size) // 8, 1)
    return -(-size // step) * step


def _first_bucket(size: int) -> int:
    step = _power_of_two(size) // 4
    return _power_of_two(size) if size <= _LARGE else -(-size // step) * step


class Ladder:
    """Sizes are added as calls outgrow the largest, and where much padding could be saved."""

    def __init__(self) -> None:
        self.sizes: list[int] = []
        self.largest_seen = 0
        self._ceiling = math.inf  # the function raised when it was padded to this
        self._counts: Counter[int] = Counter()
        self._until_review = _CALLS_BETWEEN_REVIEWS

    def add(self, size: int) -> None:
        self.sizes = sorted({*self.sizes, size})

    def cover(self, smallest: int, largest: int) -> None:
        """For a range that is known ahead. A size above it may not be allowed."""
        sizes = {largest, *(1 << n for n in range((smallest - 1).bit_length(), largest.bit_length()))}
        self.sizes = sorted({*self.sizes, *sorted(sizes)[-_MOST_PRECAPTURED:]})

    def bucket_for(self, size: int, may_refine: bool) -> int:
        """Counts the call."""
        self._counts[size] += 1
        self.largest_seen = max(self.largest_seen, size)
        if self.largest_seen >= self._ceiling:
            self._ceiling = math.inf
        if not self.sizes or self.largest_seen > self.sizes[-1]:
            choices = (rounded(self.largest_seen) for rounded in (_first_bucket, _round_number, int))
            self.add(next(each for each in choices if each < self._ceiling))
        self._until_review -= 1
        if not self._until_review:
            self._until_review = _CALLS_BETWEEN_REVIEWS
            if self._counts.total() > _CALLS_REMEMBERED:
                self._counts = Counter({each: count // 2 for each, count in self._counts.items() if count > 1})
            if may_refine:
                self._refine()
        return self.sizes[bisect.bisect_left(self.sizes, size)]

    def saved(self) -> Callable[[], None]:
        """Returns a function that forgets all that is learned from now on."""
        state = list(self.sizes), self.largest_seen, self._ceiling, self._counts.copy()

        def restore() -> None:
            self.sizes, self.largest_seen, self._ceiling, self._counts = state

        return restore

    def stay_below(self, size: int) -> None:
        self._ceiling, self.sizes = size, [each for each in self.sizes if each < size]

    def _refine(self) -> None:
        """Powers of two come first, so that evenly spread sizes get evenly spread buckets."""
        for rounded in (_power_of_two, _round_number, int):
            saving, size = max(self._savings({rounded(each) for each in self._counts}), default=(0, 0))
            if saving >= _WORTHWHILE_SHARE * self._counts.total():
                if saving >= _WORTHWHILE_CALLS:
                    self.add(size)
                return

    def _savings(self, candidates: set[int]) -> list[tuple[float, int]]:
        """Each with what it would have saved, in calls."""
        savings, calls, buckets = [], 0, set(self.sizes)
        for size in sorted({*candidates, *self._counts, *buckets}):
            calls = 0 if size in buckets else calls + self._counts[size]
            if size in candidates and size < self.sizes[-1]:
                savings.append((calls * (1 - size / self.sizes[bisect.bisect_left(self.sizes, size)]), size))
        return savings
