"""What a call gives with and without padding, gradients included, in runs that are undone."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Protocol

from graphreplay.backend import Arrays, Backend
from graphreplay.function.cache.entries import CacheEntry
from graphreplay.function.state.changes import CarriedState
from graphreplay.function.state.outcome import ComparableCall, Outcome
from graphreplay.function.values.pytree import copy_containers
from graphreplay.function.values.signature import Arguments, Function, Roles, flatten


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


class DryRunResult(NamedTuple):
    outcome: Outcome
    gradients: Any


def dry_runs(
    function: Function,
    runs: Sequence[Function],
    arguments: Arguments,
    graph: CacheEntry,
    backend: Backend,
    comparison: GradientComparison | None,
) -> list[DryRunResult]:
    """Each of `runs` calls the function."""
    roles, found = Roles(backend.arrays), []
    with contextlib.ExitStack() as exits:
        if comparison is not None and graph.executable.backward is not None:
            aliases = exits.enter_context(comparison.isolated())
            arguments = exits.enter_context(_replaced(arguments, aliases, graph, roles))
        for run in runs:
            with ComparableCall.dry(function, arguments, backend, run) as call:
                outcome = call.outcome(call.result, call.changes)
                if comparison is None:
                    found.append(DryRunResult(outcome, None))
                elif graph.executable.backward is None:
                    found.append(DryRunResult(outcome, comparison.updates(call.untouched)))
                else:
                    # As part of the call, so that the effects of hooks and custom functions are undone with it.
                    call.run(comparison.backward_from(call.arrays_handed_out()))
                    found.append(DryRunResult(outcome, call.result))
    return found


@contextlib.contextmanager
def _replaced(arguments: Arguments, aliases: dict[int, Any], graph: CacheEntry, roles: Roles) -> Iterator[Arguments]:
    """In the arguments, and for the block in the state that is carried from call to call."""
    carried = CarriedState(graph.slots)
    given = flatten([arguments, carried.at_entry], roles)
    copies = {id(each): each for each in given.objects if id(each) in graph.state_ids} | aliases
    try:
        carried.assign([copy_containers(value, roles, copies) for value in carried.at_entry])
        yield copy_containers(arguments[0], roles, copies), copy_containers(arguments[1], roles, copies)
    finally:
        carried.restore()
