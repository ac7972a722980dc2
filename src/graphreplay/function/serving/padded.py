"""A call that replays on padded arguments, once that has been seen to change nothing."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

from graphreplay.backend import Backend
from graphreplay.function.outcome import Outcome, PlainCall, difference, leaves_of
from graphreplay.function.plain import PlainCalls
from graphreplay.function.serving.padding import Padding
from graphreplay.function.signature import Roles
from graphreplay.function.variants import Function, Replay
from graphreplay.reasons import Reason, Refusal, reason_here

# A little padding can change a result by less than the tolerance, so this much more is checked again.
_RECHECK_FACTOR = 4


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

    def use(self, graph: Replay, replay: Callable[[], Any], try_out: Callable[[], Any]) -> Any:
        """`try_out` replays without being counted."""
        # A graph that suits a padded batch may not suit a padded length.
        padded = frozenset(self._added)
        known = graph.paddings.get(padded, dict.fromkeys(padded, 0))
        if isinstance(known, dict) and any(self._added[name] > _RECHECK_FACTOR * known[name] for name in padded):
            refusal = self._compare_results(graph, try_out) if graph.is_pure else self._compare_dry_runs(graph)
            known = graph.paddings[padded] = refusal or {name: max(known[name], self._added[name]) for name in padded}
        if isinstance(known, Reason):
            self._plain.tell(known)
            return self.plainly()
        return self._padding.finish(replay())

    def _compare_results(self, graph: Replay, try_out: Callable[[], Any]) -> Reason | None:
        """Neither call has an effect."""
        args, kwargs = self._padding.arguments
        roles = Roles(self._backend.arrays)
        results = self._function(*args, **kwargs), self._padding.finish(try_out())
        return self._verdict(graph, *(dict(leaves_of(each, "the result", roles, set())) for each in results))

    def _compare_dry_runs(self, graph: Replay) -> Reason | None:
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
            return dataclasses.replace(refusal.reason, message=message)
        return self._verdict(graph, *outcomes)

    def _verdict(self, graph: Replay, want: Outcome, got: Outcome) -> Reason | None:
        arrays = self._backend.arrays
        compare = functools.partial(arrays.scaled_difference, coarse=graph.program.rounds_coarsely)
        found = difference(got, want, Roles(arrays), compare)
        if found is None:
            return None
        sizes = self._padding.sizes
        change = " and ".join(f"'{name}' from {sizes[name]} to {self._bucket[name]}" for name in self._added)
        cause = ", and its random numbers depend on the shape" * graph.program.draws
        return reason_here("padding", f"padding {change} changes {found.rstrip('.')}{cause}")
