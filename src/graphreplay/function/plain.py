"""Running the function as it is, and saying why."""

import dataclasses
import threading
import time
from typing import Any

from graphreplay.errors import InputError
from graphreplay.function.budget import STEADY_CALLS
from graphreplay.function.gate import PATIENCE_SECONDS
from graphreplay.function.journal import Journal
from graphreplay.function.variants import Function, Replay
from graphreplay.reasons import Reason

# After this many fallbacks in a row, most calls run plainly without a look at their arguments. The looks are near
# enough to each other that two of them, a watched call and a capture fit in 16 calls.
_FALLBACKS_BEFORE_SKIPPING, _FEWEST_SKIPPED, _MOST_SKIPPED = 32, STEADY_CALLS - 1, 255
# They are further apart only where the arguments are so many that looks would take more than this from each call.
_SECONDS_PER_VALUE, _SECONDS_FOR_LOOKS, _SHARE_FOR_LOOKS = 0.5e-6, 5e-6, 0.02


class PlainCalls:
    """Reasons of the `expected` kinds go in the report with no warning."""

    def __init__(self, function: Function, journal: Journal, expected: tuple[str, ...]) -> None:
        self._function, self._journal, self._expected = function, journal, expected
        self._threads: list[int] = []
        self.fallbacks = self.skips = 0
        self.told: Reason | None = None

    def run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self._journal.eager_calls += 1
        thread = threading.get_ident()
        self._threads.append(thread)
        try:
            return self._function(*args, **kwargs)
        except Exception:
            self._journal.raised_at = self._journal.eager_calls
            raise
        finally:
            self._threads.remove(thread)

    def count_as_replay(self, graph: Replay) -> None:
        """The latest plain call only served to check one."""
        self._journal.eager_calls -= 1
        self._journal.replays += 1
        graph.tally.replays += 1

    def tell(self, reason: Reason) -> None:
        """Under `strict` this raises, unless the reason is expected. Results that disagree are always an error."""
        self.told = reason
        if reason.kind == "mismatch":
            raise InputError(str(dataclasses.replace(reason, message=f"In {self._journal.name}(), {reason.message}")))
        if reason.kind in self._expected:
            self._journal.note(reason)
        else:
            self._journal.announce(reason)

    def fall_back(self, args: tuple[Any, ...], kwargs: dict[str, Any], reason: Reason, values: int = 0) -> Any:
        """`values` is how many were looked at to find the reason."""
        self.tell(reason)
        self.fallbacks += 1
        if self.fallbacks <= _FALLBACKS_BEFORE_SKIPPING:
            return self.run(args, kwargs)
        start = time.perf_counter()
        try:
            return self.run(args, kwargs)
        finally:
            allowed = _SECONDS_FOR_LOOKS + _SHARE_FOR_LOOKS * (time.perf_counter() - start)
            self.skips = min(max(int(values * _SECONDS_PER_VALUE / allowed), _FEWEST_SKIPPED), _MOST_SKIPPED)

    def others_finish(self) -> bool:
        """A plain call on another thread would see a capture's stand-ins, and PyTorch's captured generator."""
        me, deadline = threading.get_ident(), time.monotonic() + PATIENCE_SECONDS
        while any(thread != me for thread in self._threads.copy()):
            if time.monotonic() > deadline:
                return False
            time.sleep(0.001)
        return True
