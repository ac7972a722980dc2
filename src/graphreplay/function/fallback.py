"""Runs the function plainly: counting the call, giving the reason, and keeping a long run of fallbacks cheap."""

import dataclasses
import threading
import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from graphreplay.errors import InputError
from graphreplay.frameworks import routing
from graphreplay.function import recursion
from graphreplay.function.cache.budget import STEADY_CALLS
from graphreplay.function.cache.entries import CacheEntry
from graphreplay.function.values.signature import Arguments, Function
from graphreplay.reasons import Reason
from graphreplay.reporting.stats import CallStats

# The wrappers' frames are made up for once this many calls are under way, as in a recursion.
_SHALLOW = 4
_under_way: list[None] = []
# Threads wait for each other only this long, because the body itself may be waiting for them.
PATIENCE_SECONDS = 5.0

_FALLBACKS_BEFORE_SKIPPING, _LONGEST_STRIDE = 32, 256
# For these kinds, only a second lookup that finds the same shows that the cause is gone.
_ENDED_BY_A_REPEAT = ("changing_state", "changing_signature", "too_many_graphs", "raises")
# With these, graphs of the modules inside the function would fare no better.
_WITHOUT_PARTS = (
    *("off", "unsupported", "version", "no_gpu_work", "ambient", "profiler"),
    *("raises", "slower", "out_of_memory", "too_many_graphs"),
)
# What a lookup costs for each value among the arguments, and what lookups may take from each call.
_SECONDS_PER_VALUE, _SECONDS_FOR_LOOKUPS, _SHARE_FOR_LOOKUPS = 0.5e-6, 5e-6, 0.02

# A test, much cheaper than a lookup, of whether the cause of the fallbacks may be gone. It takes a call's arguments.
QuickTest = Callable[[tuple[Any, ...], dict[str, Any]], bool]


class Skipping:
    """During a long run of fallbacks, most calls skip the lookup of their signature.

    Lookups or quick tests come often enough that a graph replays within 16 calls once the cause is gone.
    """

    def __init__(self, mutex: AbstractContextManager[object]) -> None:
        self._mutex = mutex  # of the lookups, whose records a quick test uses
        self.fallbacks = self.skips = 0
        self._stride = 1
        self._quick_test: QuickTest | None = None

    @property
    def is_routine(self) -> bool:
        return self.fallbacks >= _FALLBACKS_BEFORE_SKIPPING

    def plan(self, reason: Reason, values: int, plain_seconds: float, quick_test: QuickTest | None) -> None:
        """After a routine fallback, whose arguments held this many values."""
        affordable = values * _SECONDS_PER_VALUE / (_SECONDS_FOR_LOOKUPS + _SHARE_FOR_LOOKUPS * plain_seconds)
        shortest = STEADY_CALLS if reason.kind in _ENDED_BY_A_REPEAT else 2 * STEADY_CALLS
        self._stride, self._quick_test = min(max(int(affordable), shortest), _LONGEST_STRIDE), quick_test
        strides = 1 if quick_test is None else min(self.fallbacks, _LONGEST_STRIDE) // self._stride
        self.skips = max(strides, 1) * self._stride - 1
        self.fallbacks += self.skips

    def skip(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        """For a call that comes while `skips` are left."""
        left, quick_test = self.skips, self._quick_test
        self.skips = left - 1
        if left % self._stride or quick_test is None:
            return True
        with self._mutex:
            if not quick_test(args, kwargs):
                return True
        # The next call is looked up too, since a signature is only known to repeat at its second lookup.
        self.skips, self.fallbacks = 0, _FALLBACKS_BEFORE_SKIPPING - 1
        return False


class PlainRunner:
    """Reasons of the `expected` kinds go in the report with no warning."""

    def __init__(self, function: Function, stats: CallStats, expected: tuple[str, ...]) -> None:
        self._function, self._stats, self._expected = function, stats, expected
        self._threads: list[int] = []
        self.skipping: Skipping  # The engine sets it.
        self.last_reported: Reason | None = None
        self._last_fallback: Reason | None = None
        # From a fallback until the next replay, this gives each run its router. It takes the thread's present one.
        self.open_router: Callable[[routing.Router | None], routing.Router | None] | None = None
        self._replays_at_fallback: int | None = None

    def run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self._stats.eager_calls += 1
        thread, outer, router = threading.get_ident(), routing.current.router, None
        if self._replays_at_fallback == self._stats.replays and self.open_router is not None:
            router = self.open_router(outer)
        self._threads.append(thread)
        _under_way.append(None)
        try:
            if router is not outer:
                routing.current.router = router
            if len(_under_way) > _SHALLOW:
                return recursion.call_beyond_own_frames(self._function, args, kwargs)
            return self._function(*args, **kwargs)
        except Exception:
            self._stats.raised_at = self._stats.eager_calls
            raise
        finally:
            _under_way.pop()
            self._threads.remove(thread)
            if router is not outer:
                routing.current.router = outer
                if router is not None:
                    router.close()

    def count_as_replay(self, graph: CacheEntry) -> None:
        """The latest plain call only served to check one."""
        self._stats.eager_calls -= 1
        graph.count.add(self._stats)

    def report(self, reason: Reason) -> None:
        """Under `strict` this raises, unless the reason is expected. Results that disagree are always an error."""
        self.last_reported = reason
        if reason.kind == "mismatch" and not self._stats.is_part:
            raise InputError(str(dataclasses.replace(reason, message=f"In {self._stats.name}(), {reason.message}")))
        if reason.kind in self._expected:
            self._stats.note(reason)
        else:
            self._stats.announce(reason)

    def fall_back(self, given: Arguments, reason: Reason, values: int = 0, quick_test: QuickTest | None = None) -> Any:
        """`values` is how many the arguments hold."""
        # `run(*given)` would be a call through C, of which Python 3.12 allows a recursion only so many.
        (args, kwargs), skipping = given, self.skipping
        is_routine = skipping.is_routine
        if not is_routine or reason is not self._last_fallback or self._stats.strict:
            self.report(reason)
        self._last_fallback = reason
        self._replays_at_fallback = None if reason.kind in _WITHOUT_PARTS else self._stats.replays
        skipping.fallbacks += 1
        if not is_routine:
            return self.run(args, kwargs)
        start = time.perf_counter()
        try:
            return self.run(args, kwargs)
        finally:
            skipping.plan(reason, values, time.perf_counter() - start, quick_test)

    def others_finish(self) -> bool:
        """A plain call on another thread would see a capture's static inputs, and PyTorch's captured generator."""
        me, deadline = threading.get_ident(), time.monotonic() + PATIENCE_SECONDS
        while any(thread != me for thread in self._threads.copy()):
            if time.monotonic() > deadline:
                return False
            time.sleep(0.001)
        return True
