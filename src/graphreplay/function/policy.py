"""Decides what a call does when no graph fits it: run plainly, with or without a reason, warm up, or be captured."""

import functools
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

from graphreplay import frameworks
from graphreplay.backend import Backend
from graphreplay.errors import CaptureError
from graphreplay.function.cache.budget import Budget
from graphreplay.function.cache.entries import WarmupRecord
from graphreplay.function.cache.probe import Probe
from graphreplay.function.cache.signature_cache import SignatureCache
from graphreplay.function.cache.table import SignatureTable, put_within
from graphreplay.function.churn import FreshObjects, NewSignatures, Recaptures
from graphreplay.function.fallback import QuickTest
from graphreplay.function.options import Options
from graphreplay.function.proposals import Proposals
from graphreplay.function.state.guards import Guards
from graphreplay.function.state.observer import can_observe
from graphreplay.function.values.signature import (
    VARIABLE,
    FlatArgs,
    Function,
    Roles,
    facts_of_call,
    nearest_difference,
    try_flatten,
)
from graphreplay.reasons import Reason, reason_here
from graphreplay.reporting.stats import CallStats

_MOST_FAMILIES = 16
# A refusal may be due to one shape or one object, so a few are tried before the others are taken to be alike.
_REFUSALS = 3

# By family: the reason, the probe and its patience. The instances of a method share this.
Changing = dict[int, tuple[Reason, Probe, int]]

_UNOBSERVABLE = "it is called at a debugger's prompt, in a trace function, or under a profiler that cannot be paused"

# A signature is rare if, since its last call, this many were refused or brought yet another signature to a crowded
# table. Its graph would gain little, so it waits for about as many calls as pay for a capture.
_REFUSED_BETWEEN_RARE_CALLS, _WARM_UP_IF_RARE = 8, 32
_FEW_REPLAYS = 2  # of each graph, with the call that captured it


class _RefusedSignatures:
    def __init__(self, reason: Reason) -> None:
        self.reason = reason
        self.budget = Budget(_REFUSALS, retry_credits=1)
        self.guards = Guards([], quick=True)
        self.refused: weakref.WeakSet[SignatureCache] = weakref.WeakSet()


class Families:
    """Spares a new signature the warm-ups that have already failed for similar ones, which are its family."""

    def __init__(self, changing: Changing) -> None:
        self._changing = changing
        self._refusals: dict[int, _RefusedSignatures] = {}

    def learn(self, cache: SignatureCache) -> None:
        """From a signature's latest warm-up or capture."""
        family, latest = cache.family, cache.latest
        if cache.graphs:
            self._changing.pop(family, None)
            self._refusals.pop(family, None)
        elif cache.budget.is_spent and cache.last_reason and cache.probe and cache.probe.is_portable:
            put_within(_MOST_FAMILIES, self._changing, family, (cache.last_reason, cache.probe, cache.budget.patience))
        elif isinstance(latest, WarmupRecord) and latest.refusal is not None:
            known = self._refusals.get(family)
            if known is None or known.reason != latest.refusal:
                put_within(_MOST_FAMILIES, self._refusals, family, known := _RefusedSignatures(latest.refusal))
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


class Observation(NamedTuple):
    """The call is to run under the observer: to be captured, or else to warm up."""

    cache: SignatureCache
    record: WarmupRecord | None
    captures: bool


Decision = Observation | Reason | None  # With a reason or with None, the call runs plainly.


class Policy:
    def __init__(
        self,
        function: Function,
        options: Options,
        backend: Backend,
        table: SignatureTable,
        stats: CallStats,
        changing: Changing,
    ) -> None:
        self._warmup, self._backend, self._table, self._stats = options.warmup, backend, table, stats
        self.facts = functools.partial(facts_of_call, function, backend)
        self._budget = Budget(2 * options.max_graphs + 16)
        proposals = Proposals(self.facts, table.arguments.fixed, options.buckets is not None)
        self._new_signatures = NewSignatures(options.expected_graphs(), proposals)
        self._recaptures = Recaptures(proposals)
        stats.waste = self._recaptures.waste
        self._unasked_capture: int | None = None  # the number that its graph would have
        self._fresh_objects = FreshObjects()
        self._families = Families(changing)
        # Under `strict` a reason raises, so it must be the signature's own.
        self._generalizes = not options.strict
        self._refused = 0
        self._last_routine: int | None = None  # the hash of the signature that a quick test was last asked for
        self._refused_before: dict[int, int] = {}  # by the hashes of signatures that are warming up

    def decide(self, key: Any, flat: FlatArgs, phase: str | None, is_real: bool, busy: bool) -> Decision:
        """A call that is not real warms up in a dry run. `busy` says that another thread's call is being observed."""
        if flat.states and frameworks.is_symbolic(flat.states):
            return None
        cache = self._table.caches.get(key)
        if is_real and cache is not None:
            cache.forget_dry_refusals()
        if phase == "replay":
            raise self._no_graph_error(self._why_no_graph(key))
        decision = self._decide_by_counts(key, flat, busy) if phase is None else self._obey(phase, key, flat, busy)
        cache = cache or self._table.caches.get(key)
        self._stats.subject = cache and cache.family
        if type(decision) is Observation:
            self._unasked_capture = self._stats.captures + 1 if is_real and phase is None else None
        return decision

    def without_signature(self, reason: Reason, phase: str | None) -> Reason:
        """For a call that no graph can ever fit."""
        self._stats.subject = None
        if phase == "replay":
            raise self._no_graph_error(f"{reason.message}. {reason.fix}") from None
        return reason

    def _decide_by_counts(self, key: Any, flat: FlatArgs, busy: bool) -> Decision:
        stats, new_signatures = self._stats, self._new_signatures
        count = self._table.count_call(key, flat)
        is_rare = self._refused and count < _WARM_UP_IF_RARE and self._is_rare(key, count)
        if count == 1 and self._generalizes and self._table.is_crowded() and self._captures_in_vain():
            self._refused += 1
        if count == 1:
            self._table.arguments.note(key, flat)
        if count == 1 and flat.states:
            self._fresh_objects.note(flat)
        if count == 1 and new_signatures.note(key, stats.replays):
            reason = new_signatures.reason()
            if new_signatures.is_certain:
                return reason
            stats.note(reason)
            return None
        if count > 1:
            new_signatures.reset()
            self._fresh_objects.reset()
        if count < self._warmup or busy:
            return None

        cache = self._table.cache(key, flat.roles)
        if is_rare and cache.is_untried:
            return None
        cache.has_run_plainly = count > 1
        decision = self._decide_by_cache(key, flat, cache)
        if isinstance(decision, Reason) and self._generalizes:
            self._refused += 1
        return decision

    def _captures_in_vain(self) -> bool:
        return self._stats.captures > 1 and self._stats.replays < _FEW_REPLAYS * self._stats.captures

    def _is_rare(self, key: Any, count: int) -> bool:
        if len(self._refused_before) > 1024:
            self._refused_before.clear()
        # The first refusals may have come after this signature's first call.
        before = self._refused_before.get(hash(key), self._refused if count == 1 else 0)
        self._refused_before[hash(key)] = self._refused
        return self._refused - before >= _REFUSED_BETWEEN_RARE_CALLS

    def _decide_by_cache(self, key: Any, flat: FlatArgs, cache: SignatureCache) -> Decision:
        stats = self._stats
        if not cache.graphs and not cache.warmups:
            cache.obstacle = cache.obstacle or self._backend.obstacle()
        if cache.obstacle is not None:
            return cache.obstacle
        if cache.is_untried and (reason := self._families.objection(cache, stats.eager_calls)):
            return reason
        record = cache.matching_warmup(flat)
        is_new_work = record is None or (record.refusal is None and cache.failures > 0)
        if is_new_work and not cache.allows_slow_call(flat, stats.eager_calls, stats.raised_at):
            return cache.last_reason
        if record is None:
            if not self._budget.allows(stats.replays, stats.eager_calls, cache.token):
                return self._new_signatures.crowding(self._table.is_full(), key)
            if cache.learn_from_miss():
                if any(graph.guards.hold() for graph in cache.graphs):
                    return None  # That graph serves the next call.
                record = cache.matching_warmup(flat)
        return self._observe(key, flat, cache, record, record is not None or not (self._warmup or cache.failures))

    def quick_test_for(self, key: Any, reason: Reason, roles: Roles) -> QuickTest | None:
        """For signatures that never repeat, for state that a probe follows, and for a refused call that repeats."""
        cache, stats, tokens = self._table.caches.get(key), self._stats, list(key[0])
        latest, is_repeated, self._last_routine = cache and cache.latest, self._last_routine == hash(key), hash(key)
        if cache is not None and cache.graphs:
            return None
        if isinstance(latest, WarmupRecord) and latest.refusal is reason and is_repeated:
            if any(token[0] is VARIABLE for token in tokens):
                return None  # Only a lookup gives the arguments such tokens.
            ambient_matches = self._backend.ambient_matcher(frozenset())
            # The test outlives the run of fallbacks, and the record's guards hold the user's objects.
            return functools.partial(_is_another_call, key, roles, ambient_matches, weakref.ref(latest))
        if cache is not None and (cache.probe is None or reason.kind != "changing_state"):
            return None

        def quick_test(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
            nonlocal tokens
            if (flat := try_flatten((*args, *kwargs.values()), roles)) is None:
                return False
            repeats, tokens = flat.tokens == tokens, flat.tokens
            if cache is None:
                return repeats
            return not repeats or cache.allows_slow_call(flat, stats.eager_calls, stats.raised_at)

        return quick_test

    def learn(self, cache: SignatureCache) -> None:
        """After a warm-up or a capture."""
        if self._generalizes:
            self._families.learn(cache)
        if cache.graphs:
            self._new_signatures.forget_reason()
        for graph in (each for each in cache.graphs if each.number == self._unasked_capture):
            key, self._unasked_capture = self._new_signatures.last_observed, None
            self._recaptures.note(key, cache, graph, self._stats, self._table.is_full())

    def _obey(self, phase: str, key: Any, flat: FlatArgs, busy: bool) -> Decision:
        """In the phases "warmup" and "capture" the caller decides, instead of counts and budgets."""
        self._table.count_call(key, flat)
        cache = self._table.cache(key, flat.roles)
        if (obstacle := self._backend.obstacle()) is not None or busy:
            return obstacle
        record = cache.matching_warmup(flat)
        if record is None and cache.learn_from_miss():
            record = cache.matching_warmup(flat)
        if phase == "warmup" and (record or not cache.budget.allows(cache.replays, self._stats.eager_calls)):
            return record.refusal if record else None
        return self._observe(key, flat, cache, record, captures=phase == "capture")

    def _observe(
        self, key: Any, flat: FlatArgs, cache: SignatureCache, record: WarmupRecord | None, captures: bool
    ) -> Decision:
        # Only a capture shows which values of the variables lead to a refusal.
        has_variables = flat.variables or cache.variables.slots
        if record is not None and record.refusal is not None and (record.conditions is not None or not has_variables):
            return record.refusal
        if not can_observe():
            self._stats.warn(reason_here("profiler", _UNOBSERVABLE))
            return None
        self._table.drop_unreachable(cache)
        if record is not None:
            cache.prepare_capture(record)
        self._budget.spend()
        self._new_signatures.last_observed = key
        return Observation(cache, record, captures)

    def _why_no_graph(self, key: Any) -> str:
        """The cause and the fix."""
        cache = self._table.caches.get(key)
        if cache is not None and cache.graphs:
            cause = cache.why_no_fit(cache.graphs[0], cache.graphs[0].guards.changes())
        elif cache is not None and (reason := cache.obstacle or cache.last_reason) is not None:
            return f"{reason.message}. {reason.fix}"
        elif cache is not None and cache.replays and self._table.is_full():
            return "its graph was dropped to make room for others. Raise max_graphs."
        else:
            others = [graph.facts for _, graph in self._table.graphs()]
            cause = nearest_difference(self.facts(key), others) or "it has none"
        return f'{cause}. Make such a call under phase("warmup") and then phase("capture") first.'

    def _no_graph_error(self, cause: str) -> CaptureError:
        return CaptureError(f"No graph of {self._stats.name}() fits this call: {cause}")


def _is_another_call(
    key: Any,
    roles: Roles,
    ambient_matches: Callable[[], bool],
    refused: weakref.ref[WarmupRecord],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
) -> bool:
    record, flat = refused(), try_flatten((*args, *kwargs.values()), roles)
    if record is None or flat is None or (tuple(flat.tokens), tuple(kwargs)) != key[:2]:
        return True
    return not (ambient_matches() and record.matches(flat))
