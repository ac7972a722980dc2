"""What a call gives with and without padding, gradients included, in runs that are undone."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Protocol

from graphreplay.backend import Arrays, Backend
from graphreplay.function.cache.entries import CacheEntry, Function
from graphreplay.function.effects.builder import substitute
from graphreplay.function.state.outcome import Outcome, PlainCall
from graphreplay.function.state.watches import Contents, spell
from graphreplay.function.values.containers import container_type
from graphreplay.function.values.signature import ARRAY, Arguments, FlatArgs, Roles


class GradientComparison(Protocol):
    """Takes samples of one call's gradients, or of its updates of the parameters, and compares them."""

    def isolated(self) -> AbstractContextManager[dict[int, Any]]: ...

    def backward_from(self, arrays: Sequence[Any]) -> Callable[..., Any]: ...

    def updates(self, untouched: Sequence[Any]) -> Any: ...

    def are_zero(self, sample: Any) -> bool: ...

    def difference(self, got: Any, want: Any, tolerance: float) -> str | None: ...


class CheckedArrays(Arrays, Protocol):
    """What the padding check asks of a framework's arrays."""

    def scale_of(self, array: Any) -> float:
        """The size of its values, which is 0 only if they all are."""

    def scaled_difference(self, got: Any, want: Any, tolerance: float, least_scale: float = 0) -> str | None: ...

    def gradient_comparison(self, state: Sequence[Any], given: Sequence[Any]) -> GradientComparison | None:
        """None if none of these arrays needs a gradient."""


class DryRun(NamedTuple):
    outcome: Outcome
    gradients: Any


def dry_runs(
    function: Function,
    runs: Sequence[Function],
    arguments: Arguments,
    graph: CacheEntry,
    backend: Backend,
    comparison: GradientComparison | None,
) -> list[DryRun]:
    """Each of `runs` calls the function."""
    roles, found = Roles(backend.arrays), []
    with contextlib.ExitStack() as exits:
        if comparison is not None and graph.executable.backward is not None:
            aliases = exits.enter_context(comparison.isolated())
            arguments = exits.enter_context(_replaced(arguments, aliases, graph, roles))
        for run in runs:
            with PlainCall.dry(function, arguments, backend, run) as call:
                outcome = call.outcome(call.result, call.changes)
                if comparison is None:
                    found.append(DryRun(outcome, None))
                elif graph.executable.backward is None:
                    found.append(DryRun(outcome, comparison.updates(call.untouched)))
                else:
                    # As part of the call, so that the effects of hooks and custom functions are undone with it.
                    call.run(comparison.backward_from(_handed_out(call, arguments, roles)))
                    found.append(DryRun(outcome, call.result))
    return found


@contextlib.contextmanager
def _replaced(arguments: Arguments, aliases: dict[int, Any], graph: CacheEntry, roles: Roles) -> Iterator[Arguments]:
    """In the arguments, and for the block in the state that is carried from call to call."""
    values = [slot.get() for slot in graph.slots]
    given = FlatArgs(roles)
    given.add([arguments, values])
    copies = {id(each): each for each in given.objects if id(each) in graph.state_ids} | aliases
    try:
        for slot, value in zip(graph.slots, values, strict=True):
            slot.place.put(slot.key, substitute(value, roles, copies))
        yield substitute(arguments[0], roles, copies), substitute(arguments[1], roles, copies)
    finally:
        for slot, value in zip(graph.slots, values, strict=True):
            slot.place.put(slot.key, value)


def _handed_out(call: PlainCall, arguments: Arguments, roles: Roles) -> list[Any]:
    """The arrays that the call returns, stores or leaves in its arguments, in an order that holds for other calls."""
    stored = {spell(each.path): each.new for each in call.changes.own if isinstance(each.watch, Contents)}
    given = FlatArgs(roles)
    given.add([arguments])
    pending, arrays = [call.result, *map(stored.get, sorted(stored)), arguments], []
    seen = call.walk.seen - given.positions.keys()
    while pending:
        value = pending.pop()
        if roles.of(value) is ARRAY:
            arrays.append(value)
        elif (container := container_type(type(value))) is not None and not (container.mutable and id(value) in seen):
            seen.add(id(value))
            pending += container.split(value)[1]
    return arrays
