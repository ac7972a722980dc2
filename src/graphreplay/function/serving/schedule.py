"""When a padding that has passed its check is checked again."""

from collections.abc import Mapping

# A little padding can change a result by less than the tolerance, so this much more is checked again.
_MORE_PADDING = 4
_GROWTH = 4
# A function may return zeros for ever.
_MOST_BLANK_CHECKS = 32


class CheckSchedule:
    """Early values can hide a fault, so checks recur. They grow rarer, which makes their cost per call vanish."""

    def __init__(self) -> None:
        self.has_passed = False
        self.scales: dict[str, float] = {}  # the largest that each compared value has had, by its path
        self._added: dict[str, int] = {}
        self._wait = self._interval = self._blank_checks = 0

    def skips(self, added: Mapping[str, int]) -> bool:
        """Whether this call, which adds so much to each dimension, goes unchecked. It is counted if so."""
        if self._wait and all(count <= _MORE_PADDING * self._added[name] for name, count in added.items()):
            self._wait -= 1
            return True
        return False

    def note_pass(self, added: Mapping[str, int], is_blank: bool) -> None:
        """A blank check saw only zeros, which show little."""
        self.has_passed = True
        self._added = {name: max(count, self._added.get(name, 0)) for name, count in added.items()}
        if is_blank and self._blank_checks < _MOST_BLANK_CHECKS:
            self._blank_checks += 1
            self._wait = 0
        elif not self._wait:
            self._wait, self._interval = self._interval, _GROWTH * (self._interval or 1)
