"""The replay path for a repeat of the previous call's signature, with all that can be looked up done ahead."""

import operator
from collections.abc import Callable
from typing import Any

from graphreplay.backend import Backend
from graphreplay.function import phases
from graphreplay.function.cache.entries import CacheEntry
from graphreplay.function.gate import CaptureLock
from graphreplay.function.idle import unused_gradients
from graphreplay.function.state.observer import this_thread
from graphreplay.function.state.watches import same
from graphreplay.function.values.signature import CONSTANT, NUMBER, FlatArgs, Roles
from graphreplay.reporting.stats import CallStats

EntryPoint = Callable[[tuple[Any, ...], dict[str, Any]], Any]

# What a shortcut returns for a call that it does not cover.
MISS: Any = object()
# A launch ahead of guards that then fail is wasted, so a graph gets only a few.
_WASTED_LAUNCHES = 3


def fast_path_for(
    graph: CacheEntry,
    roles: Roles,
    values: tuple[Any, ...],
    keywords: tuple[str, ...],
    backend: Backend,
    gate: CaptureLock,
    stats: CallStats,
    travel: Callable[..., Any] | None,
) -> EntryPoint | None:
    """Covers calls whose arguments and carried state are distinct arrays and plain values, in the present settings."""
    getters, given = [slot.place.getter(slot.key) for slot in graph.slots], len(values)
    values = (*values, *map(operator.call, getters))
    flat = FlatArgs(roles)
    flat.add(values)
    constants = {
        index: values[index] for index, token in enumerate(flat.tokens[: len(values)]) if token[0] in (CONSTANT, NUMBER)
    }
    if graph.has_pins or len(flat.tokens) != len(values) or len(constants) + len(flat.arrays) != len(values):
        return None
    positions = [index for index in range(len(values)) if index not in constants]
    arrays_match, fixed = backend.arrays.matcher(flat.arrays), list(constants.items())
    idle, has_no_attributes = unused_gradients(graph), not any(map(backend.arrays.is_adapted, flat.arrays))
    own = [index for index in positions if index < given]
    own_match, own_fixed = backend.arrays.matcher(flat.arrays[: len(own)]), [each for each in fixed if each[0] < given]
    # Carried state, the places of arrays and of plain values, a test of the arrays, and stand-ins for unused ones.
    whole = getters, positions, fixed, arrays_match, ()
    short = (), own, own_fixed, own_match, (None,) * (len(positions) - len(own))
    ambient_matches = backend.ambient_matcher(graph.executable.unused_settings)
    is_capturing, lock = backend.is_capturing, gate.lock
    guards, state_ids, executable, finish = graph.guards, graph.state_ids, graph.executable, graph.finish
    hold, early, accepts = guards.hold, executable.early, executable.accepts if executable.checks_inputs else None
    count, single = graph.count, graph.returns_one_array
    phase, phase_key = phases.current, phases.current().key
    wasted = 0

    def fast_path(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        nonlocal wasted
        arrays: Any = args
        if kwargs or keywords:
            if tuple(kwargs) != keywords:
                return MISS
            arrays = (*args, *kwargs.values())
        if len(arrays) != given or phase().replayable != phase_key or this_thread.observer or is_capturing():
            return MISS
        with lock:
            getters, positions, fixed, arrays_match, unused = short if idle and idle.are_as_left() else whole
            if getters:
                arrays = (*arrays, *map(operator.call, getters))
            if fixed:
                for index, value in fixed:
                    if arrays[index] is not value and not same(arrays[index], value):
                        return MISS
                arrays = [arrays[index] for index in positions]
            if gate.owner or not arrays_match(*arrays):
                return MISS
            for array in arrays:
                if (has_no_attributes and array.__dict__) or id(array) in state_ids:
                    return MISS
            if unused:
                arrays = (*arrays, *unused)
            if accepts and not accepts(arrays):
                return MISS
            if early and wasted < _WASTED_LAUNCHES and not guards.failed_last_time and early():
                outputs = executable.run(arrays)
                if not (ambient_matches() and hold()):
                    wasted += 1
                    return MISS
            elif ambient_matches() and hold():
                if travel:
                    return travel((args, kwargs), arrays)
                outputs = executable.run(arrays)
            else:
                return MISS
            count.last_used = stats.replays = stats.replays + 1
            count.replays += 1
            if single:
                return outputs[0]
            result = finish(arrays, outputs)
            if idle:
                idle.remember()
            return result

    return fast_path
