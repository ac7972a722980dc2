"""Gives a graph's backward pass an engine of its own, which graphs it like any other function."""

import functools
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
from graphreplay.function.state.observer import blame
from graphreplay.function.values.signature import Function
from graphreplay.reasons import Reason
from graphreplay.runtime.executable import Backward


def graph_backward_pass(
    backward: Backward, engine: Engine, cache: SignatureCache, graph: CacheEntry, dispatch: Function
) -> None:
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
