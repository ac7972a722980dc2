"""Seeing a call through a graph that is cut: to its end, into another path's graph, or into plain Python."""

import dataclasses
import weakref
from collections.abc import Sequence
from typing import Any

from graphreplay.backend import Backend, Diverged, Resumption
from graphreplay.function.cache.entries import CacheEntry, Function, WarmupRecord
from graphreplay.function.cache.signature_cache import SignatureCache
from graphreplay.function.capture.attempts import Study
from graphreplay.function.flow.forks import MOST_PATHS
from graphreplay.function.flow.handlers import unobserved
from graphreplay.function.options import Options
from graphreplay.function.recursion import Headroom
from graphreplay.function.replay.eager_calls import EagerCallRunner, EagerMismatch, ResumeHandler
from graphreplay.function.replay.fast_path import MISS
from graphreplay.function.state.hooks import can_observe
from graphreplay.function.values.signature import Arguments, FlatArgs, Roles
from graphreplay.reasons import FIXES
from graphreplay.reporting.stats import CallStats

_STRAYED = "its ops before a branch changed with state that no guard sees"


class Router:
    """Its caller holds the function's lock."""

    def __init__(self, function: Function, options: Options, stats: CallStats, backend: Backend, roles: Roles) -> None:
        self._function, self._options, self._stats = function, options, stats
        self._backend, self._roles = backend, roles

    def from_fast_path(
        self,
        cache: weakref.ref[SignatureCache],
        graph: weakref.ref[CacheEntry],
        given: Arguments,
        arrays: Sequence[Any],
    ) -> Any:
        """The references are weak because the graph holds its shortcut."""
        owner, likeliest = cache(), graph()
        if owner is None or likeliest is None or not likeliest.is_likeliest:
            return MISS
        return self.travel(owner, likeliest, given, arrays, arrays)

    def travel(
        self,
        cache: SignatureCache,
        graph: CacheEntry,
        given: Arguments,
        arguments: Sequence[Any],
        arrays: Sequence[Any],
    ) -> Any:
        first, start, stats = graph, None, self._stats
        while True:
            breaks, runner = graph.executable.breaks, EagerCallRunner(graph, arguments, self._roles)
            assert breaks is not None
            breaks.on_eager_call, breaks.start = runner.visit, start
            try:
                outputs = graph.executable.run(arrays)
                break
            except Diverged as diverged:
                stop = diverged.with_traceback(None)
            first.is_likeliest = False
            mismatch = runner.mismatch() if stop.index in graph.eager_breaks else None
            returned = mismatch and mismatch.returned
            if mismatch is not None:
                outcome = returned and returned.outcome(self._roles.arrays)
                # If the program refused arrays that are as expected, so would any other.
                stop.outcome = None if outcome == graph.path[stop.index] else outcome
            path, flat = (*graph.path[: stop.index], stop.outcome), FlatArgs(self._roles)
            start = stop, returned.arrays if returned else None
            if stop.outcome is not None:
                flat.add((*given[0], *given[1].values()))
                if found := self._graph_for(path, cache, flat, *start):
                    graph, arguments, arrays = found[0], found[1].arguments(), found[1].arrays
                    continue
            with Headroom():
                return self._go_on_plainly(cache, first, graph, given, flat, path, stop, mismatch)

        graph.count.last_used = stats.replays = stats.replays + 1
        graph.count.replays += 1
        cache.paths.hit()
        cache.latest = graph
        if graph is not first:
            cache.graphs = [graph, *(other for other in cache.graphs if other is not graph)]
        return graph.finish(arguments, outputs)

    def _graph_for(
        self, path: tuple[Any, ...], cache: SignatureCache, flat: FlatArgs, stop: Diverged, results: list[Any] | None
    ) -> tuple[CacheEntry, FlatArgs] | None:
        for other in cache.graphs:
            if other.path[: len(path)] == path and (bound := other.bind(flat)) is not None:
                assert other.executable.breaks is not None
                if other.executable.breaks.can_continue(stop, results, bound.arrays):
                    return other, bound
        return None

    def _go_on_plainly(
        self,
        cache: SignatureCache,
        first: CacheEntry,
        graph: CacheEntry,
        given: Arguments,
        flat: FlatArgs,
        path: tuple[Any, ...],
        stop: Diverged,
        mismatch: EagerMismatch | None,
    ) -> Any:
        assert graph.executable.breaks is not None
        paths, reason, stats = cache.paths, graph.executable.breaks.reasons[stop.index], self._stats
        stats.eager_calls += 1
        count = paths.miss(path, reason)
        gave_up = paths.gives_up()
        if gave_up:
            cache.give_up(paths.reason or reason, stats.eager_calls)
        for undo in reversed(mismatch.undo if mismatch else ()):
            undo()
        resumption = self._backend.resumption(stop.progress)
        handler = ResumeHandler(resumption, self._roles, graph.eager_breaks, mismatch)
        try:
            if gave_up or stop.outcome is None or not self._is_worth_watching(count, cache):
                with unobserved(), handler, resumption:
                    return self._function(*given[0], **given[1])
            result, record = self._watch(cache, given, flat, resumption, handler)
        finally:
            if resumption.has_strayed:
                cache.obstacle = dataclasses.replace(
                    reason, kind="opaque_state", message=_STRAYED, fix=FIXES["opaque_state"]
                )
                cache.give_up(cache.obstacle, stats.eager_calls)
        if record is not None:
            first.next_path = record
            cache.cause = f"it took another path at {reason.file}:{reason.line}"
            paths.refusal = record.refusal or paths.refusal
            if record.refusal is None:
                # For the watch and the capture. The number of paths has a limit of its own.
                cache.budget.refund(2)
                paths.learn(path)
        return result

    def _watch(
        self, cache: SignatureCache, given: Arguments, flat: FlatArgs, tracer: Resumption, handler: ResumeHandler
    ) -> tuple[Any, WarmupRecord | None]:
        known = cache.warmups
        study = Study(self._function, *given, flat, cache, self._backend, self._options, None)
        try:
            result = study.watch(tracer, handler)
        finally:
            study.close()
        found, cache.warmups = cache.warmups, known
        return result, None if found is known else found[0]

    def _is_worth_watching(self, count: int, cache: SignatureCache) -> bool:
        """After the warm-up, and if nothing comes of that, less and less often."""
        first = max(self._options.warmup, 1)
        is_due = count == first or (count > first and count.bit_count() == 1)
        has_room = sum(bool(graph.path) for graph in cache.graphs) < min(MOST_PATHS, self._options.max_graphs)
        return is_due and has_room and can_observe() and cache.budget.allows(cache.replays, self._stats.eager_calls)
