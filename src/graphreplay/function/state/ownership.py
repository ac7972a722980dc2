"""Which changes over an observed call are its own, and which are those of other threads, handlers or finalizers."""

import contextlib
import copy
import ctypes
import functools
import gc
import os
import signal
import sys
import threading
from collections.abc import Callable, Container, Hashable, Iterator
from types import FrameType, FunctionType
from typing import Any

from graphreplay.backend import Tracer, call_unobserved
from graphreplay.function.state.code import facts_of
from graphreplay.function.state.places import ContextValue, Items, Linked, ThreadAttributes
from graphreplay.function.state.targets import WriteTargets
from graphreplay.function.state.walk import Walk
from graphreplay.function.state.watches import WHOLE, Change, Contents, Path, Placement
from graphreplay.function.state.words import thread_switches
from graphreplay.function.values.constants import MISSING, is_exact, same
from graphreplay.function.values.containers import own_dict
from graphreplay.graph import cleanup
from graphreplay.runtime.host.recorder import HostValue

Delivery = Callable[[], object]  # one call of a signal's handler

_SIGNALS = tuple(map(int, signal.valid_signals()))
_SIGACTION_BYTES = 512  # more than the struct has on any system
_sigaction = ctypes.PyDLL(None).sigaction if os.name == "posix" else lambda *arguments: 0


class Ownership:
    """A block that spans a call, from before its state is read until its changes are known, or undone.

    If no other code ran, all changes are the call's own. Otherwise a capture owns those that the warm-up made
    from the same state, which are `expected`. With no such call to go by, it owns those that its code can make.
    """

    def __init__(self, is_undone: bool, expected: frozenset[Any] | None = None) -> None:
        self._is_undone, self.expected = is_undone, expected
        self.targets = WriteTargets()
        self._copies: Container[int] = ()
        self.tracer: Tracer | None = None
        self.is_running = self.was_interrupted = False
        self.was_stopped = False  # so that error handlers ran, which the warm-up skipped

    def __enter__(self) -> "Ownership":
        with contextlib.ExitStack() as exits:
            exits.enter_context(signals_postponed() if self._is_undone else _signals_diverted(self._deliver))
            # A collection runs other people's finalizers and callbacks.
            exits.enter_context(cleanup.deferred())
            self._switches = thread_switches()
            self._exits = exits.pop_all()
        return self

    def __exit__(self, *error: Any) -> None:
        self._exits.__exit__(*error)

    def note_copies(self, copies: dict[int, Any]) -> None:
        """Only this run has these copies, so a write that stores one is its own. The keys are the originals' ids."""
        self._copies = {id(each) for original, each in copies.items() if id(each) != original}

    def stop_interfering(self) -> None:
        """A plain call that is refused anyway gets the signal handlers and the collector as it would find them."""
        if not self._is_undone:
            self.was_interrupted = True
            self._exits.close()

    def _deliver(self, delivery: Delivery) -> None:
        self.was_interrupted = True
        call_unobserved(self._run_untraced, delivery)

    def _run_untraced(self, delivery: Delivery) -> None:
        with self.tracer.suspended() if self.tracer and self.is_running else contextlib.nullcontext():
            delivery()

    @property
    def is_sole(self) -> bool:
        """Whether no other thread, signal handler or finalizer has run."""
        return not self.was_interrupted and thread_switches() == self._switches

    @property
    def _is_unforeseen(self) -> bool:
        return self.expected is None or self.was_stopped

    def without_expectation(self) -> "Ownership":
        """For state that the warm-up's walk did not cover, such as the capture's local variables."""
        other = copy.copy(self)
        other.expected = None
        return other

    def split(self, walk: Walk, change: Change) -> tuple[Change | None, Change | None]:
        """The call's own part of a change, and the rest."""
        watch = change.watch
        if not isinstance(watch, Contents):
            # The warm-up made no such change. But `.data = x` may move a tensor only when x is a static input.
            is_own = self._is_unforeseen or (type(watch) is Placement and _may_assign_data(walk))
            return (change, None) if is_own else (None, change)
        if isinstance(watch.place, ContextValue | ThreadAttributes) and not self.was_interrupted:
            return change, None
        parts = _parts_of(change)
        if change.key is WHOLE and (appended := self.targets.only_appended(watch.place.holder)) is not None:
            kept = _without(list(change.new.values()), appended)
            rest = Change(watch, WHOLE, change.old, dict(enumerate(kept)))
            is_all_own = same(tuple(change.old.values()), tuple(kept))
            return (change, None) if is_all_own else (Change(watch, WHOLE, rest.new, change.new), rest)
        own = [part for part in parts if self._owns(walk, watch, part, change.key is WHOLE)]
        if not own:
            return None, change
        if isinstance(watch.place, Items):
            # Items shift, so a list that both sides have edited cannot be taken apart.
            is_shared = not self._is_unforeseen and not all(self._is_expected(walk, part) for part in parts)
            return change, change if is_shared else None
        if len(own) == len(parts):
            return change, None
        others = change.new | {part.key: part.old for part in own}
        others = {key: value for key, value in others.items() if value is not MISSING}
        return Change(watch, WHOLE, others, change.new), Change(watch, WHOLE, change.old, others)

    def _owns(self, walk: Walk, watch: Contents, part: Change, is_of_whole: bool) -> bool:
        if self._is_expected(walk, part):
            return True
        # The keys that a call adds may be new objects each time.
        may_differ = self._is_unforeseen or (is_of_whole and (watch.identity, WHOLE) in (self.expected or ()))
        if not (may_differ or isinstance(watch.place, Linked)):
            return False
        if self.targets.include(walk, watch, part.key, part.new):
            return True
        # The warm-up did not make this change, so another thread that has the object is the likelier cause.
        is_theirs = self.was_stopped and self.expected is not None and is_named_by_other_threads(watch.place.holder)
        return not is_theirs and self.targets.might_include(walk, watch, part.key, part.new)

    def _is_expected(self, walk: Walk, part: Change) -> bool:
        values = part.key, part.new, *(part.new if type(part.new) is tuple else ())
        if any(id(each) in self._copies or issubclass(type(each), HostValue) for each in values):
            return True
        return (part.slot, self._kind_of(walk, part.new)) in (self.expected or ())

    def _kind_of(self, walk: Walk, value: Any) -> Hashable:
        """What a value has in common with the one that the same code stores in another call."""
        if issubclass(type(value), walk.arrays.array_types) and self.tracer is not None:
            return "made" if self.tracer.may_have_made(value) else "older"
        return (value,) if is_exact(value) else (repr(value),) if type(value) is float else None

    def expectation(self, walk: Walk, own: list[Change]) -> frozenset[Any]:
        """The slots of these changes, both alone and each with the kind of its new value."""
        found: set[Any] = {change.slot for change in own}
        for change in own:
            for part in _parts_of(change) if isinstance(change.watch, Contents) else ():
                kind = self._kind_of(walk, part.new)
                found.update((part.slot, each) for each in {kind, "made" if kind == "older" else kind})
        return frozenset(found)

    def handed_over(self, walk: Walk) -> Path | None:
        """A queue that the call appends to, and from which another thread could take an item that a capture made."""
        for watch in walk.watches if self.targets.appended else ():
            if isinstance(watch, Contents) and (items := self.targets.only_appended(watch.place.holder)):
                now = list(watch.place.read().values())
                was_taken = not self.is_sole and len(_without(now, items)) > len(now) - len(items)
                if was_taken or is_named_by_other_threads(watch.place.holder):
                    return watch.path
        return None


def _may_assign_data(walk: Walk) -> bool:
    return "data" in walk.reach.values and any(
        "data" in facts.stores or (not facts.names.isdisjoint({"setattr", "__setattr__"}) and "data" in facts.names)
        for facts in map(facts_of, walk.codes)
    )


def _parts_of(change: Change) -> list[Change]:
    """One for each key that differs. A change of order alone has no smaller parts."""
    if change.key is not WHOLE:
        return [change]
    old, new = change.old, change.new
    parts = [Change(change.watch, key, old.get(key, MISSING), new.get(key, MISSING)) for key in old | new]
    return [part for part in parts if not same(part.old, part.new)] or [change]


def _without(items: list[Any], appended: list[Any]) -> list[Any]:
    """Each of the appended ones is taken out once, from the end."""
    left, kept = list(appended), []
    for item in reversed(items):
        if left and item is left[-1]:
            left.pop()
        else:
            kept.append(item)
    return kept[::-1]


def is_named_by_other_threads(container: Any) -> bool:
    """Whether a frame of theirs has it in a variable, in a closure, or in an attribute of one that its code names."""
    frames: dict[int, Any] = sys._current_frames()
    del frames[threading.get_ident()]  # It would hold itself in a cycle.
    for frame in frames.values():
        while frame is not None:
            names = frame.f_code.co_names
            values = [*frame.f_locals.values(), *map(frame.f_globals.get, names)]
            values += gc.get_referents(
                *(cell for each in values if type(each) is FunctionType for cell in each.__closure__ or ())
            )
            values += [attributes.get(name) for attributes in filter(None, map(own_dict, values)) for name in names]
            if id(container) in map(id, [*values, *map(own_dict, values)]):
                return True
            frame = frame.f_back
    return False


class _Diversion:
    """Code that saved this as the handler may put it back after the block. It then only calls the real one."""

    def __init__(self, handler: Callable[..., object], receive: Callable[[Delivery], object]) -> None:
        self.handler = handler
        self.receive: Callable[[Delivery], object] | None = receive

    def __call__(self, number: int, frame: FrameType | None) -> None:
        if self.receive is None:
            self.handler(number, frame)
        else:
            self.receive(functools.partial(self.handler, number, frame))


@contextlib.contextmanager
def _signals_diverted(receive: Callable[[Delivery], object]) -> Iterator[None]:
    """Handlers run on the main thread, between any two bytecodes. In the block, `receive` gets those calls to make."""
    with contextlib.ExitStack() as exits:
        # On autograd's thread, `current_thread` would register a thread that the program then sees.
        for number in _SIGNALS if threading.get_ident() == threading.main_thread().ident else ():
            handler = signal.getsignal(number)
            # The default for Ctrl-C only raises, which undoes a capture like any other error.
            if callable(handler) and handler is not signal.default_int_handler:
                diversion = _Diversion(handler, receive)
                exits.callback(_restore_handler, number, diversion)
                _set_handler(number, diversion)
        yield


@contextlib.contextmanager
def signals_postponed() -> Iterator[None]:
    """Handlers run after the block, as they do after a long call into C."""
    waiting: list[Delivery] = []
    with contextlib.ExitStack() as deliveries:
        try:
            with _signals_diverted(waiting.append):
                yield
        finally:
            while waiting:
                deliveries.callback(waiting.pop())


def _restore_handler(number: int, diversion: _Diversion) -> None:
    diversion.receive = None
    current: object = signal.getsignal(number)
    if current is diversion:
        _set_handler(number, diversion.handler)


def _set_handler(number: int, handler: Callable[..., object]) -> None:
    """`signal.signal` alone would also reset the flags, and drop a native handler in front, such as faulthandler's."""
    action = ctypes.create_string_buffer(_SIGACTION_BYTES)
    _sigaction(number, None, action)
    signal.signal(number, handler)
    _sigaction(number, action, None)
