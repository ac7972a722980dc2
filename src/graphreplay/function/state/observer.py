"""Runs a call under a profile hook, which tells the walk what code runs and catches host effects."""

import contextlib
import enum
import sys
import threading
from collections.abc import Callable, Iterator
from types import CodeType, FrameType
from typing import Any

from graphreplay.backend import Arrays, Tracer, unwatched, watched
from graphreplay.function.state import reads
from graphreplay.function.state.code import facts_of
from graphreplay.function.state.trust import trust_in_frame
from graphreplay.function.state.walk import Walk
from graphreplay.function.state.watches import Path
from graphreplay.graph import quiet
from graphreplay.reasons import (
    GENERATED,
    Origin,
    Reason,
    Refusal,
    origin_of_file,
    reason_among,
    reason_at,
    stack_places,
    within,
)

# What these do happens once per process, not once per call.
_ONE_TIME_MODULES = ("importlib._bootstrap", "_frozen_importlib", "warnings", "_py_warnings", "linecache")
_ARRAY_INTERFACES = ("__cuda_array_interface__", "__dlpack__", "__dlpack_device__")
_WATCHED, _UNWATCHED = watched.__code__, unwatched.__code__


class _Mode(enum.Enum):
    WATCHING = enum.auto()
    INTERNAL = enum.auto()  # in a library that compiles and caches, until it calls the user's code back
    MUTED = enum.auto()


_WATCHING, _INTERNAL, _MUTED = _Mode


class Bystander:
    """While a thread has one, its graphed calls only call what they wrap."""

    def join_keyed(self, name: str) -> None:
        """A graphed function with a key joins this call. Its key says that it has state that no guard sees."""

    def follow(self, function: Callable[..., Any]) -> None:
        """The call is about to run a function that it could not be seen to reach."""


BYSTANDER = Bystander()


class _Thread(threading.local):
    observer: Bystander | None = None
    labelled: tuple[object, ...] = ()  # the engines whose calls the profiler has been told of


this_thread = _Thread()


def can_observe() -> bool:
    """False under a profiler written in C that could not be put back afterwards."""
    profiler = sys.getprofile()
    return profiler is None or callable(profiler) or hasattr(profiler, "enable")


class Observer(Bystander):
    """With `stop`, the first thing that a replay could not repeat raises Refusal before it happens."""

    def __init__(self, walk: Walk, tracer: Tracer, arrays: Arrays, stop: bool) -> None:
        self._walk, self._tracer, self._arrays, self._stop = walk, tracer, arrays, stop
        self.refusal: Reason | None = None
        self.other_threads = threading.active_count() > 1
        self._inert: set[tuple[int, int]] = set()  # code that needs no further attention
        self._held: list[CodeType] = []
        # Frames at which the mode changed, innermost last, each with the mode to go back to.
        self._switches: list[tuple[FrameType, _Mode]] = []
        self._told = 0, 0, 0  # how many of the walk's modules, arrays and names the tracer knows
        self._switch: FrameType | None = None
        self._compiled: FrameType | None = None
        self._mode = _WATCHING
        self._previous: Any = None
        self._inner_walks: list[Walk] = []

    def run(self, function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        self._take_problems(None)
        for hook in (self._hook, self._chained_hook):
            self._arrays.keep_uncompiled(hook.__code__)
        previous = sys.getprofile()
        self._previous = previous if callable(previous) else None
        this_thread.observer = self
        try:
            # A collection runs other people's finalizers and callbacks, whose effects are not the call's.
            with quiet.undisturbed(), self._tracer:
                sys.setprofile(self._chained_hook if self._previous else self._hook)
                try:
                    return function(*args, **kwargs)
                finally:
                    sys.setprofile(self._previous)
        finally:
            this_thread.observer = None
            self._switches.clear()
            self._switch = self._compiled = None
            self.other_threads |= threading.active_count() > 1
            if previous is not self._previous:
                previous.enable()  # type: ignore[union-attr]

    def join_keyed(self, name: str) -> None:
        if not self._walk.trust_extensions:
            self._refuse("opaque_state", f"it calls {name}(), whose key= a replay would not evaluate", sys._getframe())

    def follow(self, function: Callable[..., Any]) -> None:
        unwatched(self._walk.add, function, "an eager function")

    @contextlib.contextmanager
    def also_feeding(self, walk: Walk) -> Iterator[None]:
        """A second walk finds the state of just the code that runs in the block."""
        self._inert.clear()
        self._inner_walks.append(walk)
        try:
            yield
        finally:
            self._inner_walks.pop()

    def _chained_hook(self, frame: FrameType, event: str, arg: Any) -> None:
        if arg is not sys.setprofile:
            self._previous(frame, event, arg)
        self._hook(frame, event, arg)

    def _hook(self, frame: FrameType, event: str, arg: Any) -> None:
        if event == "return":
            if frame is self._switch:
                self._mode = self._switches.pop()[1]
                self._switch = self._switches[-1][0] if self._switches else None
            elif frame is self._compiled:
                self._compiled = None
                self._tracer.after_compiled()
        elif self._mode is not _WATCHING:
            if event == "call" and frame.f_code is _WATCHED:
                self._enter(frame, _WATCHING)
            elif event == "call" and self._mode is _INTERNAL:
                self._on_internal_call(frame)
        elif event == "call":
            if (id(frame.f_code), id(frame.f_globals)) not in self._inert:
                self._on_call(frame)
        elif event == "c_call":
            self._on_builtin(frame, arg)
        else:
            self._tracer.after_builtin(arg)

    def _enter(self, frame: FrameType, mode: _Mode) -> None:
        self._switches.append((frame, self._mode))
        self._switch, self._mode = frame, mode

    def _is_none_of_its_business(self, frame: FrameType, origin: Origin, module: str) -> bool:
        code = frame.f_code
        if (origin is Origin.OURS and code.co_name.startswith("__torch_")) or code is _UNWATCHED:
            return True
        return module in _ONE_TIME_MODULES or self._arrays.is_compiler(code, frame.f_globals)

    def _on_internal_call(self, frame: FrameType) -> None:
        code = frame.f_code
        origin, module = trust_in_frame(frame), str(frame.f_globals.get("__name__"))
        if self._is_none_of_its_business(frame, origin, module):
            self._enter(frame, _MUTED)
        elif within(module, self._arrays.internals):
            self._tracer.before_internal(frame)
        elif origin is Origin.LIBRARY and code.co_name in _ARRAY_INTERFACES:
            pass  # The library that asks is known, unlike whoever else might.
        elif self._is_callback(frame, origin, module):
            self._enter(frame, _WATCHING)
            self._on_call(frame)

    def _is_callback(self, frame: FrameType, origin: Origin, module: str) -> bool:
        if self._walk.expects(frame.f_code):
            return True
        if origin is Origin.LIBRARY and frame.f_back is not None:
            return within(str(frame.f_back.f_globals.get("__name__")), self._arrays.calls_back)
        return origin is Origin.USER and (frame.f_code.co_filename != GENERATED or module == "__main__")

    def _on_call(self, frame: FrameType) -> None:
        code, walk = frame.f_code, self._walk
        key = id(code), id(frame.f_globals)
        origin, module = trust_in_frame(frame), str(frame.f_globals.get("__name__"))
        if self._is_none_of_its_business(frame, origin, module):
            self._enter(frame, _MUTED)
            return
        walk.modules[module] = None
        if within(module, self._arrays.internals):
            self._take_problems(frame)
            self._enter(frame, _INTERNAL)
            self._tracer.before_internal(frame)
            return
        if (written := self._arrays.written_by_compiled(frame)) is not None:
            self._tracer.before_compiled(written)
            self._compiled = self._compiled or frame
            return
        # A compiler may rewrite a wrapper of its own, with the user's code inlined.
        is_machinery = self._is_machinery(frame) and self._arrays.source_of(code) is None
        if origin is Origin.OURS or is_machinery or code in self._arrays.inert_code:
            for constant in self._arrays.constants_of(frame.f_globals):
                walk.add(constant, "a compiled constant")
            self._inert.add(key)
            self._held.append(code)
            return
        for each in (walk, *self._inner_walks):
            if key not in each.ran:
                each.enter(code, frame.f_globals)
        if (objection := reads.objection_to_call(frame)) is not None:
            self._refuse(*objection, frame)
        elif not any([reads.note_call(frame, each) for each in (walk, *self._inner_walks)]):  # noqa: C419
            self._inert.add(key)
        self._take_problems(frame)

    def _on_builtin(self, frame: FrameType, builtin: Any) -> None:
        found = reads.note_builtin(builtin, frame, self._walk)
        if found is None:
            self._tracer.before_builtin(builtin, frame)
        elif not self._is_machinery(frame):
            self._refuse(*found, frame)

    def _is_machinery(self, frame: FrameType) -> bool:
        return within(str(frame.f_globals.get("__name__")), self._arrays.machinery)

    def _refuse(self, kind: str, message: str, frame: FrameType) -> None:
        if self.refusal is None:
            self.refusal = reason_among(kind, message, stack_places(frame))
        if self._stop:
            raise Refusal(self.refusal)

    def _take_problems(self, frame: FrameType | None) -> None:
        walk = self._walk
        modules, arrays, _ = told = self._told
        self._told = len(walk.modules), len(walk.reached_arrays), len(walk.reach.names)
        if told != self._told:
            new = list(walk.modules)[modules:] if modules < len(walk.modules) else ()
            self._tracer.note_reach(new, walk.reached_arrays[arrays:], walk.reach.names)
        if walk.launches_kernels:
            self._tracer.expect_foreign_code()
        if walk.problems and self.refusal is None:
            self.refusal = blame(*walk.problems[0], walk.codes, frame)
        if self.refusal is not None and self._stop:
            raise Refusal(self.refusal)


def blame(kind: str, message: str, path: Path, ran: list[CodeType], frame: FrameType | None = None) -> Reason:
    """A reason about a piece of state, placed at the line of the user's code that assigns or names it."""
    codes = [code for code in ran if origin_of_file(code.co_filename) is Origin.USER]
    codes = [code for code in codes if code.co_filename != GENERATED]
    while isinstance(path, tuple):
        path, _, name = path
        if isinstance(name, str):
            stores = [(code, facts_of(code).stores) for code in codes]
            for code, lines in stores + [(code, facts_of(code).lines) for code in codes]:
                if name in lines:
                    return reason_at(kind, message, code.co_filename, lines[name])
    definitions = [(code.co_filename, facts_of(code).lines.get(path, code.co_firstlineno)) for code in codes[:1]]
    return reason_among(kind, message, definitions or stack_places(frame or sys._getframe()))
