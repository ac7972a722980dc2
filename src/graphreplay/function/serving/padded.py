"""A call that replays on padded arguments, once that has been seen to change nothing."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, Protocol

from graphreplay.backend import Backend
from graphreplay.errors import InputError
from graphreplay.function.cache.entries import CacheEntry
from graphreplay.function.fallback import PlainRunner
from graphreplay.function.serving.padding import Padding
from graphreplay.function.state.observed_run import CarriedState
from graphreplay.function.state.outcome import ComparableCall, Outcome, difference, outcome_of
from graphreplay.function.state.ownership import signals_postponed
from graphreplay.function.values.pytree import copy_containers
from graphreplay.function.values.signature import ARRAY, Arguments, FlatArgs, Function, Roles, flatten
from graphreplay.reasons import Reason, Refusal, reason_here

# A value that has shrunk, as a converging gradient does, keeps the rounding errors of its terms.
_SHARE_OF_EARLIER_SCALE = 0.1
# A little padding can change a result by less than the tolerance, so this much more is checked again.
_MORE_PADDING = 4
_GROWTH = 4
# A function may return zeros for ever.
_MOST_BLANK_CHECKS = 32
_NOT_MADE = object()
_APART = "Pass a clone() of that argument."
_LATE = " (earlier checks passed, so the padded calls since the last one may have differed)"
_NO_GRADIENTS = "Choose a fill whose derivatives are finite, mask the padding out, or use torch.no_grad()."
_NO_FLOW = "Pad the arguments yourself, or graph only the parts without control flow."


class ComparesGradients(Protocol):
    """Takes samples of one call's gradients, or of its updates of the parameters, and compares them."""

    def isolated(self) -> AbstractContextManager[dict[int, Any]]: ...

    def backward_from(self, arrays: Sequence[Any]) -> Callable[..., Any]: ...

    def updates(self, untouched: Sequence[Any]) -> Any: ...

    def are_zero(self, sample: Any) -> bool: ...

    def difference(self, got: Any, want: Any, tolerance: float) -> str | None: ...


class CheckSchedule:
    """When to check a padding again. Early values can hide a fault, so checks recur, but they grow rarer."""

    def __init__(self) -> None:
        self.has_passed = False
        self.scales: dict[str, float] = {}  # the largest that each compared value has had, by its path
        self._added: dict[str, int] = {}
        self._wait = self._interval = self._blank_checks = 0

    def skips(self, added: Mapping[str, int]) -> bool:
        """Whether this call, which adds so much to each dimension, goes unchecked. It is counted if so."""
        if self._wait and all(count <= _MORE_PADDING * self._added[name] for name, count in added.items()):
            self._wait -= 1
            return True
        return False

    def note_pass(self, added: Mapping[str, int], is_blank: bool) -> None:
        """A blank check saw only zeros, which show little."""
        self.has_passed = True
        self._added = {name: max(count, self._added.get(name, 0)) for name, count in added.items()}
        if is_blank and self._blank_checks < _MOST_BLANK_CHECKS:
            self._blank_checks += 1
            self._wait = 0
        elif not self._wait:
            self._wait, self._interval = self._interval, _GROWTH * (self._interval or 1)


class PaddedCall:
    """Until its graph is there and has passed, the true call runs plainly."""

    is_example = False

    def __init__(
        self, function: Function, padding: Padding, bucket: dict[str, int], plain: PlainRunner, backend: Backend
    ) -> None:
        self._function, self._padding, self._bucket = function, padding, bucket
        self._plain, self._backend, self._arrays = plain, backend, backend.arrays
        self._is_blank = False  # whether the check saw only zeros
        self._scales: dict[str, float] = {}
        self._added = {name: bucket[name] - size for name, size in padding.sizes.items() if size != bucket[name]}

    def plainly(self) -> Any:
        return self._plain.run(*self._padding.arguments)

    def use(self, graph: CacheEntry, flat: FlatArgs, replay: Callable[[], Any]) -> Any:
        # A graph that suits a padded batch may not suit a padded length, and squeeze() treats a size of 1 apart.
        padded = frozenset((name, self._padding.sizes[name] == 1) for name in self._added)
        known = graph.paddings.get(padded) or CheckSchedule()
        if graph.executable.has_flow:
            known = reason_here("padding", "padding could change the path that it takes", _NO_FLOW)
        elif not graph.executable.inputs.accepts_unpadded(self._padding.unpadded(flat.arrays)):
            known = reason_here("padding", "a padded argument shares memory that the call writes", _APART)
        if isinstance(known, Reason):
            self._plain.report(known)
            return self.plainly()
        if written := graph.executable.inputs.written:
            self._padding.expect_writes([flat.arrays[index] for index in written])
        if known.skips(self._added):
            return self._padding.finish(replay())

        self._scales = known.scales
        if graph.is_pure and graph.executable.backward is None:
            result, refusal = self._compare_results(graph, flat)
        elif self._plain.others_finish():
            result, refusal = self._compare_dry_runs(graph, flat, replay)
        else:
            return self.plainly()
        if refusal is None:
            known.note_pass(self._added, self._is_blank)
        elif known.has_passed:
            refusal = dataclasses.replace(refusal, message=refusal.message + _LATE)
        graph.paddings[padded] = refusal or known
        if refusal is not None:
            self._plain.report(refusal)
        return self.plainly() if result is _NOT_MADE else result

    def _compare_results(self, graph: CacheEntry, flat: FlatArgs) -> tuple[Any, Reason | None]:
        """The graph has no effect, so the unpadded call can be the real one."""
        arrays, roles = self._backend.arrays, Roles(self._backend.arrays)
        given = self._padding.unpadded(flat.arrays)
        counts = list(map(arrays.write_count, given))
        result = self.plainly()
        if not graph.guards.hold() or list(map(arrays.write_count, given)) != counts:
            return result, reason_here("padding", "without padding it has an effect that the padded call lacks")
        want, replayed = outcome_of({"the result": result}, roles, set()), self._padding.finish(graph.run(flat))
        if refusal := self._verdict(graph, want, outcome_of({"the result": replayed}, roles, set())):
            return result, refusal
        self._plain.count_as_replay(graph)
        return replayed, None

    def _compare_dry_runs(
        self, graph: CacheEntry, flat: FlatArgs, replay: Callable[[], Any]
    ) -> tuple[Any, Reason | None]:
        padding = self._padding
        given = [each for each in padding.unpadded(flat.arrays) if id(each) not in graph.state_ids]
        comparison = self._arrays.gradient_comparison(graph.state_arrays, given)
        failure = None
        # What a signal handler raises, such as a timeout, is no failure of the check.
        with signals_postponed():
            try:
                (want, got), (want_gradients, got_gradients) = self._dry_runs(graph, comparison)
            except Refusal as refusal:
                message = f"padding cannot be checked without an effect: {refusal.reason.message}"
                return _NOT_MADE, dataclasses.replace(refusal.reason, message=message)
            except InputError:
                raise
            except Exception as error:
                failure = reason_here("padding", f"checking the padding raised {type(error).__name__}")
        if failure is not None:
            # If the call itself is at fault, it raises here, with its effects, and the next call is checked.
            return self.plainly(), failure
        found = self._verdict(graph, want, got)
        if found is None and comparison is not None:
            self._is_blank |= comparison.are_zero(want_gradients)
            if changed := comparison.difference(got_gradients, want_gradients, graph.executable.tolerance):
                found = self._reason(graph, changed, _NO_GRADIENTS if graph.executable.backward else None)
        return _NOT_MADE if found else padding.finish(replay()), found

    def _dry_runs(self, graph: CacheEntry, comparison: ComparesGradients | None) -> tuple[list[Outcome], list[Any]]:
        """The outcomes and the gradients of the true call and of the padded one. Both are undone."""
        arguments, outcomes, gradients = self._padding.arguments, [], []
        # Only the true call gives these to kernels, which are then taken to write them.
        resized = [x for x in self._padding.originals() if not self._arrays.shares_memory(x, graph.state_arrays)]
        with contextlib.ExitStack() as exits:
            if comparison is not None and graph.executable.backward is not None:
                aliases = exits.enter_context(comparison.isolated())
                arguments = exits.enter_context(_replaced(arguments, aliases, graph, Roles(self._arrays)))
            for run in (self._function, self._call_padded):
                with ComparableCall.dry(self._function, arguments, self._backend, run) as call:
                    outcomes.append(call.outcome(call.result, call.changes, resized))
                    if comparison is None or graph.executable.backward is None:
                        gradients.append(None if comparison is None else comparison.updates(call.untouched))
                    else:
                        # As part of the call, so that the effects of hooks and custom functions are undone with it.
                        call.run(comparison.backward_from(call.arrays_handed_out()))
                        gradients.append(call.result)
        return outcomes, gradients

    def _call_padded(self, /, *args: Any, **kwargs: Any) -> Any:
        padding = self._padding.like(args, kwargs)
        args, kwargs = padding.resized(self._bucket)
        return padding.finish(self._function(*args, **kwargs))

    def _verdict(self, graph: CacheEntry, want: Outcome, got: Outcome) -> Reason | None:
        arrays, roles = self._arrays, Roles(self._arrays)
        scales = {path: arrays.scale_of(each) for path, each in want.items() if roles.of(each) is ARRAY}
        results = {scale for path, scale in scales.items() if path.startswith("the result")}
        self._is_blank = results == {0} or not any(map(arrays.scale_of, self._padding.originals()))
        floors = {id(want[path]): _SHARE_OF_EARLIER_SCALE * self._scales.get(path, 0) for path in scales}
        self._scales.update({path: max(scale, self._scales.get(path, 0)) for path, scale in scales.items()})

        def compare(first: Any, second: Any) -> str | None:
            return arrays.scaled_difference(first, second, graph.executable.tolerance, floors[id(second)])

        found = difference(got, want, roles, compare)
        return None if found is None else self._reason(graph, found)

    def _reason(self, graph: CacheEntry, found: str, fix: str | None = None) -> Reason:
        sizes = self._padding.sizes
        change = " and ".join(f"'{name}' from {sizes[name]} to {self._bucket[name]}" for name in self._added)
        cause = ", and its random numbers depend on the shape" * graph.executable.draws
        return reason_here("padding", f"padding {change} changes {found.rstrip('.')}{cause}", fix)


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
