"""A call that has no graph yet and runs under the observer, to warm up or to be captured."""

import traceback
from collections.abc import Callable
from typing import Any, Protocol, Self

from graphreplay.function.cache.entries import CacheEntry
from graphreplay.function.cache.signature_cache import SignatureCache
from graphreplay.function.engine import Engine
from graphreplay.function.recursion import Headroom
from graphreplay.function.state.observer import blame
from graphreplay.function.state.walk import Walk
from graphreplay.function.values.containers import ContainerType
from graphreplay.function.values.signature import CONSTANT, METHOD, STATE, Arguments, FlatArgs, argument_names, paths
from graphreplay.reasons import Reason, reason_among


class SubstituteCall(Protocol):
    """Stands for the user's call while another one is graphed: its padded form, or an example for `precapture`."""

    is_example: bool

    def plainly(self) -> Any: ...

    def use(self, graph: CacheEntry, flat: FlatArgs, replay: Callable[[], Any]) -> Any: ...


class ObservedCall:
    """A block that ends the call. On leaving it, other threads get their turn and the policy learns what happened."""

    def __init__(
        self,
        engine: Engine,
        given: Arguments,
        flat: FlatArgs,
        cache: SignatureCache,
        substitute: SubstituteCall | None = None,
    ) -> None:
        self.engine, self.given, self.flat, self.cache, self.substitute = engine, given, flat, cache, substitute
        self.slots = list(cache.carried.values())
        self.expected_writes: frozenset[Any] | None = None  # those that a capture should make, if that is known
        self._walks: list[Walk] = []
        self._headroom = Headroom()

    def __enter__(self) -> Self:
        self.engine.observed_calls += 1
        self._headroom.__enter__()
        return self

    def __exit__(self, *error: object) -> None:
        try:
            self.engine.capture_lock.release()
            self.close()
        finally:
            self._headroom.__exit__()
            with self.engine.mutex:
                self.engine.policy.learn(self.cache)

    def close(self) -> None:
        while self._walks:
            self._walks.pop().close()

    def plainly(self) -> Any:
        return self.engine.plain.run(*self.given) if self.substitute is None else self.substitute.plainly()

    def start_walk(self) -> Walk:
        """From the function and the objects among its arguments."""
        engine, flat, (args, kwargs) = self.engine, self.flat, self.given
        walk = Walk(engine.backend.arrays, self.cache.carried, trust_extensions=engine.options.key is not None)
        names = argument_names(engine.function, len(args), kwargs)
        state_paths = [path for path, token in paths(flat.tokens, names) if token[0] is STATE or token[0] is METHOD]
        for state, path in zip(flat.states, state_paths, strict=True):
            walk.add(state, path, weak=True)
        walk.add(engine.function, "self")
        for token in flat.tokens:
            if type(token[0]) is ContainerType:
                walk.add((token[0].cls, token[1].keys, token[1].setting), "a container among its arguments")
            elif token[0] is CONSTANT:
                walk.add(token[2], token[1].__name__)
        if (context := engine.backward_context) is not None:
            walk.add_unwatched(context.own_arrays)
            for root in context.roots:
                walk.add(root, "self")
            walk.preload(context.ran, context.reach)
        self._walks.append(walk)
        return walk


def reason_for_error(error: Exception, kind: str, message: str) -> Reason:
    """The error's summary takes the place of {} in the message."""
    places = [(frame.f_code.co_filename, line) for frame, line in traceback.walk_tb(error.__traceback__)]
    places = places[::-1] + [(frame.f_code.co_filename, line) for frame, line in traceback.walk_stack(None)]
    summary = f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0].rstrip('.')}"
    return reason_among(kind, message.replace("{}", summary), places)


def at_function(reason: Reason | None, walk: Walk) -> Reason | None:
    """Move a reason found after the call from the caller's line to the function."""
    if reason is None or reason.kind in ("unreachable_tensor", "other_stream"):
        return reason
    return blame(reason.kind, reason.message, "", walk.codes, fix=reason.fix)
