"""The fast path: a closure that replays one graph for a call like the last, with all lookups done ahead."""

import operator
import weakref
from collections.abc import Sequence
from typing import Any

from graphreplay.function import phases
from graphreplay.function.cache.entries import CacheEntry, EntryPoint
from graphreplay.function.cache.signature_cache import SignatureCache
from graphreplay.function.engine import Engine
from graphreplay.function.replay.graph_breaks import replay_with_breaks
from graphreplay.function.state.observer import this_thread
from graphreplay.function.state.places import Linked
from graphreplay.function.values.constants import same
from graphreplay.function.values.signature import CONSTANT, NUMBER, Arguments, Function
from graphreplay.ir.expr import Output
from graphreplay.memory_words import gatherer

# What a fast path returns for a call that it does not cover.
MISS: Any = object()
# A launch ahead of guards that then fail is wasted, so a graph gets only a few.
_WASTED_LAUNCHES = 3


def fast_path_for(engine: Engine, cache: SignatureCache, graph: CacheEntry, given: Arguments) -> EntryPoint | None:
    """Covers calls whose arguments and carried state are distinct arrays and plain values, in the present settings.

    The engine and the graph hold the closure, so it refers to them only weakly.
    """
    if graph.slots and graph.drops_its_slots:
        # The gradients of the warm-up are gone by now, and those of a replay do not fit in their place.
        engine.context.trim()
    backend, stats, capture_lock, keywords = engine.backend, engine.stats, engine.capture_lock, tuple(given[1])
    getters, passed = [slot.place.getter(slot.key) for slot in graph.slots], len(given[0]) + len(keywords)
    values = (*given[0], *given[1].values(), *map(operator.call, getters))
    flat, varying, host = graph.flatten(values, engine.roles), graph.variable_positions, graph.host
    constants = {
        index: values[index] for index, token in enumerate(flat.tokens[: len(values)]) if token[0] in (CONSTANT, NUMBER)
    }
    if (
        graph.has_pins
        or len(flat.tokens) != len(values)
        or len(constants) + len(varying) + len(flat.arrays) != len(values)
    ):
        return None
    positions = [index for index in range(len(values)) if index not in constants and index not in varying]
    arrays_match, fixed = backend.arrays.matcher(flat.arrays), list(constants.items())
    gradients, has_no_attributes = _unused_gradients(graph), not any(map(backend.arrays.is_adapted, flat.arrays))
    own = [index for index in positions if index < passed]
    own_match, own_fixed = backend.arrays.matcher(flat.arrays[: len(own)]), [each for each in fixed if each[0] < passed]
    # Carried state, the places of arrays and of plain values, a test of the arrays, and fillers for unused ones.
    whole = getters, positions, fixed, arrays_match, ()
    short = (), own, own_fixed, own_match, (None,) * (len(positions) - len(own))
    ambient_matches = backend.ambient_matcher(graph.executable.unused_settings)
    is_capturing, mutex = backend.is_capturing, engine.mutex
    guards, state_ids, executable, finish = graph.guards, graph.state_ids, graph.executable, graph.finish
    hold, early, accepts = guards.hold, executable.early, executable.accepts if executable.checks_inputs else None
    count, single = graph.count, host is None and not graph.epilogue.effects and graph.epilogue.result == Output(0)
    with_breaks = _with_breaks(weakref.ref(engine), weakref.ref(cache), weakref.ref(graph)) if graph.path else None
    phase, phase_key = phases.current, phases.current().key
    wasted = 0

    def fast_path(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        nonlocal wasted
        arrays: Any = args
        if kwargs or keywords:
            if tuple(kwargs) != keywords:
                return MISS
            arrays = (*args, *kwargs.values())
        if len(arrays) != passed or phase().replayable != phase_key or this_thread.observer or is_capturing():
            return MISS
        with mutex:
            getters, positions, fixed, arrays_match, unused = short if gradients and gradients.are_as_left() else whole
            if getters:
                arrays = (*arrays, *map(operator.call, getters))
            if fixed or varying:
                variables = varying and [arrays[index] for index in varying]
                for index, value in fixed:
                    if arrays[index] is not value and not same(arrays[index], value):
                        return MISS
                arrays = [arrays[index] for index in positions]
            if capture_lock.owner or not arrays_match(*arrays):
                return MISS
            for array in arrays:
                if (has_no_attributes and array.__dict__) or id(array) in state_ids:
                    return MISS
            if unused:
                arrays = (*arrays, *unused)
            if accepts and not accepts(arrays):
                return MISS
            if early and wasted < _WASTED_LAUNCHES and not guards.failed_last_time and early():
                if host is not None and not host.begin(varying and variables, arrays):
                    return MISS
                outputs = executable.run(arrays)
                if not (ambient_matches() and hold()):
                    wasted += 1
                    return MISS
            elif ambient_matches() and hold() and (host is None or host.begin(varying and variables, arrays)):
                if with_breaks:
                    return with_breaks((args, kwargs), arrays)
                outputs = executable.run(arrays)
            else:
                return MISS
            count.last_used = stats.replays = stats.replays + 1  # `count.add`, without the cost of a call
            count.replays += 1
            if single:
                return outputs[0]
            result = finish(arrays, outputs)
            if gradients:
                gradients.remember()
            return result

    return fast_path


def _with_breaks(
    engine: weakref.ref[Engine], cache: weakref.ref[SignatureCache], graph: weakref.ref[CacheEntry]
) -> Function:
    def run(given: Arguments, arrays: Sequence[Any]) -> Any:
        owner, signature, entry = engine(), cache(), graph()
        if owner is None or signature is None or entry is None or not entry.is_likeliest:
            return MISS
        return replay_with_breaks(owner, signature, entry, given, arrays, arrays)

    return run


class _UnusedGradients:
    """The gradients that a step only drops. While they are those that its last replay left, they go unchecked."""

    def __init__(self, stages: list[list[int]]) -> None:
        *ways, self._pointers = map(gatherer, stages)
        self._ways = [(gather, gather().tobytes()) for gather in ways]
        self._left: bytes | None = None

    def _can_be_read(self) -> bool:
        return all(gather().tobytes() == expected for gather, expected in self._ways)

    def remember(self) -> None:
        self._left = self._pointers().tobytes() if self._can_be_read() else None

    def are_as_left(self) -> bool:
        return self._can_be_read() and self._pointers().tobytes() == self._left


def _unused_gradients(graph: CacheEntry) -> _UnusedGradients | None:
    """None unless all its carried state is gradients that it never uses, and replaces with others like them."""
    if not graph.drops_its_slots or not all(isinstance(slot.place, Linked) for slot in graph.slots):
        return None
    found = [slot.place.words() for slot in graph.slots]
    if not found or None in found:
        return None
    return _UnusedGradients([[word for words in stage for word in words] for stage in zip(*found, strict=True)])
