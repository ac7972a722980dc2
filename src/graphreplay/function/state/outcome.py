"""All that a plain call returns and changes, in a form that can be compared. The call can be undone."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from graphreplay.backend import Backend
from graphreplay.errors import InputError
from graphreplay.function.recursion import Headroom
from graphreplay.function.state.changes import Changes
from graphreplay.function.state.observer import Observer
from graphreplay.function.state.ownership import Ownership
from graphreplay.function.state.walk import Walk
from graphreplay.function.state.watches import Contents, same, spell
from graphreplay.function.values.containers import container_type
from graphreplay.function.values.signature import ARRAY, CONSTANT, NUMBER, Arguments, FlatArgs, Roles

Outcome = dict[str, Any]  # values by their paths


def as_call(example: Any) -> Arguments:
    if isinstance(example, tuple):
        return example, {}
    if isinstance(example, Mapping):
        return (), dict(example)
    raise InputError(f"An example must be a tuple of arguments or a dict of keywords, not a {type(example).__name__}.")


class PlainCall:
    """With `stop`, whatever could not be undone raises Refusal before it happens."""

    def __init__(
        self, function: Callable[..., Any], example: Arguments, backend: Backend, ownership: Ownership, stop: bool
    ) -> None:
        self._example, self._roles = example, Roles(backend.arrays)
        self.walk = Walk(backend.arrays, (), trust_extensions=True)
        self.walk.add(function, "self")
        self.walk.add(example[0], "args")
        self.walk.add(example[1], "kwargs")
        self._arguments = FlatArgs(self._roles)
        self._arguments.add([example])
        self.trial = backend.dry_run(stop)
        self._observer = Observer(self.walk, self.trial, backend.arrays, ownership, stop)
        self.result: Any = None

    def run(self, function: Callable[..., Any]) -> None:
        observer = self._observer
        try:
            self.result = observer.run(function, *self._example)
        finally:
            self.untouched = self.trial.untouched(self.walk.reached_arrays)
            self.changes = Changes(self.walk, observer.ownership)
            self.can_be_undone = not (observer.refusal or self.trial.refusal or self.changes.refusal())

    def undo(self) -> None:
        self.changes.undo(keep_caches=True)
        self.trial.undo()

    @classmethod
    @contextlib.contextmanager
    def dry(
        cls, function: Callable[..., Any], example: Arguments, backend: Backend, run: Callable[..., Any]
    ) -> Iterator["PlainCall"]:
        """The call's effects last only for the block. `run` calls the function."""
        with Headroom(), Ownership(is_undone=True) as ownership:
            call = cls(function, example, backend, ownership, stop=True)
            try:
                call.run(run)
                yield call
            finally:
                call.undo()
                call.walk.close()

    @classmethod
    def real(cls, function: Callable[..., Any], example: Arguments, backend: Backend) -> "PlainCall":
        with Headroom(), Ownership(is_undone=False) as ownership:
            call = cls(function, example, backend, ownership, stop=False)
            call.run(function)
        return call

    def outcome(self, result: Any, changes: Changes) -> Outcome:
        values = {"the result": result, "args": self._example[0], "kwargs": self._example[1]}
        values.update((spell(change.path), change.new) for change in changes.own if isinstance(change.watch, Contents))
        values.update(
            (f"a tensor that it writes in place, {name}", each) for name, each in self.trial.written().items()
        )
        seen = self.walk.seen - self._arguments.positions.keys()
        return dict(leaf for path, value in values.items() for leaf in leaves_of(value, path, self._roles, seen))


def leaves_of(value: Any, path: str, roles: Roles, seen: set[int]) -> Iterator[tuple[str, Any]]:
    pending = [(path, value)]
    while pending:
        path, value = pending.pop()
        role, container = roles.of(value), container_type(type(value))
        if role is ARRAY:
            yield path, roles.arrays.copy(value)
        elif role is CONSTANT or role is NUMBER:
            yield path, value
        else:
            yield path, type(value)
            if container is not None and not (container.mutable and id(value) in seen):
                seen.add(id(value))
                layout, children = container.split(value)
                pending += reversed(list(zip((path + label for label in layout.labels()), children, strict=True)))


def difference(got: Outcome, want: Outcome, roles: Roles, compare: Callable[[Any, Any], str | None]) -> str | None:
    for path in want | got:
        if path not in want or path not in got:
            return f"{path}, which only the {'plain' if path in want else 'graphed'} call has."
        if roles.of(want[path]) is ARRAY and roles.of(got[path]) is ARRAY:
            if found := compare(got[path], want[path]):
                return f"{path}: {found}"
        elif not same(got[path], want[path]):
            return f"{path}: {got[path]!r} against {want[path]!r}."
    return None
