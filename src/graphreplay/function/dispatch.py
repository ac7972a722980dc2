"""One call of a graphed function, from start to end: replay it, warm up, capture it, or run it plainly."""

import functools
from typing import Any

from graphreplay.function import phases
from graphreplay.function.cache.entries import CacheEntry, WarmupRecord
from graphreplay.function.cache.sharing import shared_signature
from graphreplay.function.capture import add_graph, capture, run_after_failure
from graphreplay.function.engine import Engine
from graphreplay.function.options import hashable_key
from graphreplay.function.policy import Observation
from graphreplay.function.recursion import call_beyond_own_frames
from graphreplay.function.replay.fast_path import MISS, fast_path_for
from graphreplay.function.replay.launch import call_in_checkpoint, graph_backward_pass, replay, replay_for, replay_timed
from graphreplay.function.state.observer import this_thread
from graphreplay.function.values.signature import Arguments, FlatArgs
from graphreplay.function.warmup import ObservedCall, SubstituteCall, warm_up
from graphreplay.reasons import Reason, Refusal


def dispatch(engine: Engine, args: tuple[Any, ...], kwargs: dict[str, Any], in_checkpoint: bool = False) -> Any:
    """Takes the fast path if the call is like the last one, and sees to the calls that need no signature."""
    if engine.is_profiling() and engine.needs_label():
        return engine.labelled(dispatch, engine, args, kwargs, in_checkpoint)
    fast_path = engine.fast_path
    if fast_path is not None and (result := fast_path(args, kwargs)) is not MISS:
        return result

    plain, phase = engine.plain, phases.current().name
    skipping = plain.skipping
    if (engine.stats.captures or skipping.skips <= 0) and engine.may_be_in_checkpoint() and not in_checkpoint:
        return call_in_checkpoint(engine, args, kwargs, functools.partial(dispatch, engine, args, kwargs, True))
    if phase == "off" or (skipping.skips > 0 and phase is None and skipping.skip(args, kwargs)):
        return plain.run(args, kwargs)
    if not engine.is_connected:
        return dispatch(engine, args, kwargs) if connect(engine) else _run_without_backend(engine, args, kwargs)
    if this_thread.observer or engine.backend.is_capturing():
        return _join_outer_call(engine, args, kwargs)
    return look_up(engine, (args, kwargs), None, in_checkpoint)


def look_up(engine: Engine, given: Arguments, substitute: SubstituteCall | None, in_checkpoint: bool = False) -> Any:
    """Replays the graph that fits the call's signature and state. If there is none, the policy decides.

    With a `substitute`, these arguments only choose or make the graph. What takes effect is up to the substitute.
    """
    (args, kwargs), flat, phase = given, FlatArgs(engine.roles, engine.table.arguments.logs), phases.current()
    try:
        flat.add((*args, *kwargs.values()) if kwargs else args)
    except Refusal as refusal:
        reason = engine.policy.without_signature(refusal.reason, phase.name)
        return _fall_back(engine, given, flat, None, reason, substitute)
    user_key = engine.options.key and hashable_key(engine.options.key(*args, **kwargs), "return something")
    key: tuple[Any, ...] = tuple(flat.tokens), tuple(kwargs), engine.backend.ambient(), user_key, phase.key

    with engine.mutex:
        if engine.capture_lock.owner:
            engine.capture_lock.wait()
        cache, arguments = engine.table.caches.get(key), engine.table.arguments
        # Graphs from before an argument became a variable stay in use.
        if (flat.states or arguments.numbers) and not (cache and cache.graphs) and (positions := arguments.among(flat)):
            flat.vary(positions)
            key = tuple(flat.tokens), *key[1:]
            cache = engine.table.caches.get(key)
        if cache is None:
            key, cache = shared_signature(engine.table.caches, key, flat)
        graph, bound = cache.fitting_graph(flat) if cache else (None, None)
        if cache is None or graph is None or bound is None:
            decision = engine.policy.decide(key, flat, phase.name, substitute is None, bool(engine.capture_lock.owner))
        elif phase.name == "warmup":
            decision = None
        elif substitute is not None:
            return replay_for(substitute, engine, cache, graph, bound, given)
        elif graph.next_path is not None and phase.name != "replay":
            # An earlier call left this graph at a break, and warmed up on another path. That is captured now.
            cache.add_warmup(graph.next_path)
            graph.next_path = None
            decision = engine.policy.decide(key, flat, phase.name, True, bool(engine.capture_lock.owner))
        elif graph.speed_check is not None and phase.name is None:
            return replay_timed(engine, cache, graph, bound, given)
        else:
            if graph.wants_fast_path and not in_checkpoint:
                graph.fast_path, graph.wants_fast_path = fast_path_for(engine, cache, graph, given), False
            engine.fast_path = graph.fast_path
            return replay(engine, cache, graph, bound, given)
        engine.fast_path = None
        if isinstance(decision, Observation):
            engine.capture_lock.claim()

    if isinstance(decision, Reason):
        return _fall_back(engine, given, flat, key, decision, substitute)
    skipping = engine.plain.skipping
    skipping.fallbacks = 0
    try:
        if decision is None:
            return engine.plain.run(args, kwargs) if substitute is None else substitute.plainly()
        with ObservedCall(engine, given, flat, decision.cache, substitute) as call:
            result = _capture_or_fall_back(call, key, decision.record) if decision.captures else warm_up(call)
    finally:
        # The inner calls of a recursion may have started a run of fallbacks, which is not this call's.
        skipping.fallbacks = skipping.skips = 0
    return look_up(engine, given, substitute, in_checkpoint) if call.has_other_signature else result


def _capture_or_fall_back(call: ObservedCall, key: Any, record: WarmupRecord | None) -> Any:
    """A capture has no effect, so the call takes effect once: as the first replay, or as a plain call."""
    engine, cache, outcome = call.engine, call.cache, capture(call, record)
    if call.has_other_signature:
        engine.table.forget(key)
        return None
    if not isinstance(outcome, CacheEntry):
        return run_after_failure(call, record, outcome)
    with engine.mutex:
        if (bound := outcome.bind(call.flat)) is not None:
            add_graph(call, key, record, outcome, bound)
            if (backward := outcome.executable.backward) is not None:
                graph_backward_pass(backward, engine, cache, outcome, dispatch)
            if call.substitute is not None:
                return replay_for(call.substitute, engine, cache, outcome, bound, call.given)
            return replay(engine, cache, outcome, bound, call.given)
    cache.settled()  # The capture's writes were undone, so the next call's are no drift.
    return run_after_failure(call, record, None)


def _fall_back(
    engine: Engine, given: Arguments, flat: FlatArgs, key: Any, reason: Reason, substitute: SubstituteCall | None
) -> Any:
    plain = engine.plain
    if substitute is not None:
        plain.report(reason)
        return substitute.plainly()
    if engine.parts is not None and reason.kind == "changing_state" and (cache := engine.table.caches.get(key)):
        engine.parts.changing_class = cache.probe.class_among(flat) if cache.probe else None
    can_test = key is not None and plain.skipping.is_routine and engine.options.key is None
    quick_test = engine.policy.quick_test_for(key, reason, engine.roles) if can_test else None
    return plain.fall_back(given, reason, len(flat.tokens), quick_test)


def _join_outer_call(engine: Engine, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Inside another function's warm-up or capture, the call is only a part of that."""
    if engine.options.key is not None and this_thread.observer:
        this_thread.observer.join_keyed(engine.stats.name)
    engine.stats.eager_calls += 1
    return call_beyond_own_frames(engine.function, args, kwargs)


def connect(engine: Engine) -> bool:
    return engine.is_connected or engine.connect(dispatch.__code__)


def _run_without_backend(engine: Engine, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    assert engine.absence is not None
    if not engine.may_be_absent or engine.stats.eager_calls:
        return engine.plain.fall_back((args, kwargs), engine.absence)
    result = engine.plain.run(args, kwargs)
    # This very call may have been the first to use the GPU.
    if not connect(engine):
        engine.stats.note(engine.absence)
    return result
