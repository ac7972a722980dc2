"""Gives one capture the stand-ins for its variables, and checks that the call could not tell them from plain values."""

import contextlib
import functools
import operator
from collections import deque
from collections.abc import Container, Iterator, Sequence
from typing import Any, NamedTuple

from graphreplay.backend import call_unobserved
from graphreplay.function.state.observed_run import Slot, Write
from graphreplay.function.state.ownership import is_named_by_other_threads
from graphreplay.function.state.redirects import redirected
from graphreplay.function.state.walk import Walk
from graphreplay.function.state.watches import spell
from graphreplay.function.values.constants import MISSING, is_constant, same
from graphreplay.function.values.pytree import descendants, with_leaves
from graphreplay.function.values.signature import ARRAY, FlatArgs
from graphreplay.function.warmup import ObservedCall
from graphreplay.ir.host import CONTAINERS, VARIABLES
from graphreplay.runtime.hints import CaptureHints
from graphreplay.runtime.host.functions import replacements
from graphreplay.runtime.host.recorder import HostRecorder, HostValue, Origin
from graphreplay.runtime.host.stand_ins import Log, Unread, is_host_array, is_number, stand_in_for


class PlainRun(BaseException):
    """The attempt only showed how the call goes with plain numbers."""


class Course(NamedTuple):
    """How a captured call went. An op is its place, its name and its numbers, or has no name if its place is exempt."""

    ops: Sequence[Any]
    values: list[Any]

    def is_like(self, other: "Course") -> bool:
        exempt = {place for place, name, _ in (*self.ops, *other.ops) if name is None}
        mine, theirs = ([op for op in each.ops if op[0] not in exempt] for each in (self, other))
        return mine == theirs and same(tuple(self.values), tuple(other.values))


class Comparison:
    """Kept over the attempts at one capture. A call with changing numbers gets plain ones in its first attempt."""

    def __init__(self) -> None:
        self.has_plain_run = self.is_done = False
        self.course: Course | None = None  # of that run, unless it failed

    def note_plain_run(self, course: Course | None) -> None:
        self.has_plain_run, self.course = True, course

    def start_again(self) -> None:
        """Two attempts with other hints may differ in their ops."""
        self.has_plain_run = self.is_done


class Following:
    """For one attempt at a capture."""

    def __init__(self, call: ObservedCall, hints: CaptureHints, comparison: Comparison) -> None:
        self._call, self._hints, self._comparison = call, hints, comparison
        self.host = HostRecorder(call.engine.follows_host_values, comparison.has_plain_run, call_unobserved)
        self.slots = list(call.cache.variables.slots.values())
        self._logs: dict[int, Log] = {}
        self._log_leaves: list[int] = []  # one for each slot

    def arguments(self, values: list[Any], pinned: Container[int]) -> list[Any]:
        """The capture's copies of the arguments, with stand-ins among them."""
        flat, stand_ins = self._call.flat, {}
        for index, (position, value) in enumerate(zip(flat.variable_positions, flat.variables, strict=True)):
            origin = functools.partial(self._call.fix_argument, position)
            stand_ins[position] = self._stand_in(operator.itemgetter(index), VARIABLES, value, origin)
        if stand_ins and any(id(each) in pinned and flat.roles.of(each) is not ARRAY for each in flat.objects):
            self.host.give_up_variables("it is passed beside a container that is also state")
        return with_leaves(values, flat.roles, stand_ins) if stand_ins else values

    def state(self, values: Sequence[Any]) -> list[Any]:
        """What the slots hold during the capture."""
        found = [self._in_slot(*each) for each in zip(self.slots, values, strict=True)]
        if self._log_leaves:
            sharing = _sharing([self.host.facts[each].example for each in self._log_leaves])
            self.host.expect(functools.partial(_are_shared_as, sharing), *self._log_leaves)
        return found

    def _in_slot(self, slot: Slot, value: Any) -> Any:
        host, get = self.host, slot.place.getter(slot.key)
        origin = functools.partial(self._call.fix_slot, (slot.place.identity, slot.key))
        if is_named_by_other_threads(slot.place.holder):
            host.give_up([origin], "another thread could see its stand-in")
        if is_number(value) or is_host_array(value):
            return self._stand_in(get, None, value, origin)
        position = host.leaf(get, None, value, origin)
        if type(value) in (list, deque, dict, tuple):
            host.expect_type(position)
            self.host.variables.append(origin)
            if type(value) in (dict, tuple):
                return Unread(host, position)
            self._log_leaves.append(position)
            return self._logs.setdefault(id(value), Log(host, position))
        if not (is_constant(value) or value is MISSING):
            host.give_up([origin], f"it is sometimes a {type(value).__name__}")
        host.expect(functools.partial(same, value), position)
        return value

    def _stand_in(self, get: Any, source: int | None, value: Any, origin: Origin) -> Any:
        # The example is a copy, since a function that the capture follows could write to it.
        position = self.host.leaf(get, source, value.copy("K") if is_host_array(value) else value, origin)
        self.host.expect(functools.partial(_is_like, type(value), _layout_of(value)), position)
        self.host.variables.append(origin)
        return stand_in_for(self.host, position)

    @contextlib.contextmanager
    def running(self, walk: Walk) -> Iterator[None]:
        host = self.host
        with contextlib.ExitStack() as exits:
            if host.is_on and (self.host.variables or self._hints.reads_on_host or self._hints.reads):
                exits.enter_context(redirected(walk, replacements(host.framework.constructors, bool(self._logs))))
            exits.enter_context(host.recording())
            yield

    def finish(self, walk: Walk, flat: FlatArgs) -> None:
        """A list gets its new items only after the graph has run, so the call must have no other name for it."""
        for identity, log in self._logs.items():
            if identity in walk.reached or identity in flat.positions:
                self.host.give_up(self.host.facts[log._position].origins, "the call can also reach it in another way")
        if self._logs:
            self.host.expect(functools.partial(_are_apart, frozenset(walk.reached)), CONTAINERS, *self._log_leaves)

    def compare(self, ops: Sequence[Any], values: Any, writes: Sequence[Write], walk: Walk) -> None:
        """After the call, with its result and arguments for `values`. Raises PlainRun if it had plain numbers."""
        host, comparison = self.host, self._comparison
        if comparison.is_done or not host.met_numbers:
            return
        stored = {spell(each.path): each.new for each in writes if not same(_plain(each.old), _plain(each.new))}
        roots = values, [(name, stored[name]) for name in sorted(stored)], [item for _, item in host.calls]
        found = (_plain(each) for _, each in descendants(roots, "", self._call.flat.roles, set(walk.seen)))
        course = Course(ops, [each if is_constant(each) else type(each).__name__ for each in found])
        if not host.follows_numbers:
            comparison.note_plain_run(course)
            raise PlainRun
        if comparison.course is None or not course.is_like(comparison.course):
            host.give_up(host.origins, "the code can tell its stand-in from a number")
        comparison.is_done = True

    def blame_stand_ins(self, error: Exception) -> None:
        """Raises if they may have caused this error."""
        host, how = self.host, f"its stand-in leads to a {type(error).__name__}"
        if host.follows_numbers and self._comparison.course is not None:
            host.give_up(host.origins, how)
        if not host.met_numbers and isinstance(error, TypeError | AttributeError):
            host.give_up_variables(how)


def _plain(value: Any) -> Any:
    return value._example if issubclass(type(value), HostValue) else value


def _layout_of(value: Any) -> tuple[Any, ...] | None:
    return (value.dtype, value.shape, value.strides) if is_host_array(value) else None


def _is_like(cls: Any, layout: tuple[Any, ...] | None, value: Any) -> bool:
    return type(value) is cls and (layout is None or layout == (value.dtype, value.shape, value.strides))


def _sharing(logs: Sequence[Any]) -> list[int]:
    identities = list(map(id, logs))
    return list(map(identities.index, identities))


def _are_shared_as(sharing: list[int], *logs: Any) -> bool:
    return _sharing(logs) == sharing


def _are_apart(state: Container[int], arguments: Container[int], *logs: Any) -> bool:
    return not any(id(each) in state or id(each) in arguments for each in logs)
