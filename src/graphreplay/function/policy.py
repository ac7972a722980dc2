"""What to do with a call that no graph fits: run it plainly, with or without a reason, or study it."""

from collections.abc import Callable
from typing import Any, NamedTuple

from graphreplay.backend import Backend
from graphreplay.function.budget import Budget
from graphreplay.function.explain import Facts, Novelty, nearest_difference
from graphreplay.function.families import Changing, Families
from graphreplay.function.history import History
from graphreplay.function.journal import Journal
from graphreplay.function.newcomers import Newcomers
from graphreplay.function.options import Options
from graphreplay.function.serving.buckets import count_of
from graphreplay.function.signature import Call, Roles
from graphreplay.function.skipping import Peek
from graphreplay.function.state.observer import can_observe
from graphreplay.function.table import Table
from graphreplay.function.variants import Sighting
from graphreplay.reasons import Reason, Refusal, reason_here

_UNOBSERVABLE = "it is called at a debugger's prompt, in a trace function, or under a profiler that cannot be paused"

# A signature is rare if, since its last call, this many were refused or brought yet another signature to a crowded
# table. Its graph would gain little, so it waits for about as many calls as pay for a capture.
_REFUSED_BETWEEN_RARE_CALLS, _WARM_UP_IF_RARE = 8, 32
_FEW_REPLAYS = 2  # of each graph, with the call that captured it


class Assignment(NamedTuple):
    """A call to watch, or to capture."""

    history: History
    sighting: Sighting | None
    captures: bool


Decision = Assignment | Reason | None


class Policy:
    def __init__(self, options: Options, table: Table, journal: Journal, changing: Changing) -> None:
        self._warmup, self._table, self._journal = options.warmup, table, journal
        self._budget = Budget(2 * options.max_graphs + 16)
        self._novelty = Novelty(count_of(options.buckets) if options.buckets else 0)
        self._newcomers = Newcomers()
        self._families = Families(changing)
        # Under `strict` a reason raises, so it must be the signature's own.
        self._generalizes = not options.strict
        self._refused = 0
        self._refused_before: dict[int, int] = {}  # by the hashes of signatures that are warming up

    def decide(self, key: Any, call: Call, backend: Backend, facts: Callable[[Any], Facts], busy: bool) -> Decision:
        """`busy` says that another thread is studying a call."""
        journal, novelty = self._journal, self._novelty
        count = self._table.count_call(key, call)
        is_rare = self._refused and count < _WARM_UP_IF_RARE and self._is_rare(key, count)
        if count == 1 and self._generalizes and self._table.is_crowded() and self._captures_in_vain():
            self._refused += 1
        if count == 1 and call.states:
            self._newcomers.note(call)
        if count == 1 and novelty.note(key, journal.replays):
            reason = novelty.reason(facts)
            if novelty.is_certain:
                return reason
            journal.note(reason)
            return None
        if count > 1:
            novelty.reset()
            self._newcomers.reset()
        if count < self._warmup or busy:
            return None

        history = self._table.history(key, call.roles)
        if is_rare and history.is_untried:
            return None
        history.has_run_plainly = count > 1
        decision = self._decide_by_history(key, call, history, backend, facts)
        if isinstance(decision, Reason) and self._generalizes:
            self._refused += 1
        return decision

    def _captures_in_vain(self) -> bool:
        return self._journal.captures > 1 and self._journal.replays < _FEW_REPLAYS * self._journal.captures

    def _is_rare(self, key: Any, count: int) -> bool:
        if len(self._refused_before) > 1024:
            self._refused_before.clear()
        # The first refusals may have come after this signature's first call.
        before = self._refused_before.get(hash(key), self._refused if count == 1 else 0)
        self._refused_before[hash(key)] = self._refused
        return self._refused - before >= _REFUSED_BETWEEN_RARE_CALLS

    def _decide_by_history(
        self, key: Any, call: Call, history: History, backend: Backend, facts: Callable[[Any], Facts]
    ) -> Decision:
        journal = self._journal
        if not history.graphs and not history.sightings:
            history.obstacle = history.obstacle or backend.obstacle()
        if history.obstacle is not None:
            return history.obstacle
        if history.is_untried and (reason := self._families.objection(history, journal.eager_calls)):
            return reason
        sighting = history.matching_sighting()
        is_new_work = sighting is None or (sighting.refusal is None and history.failures > 0)
        if is_new_work and not history.allows_slow_call(call, journal.eager_calls, journal.raised_at):
            return history.trouble
        if sighting is None:
            if not self._budget.allows(journal.replays, journal.eager_calls, history.token):
                return self._novelty.crowding(self._table.is_full(), facts, key)
            if history.learn_from_miss():
                sighting = history.matching_sighting()
        return self._assign(key, history, sighting, sighting is not None or not (self._warmup or history.failures))

    def peek_for(self, key: Any, reason: Reason, roles: Roles) -> Peek | None:
        """For signatures that never repeat, and for state that a probe follows."""
        history, journal, tokens = self._table.histories.get(key), self._journal, list(key[0])
        if history is not None and (history.graphs or history.probe is None or reason.kind != "changing_state"):
            return None

        def peek(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
            nonlocal tokens
            call = Call(roles)
            try:
                call.add((*args, *kwargs.values()))
            except Refusal:
                return False
            repeats, tokens = call.tokens == tokens, call.tokens
            if history is None:
                return repeats
            return not repeats or history.allows_slow_call(call, journal.eager_calls, journal.raised_at)

        return peek

    def learn(self, history: History) -> None:
        """After a call that it assigned."""
        if self._generalizes:
            self._families.learn(history)
        if history.graphs:
            self._novelty.forget_reason()

    def obey(self, phase: str, key: Any, call: Call, backend: Backend, busy: bool) -> Decision:
        """In the phases "warmup" and "capture" the caller decides, instead of counts and budgets."""
        self._table.count_call(key, call)
        history = self._table.history(key, call.roles)
        if (obstacle := backend.obstacle()) is not None or busy:
            return obstacle
        sighting = history.matching_sighting()
        if sighting is None and history.learn_from_miss():
            sighting = history.matching_sighting()
        if phase == "warmup" and (sighting or not history.budget.allows(history.replays, self._journal.eager_calls)):
            return sighting.refusal if sighting else None
        return self._assign(key, history, sighting, captures=phase == "capture")

    def _assign(self, key: Any, history: History, sighting: Sighting | None, captures: bool) -> Decision:
        if sighting is not None and sighting.refusal is not None:
            return sighting.refusal
        if not can_observe():
            self._journal.warn(reason_here("profiler", _UNOBSERVABLE))
            return None
        self._table.drop_orphans(history)
        if sighting is not None:
            history.prepare_capture(sighting)
        self._budget.spend()
        self._novelty.studied = key
        return Assignment(history, sighting, captures)

    def why_no_graph(self, key: Any, facts: Facts) -> str:
        """The cause and the fix."""
        history = self._table.histories.get(key)
        if history is not None and history.graphs:
            cause = history.why_no_fit(history.graphs[0])
        elif history is not None and (reason := history.obstacle or history.trouble) is not None:
            return f"{reason.message}. {reason.fix}"
        elif history is not None and history.replays and self._table.is_full():
            return "its graph was dropped to make room for others. Raise max_graphs."
        else:
            cause = nearest_difference(facts, [graph.facts for _, graph in self._table.graphs()]) or "it has none"
        return f'{cause}. Make such a call under phase("warmup") and then phase("capture") first.'
