"""Replays a graph that has breaks: to its end, into another path's graph, or into the function's own Python."""

from collections.abc import Sequence
from typing import Any

from graphreplay.function.cache.budget import MOST_PATHS
from graphreplay.function.cache.entries import CacheEntry
from graphreplay.function.cache.signature_cache import SignatureCache
from graphreplay.function.engine import Engine
from graphreplay.function.flow.handlers import unobserved
from graphreplay.function.recursion import Headroom
from graphreplay.function.replay.eager_calls import EagerCallRunner, EagerMismatch, ResumeHandler
from graphreplay.function.state.observer import can_observe
from graphreplay.function.values.signature import Arguments, FlatArgs
from graphreplay.function.warmup import ObservedCall, observe
from graphreplay.reasons import reason_at
from graphreplay.runtime.executable import Diverged

_OPS_CHANGED = "its ops before a branch changed with state that no guard sees"


def replay_with_breaks(
    engine: Engine,
    cache: SignatureCache,
    graph: CacheEntry,
    given: Arguments,
    arguments: Sequence[Any],
    arrays: Sequence[Any],
) -> Any:
    """The caller holds the engine's mutex."""
    first, start, roles = graph, None, engine.roles
    while True:
        breaks, runner = graph.executable.breaks, EagerCallRunner(graph, arguments, roles)
        assert breaks is not None
        breaks.on_eager_call, breaks.start = runner.call, start
        try:
            outputs = graph.executable.run(arrays)
            break
        except Diverged as error:
            diverged = error.with_traceback(None)
        first.is_likeliest = False
        mismatch = runner.mismatch() if diverged.index in graph.eager_breaks else None
        returned = mismatch and mismatch.returned
        if mismatch is not None:
            outcome = returned and returned.outcome(roles.arrays)
            # If the graph refused arrays that are as expected, so would any other.
            diverged.outcome = None if outcome == graph.path[diverged.index] else outcome
        flat = FlatArgs(roles) if diverged.outcome is None else first.flatten((*given[0], *given[1].values()), roles)
        start = diverged, returned.arrays if returned else None
        if diverged.outcome is None or (found := _graph_to_continue(cache, graph, flat, *start)) is None:
            with Headroom():
                return _resume_plainly(ObservedCall(engine, given, flat, cache), first, graph, diverged, mismatch)
        graph, arguments, arrays = found[0], found[1].arguments(), found[1].arrays

    graph.count.add(engine.stats)
    cache.paths.hit()
    cache.latest = graph
    if graph is not first:
        cache.graphs = [graph, *(other for other in cache.graphs if other is not graph)]
    return graph.finish(arguments, outputs)


def _path_taken(graph: CacheEntry, diverged: Diverged) -> tuple[Any, ...]:
    return (*graph.path[: diverged.index], diverged.outcome)


def _graph_to_continue(
    cache: SignatureCache, graph: CacheEntry, flat: FlatArgs, diverged: Diverged, results: list[Any] | None
) -> tuple[CacheEntry, FlatArgs] | None:
    path = _path_taken(graph, diverged)
    for other in cache.graphs:
        if other.path[: len(path)] == path and (bound := other.bind(flat)) is not None:
            assert other.executable.breaks is not None
            if other.executable.breaks.can_continue(diverged, results, bound.arrays):
                return other, bound
    return None


def _resume_plainly(
    call: ObservedCall, first: CacheEntry, graph: CacheEntry, diverged: Diverged, mismatch: EagerMismatch | None
) -> Any:
    """The Python runs from the top, and skips the ops up to the break. A common path warms up as it does so."""
    assert graph.executable.breaks is not None
    engine, cache, paths, stats = call.engine, call.cache, call.cache.paths, call.engine.stats
    path, reason = _path_taken(graph, diverged), graph.executable.breaks.reasons[diverged.index]
    stats.eager_calls += 1
    count = paths.miss(path, reason)
    if gave_up := paths.gives_up():
        cache.give_up(paths.reason or reason, stats.eager_calls)
    for undo in reversed(mismatch.undo if mismatch else ()):
        undo()
    resumption = engine.backend.resumption(diverged.progress)
    handler = ResumeHandler(resumption, engine.roles, graph.eager_breaks, mismatch)
    try:
        if gave_up or diverged.outcome is None or not _is_due_for_warm_up(engine, cache, count):
            with unobserved(), handler, resumption:
                return engine.function(*call.given[0], **call.given[1])
        known = cache.warmups
        result = observe(call, resumption, handler)
        # The new record would match a call on any path, so it is kept with the graph instead of in the cache.
        found, cache.warmups = cache.warmups, known
    finally:
        call.close()
        if resumption.has_strayed:
            cache.obstacle = reason_at("opaque_state", _OPS_CHANGED, reason.file, reason.line)
            cache.give_up(cache.obstacle, stats.eager_calls)
    if found is not known:
        record = first.next_path = found[0]
        cache.cause = f"it took another path at {reason.file}:{reason.line}"
        paths.refusal = record.refusal or paths.refusal
        if record.refusal is None:
            # For the warm-up and the capture. The number of paths has a limit of its own.
            cache.budget.refund(2)
            paths.learn(path)
    return result


def _is_due_for_warm_up(engine: Engine, cache: SignatureCache, count: int) -> bool:
    """Once a path has been taken as often as `warmup` asks, and if nothing comes of that, less and less often."""
    first = max(engine.options.warmup, 1)
    is_due = count == first or (count > first and count.bit_count() == 1)
    has_room = sum(bool(graph.path) for graph in cache.graphs) < min(MOST_PATHS, engine.options.max_graphs)
    return is_due and has_room and can_observe() and cache.budget.allows(cache.replays, engine.stats.eager_calls)
