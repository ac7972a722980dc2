"""All that a plain call returns and changes, in a form that can be compared. The call can be undone."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Self

from graphreplay.backend import Backend, DryRun
from graphreplay.errors import InputError
from graphreplay.function.recursion import Headroom
from graphreplay.function.state.observed_run import CarriedState, Changes, ObservedRun
from graphreplay.function.state.ownership import Ownership
from graphreplay.function.state.walk import Walk
from graphreplay.function.state.watches import spell
from graphreplay.function.values.constants import same
from graphreplay.function.values.pytree import descendants
from graphreplay.function.values.signature import ARRAY, CONSTANT, NUMBER, Arguments, Function, Roles, flatten

Outcome = dict[str, Any]  # values by their paths


class ComparableCall(ObservedRun):
    tracer: DryRun

    def __init__(
        self, function: Function, example: Arguments, backend: Backend, ownership: Ownership, stop: bool
    ) -> None:
        self._example, self._roles = example, Roles(backend.arrays)
        walk = Walk(backend.arrays, (), trust_extensions=True)
        for name, root in (("self", function), ("args", example[0]), ("kwargs", example[1])):
            walk.add(root, name)
        self._arguments = flatten([example], self._roles)
        super().__init__(walk, backend.dry_run(stop), backend, ownership, CarriedState(), stop)

    def run(self, function: Function) -> None:
        try:
            self.result = self.observer.run(function, *self._example)
        finally:
            self.untouched = self.tracer.untouched(self.walk.reached_arrays)
            self.finish()
            self.can_be_undone = not (self.observer.refusal or self.tracer.refuse.first or self.changes.refusal())

    def undo(self, keep_caches: bool = True) -> None:
        super().undo(keep_caches)
        self.tracer.undo()

    @classmethod
    @contextlib.contextmanager
    def dry(cls, function: Function, example: Arguments, backend: Backend, run: Function) -> Iterator[Self]:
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
    def real(cls, function: Function, example: Arguments, backend: Backend) -> Self:
        with Headroom(), Ownership(is_undone=False) as ownership:
            call = cls(function, example, backend, ownership, stop=False)
            call.run(function)
        return call

    def outcome(self, result: Any, changes: Changes, arguments: Sequence[Any] = ()) -> Outcome:
        """These `arguments` are listed only as such, and not among what it writes too."""
        values = {"the result": result, "args": self._example[0], "kwargs": self._example[1]}
        values.update((spell(each.path), each.new) for each in changes.writes())
        for name, each in self.tracer.written().items():
            if not (arguments and self._roles.arrays.shares_memory(each, arguments)):
                values[f"a tensor that it writes in place, {name}"] = each
        return outcome_of(values, self._roles, self._state())

    def arrays_handed_out(self) -> list[Any]:
        """Those that it returns, stores or leaves in its arguments, in an order that holds for other calls."""
        stored = {spell(each.path): each.new for each in self.changes.writes()}
        values = self.result, *map(stored.get, sorted(stored)), self._example
        found = descendants(values, "", self._roles, self._state())
        return [value for _, value in found if self._roles.of(value) is ARRAY]

    def _state(self) -> set[int]:
        return self.walk.seen - self._arguments.positions.keys()


def outcome_of(values: dict[str, Any], roles: Roles, seen: set[int]) -> Outcome:
    """Copies of the arrays in these values, their constants, and the types of all else."""
    outcome = {}
    for root, each in values.items():
        for path, value in descendants(each, root, roles, seen):
            role = roles.of(value)
            is_constant = role is CONSTANT or role is NUMBER
            outcome[path] = roles.arrays.copy(value) if role is ARRAY else value if is_constant else type(value)
    return outcome


def as_call(example: Any) -> Arguments:
    if isinstance(example, tuple):
        return example, {}
    if isinstance(example, Mapping):
        return (), dict(example)
    raise InputError(f"An example must be a tuple of arguments or a dict of keywords, not a {type(example).__name__}.")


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
