"""A call's Python effects: which changes are its own, undoing them, and repeating them."""

from collections.abc import Sequence
from typing import Any

from graphreplay.function.rebuild import Blueprint, Builder
from graphreplay.function.shapes import Layout, Shape, shape_of
from graphreplay.function.state.code import facts_of
from graphreplay.function.state.observer import blame
from graphreplay.function.state.places import Linked, Place
from graphreplay.function.state.walk import Walk
from graphreplay.function.state.watches import WHOLE, Change, Contents, Memo, same
from graphreplay.reasons import Reason

# Ways to assign an attribute or a variable that the bytecode does not name.
_ASSIGNERS = {"setattr", "delattr", "vars", "globals", "exec", "__dict__", "__setattr__", "__delattr__"}


class Changes:
    """The net change to the watched state over one call."""

    def __init__(self, walk: Walk, other_threads: bool, written_before: frozenset[Any] = frozenset()) -> None:
        self._walk = walk
        self.own: list[Change] = []
        self.others: list[Change] = []  # made by other threads meanwhile
        grown = [watch for watch in walk.watches if type(watch) is Memo and watch.grew()]
        self._with_arrays = [memo for memo in grown if memo.may_hold(walk.arrays.array_types)]
        self.filled_a_cache, self.cached_an_array = bool(grown), bool(self._with_arrays)
        for watch in [*walk.watches, *walk.unguarded]:
            if type(watch) is Memo or (watch.holds() and not (isinstance(watch, Contents) and watch.loose)):
                continue
            for change in watch.changes():
                own = not other_threads or change.slot in written_before or self._could_have_made(change)
                (self.own if own else self.others).append(change)

    def _could_have_made(self, change: Change) -> bool:
        watch, walk = change.watch, self._walk
        if not isinstance(watch, Contents):
            return True
        if not walk.is_read(watch, change.key):
            return False
        # A backward pass assigns gradients without any Python.
        if isinstance(watch.place, Linked) and walk.reach.values & set(watch.place.link.triggers) - {change.key}:
            return True
        codes = walk.codes
        if not watch.place.by_name:
            return any(facts_of(code).writes_items for code in codes)
        return any(
            change.key in facts_of(code).stores or not _ASSIGNERS.isdisjoint(code.co_names)
            for code in codes
            if code not in walk.arrays.attribute_code or code.co_name != "__getattr__"
        )

    def refusal(self) -> Reason | None:
        for change in self.own:
            if change.watch.refusal_kind:
                return blame(change.watch.refusal_kind, f"during the call {change}", change.path, self._walk.codes)
        seeders = self._walk.reach.names & {"seed", "setstate", "set_state"}
        if seeders and any(each.refusal_kind == "host_random" for each in self._walk.unguarded):
            return blame("host_random", "it seeds a host generator", ("", "", min(seeders)), self._walk.codes)
        return None

    def undo(self, keep_caches: bool = False) -> None:
        for change in reversed(self.own):
            change.watch.undo(change)
        # An array that was cached during a capture holds no values.
        for memo in () if keep_caches else self._with_arrays:
            memo.clear()


class ArgumentContainers:
    """The copies of the caller's containers that a capture works on, and how they were at its start."""

    def __init__(self, copies: dict[int, Any]) -> None:
        self._before: list[tuple[int, Any, Shape, Layout, list[Any]]] = []
        for position, copy in copies.items():
            shape = shape_of(type(copy))
            assert shape is not None
            self._before.append((position, copy, shape, *shape.split(copy)))

    def changed(self) -> list[tuple[int, Shape, Layout, list[Any]]]:
        found = []
        for position, copy, shape, old_layout, old_children in self._before:
            layout, children = shape.split(copy)
            if layout != old_layout or not all(map(same, old_children, children)):
                found.append((position, shape, layout, children))
        return found


class Effects:
    """Repeats a captured call's assignments, with each replay's own values."""

    def __init__(
        self,
        blueprint: Blueprint,
        assignments: Sequence[tuple[Place, Any, Any]],
        containers: Sequence[tuple[int, Shape, Layout, list[Any]]],
    ) -> None:
        self._keys: list[tuple[Place, Any, Builder]] = []
        self._wholes: list[tuple[Place, dict[Any, Builder]]] = []
        for place, key, value in assignments:
            if key is WHOLE:
                blueprint.check_keys(list(value))
                self._wholes.append((place, {name: blueprint.builder(item) for name, item in value.items()}))
            else:
                self._keys.append((place, key, blueprint.builder(value)))
        self._containers = []
        for position, shape, layout, children in containers:
            blueprint.check_keys(layout.keys or ())
            self._containers.append((position, shape, layout, [blueprint.builder(child) for child in children]))

    def __bool__(self) -> bool:
        return bool(self._keys or self._wholes or self._containers)

    def apply(self, arguments: Sequence[Any], outputs: Sequence[Any], made: dict[int, Any]) -> None:
        for place, key, build in self._keys:
            place.put(key, build(arguments, outputs, made))
        for place, builders in self._wholes:
            place.replace({key: build(arguments, outputs, made) for key, build in builders.items()})
        for position, shape, layout, parts in self._containers:
            shape.fill(arguments[position], layout, [build(arguments, outputs, made) for build in parts])
