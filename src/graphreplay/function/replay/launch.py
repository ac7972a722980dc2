"""Replays a graph that fits a call: as usual, for a substitute, against the clock, in a checkpoint, or backward."""

import functools
import threading
import weakref
from collections.abc import Callable
from types import MethodType
from typing import Any

from graphreplay.function import phases
from graphreplay.function.cache.entries import CacheEntry
from graphreplay.function.cache.signature_cache import SignatureCache
from graphreplay.function.engine import Engine
from graphreplay.function.fallback import PlainRunner
from graphreplay.function.options import Options
from graphreplay.function.replay.graph_breaks import replay_with_breaks
from graphreplay.function.state.code import blame
from graphreplay.function.values.signature import Arguments, FlatArgs, Function, try_flatten
from graphreplay.function.warmup import SubstituteCall
from graphreplay.reasons import Reason, reason_here
from graphreplay.runtime.executable import Backward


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
    known, tokens = engine.checkpoints, None if flat is None else flat.tokens
    if checkpoint.recomputation is None:
        known.replayed[threading.get_ident()] = None
        try:
            return as_usual()
        finally:
            graph = known.replayed.pop(threading.get_ident(), None)
            known.routes.setdefault(checkpoint.region, []).append((graph, tokens))
    routes = known.repeating.setdefault(checkpoint.recomputation, iter(known.routes.get(checkpoint.region, ())))
    graph, first_tokens = next(routes, (None, None))
    # It recomputes what the first call did, whatever has changed since.
    if graph is not None and flat is not None and tokens == first_tokens:
        with engine.mutex:
            if (bound := graph.bind_unguarded(graph.flatten((*args, *kwargs.values()), engine.roles))) is not None:
                graph.count.add(engine.stats)
                return graph.run(bound)
    return engine.plain.run(args, kwargs)


def graph_backward_pass(
    backward: Backward, engine: Engine, cache: SignatureCache, graph: CacheEntry, dispatch: Function
) -> None:
    """Gives it an engine of its own, which graphs it like any other function."""
    stats = engine.stats.for_backward(blame("gradients", "", "", graph.codes))
    # Warm-up was done by the plain calls' backward passes.
    options = Options(0, engine.options.strict, optimize=engine.options.optimize, backend=engine.backend.name)
    own = graph.backward_engine = Engine(backward.plain, options, stats, graph.backward_context)
    backward.fast = functools.partial(phases.call_outside, MethodType(dispatch, own))
    # The references are weak because the graph holds these functions.
    backward.give_up = functools.partial(_give_up, weakref.ref(engine), weakref.ref(cache), weakref.ref(graph))
    if backward.runs_python:
        backward.fast = functools.partial(_call_or_give_up, backward.fast, own.plain, backward.give_up)


def _call_or_give_up(call: Function, plain: PlainRunner, give_up: Callable[[Reason], None], *args: Any) -> Any:
    """Python that runs plainly in a backward pass may keep an activation, which the next replay would overwrite."""
    try:
        return call(*args)
    finally:
        if plain.last_reported is not None:
            give_up(plain.last_reported)


def _give_up(engine: Any, cache: Any, graph: Any, reason: Reason) -> None:
    if None not in (owners := (engine(), cache(), graph())):
        Engine.retire(*owners, reason)
