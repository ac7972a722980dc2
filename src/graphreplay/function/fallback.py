"""Running the function as it is, and saying why."""

import dataclasses
import threading
import time
from typing import Any

from graphreplay.errors import InputError
from graphreplay.function import recursion
from graphreplay.function.cache.entries import CacheEntry, Function
from graphreplay.function.gate import PATIENCE_SECONDS
from graphreplay.function.skipping import Peek, Skipping
from graphreplay.reasons import Reason
from graphreplay.reporting.stats import CallStats

# The wrappers' frames are made up for once this many calls are under way, as in a recursion.
_SHALLOW = 4
_under_way: list[None] = []


class PlainCalls:
    """Reasons of the `expected` kinds go in the report with no warning."""

    def __init__(self, function: Function, stats: CallStats, expected: tuple[str, ...]) -> None:
        self._function, self._stats, self._expected = function, stats, expected
        self._threads: list[int] = []
        self.skipping = Skipping()
        self.told: Reason | None = None
        self._last_fallback: Reason | None = None

    def run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self._stats.eager_calls += 1
        thread = threading.get_ident()
        self._threads.append(thread)
        _under_way.append(None)
        try:
            if len(_under_way) > _SHALLOW:
                return recursion.call_beyond_own_frames(self._function, args, kwargs)
            return self._function(*args, **kwargs)
        except Exception:
            self._stats.raised_at = self._stats.eager_calls
            raise
        finally:
            _under_way.pop()
            self._threads.remove(thread)

    def count_as_replay(self, graph: CacheEntry) -> None:
        """The latest plain call only served to check one."""
        self._stats.eager_calls -= 1
        self._stats.replays += 1
        graph.count.replays += 1

    def tell(self, reason: Reason) -> None:
        """Under `strict` this raises, unless the reason is expected. Results that disagree are always an error."""
        self.told = reason
        if reason.kind == "mismatch":
            raise InputError(str(dataclasses.replace(reason, message=f"In {self._stats.name}(), {reason.message}")))
        if reason.kind in self._expected:
            self._stats.note(reason)
        else:
            self._stats.announce(reason)

    def fall_back(
        self,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        reason: Reason,
        values: int = 0,
        peek: Peek | None = None,
    ) -> Any:
        """`values` is how many the arguments hold."""
        skipping = self.skipping
        is_routine = skipping.is_routine
        if not is_routine or reason is not self._last_fallback or self._stats.strict:
            self.tell(reason)
        self._last_fallback = reason
        skipping.fallbacks += 1
        if not is_routine:
            return self.run(args, kwargs)
        start = time.perf_counter()
        try:
            return self.run(args, kwargs)
        finally:
            skipping.plan(reason, values, time.perf_counter() - start, peek)

    def others_finish(self) -> bool:
        """A plain call on another thread would see a capture's stand-ins, and PyTorch's captured generator."""
        me, deadline = threading.get_ident(), time.monotonic() + PATIENCE_SECONDS
        while any(thread != me for thread in self._threads.copy()):
            if time.monotonic() > deadline:
                return False
            time.sleep(0.001)
        return True
