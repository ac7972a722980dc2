"""Python's rules for profile hooks: where none fires, what takes their place, and how one outlives an exception."""

import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

_TOOL_FUNCTIONS = (sys.setprofile, sys.getprofile, sys.settrace, breakpoint)


def can_observe() -> bool:
    """False inside a trace function, such as a debugger's prompt, and under a profiler that cannot be put back."""
    previous: Any = sys.getprofile()
    if not (previous is None or callable(previous) or hasattr(previous, "enable")):
        return False
    events: list[str] = []
    sys.setprofile(lambda frame, event, argument: events.append(event))
    sys.setprofile(None)  # A hook that works sees this call.
    restore_profiler(previous)
    return bool(events)


def restore_profiler(previous: Any) -> None:
    if previous is None or callable(previous):
        sys.setprofile(previous)
    else:
        sys.setprofile(None)
        previous.enable()  # cProfile's, which is written in C


def starts_a_tool(builtin: Any) -> bool:
    """Whether this C function starts a debugger or a profiler, or deals with the hook of one."""
    if builtin.__name__ == "enable":
        return any(cls.__module__ == "_lsprof" for cls in type(builtin.__self__).__mro__)
    return builtin.__name__ == "_enable_profiler" or builtin in _TOOL_FUNCTIONS


def reinstall(hook: Callable[..., object], frame: FrameType | None) -> None:
    """For a profile hook that is raising, which makes Python remove it. It is back before any handler runs."""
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
