"""Spares a new signature the warm-ups that have already failed for similar ones, which are its family."""

import weakref
from typing import Any

from graphreplay.function.cache.budget import Budget
from graphreplay.function.cache.entries import WarmupRecord
from graphreplay.function.cache.probe import Probe
from graphreplay.function.cache.signature_cache import SignatureCache
from graphreplay.function.state.guards import Guards
from graphreplay.reasons import Reason

_MOST_FAMILIES = 16
# A refusal may be due to one shape or one object, so a few are tried before the others are taken to be alike.
_REFUSALS = 3

# By family: the reason, the probe and its patience. The instances of a method share this.
Changing = dict[int, tuple[Reason, Probe, int]]


class _Refusals:
    def __init__(self, reason: Reason) -> None:
        self.reason = reason
        self.budget = Budget(_REFUSALS, retry_credits=1)
        self.guards = Guards([], quick=True)
        self.refused: weakref.WeakSet[SignatureCache] = weakref.WeakSet()


class Families:
    def __init__(self, changing: Changing) -> None:
        self._changing = changing
        self._refusals: dict[int, _Refusals] = {}

    def learn(self, cache: SignatureCache) -> None:
        """From a signature's latest warm-up or capture."""
        family, latest = cache.family, cache.latest
        if cache.graphs:
            self._changing.pop(family, None)
            self._refusals.pop(family, None)
        elif cache.budget.is_spent and cache.last_reason and cache.probe and cache.probe.is_portable:
            _put(self._changing, family, (cache.last_reason, cache.probe, cache.budget.patience))
        elif isinstance(latest, WarmupRecord) and latest.refusal is not None:
            known = self._refusals.get(family)
            if known is None or known.reason != latest.refusal:
                _put(self._refusals, family, known := _Refusals(latest.refusal))
            if cache not in known.refused:
                known.refused.add(cache)
                known.budget.spend()
                known.guards = Guards(latest.shared_watches() if known.budget.is_spent else [], quick=True)

    def objection(self, cache: SignatureCache, plain_calls: int) -> Reason | None:
        """For a signature that never warmed up. State that changed for its family is probed first."""
        if not (self._changing or self._refusals):
            return None
        family = cache.family
        if family in self._changing:
            cache.inherit_probe(*self._changing[family])
        elif (known := self._refusals.get(family)) is not None:
            if not known.guards.hold():
                del self._refusals[family]
            elif not known.budget.allows(0, plain_calls, cache.token):
                return known.reason
        return None


def _put(table: dict[int, Any], family: int, value: Any) -> None:
    if family not in table and len(table) >= _MOST_FAMILIES:
        del table[next(iter(table))]
    table[family] = value
