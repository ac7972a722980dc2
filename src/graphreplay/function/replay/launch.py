"""Replays a graph that fits a call: as usual, for a substitute, against the clock, or in an activation checkpoint."""

import functools
import threading
from collections.abc import Callable
from typing import Any

from graphreplay.function.cache.entries import CacheEntry
from graphreplay.function.cache.signature_cache import SignatureCache
from graphreplay.function.capture.call import SubstituteCall
from graphreplay.function.engine import Engine
from graphreplay.function.replay.graph_breaks import replay_with_breaks
from graphreplay.function.values.signature import Arguments, FlatArgs, try_flatten
from graphreplay.reasons import reason_here


def replay(engine: Engine, cache: SignatureCache, graph: CacheEntry, flat: FlatArgs, given: Arguments) -> Any:
    """The caller holds the engine's mutex."""
    stats = engine.stats
    cache.latest, engine.plain.skipping.fallbacks = graph, 0
    if stats.pending:
        stats.overcome(cache.family)
    if graph.path:
        graph.is_likeliest = True
        return replay_with_breaks(engine, cache, graph, given, flat.arguments(), flat.arrays)
    graph.count.add(stats)
    if (first_calls := engine.checkpoints.replayed) and threading.get_ident() in first_calls:
        first_calls[threading.get_ident()] = graph
    return graph.run(flat)


def replay_for(
    substitute: SubstituteCall,
    engine: Engine,
    cache: SignatureCache,
    graph: CacheEntry,
    flat: FlatArgs,
    given: Arguments,
) -> Any:
    graph.count.last_used = engine.stats.replays
    return substitute.use(graph, flat, functools.partial(replay, engine, cache, graph, flat, given))


def replay_timed(engine: Engine, cache: SignatureCache, graph: CacheEntry, flat: FlatArgs, given: Arguments) -> Any:
    """While it is not known whether the graph is faster, calls are replayed and plain in turns."""
    check, engine.fast_path = graph.speed_check, None
    assert check is not None
    replayed = functools.partial(replay, engine, cache, graph, flat, given)
    result = check.time(replayed, functools.partial(engine.plain.run, *given), engine.backend)
    if check.is_cleared:
        graph.speed_check = None
    elif check.verdict is not None:
        engine.retire(cache, graph, reason := reason_here("slower", check.verdict))
        engine.stats.note(reason)
    return result


def call_in_checkpoint(
    engine: Engine, args: tuple[Any, ...], kwargs: dict[str, Any], as_usual: Callable[[], Any]
) -> Any:
    """The first pass goes as usual, and each recomputation goes the way that it went."""
    if (checkpoint := engine.backend.checkpoint()) is None:
        return as_usual()
    flat = try_flatten((*args, *kwargs.values()), engine.roles)
    tokens = None if flat is None else flat.tokens
    if checkpoint.recomputation is None:
        return engine.checkpoints.first_call(checkpoint, tokens, as_usual)
    graph = engine.checkpoints.graph_to_repeat(checkpoint, tokens)
    # It recomputes what the first call did, whatever has changed since.
    if graph is None or flat is None or (bound := graph.bind_unguarded(flat)) is None:
        return engine.plain.run(args, kwargs)
    with engine.mutex:
        graph.count.add(engine.stats)
        return graph.run(bound)
