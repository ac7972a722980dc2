"""Seeing calls into Cython, which the profile hook does not show. It needs Python 3.12."""

import contextlib
import sys
import threading
from collections.abc import Callable, Iterator
from types import CodeType
from typing import Any

from graphreplay.reasons import Origin, origin_of_file

_FREE_TOOLS = (4, 3)  # the ids that Python sets aside for no kind of tool


@contextlib.contextmanager
def monitoring(callbacks: dict[str, Callable[..., None]]) -> Iterator[bool]:
    """The callbacks, by their events' names, hear of this thread's code other than ours. Yields whether they do."""
    monitor: Any = getattr(sys, "monitoring", None)
    tool = next((each for each in _FREE_TOOLS if monitor and monitor.get_tool(each) is None), None)
    if tool is None:
        yield False
        return
    events = {getattr(monitor.events, name): callback for name, callback in callbacks.items()}
    monitor.use_tool_id(tool, "graphreplay")
    try:
        for event, callback in events.items():
            monitor.register_callback(tool, event, _on_this_thread(callback))
        # The end of a call into C is reported whenever calls are.
        monitor.set_events(tool, sum(events) & ~monitor.events.C_RETURN)
        yield True
    finally:
        monitor.set_events(tool, 0)
        for event in events:
            monitor.register_callback(tool, event, None)
        monitor.free_tool_id(tool)


def _on_this_thread(callback: Callable[..., None]) -> Callable[..., None]:
    thread, get_ident = threading.get_ident(), threading.get_ident

    def filtered(code: CodeType, *details: Any) -> None:
        if get_ident() == thread and origin_of_file(code.co_filename) not in (Origin.OURS, Origin.STANDARD):
            callback(code, *details)

    return filtered
