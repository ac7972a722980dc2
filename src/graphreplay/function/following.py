"""Gives one capture the stand-ins for its variables, and checks that the call could not tell them from plain values."""

import contextlib
import functools
import operator
from collections import deque
from collections.abc import Container, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from graphreplay.backend import call_unobserved
from graphreplay.function.flow.handlers import FOR_EAGER
from graphreplay.function.state.locks import Locks
from graphreplay.function.state.observed_run import Write
from graphreplay.function.state.ownership import is_named_by_other_threads
from graphreplay.function.state.redirects import redirected
from graphreplay.function.state.walk import Ran, Walk
from graphreplay.function.state.watches import spell
from graphreplay.function.values.constants import MISSING, is_constant, same
from graphreplay.function.values.pytree import descendants, with_leaf
from graphreplay.function.values.signature import ARRAY, FlatArgs
from graphreplay.function.warmup import ObservedCall
from graphreplay.ir.host import CONTAINERS, VARIABLES
from graphreplay.runtime.hints import CaptureHints
from graphreplay.runtime.host.functions import replacements
from graphreplay.runtime.host.recorder import HostRecorder, HostValue, Origin
from graphreplay.runtime.host.stand_ins import Log, UnreadDict, UnreadSequence, is_host_array, is_number, stand_in_for

_ON_OTHER_THREADS = "another thread could see its stand-in"


class PlainRun(BaseException):
    """The attempt only showed how the call goes with plain values."""


class Course(NamedTuple):
    """How a captured call went. An op is its place, name and arguments. With no name, its place is exempt."""

    ops: Sequence[Any]
    values: list[Any]

    def is_like(self, other: "Course") -> bool:
        exempt = {place for place, name, *_ in (*self.ops, *other.ops) if name is None}
        mine, theirs = ([op for op in each.ops if op[0] not in exempt] for each in (self, other))
        return mine == theirs and same(tuple(self.values), tuple(other.values))


class Comparison:
    """Kept over the attempts at one capture. A call with changing values gets plain ones in its first attempt."""

    def __init__(self) -> None:
        self.has_plain_run = self.is_done = False
        self.course: Course | None = None  # of that run, unless it failed
        self.ran: dict[tuple[int, int], Ran] = {}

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
        self._of_state: set[Origin] = set()
        self._log_leaves: list[int] = []  # one for each slot

    def arguments(self, values: list[Any], pinned: Container[int]) -> list[Any]:
        """The capture's copies of the arguments, with stand-ins among them."""
        flat, stand_ins = self._call.flat, []
        for index, (position, value) in enumerate(zip(flat.variable_positions, flat.variables, strict=True)):
            origin = functools.partial(self._call.fix_argument, position)
            stand_ins.append(self._stand_in(operator.itemgetter(index), VARIABLES, value, origin))
        if stand_ins and any(id(each) in pinned and flat.roles.of(each) is not ARRAY for each in flat.objects):
            self.host.give_up_variables("it is passed beside a container that is also state")
        for route, stand_in in zip(flat.variable_routes(), stand_ins, strict=True):
            values = with_leaf(values, route, stand_in)
        return values

    def state(self, values: Sequence[Any]) -> list[Any]:
        """What the slots hold during the capture."""
        found = []
        for slot, value in zip(self.slots, values, strict=True):
            origin = functools.partial(self._call.fix_slot, (slot.place.identity, slot.key))
            self._of_state.add(origin)
            if is_named_by_other_threads(slot.place.holder):
                self.host.give_up([origin], _ON_OTHER_THREADS)
            found.append(self._stand_in(slot.place.getter(slot.key), None, value, origin))
        return found

    def _stand_in(self, get: Any, source: int | None, value: Any, origin: Origin) -> Any:
        # The example of an array is a copy, since a function that the capture follows could write to it.
        host, is_array = self.host, is_host_array(value)
        position = host.leaf(get, source, _copy_of(value) if is_array else value, origin)
        host.variables.append(origin)
        if is_number(value):
            host.leaves.remove(origin)  # A replay notices if an eager function assigns another one.
        if is_array:
            host.expect(functools.partial(_is_like, value.dtype, value.shape, value.strides), position)
        else:
            host.expect_type(position)
        if is_array or is_number(value):
            return stand_in_for(host, position)
        if type(value) in (list, deque):
            self._log_leaves.append(position)
            return self._logs.setdefault(id(value), Log(host, position))
        if type(value) in (dict, tuple):
            return (UnreadDict if type(value) is dict else UnreadSequence)(host, position)
        if not (is_constant(value) or value is MISSING):
            host.give_up([origin], f"it is sometimes a {type(value).__name__}")
        host.expect(functools.partial(same, value), position)
        return value

    @contextlib.contextmanager
    def running(self, walk: Walk) -> Iterator[None]:
        host = self.host
        # On these values the call may run other code than in its warm-up.
        for key, ran in self._comparison.ran.items():
            if key not in walk.ran:
                walk.enter(*ran)
        if self._of_state:
            host.before_use = functools.partial(self._require_no_lock, Locks(walk))
        with contextlib.ExitStack() as exits:
            if host.is_on and (self.host.variables or self._hints.reads_on_host or self._hints.reads):
                exits.enter_context(redirected(walk, replacements(host.framework.constructors, bool(self._logs))))
            exits.enter_context(host.recording())
            yield

    def _require_no_lock(self, locks: Locks, origins: frozenset[Origin]) -> None:
        if (used := origins & self._of_state) and locks.is_any_taken():
            self.host.give_up(used, "it is used under a lock, which a replay would not take")

    def finish(self, walk: Walk, flat: FlatArgs, calls_eagerly: bool) -> None:
        host, logs = self.host, self._log_leaves
        for position in list(host.escaped):
            host.give_up(host.facts[position].origins, _ON_OTHER_THREADS)
        if calls_eagerly:
            # A replay reads these before its launch, and notes a learning rate that it has set only at its end.
            if host.leaves:
                host.give_up(host.leaves, FOR_EAGER)
            host.calls.clear()
        # A list gets its new items only after the graph has run, so the call must have no other name for it.
        for identity, log in self._logs.items():
            if identity in walk.reached or identity in flat.positions:
                host.give_up(host.facts[log._position].origins, "the call can also reach it in another way")
        if logs:
            sharing = _sharing([host.facts[each].example for each in logs])
            host.expect(functools.partial(_are_as_apart, sharing, frozenset(walk.reached)), CONTAINERS, *logs)

    def compare(self, ops: Sequence[Any], values: Any, writes: Sequence[Write], walk: Walk) -> None:
        """After the call, with its result and arguments for `values`. Raises PlainRun if it had plain values."""
        host, comparison = self.host, self._comparison
        if comparison.is_done or not host.met_values:
            return
        stored = {spell(each.path): each.new for each in writes if not same(_plain(each.old), _plain(each.new))}
        roots = values, [(name, stored[name]) for name in sorted(stored)], [item for _, item in host.calls]
        found = (_plain(each) for _, each in descendants(roots, "", self._call.flat.roles, set(walk.seen)))
        # Code that a compiler makes for a stand-in may hold its value.
        compiled = sum(walk.arrays.source_of(each) is not None for each in walk.codes)
        course = Course(ops, [compiled, *(each if is_constant(each) else type(each).__name__ for each in found)])
        if not host.has_stand_ins:
            comparison.note_plain_run(course)
            comparison.ran = dict(walk.ran)
            raise PlainRun
        if comparison.course is None or not course.is_like(comparison.course):
            host.give_up(host.origins, "the code can tell its stand-in from the real value")
        comparison.is_done = True

    def blame_stand_ins(self, error: Exception) -> None:
        """Raises if they may have caused this error."""
        host, how = self.host, f"its stand-in leads to a {type(error).__name__}"
        if host.has_stand_ins and self._comparison.course is not None:
            host.give_up(host.origins, how)
        if not host.met_values and isinstance(error, TypeError | AttributeError):
            host.give_up_variables(how)


def _plain(value: Any) -> Any:
    return value._example if issubclass(type(value), HostValue) else value


def _copy_of(array: Any) -> Any:
    """With the same strides."""
    ends = [(size - 1) * stride for size, stride in zip(array.shape, array.strides, strict=True) if size]
    memory = bytearray(sum(map(abs, ends)) + array.itemsize)
    copy: Any = np.ndarray(array.shape, array.dtype, memory, -sum(min(each, 0) for each in ends), array.strides)
    copy[...] = array
    return copy


def _is_like(dtype: Any, shape: tuple[int, ...], strides: tuple[int, ...], value: Any) -> bool:
    return type(value) is np.ndarray and (dtype, shape, strides) == (value.dtype, value.shape, value.strides)


def _sharing(logs: Sequence[Any]) -> list[int]:
    identities = list(map(id, logs))
    return list(map(identities.index, identities))


def _are_as_apart(sharing: list[int], state: Container[int], arguments: Container[int], *logs: Any) -> bool:
    return _sharing(logs) == sharing and not any(id(each) in state or id(each) in arguments for each in logs)
