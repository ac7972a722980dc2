"""What `eager` and the conditionals do during a warm-up, a dry run or a capture. Elsewhere they are plain Python."""

import contextlib
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from graphreplay.backend import Arrays, Brancher, Tracer, call_observed
from graphreplay.function.state import observer
from graphreplay.function.values import pytree
from graphreplay.reasons import REAL_CALLS, Reason, reason_here, refuse

_NO_VIEW = "Return a clone(), or take the view outside that function."


class EagerCall(NamedTuple):
    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    is_local: bool  # the function was marked during this call, and so may have been made in it


class Returned(NamedTuple):
    """What an eager call returned."""

    structure: Any
    arrays: list[Any]  # but for those that it was given
    kept: Sequence[bool] = ()  # which of those it held on to

    @classmethod
    def of(cls, value: Any, arrays: Arrays, given: Sequence[Any] = ()) -> "Returned":
        found: list[Any] = []
        # An array that a copy would not stand for is state, as it is among arguments.
        structure = pytree.split(
            value, lambda v: isinstance(v, arrays.array_types) and arrays.describe(v), found, given
        )
        return cls(structure, found)

    def outcome(self, arrays: Arrays) -> tuple[Any, ...]:
        return self.structure, *map(arrays.describe, self.arrays)


def arrays_given(args: Sequence[Any], kwargs: dict[str, Any], arrays: Arrays) -> list[Any]:
    return Returned.of((*args, *kwargs.values()), arrays).arrays


class FlowHandler:
    """Receives this thread's eager calls and conditionals inside its block."""

    brancher: Brancher | None = None

    def __init__(self) -> None:
        self.token = object()

    def call_eagerly(self, call: EagerCall) -> Any:
        raise NotImplementedError

    def run_body(self, function: Callable[..., Any], args: Sequence[Any]) -> Any:
        return call_observed(function, *args)

    def __enter__(self) -> None:
        self._outer, this_thread.handler = this_thread.handler, self

    def __exit__(self, *error: object) -> None:
        this_thread.handler = self._outer


class _HandlerOfThread(threading.local):
    handler: FlowHandler | None = None


this_thread = _HandlerOfThread()


@contextlib.contextmanager
def unobserved() -> Iterator[None]:
    """Graphed functions in the block run plainly, as they do wherever the call around them is observed."""
    outer = this_thread.handler, observer.this_thread.observer
    this_thread.handler, observer.this_thread.observer = None, observer.PASSTHROUGH
    try:
        yield
    finally:
        this_thread.handler, observer.this_thread.observer = outer


class WarmupHandler(FlowHandler):
    """Keeps what eager calls return, because a capture cannot make them."""

    def __init__(self, tracer: Tracer, arrays: Arrays) -> None:
        super().__init__()
        self._tracer, self._arrays = tracer, arrays
        self.returns: list[Returned | None] = []  # None if it raised
        self.refusal: Reason | None = None

    def call_eagerly(self, call: EagerCall) -> Any:
        arrays = self._arrays
        self.returns.append(None)
        with self._tracer.suspended(), unobserved():
            given = arrays_given(call.args, call.kwargs, arrays)
            before, probe = list(map(arrays.describe, given)), arrays.probe(given)
            try:
                result = self.result_of(call)
            finally:
                kept, uses_gradients = probe()
            structure, found, _ = Returned.of(result, arrays, given)
            if uses_gradients:
                self.refusal = reason_here("gradients", "an eager function hooks or differentiates its argument")
            if any(arrays.shares_memory(each, given) for each in found):
                self.refusal = reason_here("eager_call", "an eager function returns a view of its argument", _NO_VIEW)
            if list(map(arrays.describe, given)) != before:
                self.refusal = reason_here("tensor_metadata", "an eager function reshapes a tensor that it is given")
            self.returns[-1] = Returned(structure, list(map(arrays.alias, found)), kept)
        return result

    def result_of(self, call: EagerCall) -> Any:
        return call.function(*call.args, **call.kwargs)


class DryRunHandler(FlowHandler):
    def call_eagerly(self, call: EagerCall) -> Any:
        message = "it calls an eager function, which a dry run could not undo"
        raise refuse("eager_call", message, REAL_CALLS)
