"""A call that replays on padded arguments, once that has been seen to change nothing."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any, Protocol

from graphreplay.errors import InputError
from graphreplay.function.cache.entries import CacheEntry
from graphreplay.function.engine import Engine
from graphreplay.function.padded.checks import new_checks
from graphreplay.function.phases import phase
from graphreplay.function.serving.padding import Padding
from graphreplay.function.state.observed_run import CarriedState
from graphreplay.function.state.outcome import ComparableCall, Outcome, difference, outcome_of
from graphreplay.function.state.ownership import signals_postponed
from graphreplay.function.values.pytree import copy_containers
from graphreplay.function.values.signature import ARRAY, Arguments, FlatArgs, Roles, flatten
from graphreplay.reasons import FIXES, Reason, Refusal, cure_for, reason_here

# A value that has shrunk, as a converging gradient does, keeps the rounding errors of its terms.
_SHARE_OF_EARLIER_SCALE = 0.1
_NOT_MADE = object()
_APART = "Pass a clone() of that argument."
_LATE = " (earlier checks passed, so the padded calls since the last one may have differed)"
_NO_GRADIENTS = "Choose a fill whose derivatives are finite, mask the padding out, or use torch.no_grad()."
PAD_IT_YOURSELF = "Pad the arguments yourself to a few sizes, as a tokenizer's pad_to_multiple_of does."
_NO_FLOW = "Pad the arguments yourself, as pad_to_multiple_of does, or graph only the parts without control flow."


class ComparesGradients(Protocol):
    """Takes samples of one call's gradients, or of its updates of the parameters, and compares them."""

    def isolated(self) -> AbstractContextManager[dict[int, Any]]: ...

    def backward_from(self, arrays: Sequence[Any]) -> Callable[..., Any]: ...

    def updates(self, untouched: Sequence[Any]) -> Any: ...

    def are_zero(self, sample: Any) -> bool: ...

    def difference(self, got: Any, want: Any, tolerance: float) -> str | None: ...


class PaddedCall:
    """Until its graph is there and has passed, the true call runs plainly."""

    is_example = checks_each_size = False
    usual_fix = FIXES["padding"]

    def __init__(self, engine: Engine, padding: Padding, bucket: dict[str, int], specs: str = "") -> None:
        """`specs` tells apart the ways in which one function's calls are padded, if there are several."""
        self._engine, self._padding, self._bucket, self._specs = engine, padding, bucket, specs
        self._function, self._plain = engine.function, engine.plain
        self._backend, self._arrays = engine.backend, engine.backend.arrays
        self._is_blank = False  # whether the check saw only zeros
        self._scales: dict[str, float] = {}
        self._sizes = {name: (size, bucket[name]) for name, size in padding.sizes.items()}

    def plainly(self) -> Any:
        return self._plain.run(*self._padding.arguments)

    def use(self, graph: CacheEntry, flat: FlatArgs, replay: Callable[[], Any]) -> Any:
        if (checks := graph.paddings.get(self._specs)) is None:
            others = (each for _, each in self._engine.table.graphs())
            checks = graph.paddings[self._specs] = new_checks(graph, self._specs, others)
        if (refusal := self._obstacle(graph, flat) or checks.refusal(self._sizes)) is not None:
            self._refuse(graph, refusal)
            return self.plainly()
        if written := graph.executable.inputs.written:
            self._padding.expect_writes([flat.arrays[index] for index in written])
        if checks.skips(self._sizes, self.checks_each_size):
            return self._padding.finish(replay())

        self._scales = checks.scales
        if self._changes_only_copies(graph, flat):
            result, refusal = self._compare_results(graph, flat)
        elif self._plain.others_finish():
            result, refusal = self._compare_dry_runs(graph, flat, replay)
        else:
            return self.plainly()
        if refusal is None:
            checks.note_pass(self._sizes, self._is_blank)
            self._note_pass()
        else:
            if checks.has_passed(self._sizes):
                refusal = dataclasses.replace(refusal, message=refusal.message + _LATE)
            checks.note_failure(self._sizes, refusal)
            self._refuse(graph, refusal)
        return self.plainly() if result is _NOT_MADE else result

    def _obstacle(self, graph: CacheEntry, flat: FlatArgs) -> Reason | None:
        if graph.executable.has_flow:
            return reason_here("padding", "padding could change the path that it takes", _NO_FLOW)
        if not graph.executable.inputs.accepts_unpadded(self._padding.unpadded(flat.arrays)):
            return reason_here("padding", "a padded argument shares memory that the call writes", _APART)
        return None

    def _note_pass(self) -> None:
        pass

    def _refuse(self, graph: CacheEntry, reason: Reason) -> None:
        self._plain.report(reason)

    def _changes_only_copies(self, graph: CacheEntry, flat: FlatArgs) -> bool:
        """Whether a replay has no effect, except on the containers that were made for its padded arguments."""
        epilogue, given = graph.epilogue, flat.arguments()
        own = [each for each in epilogue.refills if self._padding.is_copy(given[each.target.position])]
        is_pure = graph.executable.is_pure and graph.executable.backward is None and not graph.eager_breaks
        return is_pure and len(own) == len(epilogue.effects)

    def _compare_results(self, graph: CacheEntry, flat: FlatArgs) -> tuple[Any, Reason | None]:
        """The graph has no effect, so the unpadded call can be the real one."""
        arrays, roles, padding = self._arrays, Roles(self._arrays), self._padding
        given = padding.unpadded(flat.arrays)
        counts, as_given = list(map(arrays.write_count, given)), padding.snapshot()
        if (without_plans := arrays.without_plans(graph.executable.program)) is None:
            result = self.plainly()
        else:
            # Graphed functions inside this one would take the mode for a reason to fall back.
            with without_plans, phase("off"):
                result = self.plainly()
        if not graph.guards.hold() or list(map(arrays.write_count, given)) != counts:
            return result, reason_here("padding", "without padding it has an effect that the padded call lacks")
        want = outcome_of({"the result": result, "its arguments": padding.containers()}, roles, set())
        with contextlib.ExitStack() as unless_passed:
            unless_passed.callback(padding.snapshot())
            as_given()
            replayed = padding.finish(graph.run(flat))
            got = outcome_of({"the result": replayed, "its arguments": padding.containers()}, roles, set())
            if refusal := self._verdict(graph, want, got):
                return result, refusal
            unless_passed.pop_all()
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
                fix = f"{refusal.reason.fix} {PAD_IT_YOURSELF}"
                return _NOT_MADE, dataclasses.replace(refusal.reason, message=message, fix=fix)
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
        change = " and ".join(f"'{name}' from {old} to {new}" for name, (old, new) in self._sizes.items() if old != new)
        message = f"padding {change} changes {found.rstrip('.')}"
        if graph.executable.draws:
            return reason_here("padding", f"{message}, and its random numbers depend on the shape", PAD_IT_YOURSELF)
        return reason_here("padding", message, fix or cure_for("padding", message) or self.usual_fix)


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
