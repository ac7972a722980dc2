"""Seeing a call through a graph that is cut: to its end, into another path's graph, or into plain Python."""

import dataclasses
import weakref
from collections.abc import Sequence
from typing import Any

from graphreplay.backend import Backend, Diverged, Resumption
from graphreplay.function.flow.forks import MOST_PATHS
from graphreplay.function.flow.guides import unguided
from graphreplay.function.flow.trip import ResumingGuide, Surprise, Trip
from graphreplay.function.history import History
from graphreplay.function.journal import Journal
from graphreplay.function.options import Options
from graphreplay.function.shortcut import MISS
from graphreplay.function.signature import Arguments, Call, Roles
from graphreplay.function.stack import Headroom
from graphreplay.function.state.hooks import can_observe
from graphreplay.function.study import Study
from graphreplay.function.variants import Function, Replay, Sighting
from graphreplay.reasons import FIXES

_STRAYED = "its ops before a branch changed with state that no guard sees"


class Router:
    """Its caller holds the function's lock."""

    def __init__(self, function: Function, options: Options, journal: Journal, backend: Backend, roles: Roles) -> None:
        self._function, self._options, self._journal = function, options, journal
        self._backend, self._roles = backend, roles

    def from_shortcut(
        self, history: weakref.ref[History], graph: weakref.ref[Replay], given: Arguments, arrays: Sequence[Any]
    ) -> Any:
        """The references are weak because the graph holds its shortcut."""
        owner, likeliest = history(), graph()
        if owner is None or likeliest is None or not likeliest.is_likeliest:
            return MISS
        return self.travel(owner, likeliest, given, arrays, arrays)

    def travel(
        self, history: History, graph: Replay, given: Arguments, arguments: Sequence[Any], arrays: Sequence[Any]
    ) -> Any:
        first, start, journal = graph, None, self._journal
        while True:
            breaks, trip = graph.executable.breaks, Trip(graph, arguments, self._roles)
            assert breaks is not None
            breaks.on_eager_call, breaks.start = trip.visit, start
            try:
                outputs = graph.executable.run(arrays)
                break
            except Diverged as diverged:
                stop = diverged.with_traceback(None)
            first.is_likeliest = False
            surprise = trip.surprise() if stop.index in graph.stops else None
            returned = surprise and surprise.returned
            if surprise is not None:
                outcome = returned and returned.outcome(self._roles.arrays)
                # If the program refused arrays that are as expected, so would any other.
                stop.outcome = None if outcome == graph.path[stop.index] else outcome
            path, call = (*graph.path[: stop.index], stop.outcome), Call(self._roles)
            start = stop, returned.arrays if returned else None
            if stop.outcome is not None:
                call.add((*given[0], *given[1].values()))
                if found := self._graph_for(path, history, call, *start):
                    graph, arguments, arrays = found[0], found[1].arguments(), found[1].arrays
                    continue
            with Headroom():
                return self._go_on_plainly(history, first, graph, given, call, path, stop, surprise)

        graph.tally.last_used = journal.replays = journal.replays + 1
        graph.tally.replays += 1
        history.forks.hit()
        history.latest = graph
        if graph is not first:
            history.graphs = [graph, *(other for other in history.graphs if other is not graph)]
        return graph.finish(arguments, outputs)

    def _graph_for(
        self, path: tuple[Any, ...], history: History, call: Call, stop: Diverged, results: list[Any] | None
    ) -> tuple[Replay, Call] | None:
        for other in history.graphs:
            if other.path[: len(path)] == path and (bound := other.bind(call)) is not None:
                assert other.executable.breaks is not None
                if other.executable.breaks.can_continue(stop, results, bound.arrays):
                    return other, bound
        return None

    def _go_on_plainly(
        self,
        history: History,
        first: Replay,
        graph: Replay,
        given: Arguments,
        call: Call,
        path: tuple[Any, ...],
        stop: Diverged,
        surprise: Surprise | None,
    ) -> Any:
        assert graph.executable.breaks is not None
        forks, reason, journal = history.forks, graph.executable.breaks.reasons[stop.index], self._journal
        journal.eager_calls += 1
        count = forks.miss(path, reason)
        gave_up = forks.gives_up()
        if gave_up:
            history.give_up(forks.reason or reason, journal.eager_calls)
        for undo in reversed(surprise.undo if surprise else ()):
            undo()
        resumption = self._backend.resumption(stop.progress)
        guide = ResumingGuide(resumption, self._roles, graph.stops, surprise)
        try:
            if gave_up or stop.outcome is None or not self._is_worth_watching(count, history):
                with unguided(), guide, resumption:
                    return self._function(*given[0], **given[1])
            result, sighting = self._watch(history, given, call, resumption, guide)
        finally:
            if resumption.has_strayed:
                history.obstacle = dataclasses.replace(
                    reason, kind="opaque_state", message=_STRAYED, fix=FIXES["opaque_state"]
                )
                history.give_up(history.obstacle, journal.eager_calls)
        if sighting is not None:
            first.next_path = sighting
            history.cause = f"it took another path at {reason.file}:{reason.line}"
            forks.refusal = sighting.refusal or forks.refusal
            if sighting.refusal is None:
                # For the watch and the capture. The number of paths has a limit of its own.
                history.budget.refund(2)
                forks.learn(path)
        return result

    def _watch(
        self, history: History, given: Arguments, call: Call, tracer: Resumption, guide: ResumingGuide
    ) -> tuple[Any, Sighting | None]:
        known = history.sightings
        study = Study(self._function, *given, call, history, self._backend, self._options, None)
        try:
            result = study.watch(tracer, guide)
        finally:
            study.close()
        found, history.sightings = history.sightings, known
        return result, None if found is known else found[0]

    def _is_worth_watching(self, count: int, history: History) -> bool:
        """After the warm-up, and if nothing comes of that, less and less often."""
        first = max(self._options.warmup, 1)
        is_due = count == first or (count > first and count.bit_count() == 1)
        has_room = sum(bool(graph.path) for graph in history.graphs) < min(MOST_PATHS, self._options.max_graphs)
        return (
            is_due and has_room and can_observe() and history.budget.allows(history.replays, self._journal.eager_calls)
        )
