"""Runs a call under a profile hook, which tells the walk what code runs and catches host effects."""

import contextlib
import dataclasses
import enum
import gc
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from queue import Queue
from types import CodeType, FrameType
from typing import Any

from graphreplay.backend import Arrays, Tracer, call_observed, call_unobserved
from graphreplay.function.state import implicit_reads
from graphreplay.function.state.code import blame
from graphreplay.function.state.impure import objection_to_builtin, objection_to_call
from graphreplay.function.state.ownership import Ownership
from graphreplay.function.state.walk import Walk
from graphreplay.ir.source import original_of
from graphreplay.reasons import GENERATED, Origin, Reason, Refusal, origin_of_frame, reason_among, stack_places, within

# What these do happens once per process, not once per call.
_ONE_TIME_MODULES = ("importlib._bootstrap", "_frozen_importlib", "warnings", "_py_warnings", "linecache")
_HELPERS = ("contextlib", "traceback")
_ARRAY_INTERFACES = ("__cuda_array_interface__", "__dlpack__", "__dlpack_device__")
_CALL_OBSERVED, _CALL_UNOBSERVED = call_observed.__code__, call_unobserved.__code__
# Undoing these would not put the threads that they wake back to sleep.
_WAKERS = [each.__code__ for each in (threading.Event.set, Queue.put, Future.set_result, Future.set_exception)]
_TOOL_FIX = "Start debuggers and profilers outside the graphed function."

_TOOL_FUNCTIONS = (sys.setprofile, sys.getprofile, sys.settrace, breakpoint)


class _Mode(enum.Enum):
    OBSERVING = enum.auto()
    INTERNAL = enum.auto()  # in a library that compiles and caches, until it calls the user's code back
    MUTED = enum.auto()


_OBSERVING, _INTERNAL, _MUTED = _Mode


class Passthrough:
    """While a thread has one, its graphed calls only call what they wrap."""

    def join_keyed(self, name: str) -> None:
        """A graphed function with a key joins this call. Its key says that it has state that no guard sees."""

    def follow(self, function: Callable[..., Any]) -> None:
        """The call is about to run a function that it could not be seen to reach."""


PASSTHROUGH = Passthrough()


class _ThreadState(threading.local):
    observer: Passthrough | None = None
    handler: Any = None  # the FlowHandler that receives eager calls and conditionals
    labelled: tuple[object, ...] = ()  # the engines whose calls the profiler has been told of


this_thread = _ThreadState()


class Observer(Passthrough):
    """With `stop`, the first thing that a replay could not repeat raises Refusal before it happens."""

    def __init__(self, walk: Walk, tracer: Tracer, arrays: Arrays, ownership: Ownership, stop: bool) -> None:
        self._walk, self._tracer, self._arrays, self._stop = walk, tracer, arrays, stop
        self.refusal: Reason | None = None
        self.ownership, self._targets = ownership, ownership.targets
        self._problems = 0  # how many of the walk's have been taken
        self._inert: set[tuple[int, int]] = set()  # code that needs no further attention
        self._held: list[CodeType] = []  # so that its ids stay its own
        # Frames at which the mode changed, innermost last, each with the mode to go back to.
        self._switches: list[tuple[FrameType, _Mode]] = []
        self._told = 0, 0, 0  # how many of the walk's modules, arrays and names the tracer knows
        self._switch: FrameType | None = None  # the innermost of `_switches`
        self._compiled: FrameType | None = None  # the outermost frame of compiled code
        self._collector: FrameType | None = None  # the frame that is in gc.collect()
        self._mode = _OBSERVING
        self._previous: Any = None  # the profiler from before the call
        self._installed: Callable[..., None] | None = None
        self._walks = [walk]  # followed by those that `also_feeding` adds

    def run(self, function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        self._take_problems(None)
        for hook in (self._hook, self._chained_hook):
            self._arrays.keep_uncompiled(hook.__code__)
        ownership, self._previous = self.ownership, sys.getprofile()
        if can_observe():
            self._installed = self._chained_hook if callable(self._previous) else self._hook
        else:
            self._refuse_tool("it is called at a debugger's prompt, or in a trace function", sys._getframe())
        this_thread.observer, ownership.tracer = self, self._tracer
        try:
            with self._tracer:
                ownership.is_running, self._mode = True, _OBSERVING
                if self._installed is not None:
                    sys.setprofile(self._installed)
                try:
                    return function(*args, **kwargs)
                except BaseException as error:
                    ownership.was_stopped = True
                    if self._stop:
                        _drop_variables(error)
                    raise
                finally:
                    ownership.is_running, self._mode = False, _MUTED
                    ownership.was_stopped |= bool(self.refusal or self._tracer.refuse.first)
                    self._uninstall()
        finally:
            this_thread.observer = self._installed = None
            self._switches.clear()
            self._switch = self._compiled = None

    def _uninstall(self) -> None:
        installed, self._installed, current = self._installed, None, sys.getprofile()
        if installed is None:
            return
        if current is installed or current is None:
            _restore_profiler(self._previous)
        if current is not installed and self.refusal is None:
            message = "the hook that observes it was removed during the call"
            self.refusal = blame("profiler", message, "", self._walk.codes, fix=_TOOL_FIX)

    def join_keyed(self, name: str) -> None:
        if not self._walk.trust_extensions:
            self._refuse("opaque_state", f"it calls {name}(), whose key= a replay would not evaluate", sys._getframe())

    def follow(self, function: Callable[..., Any]) -> None:
        call_unobserved(self._walk.add, function, "an eager function")

    @contextlib.contextmanager
    def also_feeding(self, walk: Walk) -> Iterator[None]:
        """A second walk finds the state of just the code that runs in the block."""
        self._inert.clear()
        self._walks.append(walk)
        try:
            yield
        finally:
            self._walks.pop()

    def _chained_hook(self, frame: FrameType, event: str, arg: Any) -> None:
        if arg is not sys.setprofile:
            self._previous(frame, event, arg)
        self._hook(frame, event, arg)

    def _hook(self, frame: FrameType, event: str, arg: Any) -> None:
        has_read_variables = False
        try:
            if event == "return":
                has_read_variables = self._mode is _OBSERVING and self._targets.note_return(frame)
                if frame is self._switch:
                    self._leave()
                elif frame is self._compiled:
                    self._compiled = None
                    self._tracer.after_compiled()
            elif self._mode is not _OBSERVING:
                if event == "call" and frame.f_code is _CALL_OBSERVED:
                    self._enter(frame, _OBSERVING)
                elif event == "call" and self._mode is _INTERNAL:
                    self._on_internal_call(frame)
                elif arg is gc.collect and frame is self._collector:
                    self._collector = None
                    self._leave()
            elif event == "call":
                if (id(frame.f_code), id(frame.f_globals)) not in self._inert:
                    self._on_call(frame)
                    has_read_variables = True
            elif event == "c_call":
                has_read_variables = self._on_builtin(frame, arg)
            else:
                self._targets.after_builtin()
                self._tracer.after_builtin(arg)
        except BaseException:
            # The handlers that this unwinds must be observed too, so that their effects are undone or stopped.
            if event == "call" and frame is self._switch:
                self._leave()
            if self._installed is not None:
                _reinstall(self._installed, frame)
            raise
        if has_read_variables and frame.f_code.co_freevars:
            # Before 3.13 Python now writes its copy of them back, over what another thread has since put in a cell.
            frame.f_locals  # noqa: B018

    def _leave(self) -> None:
        self._mode = self._switches.pop()[1]
        self._switch = self._switches[-1][0] if self._switches else None

    def _enter(self, frame: FrameType, mode: _Mode) -> None:
        self._switches.append((frame, self._mode))
        self._switch, self._mode = frame, mode

    def _is_ignored(self, frame: FrameType, origin: Origin, module: str) -> bool:
        code = frame.f_code
        if (origin is Origin.OURS and code.co_name.startswith("__torch_")) or code is _CALL_UNOBSERVED:
            return True
        return module in _ONE_TIME_MODULES or self._arrays.is_compiler(code, frame.f_globals)

    def _on_internal_call(self, frame: FrameType) -> None:
        code = frame.f_code
        origin, module = origin_of_frame(frame), str(frame.f_globals.get("__name__"))
        if self._is_ignored(frame, origin, module):
            self._enter(frame, _MUTED)
        elif within(module, self._arrays.internals):
            self._tracer.before_internal(frame)
        elif origin is Origin.LIBRARY and code.co_name in _ARRAY_INTERFACES:
            pass  # The library that asks is known, unlike whoever else might.
        elif self._is_callback(frame, origin, module):
            self._enter(frame, _OBSERVING)
            self._on_call(frame)

    def _is_callback(self, frame: FrameType, origin: Origin, module: str) -> bool:
        if self._walk.expects(original_of(frame.f_code)):
            return True
        if origin is Origin.LIBRARY and frame.f_back is not None:
            return within(str(frame.f_back.f_globals.get("__name__")), self._arrays.calls_back)
        return origin is Origin.USER and (frame.f_code.co_filename != GENERATED or module == "__main__")

    def _on_call(self, frame: FrameType) -> None:
        code, walk = original_of(frame.f_code), self._walk
        key = id(frame.f_code), id(frame.f_globals)
        origin, module = origin_of_frame(frame), str(frame.f_globals.get("__name__"))
        if self._is_ignored(frame, origin, module):
            self._enter(frame, _MUTED)
            return
        if module in _HELPERS and _cleans_up_for_us(frame):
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
        is_framework = self._is_framework(frame) and self._arrays.source_of(code) is None
        if origin is Origin.OURS or is_framework or code in self._arrays.inert_code:
            for constant in self._arrays.constants_of(frame.f_globals):
                walk.add(constant, "a compiled constant")
            self._inert.add(key)
            self._held.append(frame.f_code)
            return
        for each in self._walks:
            if (id(code), key[1]) not in each.ran:
                each.enter(code, frame.f_globals)
        if (objection := objection_to_call(frame)) is not None:
            self._refuse(*objection, frame)
        elif code in _WAKERS:
            if self._stop and (stopped := self.refusal or self._tracer.refuse.first):
                raise Refusal(stopped)
        elif not any([implicit_reads.note_call(frame, each) for each in self._walks]):  # noqa: C419
            self._inert.add(key)
        self._take_problems(frame)

    def _on_builtin(self, frame: FrameType, builtin: Any) -> bool:
        """True if it may have read the frame's variables."""
        if is_lookup := implicit_reads.is_lookup(builtin, frame, self._arrays):
            for each in self._walks:
                implicit_reads.note_lookup(builtin, frame, each)
            self._take_problems(frame)
        self._targets.before_builtin(builtin, self._walk)
        if _starts_a_tool(builtin):
            self._refuse_tool(f"it starts or consults a debugger or a profiler with {builtin.__name__}()", frame)
            # The plain call must find the hooks that it would have found without us.
            self._uninstall()
        elif builtin is gc.collect:
            self._tracer.before_builtin(builtin, frame)
            self.ownership.was_interrupted, self._collector = True, frame
            self._enter(frame, _MUTED)
        elif (found := objection_to_builtin(builtin, frame)) is None:
            self._tracer.before_builtin(builtin, frame)
        elif not self._is_framework(frame):
            self._refuse(*found, frame)
            if found[0] == "ambient":
                self.ownership.stop_interfering()
        return is_lookup

    def _is_framework(self, frame: FrameType) -> bool:
        return within(str(frame.f_globals.get("__name__")), self._arrays.framework_modules)

    def _refuse(self, kind: str, message: str, frame: FrameType) -> None:
        reason = self._tracer.refuse.new_reason(kind, message, frame) or self.refusal
        self._refuse_with(reason or reason_among(kind, message, stack_places(frame)))

    def _refuse_with(self, reason: Reason) -> None:
        # What a handler does about an earlier refusal is not the cause.
        self.refusal = self.refusal or (self._tracer.refuse.first if self._stop else None) or reason
        if self._stop:
            raise Refusal(self.refusal)
        if reason not in (met := self._tracer.refuse.met):
            met.append(reason)

    def _refuse_tool(self, message: str, frame: FrameType) -> None:
        self._refuse_with(dataclasses.replace(reason_among("profiler", message, stack_places(frame)), fix=_TOOL_FIX))

    def _take_problems(self, frame: FrameType | None) -> None:
        """Tell the tracer what the walk has newly reached, and refuse the call if the walk has met a problem."""
        walk = self._walk
        modules, arrays, _ = told = self._told
        self._told = len(walk.modules), len(walk.reached_arrays), len(walk.reach.names)
        if told != self._told:
            new = list(walk.modules)[modules:] if modules < len(walk.modules) else ()
            self._tracer.note_reach(new, walk.reached_arrays[arrays:], walk.reach.names)
        if walk.launches_kernels:
            self._tracer.expect_foreign_code()
        # Each stops the call once. Stopping every later frame would keep `with` blocks from ending.
        if len(walk.problems) > self._problems:
            self._problems = len(walk.problems)
            self._refuse_with(self.refusal or blame(*walk.problems[0], walk.codes, frame))


def _cleans_up_for_us(frame: FrameType | None) -> bool:
    """A refusal that is raised there would leave one of our own blocks open. `inner` is a user's decorated function."""
    while frame is not None and frame.f_globals.get("__name__") in _HELPERS and frame.f_code.co_name != "inner":
        frame = frame.f_back
    return frame is not None and origin_of_frame(frame) is Origin.OURS


def _drop_variables(error: BaseException) -> None:
    """Free a stopped call's local variables now, while their finalizers can still be observed, undone or stopped."""
    report = sys.unraisablehook
    sys.unraisablehook = lambda details: None if details.exc_type is Refusal else report(details)
    try:
        traceback.clear_frames(error.__traceback__)
        # Not the frame that is handling it, whose copy would hold the error in a cycle.
        for frame, _ in list(traceback.walk_tb(error.__traceback__))[1:]:
            frame.f_locals  # noqa: B018  # Before 3.13 this is a copy, which only reading it brings up to date.
    finally:
        sys.unraisablehook = report


def can_observe() -> bool:
    """False inside a trace function, such as a debugger's prompt, and under a profiler that cannot be put back."""
    previous: Any = sys.getprofile()
    if not (previous is None or callable(previous) or hasattr(previous, "enable")):
        return False
    events: list[str] = []
    sys.setprofile(lambda frame, event, argument: events.append(event))
    sys.setprofile(None)  # A hook that works sees this call.
    _restore_profiler(previous)
    return bool(events)


def _restore_profiler(previous: Any) -> None:
    if previous is None or callable(previous):
        sys.setprofile(previous)
    else:
        sys.setprofile(None)
        previous.enable()  # cProfile's, which is written in C


def _starts_a_tool(builtin: Any) -> bool:
    """Whether this C function starts a debugger or a profiler, or deals with the hook of one."""
    if builtin.__name__ == "enable":
        return any(cls.__module__ == "_lsprof" for cls in type(builtin.__self__).__mro__)
    return builtin.__name__ == "_enable_profiler" or builtin in _TOOL_FUNCTIONS


def _reinstall(hook: Callable[..., object], frame: FrameType | None) -> None:
    """Python removes a profile hook that raises. This puts it back before any `except` or `finally` block runs."""
    tracer: Any = sys.gettrace()
    followers: list[tuple[FrameType, Any]] = []

    def step(frame: FrameType, event: str, argument: Any) -> Any:
        sys.settrace(tracer)
        for each, function in followers:
            each.f_trace = function
        sys.setprofile(hook)
        follower = tracer if event == "call" else frame.f_trace
        return follower(frame, event, argument) if callable(follower) else None

    while frame is not None:
        followers.append((frame, frame.f_trace))
        frame.f_trace, frame = step, frame.f_back
    sys.settrace(step)
