"""A call's Python effects: which changes are its own, undoing them, and repeating them."""

import dataclasses
import operator
from collections import deque
from collections.abc import Sequence
from typing import Any

from graphreplay.function.effects.builder import Builder, ExprBuilder
from graphreplay.function.state.observer import blame
from graphreplay.function.state.ownership import Ownership
from graphreplay.function.state.places import Items, Members, Place
from graphreplay.function.state.walk import Walk
from graphreplay.function.state.watches import WHOLE, Change, Contents, Memo, same, spell
from graphreplay.function.values.containers import MISSING, ContainerLayout, ContainerType, container_type
from graphreplay.reasons import Reason

_BETWEEN = "Change that state between calls, or pass its value as an argument."
_AFTER = "Return the value, and append it after the call."


class Changes:
    """The net change to the watched state over one call."""

    def __init__(self, walk: Walk, ownership: Ownership | None) -> None:
        self._walk, self._ownership = walk, ownership
        self.own: list[Change] = []
        self.others: list[Change] = []  # made meanwhile by other threads, signal handlers or finalizers
        grown = [watch for watch in walk.watches if isinstance(watch, Memo) and watch.grew()]
        self._with_arrays = [memo for memo in grown if memo.may_hold(walk.arrays.array_types)]
        self.filled_a_cache, self.cached_an_array = bool(grown), bool(self._with_arrays)
        for watch in [*walk.watches, *walk.unguarded]:
            if not (isinstance(watch, Memo) or (watch.holds() and not (isinstance(watch, Contents) and watch.loose))):
                self.own += watch.changes()
        # Asked only now, since another thread may have run while they were being read.
        if ownership is not None and self.own and not ownership.is_sole:
            ownership.targets.note_bound_builtins(walk)
            parts = [ownership.split(walk, change) for change in self.own]
            self.own, self.others = ([each for each in side if each is not None] for side in zip(*parts, strict=True))

    def interference(self) -> Reason | None:
        """If other code changed state that the call reads."""
        walk = self._walk
        for change in self.others:
            if walk.is_read(change.watch, change.key) and change.watch not in walk.unguarded:
                message = f"another thread or a signal handler may change its state during the call: {change}"
                return dataclasses.replace(blame("changing_state", message, change.path, walk.codes), fix=_BETWEEN)
        return None

    def refusal(self) -> Reason | None:
        for change in self.own:
            if change.watch.refusal_kind:
                return blame(change.watch.refusal_kind, f"during the call {change}", change.path, self._walk.codes)
        seeders = self._walk.reach.names & {"seed", "setstate", "set_state"}
        if seeders and any(each.refusal_kind == "host_random" for each in self._walk.unguarded):
            return blame("host_random", "it seeds a host generator", ("", "", min(seeders)), self._walk.codes)
        if self._ownership is not None and (queue := self._ownership.handed_over(self._walk)) is not None:
            message = f"it appends to {spell(queue)}, where another thread could take what a capture appends"
            return dataclasses.replace(blame("changing_state", message, queue, self._walk.codes), fix=_AFTER)
        return None

    def undo(self, keep_caches: bool = False) -> None:
        for change in reversed(self.own):
            if change.key is WHOLE and isinstance(change.watch, Contents):
                _rewrite(change.watch.place, change.new, change.old)
            else:
                change.watch.undo(change)
        # An array that was cached during a capture holds no values.
        for memo in () if keep_caches else self._with_arrays:
            memo.clear()


class ArgumentContainers:
    """The copies of the caller's containers that a capture works on, and how they were at its start."""

    def __init__(self, copies: dict[int, Any]) -> None:
        self._before: list[tuple[int, Any, ContainerType, ContainerLayout, list[Any]]] = []
        for position, copy in copies.items():
            container = container_type(type(copy))
            assert container is not None
            self._before.append((position, copy, container, *container.split(copy)))

    def changed(self) -> list[tuple[int, ContainerType, ContainerLayout, list[Any]]]:
        found = []
        for position, copy, container, old_layout, old_children in self._before:
            layout, children = container.split(copy)
            if layout != old_layout or not all(map(same, old_children, children)):
                found.append((position, container, layout, children))
        return found


class Effects:
    """Repeats a captured call's assignments, with each replay's own values.

    The value for the key WHOLE is a container's contents before the call, and after it.
    """

    def __init__(
        self,
        builder_: ExprBuilder,
        assignments: Sequence[tuple[Place, Any, Any]],
        containers: Sequence[tuple[int, ContainerType, ContainerLayout, list[Any]]],
    ) -> None:
        self._keys: list[tuple[Place, Any, Builder]] = []
        self._wholes: list[tuple[Place, dict[Any, Any], dict[Any, Builder]]] = []
        for place, key, value in assignments:
            if key is WHOLE:
                old, new = value
                builder_.check_keys(list(new))
                self._wholes.append((place, old, {name: builder_.builder(item) for name, item in new.items()}))
            else:
                self._keys.append((place, key, builder_.builder(value)))
        self._containers = []
        for position, container, layout, children in containers:
            builder_.check_keys(layout.keys or ())
            self._containers.append((position, container, layout, [builder_.builder(child) for child in children]))

    def __bool__(self) -> bool:
        return bool(self._keys or self._wholes or self._containers)

    def apply(self, arguments: Sequence[Any], outputs: Sequence[Any], made: dict[int, Any]) -> None:
        for place, key, build in self._keys:
            place.put(key, build(arguments, outputs, made))
        for place, old, builders in self._wholes:
            _rewrite(place, old, {key: build(arguments, outputs, made) for key, build in builders.items()})
        for position, container, layout, parts in self._containers:
            container.fill(arguments[position], layout, [build(arguments, outputs, made) for build in parts])


def _rewrite(place: Place, old: dict[Any, Any], new: dict[Any, Any]) -> None:
    """Touches only what differs where it can, so that what another thread puts in meanwhile stays."""
    holder = place.holder
    if isinstance(place, Members):
        set.difference_update(holder, old.keys() - new.keys())
        set.update(holder, [key for key in new if key not in old])
    elif isinstance(place, Items):
        base: Any = list if issubclass(type(holder), list) else deque
        if not all(map(operator.is_, old.values(), new.values())) or (base is deque and len(new) < len(old)):
            place.replace(new)
        elif len(new) < len(old):
            list.__delitem__(holder, slice(len(new), len(old)))
        else:
            base.extend(holder, list(new.values())[len(old) :])
    elif all(map(operator.is_, (key for key in old if key in new), new)):
        for key in old | new:
            if old.get(key, MISSING) is not (value := new.get(key, MISSING)):
                place.put(key, value)
    else:
        place.replace(new)
