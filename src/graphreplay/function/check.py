"""Comparing a graphed function with the plain one, for users' own tests."""

import copy
import dataclasses
from collections.abc import Callable, Iterable
from typing import Any

from graphreplay.backend import Backend
from graphreplay.errors import GraphError, InputError, UnsupportedError
from graphreplay.function.backends import find_backend
from graphreplay.function.options import Options
from graphreplay.function.state.observed_run import Changes
from graphreplay.function.state.outcome import ComparableCall, as_call, difference
from graphreplay.function.values.signature import Arguments, Roles, flatten
from graphreplay.function.wrapper import engine_of, required_engine, wrap
from graphreplay.reporting.report import Report

# Beyond warm-up: one call for the state to settle, the capture, and a replay.
_EXTRA_ROUNDS = 3


class MismatchError(GraphError, AssertionError):
    """A graphed call differed from the plain one."""


def check(
    fn: Callable[..., Any], examples: Iterable[Any], *, rtol: float | None = None, atol: float | None = None
) -> Report:
    """Call `fn` plainly and graphed on each example, several times over, and raise if they ever differ.

    An example is a tuple of arguments or a dict of keywords. Results, writes to arguments and writes to state
    are compared. Each plain call is undone, so only the graphed calls take effect. A function that is not yet
    graphed is tried on the GPU if it uses one, and otherwise on the rehearsal backend.
    """
    calls = [as_call(example) for example in examples]
    if not calls:
        raise InputError("examples must hold at least one tuple of arguments or dict of keywords.")
    for name, tolerance in (("rtol", rtol), ("atol", atol)):
        if tolerance is not None and not (isinstance(tolerance, int | float) and tolerance >= 0):
            raise InputError(f"{name} must be a number, 0 or more, or None, not {tolerance!r}.")
    wrapper, backend = _with_backend(fn, calls[0])
    engine = required_engine(wrapper)
    for _ in range(engine.options.warmup + _EXTRA_ROUNDS):
        for number, call in enumerate(calls):
            found = _compare(wrapper, _copied(call, backend), backend, rtol, atol)
            if found is not None:
                raise MismatchError(
                    f"On example {number}, graphed and plain calls differ in {found}\n{engine.report()}"
                )
    return engine.report()


def _with_backend(function: Callable[..., Any], example: Arguments) -> tuple[Any, Backend]:
    """The wrapper itself if it has a backend, or else a new one."""
    options = Options()
    if (engine := engine_of(function)) is not None:
        if not isinstance(backend := find_backend(engine.options.chosen_backend()), tuple):
            return function, backend
        function, options = engine.function, engine.options
    backend = find_backend("auto")
    if isinstance(backend, tuple) or not _uses_device(function, _copied(example, backend), backend):
        backend = find_backend("rehearsal")
    if isinstance(backend, tuple):
        raise UnsupportedError(f"Nothing can be checked: {backend[1]}.")
    return wrap(function, dataclasses.replace(options, backend=backend.name)), backend


def _uses_device(function: Callable[..., Any], example: Arguments, backend: Backend) -> bool:
    plain = ComparableCall.real(function, example, backend)
    if plain.can_be_undone:
        plain.undo()
    return plain.tracer.idleness(plain.walk.reached_arrays) is None


def _copied(example: Arguments, backend: Backend) -> Arguments:
    """The function may write to its arguments. Objects that are state must stay themselves."""
    flat = flatten([example], Roles(backend.arrays))
    memo = {id(state): state for state in flat.states}
    uncopyable = [each for each in flat.arrays if backend.arrays.is_adapted(each) or each.grad_fn]
    memo.update((id(array), backend.arrays.copy(array)) for array in uncopyable)
    return copy.deepcopy(example, memo)


def _compare(wrapper: Any, example: Arguments, backend: Backend, rtol: float | None, atol: float | None) -> str | None:
    # A wrapper that is called while it is being observed only calls what it wraps.
    engine = required_engine(wrapper)
    plain_calls = engine.stats.eager_calls
    plain = ComparableCall.real(wrapper, example, backend)
    engine.stats.eager_calls = plain_calls
    want, replays = plain.outcome(plain.result, plain.changes), engine.stats.replays
    if plain.can_be_undone:
        plain.undo()
    untouched = [(array, backend.arrays.write_count(array)) for array in plain.untouched]
    result = wrapper(*example[0], **example[1])
    got = plain.outcome(result, Changes(plain.walk, None))
    if any(backend.arrays.write_count(array) != count for array, count in untouched):
        got["a tensor written in place"] = None
    if not plain.can_be_undone and engine.stats.replays == replays:
        return None
    return difference(
        got, want, Roles(backend.arrays), lambda *pair: backend.arrays.difference(pair[0], pair[1], rtol, atol)
    )
