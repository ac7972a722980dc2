"""Comparing a graphed function with the plain one, for users' own tests."""

import copy
import dataclasses
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from graphreplay.backend import Backend
from graphreplay.errors import GraphError, InputError, UnsupportedError
from graphreplay.function.backends import find_backend
from graphreplay.function.effects import Changes
from graphreplay.function.options import Options
from graphreplay.function.report import Report
from graphreplay.function.shapes import shape_of
from graphreplay.function.signature import ARRAY, CONSTANT, NUMBER, Call, Roles
from graphreplay.function.state.observer import Observer
from graphreplay.function.state.walk import Walk
from graphreplay.function.state.watches import Contents, same, spell
from graphreplay.function.wrapper import engine_of, wrap

Example = tuple[tuple[Any, ...], dict[str, Any]]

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
    calls = [_as_call(example) for example in examples]
    if not calls:
        raise InputError("examples must hold at least one tuple of arguments or dict of keywords.")
    for name, tolerance in (("rtol", rtol), ("atol", atol)):
        if tolerance is not None and not (isinstance(tolerance, int | float) and tolerance >= 0):
            raise InputError(f"{name} must be a number, 0 or more, or None, not {tolerance!r}.")
    engine = engine_of(fn)
    if engine is not None and not isinstance(backend := find_backend(engine.options.chosen_backend()), tuple):
        wrapper = fn
    else:
        target = fn if engine is None else engine.function
        options = Options() if engine is None else engine.options
        wrapper, backend = _wrap(target, options, calls[0])
        engine = engine_of(wrapper)
    assert engine is not None
    for _ in range(engine.options.warmup + _EXTRA_ROUNDS):
        for number, call in enumerate(calls):
            difference = _compare(wrapper, _copied(call, backend), backend, rtol, atol)
            if difference is not None:
                raise MismatchError(
                    f"On example {number}, graphed and plain calls differ in {difference}\n{engine.report()}"
                )
    return engine.report()


def _as_call(example: Any) -> Example:
    if isinstance(example, tuple):
        return example, {}
    if isinstance(example, Mapping):
        return (), dict(example)
    raise InputError(f"An example must be a tuple of arguments or a dict of keywords, not a {type(example).__name__}.")


def _wrap(function: Callable[..., Any], options: Options, example: Example) -> tuple[Any, Backend]:
    backend = find_backend("auto")
    if isinstance(backend, tuple) or not _uses_device(function, _copied(example, backend), backend):
        backend = find_backend("rehearsal")
    if isinstance(backend, tuple):
        raise UnsupportedError(f"Nothing can be checked: {backend[1]}.")
    return wrap(function, dataclasses.replace(options, backend=backend.name)), backend


def _uses_device(function: Callable[..., Any], example: Example, backend: Backend) -> bool:
    plain = _PlainCall(function, example, backend)
    plain.undo()
    return plain.trial.idleness(plain.walk.reached_arrays) is None


def _copied(example: Example, backend: Backend) -> Example:
    """The function may write to its arguments. Objects that are state must stay themselves."""
    call = Call(Roles(backend.arrays))
    call.add([example])
    memo = {id(state): state for state in call.states}
    memo.update((id(array), backend.arrays.copy(array)) for array in call.arrays if getattr(array, "grad_fn", None))
    return copy.deepcopy(example, memo)


class _PlainCall:
    def __init__(self, function: Callable[..., Any], example: Example, backend: Backend) -> None:
        self.walk = Walk(backend.arrays, (), trust_extensions=True)
        self.walk.add(function, "self")
        self.walk.add(example[0], "args")
        self.walk.add(example[1], "kwargs")
        self.trial = backend.trial()
        observer = Observer(self.walk, self.trial, backend.arrays, stop=False)
        self.result = observer.run(function, *example)
        self.untouched = self.trial.untouched(self.walk.reached_arrays)
        self.changes = Changes(self.walk, observer.other_threads)
        self.can_be_undone = not (observer.refusal or self.trial.refusal or self.changes.refusal())

    def undo(self) -> None:
        if self.can_be_undone:
            self.changes.undo()
            self.trial.undo()


def _compare(wrapper: Any, example: Example, backend: Backend, rtol: float | None, atol: float | None) -> str | None:
    # A wrapper that is called while it is being observed only calls what it wraps.
    engine = engine_of(wrapper)
    assert engine is not None
    plain_calls = engine.journal.eager_calls
    plain = _PlainCall(wrapper, example, backend)
    engine.journal.eager_calls = plain_calls
    roles = Roles(backend.arrays)

    def outcome(result: Any, changes: Changes) -> dict[str, Any]:
        values = {"the result": result, "args": example[0], "kwargs": example[1]}
        values.update((spell(change.path), change.new) for change in changes.own if isinstance(change.watch, Contents))
        values.update((f"tensor {n} that it writes in place", each) for n, each in enumerate(plain.trial.written()))
        seen = plain.walk.glimpsed - arguments.positions.keys()
        return dict(leaf for path, value in values.items() for leaf in _leaves(value, path, roles, seen))

    arguments = Call(roles)
    arguments.add([example])
    want, replays = outcome(plain.result, plain.changes), engine.journal.replays
    plain.undo()
    untouched = [(array, backend.arrays.write_count(array)) for array in plain.untouched]
    result = wrapper(*example[0], **example[1])
    got = outcome(result, Changes(plain.walk, other_threads=False))
    if any(backend.arrays.write_count(array) != count for array, count in untouched):
        got["a tensor written in place"] = None
    if not plain.can_be_undone and engine.journal.replays == replays:
        return None
    for path in want | got:
        if path not in want or path not in got:
            return f"{path}, which only the {'plain' if path in want else 'graphed'} call has."
        if roles[type(want[path])] is ARRAY and roles[type(got[path])] is ARRAY:
            if difference := backend.arrays.difference(got[path], want[path], rtol, atol):
                return f"{path}: {difference}"
        elif not same(got[path], want[path]):
            return f"{path}: {got[path]!r} against {want[path]!r}."
    return None


def _leaves(value: Any, path: str, roles: Roles, seen: set[int]) -> Iterator[tuple[str, Any]]:
    role, shape = roles[type(value)], shape_of(type(value))
    if role is ARRAY:
        yield path, roles.arrays.copy(value)
    elif role is CONSTANT or role is NUMBER:
        yield path, value
    else:
        yield path, type(value)
        if shape is not None and not (shape.mutable and id(value) in seen):
            seen.add(id(value))
            layout, children = shape.split(value)
            for label, child in zip(layout.labels(), children, strict=True):
                yield from _leaves(child, path + label, roles, seen)
