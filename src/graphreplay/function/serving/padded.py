"""A call that replays on padded arguments, once that has been seen to change nothing."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

from graphreplay.backend import Backend
from graphreplay.errors import InputError
from graphreplay.function.outcome import Outcome, PlainCall, difference, leaves_of
from graphreplay.function.plain import PlainCalls
from graphreplay.function.serving.padding import Padding
from graphreplay.function.signature import Call, Roles
from graphreplay.function.variants import Function, Replay
from graphreplay.reasons import Reason, Refusal, reason_here

# A little padding can change a result by less than the tolerance, so this much more is checked again.
_RECHECK_FACTOR = 4
_NOT_MADE = object()
_APART = "Pass a clone() of that argument."
_UNCUT = "Pad the arguments yourself, or graph only the parts without control flow."


class PaddedCall:
    """Until its graph is there and has passed, the true call runs plainly."""

    is_ahead = False

    def __init__(
        self, function: Function, padding: Padding, bucket: dict[str, int], plain: PlainCalls, backend: Backend
    ) -> None:
        self._function, self._padding, self._bucket = function, padding, bucket
        self._plain, self._backend = plain, backend
        self._added = {name: bucket[name] - size for name, size in padding.sizes.items() if size != bucket[name]}

    def plainly(self) -> Any:
        return self._plain.run(*self._padding.arguments)

    def use(self, graph: Replay, call: Call, replay: Callable[[], Any]) -> Any:
        # A graph that suits a padded batch may not suit a padded length, and squeeze() treats a size of 1 apart.
        padded = frozenset((name, self._padding.sizes[name] == 1) for name in self._added)
        known = graph.paddings.get(padded, dict.fromkeys(self._added, 0))
        if graph.program.has_flow:
            known = reason_here("padding", "padding could change the path that it takes", _UNCUT)
        elif not graph.program.accepts_unpadded(self._padding.unpadded(call.arrays)):
            known = reason_here("padding", "a padded argument shares memory that the call writes", _APART)
        if isinstance(known, Reason):
            self._plain.tell(known)
            return self.plainly()
        if all(added <= _RECHECK_FACTOR * known[name] for name, added in self._added.items()):
            return self._padding.finish(replay())

        checked = {name: max(known[name], added) for name, added in self._added.items()}
        if graph.is_pure:
            result, refusal = self._compare_results(graph, call)
        elif self._plain.others_finish():
            result, refusal = self._compare_dry_runs(graph, replay)
        else:
            return self.plainly()
        graph.paddings[padded] = refusal or checked
        if refusal is not None:
            self._plain.tell(refusal)
        return self.plainly() if result is _NOT_MADE else result

    def _compare_results(self, graph: Replay, call: Call) -> tuple[Any, Reason | None]:
        """The graph has no effect, so the unpadded call can be the real one."""
        arrays, roles = self._backend.arrays, Roles(self._backend.arrays)
        given = self._padding.unpadded(call.arrays)
        counts = list(map(arrays.write_count, given))
        result = self.plainly()
        if not graph.guards.hold() or list(map(arrays.write_count, given)) != counts:
            return result, reason_here("padding", "without padding it has an effect that the padded call lacks")
        want, replayed = dict(leaves_of(result, "the result", roles, set())), self._padding.finish(graph.run(call))
        if refusal := self._verdict(graph, want, dict(leaves_of(replayed, "the result", roles, set()))):
            return result, refusal
        self._plain.count_as_replay(graph)
        return replayed, None

    def _compare_dry_runs(self, graph: Replay, replay: Callable[[], Any]) -> tuple[Any, Reason | None]:
        padding, outcomes = self._padding, []

        def padded_call(*args: Any, **kwargs: Any) -> Any:
            again = padding.like(args, kwargs)
            args, kwargs = again.resized(self._bucket)
            return again.finish(self._function(*args, **kwargs))

        try:
            for run in (self._function, padded_call):
                with PlainCall.dry(self._function, padding.arguments, self._backend, run) as call:
                    outcomes.append(call.outcome(call.result, call.changes))
        except Refusal as refusal:
            message = f"padding cannot be checked without an effect: {refusal.reason.message}"
            return _NOT_MADE, dataclasses.replace(refusal.reason, message=message)
        except InputError:
            raise
        except Exception as error:
            failure = reason_here("padding", f"checking the padding raised {type(error).__name__}")
        else:
            found = self._verdict(graph, *outcomes)
            return _NOT_MADE if found else padding.finish(replay()), found
        # If the call itself is at fault, it raises here, with its effects, and the next call is checked.
        return self.plainly(), failure

    def _verdict(self, graph: Replay, want: Outcome, got: Outcome) -> Reason | None:
        arrays = self._backend.arrays
        compare = functools.partial(arrays.scaled_difference, tolerance=graph.program.tolerance)
        found = difference(got, want, Roles(arrays), compare)
        if found is None:
            return None
        sizes = self._padding.sizes
        change = " and ".join(f"'{name}' from {sizes[name]} to {self._bucket[name]}" for name in self._added)
        cause = ", and its random numbers depend on the shape" * graph.program.draws
        return reason_here("padding", f"padding {change} changes {found.rstrip('.')}{cause}")
