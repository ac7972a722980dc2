"""Makes the eager calls of a replay, and lets a plain call take over at one that goes another way."""

import functools
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from types import FunctionType, MethodType
from typing import Any

from graphreplay.backend import Resumption
from graphreplay.function.cache.entries import CacheEntry
from graphreplay.function.flow.handlers import EagerBreak, EagerCall, Returned, WarmupHandler, arrays_given
from graphreplay.function.state.observer import PASSTHROUGH, this_thread
from graphreplay.function.state.places import Place
from graphreplay.function.state.watches import WHOLE, Contents
from graphreplay.function.values import pytree
from graphreplay.function.values.constants import same
from graphreplay.function.values.containers import container_type
from graphreplay.function.values.signature import ARRAY, Roles
from graphreplay.ir.expr import Made


@dataclass
class EagerMismatch:
    """An eager call that did not go as the one in the warm-up."""

    roles: Roles
    site: EagerBreak
    given: list[Any]  # the function, its arguments, and the values that were assigned for it
    before: dict[int, tuple[Any, Any]]  # the containers among those, by id, each with its parts before the call
    result: Any
    error: BaseException | None
    redo: list[Callable[[], object]]
    undo: list[Callable[[], object]] = field(default_factory=list)
    returned: Returned | None = None  # set only if its result is all that differs

    def hand_over(self, call: EagerCall) -> Any:
        """Give the plain call, which has made its own arguments, all that the eager call did."""
        assigned = [_get(place, key) for place, key, _ in self.site.assigned]
        own = [call.function, *call.args, *call.kwargs.values(), *assigned]
        mapped: dict[int, Any] = {}  # the plain call's objects, by the ids of the replay's
        for old, new in zip(self.given, own, strict=True):
            self._pair(old, new, mapped)
        for identity, (old, parts) in self.before.items():
            if (kind := container_type(type(old))) and kind.mutable and _differ(parts, now := kind.split(old)):
                kind.fill(mapped.get(identity, old), now[0], [mapped.get(id(each), each) for each in now[1]])
        for redo in self.redo:
            redo()
        if self.error is not None:
            error, self.error = self.error, None
            raise error
        if any(id(each) in mapped for each in Returned.of(self.result, self.roles.arrays).arrays):
            return pytree.copy_containers(self.result, self.roles, mapped)
        return mapped.get(id(self.result), self.result)

    def _pair(self, old: Any, new: Any, mapped: dict[int, Any]) -> None:
        if type(old) is MethodType:
            self._pair(old.__self__, new.__self__, mapped)
        elif old is not new and id(old) not in mapped and (id(old) in self.before or self.roles.of(old) is ARRAY):
            mapped[id(old)] = new
            if id(old) in self.before:
                for pair in zip(self.before[id(old)][1][1], _parts_of(new)[1], strict=False):
                    self._pair(*pair, mapped)


class EagerCallRunner:
    """Makes the eager calls of one replay, and notices any that does not go as in the warm-up."""

    __slots__ = ("_arguments", "_graph", "_latest", "_roles")

    def __init__(self, graph: CacheEntry, arguments: Sequence[Any], roles: Roles) -> None:
        self._graph, self._arguments, self._roles = graph, arguments, roles
        self._latest: Any = None

    def call(self, index: int, given: list[Any]) -> list[Any] | None:
        graph, arguments, made = self._graph, self._arguments, {}  # type: ignore[var-annotated]
        site = graph.eager_breaks[index]
        function = site.function.evaluate(arguments, given, made)
        args = [expr.evaluate(arguments, given, made) for expr in site.args]
        kwargs = site.kwargs and {name: expr.evaluate(arguments, given, made) for name, expr in site.kwargs.items()}
        # Each with the value that it had, and the one that the eager call finds.
        slots: Any = [(slot.place, slot.key, value := slot.get(), value) for slot in graph.unguarded_slots]
        if site.assigned:
            slots = self._assign(site, slots, given, made)
        edited = [*made.values(), *map(arguments.__getitem__, graph.containers)] if made or graph.containers else ()
        before = {id(each): (each, _parts_of(each)) for each in edited} if edited else {}

        # Conditions on global settings may be false here, inside the call's own modes. Only a change counts.
        conditions = graph.executable.conditions.values()
        held = conditions and list(map(operator.call, conditions))

        result, error, outer = None, None, this_thread.observer
        this_thread.observer = PASSTHROUGH
        try:
            result = function(*args, **kwargs)
        except BaseException as raised:
            error = raised
        this_thread.observer = outer

        redo = self._restore_slots(slots) if slots else []
        is_as_expected = graph.guards.hold() or self._ignore_unread_changes()
        if conditions:
            is_as_expected &= held == list(map(operator.call, conditions))
        is_as_expected &= error is None and not (
            redo or (before and any(_differ(was, _parts_of(v)) for v, was in before.values()))
        )
        if is_as_expected and result is None and site.returns_none:
            return []
        # Kept even if all is as expected, since the graph may yet refuse the arrays.
        self._latest = site, function, args, kwargs, slots, before, result, error, redo, is_as_expected
        if not is_as_expected:
            return None
        roles = self._roles
        if site.returns_one_array and roles.of(result) is ARRAY:
            return [result] if roles.describe(result) == site.outcome[1] else None
        returned = Returned.of(result, roles.arrays, arrays_given(args, kwargs, roles.arrays))
        return returned.arrays if returned.outcome(roles.arrays) == site.outcome else None

    def mismatch(self) -> EagerMismatch:
        """Once the graph has diverged at an eager call."""
        site, function, args, kwargs, slots, before, result, error, redo, is_as_expected = self._latest
        self._latest = None
        shown = {(place, key): new for place, key, _, new in slots}
        given = [function, *args, *kwargs.values(), *(shown[each[:2]] for each in site.assigned)]
        mismatch = EagerMismatch(self._roles, site, given, before, result, error, redo)
        if is_as_expected:
            mismatch.returned = Returned.of(result, arrays := self._roles.arrays, arrays_given(args, kwargs, arrays))
        else:
            self._rewind(mismatch)
        return mismatch

    def _assign(self, site: EagerBreak, slots: Any, given: list[Any], made: Made) -> list[Any]:
        found = {each[:2]: each for each in slots}
        for place, key, expr in site.assigned:
            found[place, key] = place, key, _get(place, key), (new := expr.evaluate(self._arguments, given, made))
            _put(place, key, new)
        return list(found.values())

    def _restore_slots(self, slots: Sequence[Any]) -> list[Callable[[], object]]:
        """Returns what would repeat the eager call's own assignments to these."""
        redo: list[Callable[[], object]] = []
        for place, key, old, new in reversed(slots):
            now = _get(place, key)
            if not (same(tuple(now.items()), tuple(new.items())) if key is WHOLE else same(now, new)):
                redo.append(functools.partial(_put, place, key, now))
            if now is not old:
                _put(place, key, old)
        return redo

    def _ignore_unread_changes(self) -> bool:
        """An attribute that only the eager function reads need not be guarded."""
        graph = self._graph
        for change in graph.guards.changes():
            if isinstance(change.watch, Contents) and graph.is_unread(change):
                change.watch.loose.add(change.key)
        return graph.guards.hold_anew()

    def _rewind(self, mismatch: EagerMismatch) -> None:
        """The plain call must start in the state that the graph started in."""
        for change in self._graph.guards.changes():
            mismatch.redo.append(change.watch.redoer(change))
            mismatch.undo.append(functools.partial(change.watch.undo, change))
        for position in self._graph.containers:
            value, was = mismatch.before.pop(id(self._arguments[position]))
            kind = container_type(type(value))
            assert kind is not None
            mismatch.redo.append(functools.partial(kind.fill, value, *kind.split(value)))
            mismatch.undo.append(functools.partial(kind.fill, value, *was))


class ResumeHandler(WarmupHandler):
    """Up to the graph break, eager calls are not made again."""

    def __init__(
        self, resumption: Resumption, roles: Roles, eager_breaks: dict[int, EagerBreak], mismatch: EagerMismatch | None
    ) -> None:
        super().__init__(resumption, roles.arrays)
        self._resumption, self._eager_breaks, self._mismatch = resumption, iter(eager_breaks.values()), mismatch

    @property
    def brancher(self) -> Resumption | None:  # type: ignore[override]
        return self._resumption if self._resumption.is_behind else None

    def result_of(self, call: EagerCall) -> Any:
        if not self._resumption.is_behind:
            return super().result_of(call)
        if (arrays := self._resumption.pass_call()) is not None:
            given = arrays_given(call.args, call.kwargs, self._arrays)
            return pytree.join(next(self._eager_breaks).outcome[0], iter(arrays), given)
        assert self._mismatch is not None
        return self._mismatch.hand_over(call)


def _get(place: Place, key: Any) -> Any:
    return place.read() if key is WHOLE else place.get(key)


def _put(place: Place, key: Any, value: Any) -> None:
    if key is WHOLE:
        place.replace(value)
    else:
        place.put(key, value)


def _parts_of(value: Any) -> tuple[Any, list[Any]]:
    if type(value) is FunctionType:
        variables = [cell.cell_contents for cell in value.__closure__ or ()]
        return None, [value.__defaults__, value.__kwdefaults__, *variables]
    kind = container_type(type(value))
    return (None, []) if kind is None else kind.split(value)


def _differ(old: tuple[Any, list[Any]], new: tuple[Any, list[Any]]) -> bool:
    return old[0] != new[0] or not all(map(operator.is_, old[1], new[1]))
