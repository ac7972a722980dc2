"""Notices signatures that never repeat, and graphs that do not repay their capture."""

import sys
import weakref
from collections import deque
from collections.abc import Callable
from typing import Any

from graphreplay.function.cache.entries import CacheEntry
from graphreplay.function.cache.signature_cache import SignatureCache
from graphreplay.function.proposals import Proposals
from graphreplay.function.state.code import blame
from graphreplay.function.state.places import reference
from graphreplay.function.values.signature import METHOD, NUMBER, STATE, FlatArgs, nearest_difference, owner_of
from graphreplay.reasons import Reason, reason_here
from graphreplay.reporting.stats import CallStats
from graphreplay.reporting.waste import WASTED_RUN, Waste

# Objects that die between calls are surely data. Those that live on may be caches, taking turns.
_RUN_OF_DEAD, _RUN_OF_LIVING = 2, 6
# Shapes and whole numbers often come round again after a while. Floats and new objects rarely do.
_SUSPICIOUS_RUN, _CERTAIN_RUN = 8, 24


class FreshObjects:
    """Notices an argument that is a new object on each call, such as a batch, and has its class treated as data."""

    def __init__(self) -> None:
        self._earlier: deque[object] = deque(maxlen=_RUN_OF_DEAD + 1)  # held, so that their ids are not reused
        self.reset()

    def reset(self) -> None:
        self._previous: list[tuple[type, Callable[[], Any]]] = []
        self._earlier.clear()
        self._run = self._run_of_dead = 0

    def note(self, flat: FlatArgs) -> None:
        pairs = zip(flat.states, self._previous, strict=False)
        new = [(cls, old) for state, (cls, old) in pairs if type(state) is cls and old() is not owner_of(state)]
        self._run = self._run + 1 if new else 0
        self._run_of_dead = self._run_of_dead + 1 if any(_is_dead(old) for _, old in new) else 0
        if self._run_of_dead >= _RUN_OF_DEAD or self._run >= _RUN_OF_LIVING:
            for cls, _ in new:
                flat.roles.treat_as_data(cls)
        self._earlier.append(self._previous)
        self._previous = [(type(state), reference(owner_of(state))) for state in flat.states]


def _is_dead(held: Callable[[], Any]) -> bool:
    if type(held) is weakref.ref:
        return held() is None
    # How many references the counting itself makes differs between versions of Python.
    return _count_references(held) <= _count_references(reference(object()))


def _count_references(held: Callable[[], Any]) -> int:
    return sys.getrefcount(held())


class NewSignatures:
    """Follows a run of calls that each bring a signature never seen before. The first `expected` do not count."""

    def __init__(self, expected: int, proposals: Proposals) -> None:
        self._proposals, self._facts = proposals, proposals.facts
        self.last_observed: Any = None
        self._first = self._run = -expected
        self._replays = 0
        self._recent: deque[Any] = deque(maxlen=_CERTAIN_RUN)
        self._reason: Reason | None = None
        self.is_certain = False

    def reset(self) -> None:
        self._run, self.is_certain = self._first, False

    def forget_reason(self) -> None:
        self._reason = None

    def note(self, key: Any, replays: int) -> bool:
        """Count a new signature. True once the run is long enough to report."""
        if replays != self._replays:
            self._replays = replays
            self.reset()
        self._run += 1
        self._recent.append(key)
        if self._run < _SUSPICIOUS_RUN:
            return False
        if not self.is_certain:
            changed = [new for old, new in zip(self._recent[-2][0], key[0], strict=False) if old != new]
            one_off = any(token[0] is NUMBER or token[0] is STATE or token[0] is METHOD for token in changed)
            self.is_certain = one_off or self._run >= _CERTAIN_RUN
        return True

    def reason(self) -> Reason:
        return self._reason or self._explain(self._change(self._recent[-2], self._recent[-1]), is_full=False)

    def crowding(self, is_full: bool, key: Any) -> Reason:
        """The reason for when signatures do repeat, but too briefly to pay for their captures."""
        old = self.last_observed
        return self._reason or self._explain(self._change(old, key) if key != old else "so does its state", is_full)

    def _change(self, old: Any, new: Any) -> str:
        return nearest_difference(self._facts(new), [self._facts(old)])

    def _explain(self, change: str, is_full: bool) -> Reason:
        kind, message = "changing_signature", f"its signature keeps changing: {change}"
        if is_full:
            kind, message = "too_many_graphs", f"it needs more graphs than max_graphs allows, as {message}"
        self._reason = self._proposals.reason(kind, message, self._recent)
        return self._reason


class Recaptures:
    """Explains a run of captures, for the report to show if their graphs turn out to be wasted."""

    def __init__(self, proposals: Proposals) -> None:
        self._proposals, self.waste = proposals, Waste()
        self._keys: deque[Any] = deque(maxlen=WASTED_RUN)

    def note(self, key: Any, cache: SignatureCache, graph: CacheEntry, stats: CallStats, is_full: bool) -> None:
        self._keys.append(key)
        if not self.waste.add(graph.count, stats.replays, stats.eager_calls):
            return
        message = f"keeps capturing graphs that replay only a few times, because {graph.cause}"
        keys = list(self._keys)
        if cache.replays == graph.count.replays:
            self.waste.reason = self._proposals.reason("changing_signature", message, keys)
        elif is_full and key not in keys[-3:-1]:
            self.waste.reason = reason_here("too_many_graphs", message)
        else:
            self.waste.reason = blame("changing_state", message, cache.culprit, graph.codes)
