"""Following the calls and lines of a capture, to see that all of other libraries' work goes into it."""

import contextlib
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from types import BuiltinFunctionType, CodeType, FrameType
from typing import Any

from graphreplay.driver import graphs, streams
from graphreplay.graph import current_streams
from graphreplay.graph.adapters import DEFINES_KERNEL
from graphreplay.graph.handles import stream_handle
from graphreplay.ir.source import Source, source_here
from graphreplay.reasons import GENERATED, Origin, Reason, Refusals, origin_of_file, reason_here, within
from graphreplay.runtime.external import raw
from graphreplay.runtime.hints import CaptureHints, NeedsWarmup

_FREE_TOOLS = (4, 3)  # the ids that Python sets aside for no kind of tool
_NOT_CAPTURED = "a stream that does not wait for the current one"


def explanation(error: BaseException) -> tuple[str, str] | None:
    """The kind and message for an error that a capture caused."""
    text, codes = str(error).lower(), [frame.f_code for frame, _ in traceback.walk_tb(error.__traceback__)]
    if "captur" in text and any(each.co_name.endswith(".synchronize") for each in codes):
        return "host_read", "it waits for the device with synchronize()"
    if "legacy stream" in text or "capture_implicit" in text or "captureimplicit" in text:
        return "other_stream", "it launches a kernel on the default stream, which a replay would leave out"
    if "unjoined" in text:
        return "other_stream", "it leaves work on another stream that the current one never waits for"
    if "out_of_memory" in text:
        return "out_of_memory", "capturing it ran out of memory"
    if not ("captur" in text and ("cuda" in text or "stream" in text)):
        return None
    called = next((each.co_name for each in codes if origin_of_file(each.co_filename) is Origin.LIBRARY), "")
    name = called.rpartition(".")[2].strip("_")
    if "d2h transfers" in text:
        return "host_read", f"it reads a device value on the host in {name}(), which a replay would freeze"
    # CuPy may fail sooner, as it pins memory for the copy.
    if "h2d transfers" in text or any(each.co_name.endswith("core._array_default") for each in codes):
        return "host_array", f"it copies host values to the device in {name}()"
    if "api during stream capture" in text:
        return "foreign_code", f"CuPy cannot capture {name}(): {{}}"
    return "capture_failed", "CUDA cannot capture what it does: {}"


class LaunchMonitor:
    """`back_up` is called ahead of a launch that may escape, and `on_line` as the user's code goes to another line."""

    def __init__(
        self,
        hints: CaptureHints,
        refusals: Refusals,
        stream: int,
        back_up: Callable[[], None],
        on_line: Callable[[Source], None],
    ) -> None:
        # A library that is met later was given no stream. The capture is then tried again, and must not be refused.
        self._adapters, self._is_warm, self._refuse = list(hints.adapters), hints.has_run, refusals
        self._stream, self._back_up, self._enter_line = stream, back_up, on_line
        self._expected: tuple[object, int] | None = None  # a call that must add to this many nodes
        self.swallowed: Reason | None = None

    def watch(self) -> contextlib.AbstractContextManager[bool]:
        """Yields whether it can: that takes Python 3.12, since the profile hook shows no calls into Cython."""
        callbacks: dict[str, Callable[..., None]] = {
            "LINE": self._on_line,
            "PY_RETURN": self._on_leaving,
            "CALL": self._on_call,
            "C_RETURN": self._on_return,
            "EXCEPTION_HANDLED": self._on_handled,
        }
        return _monitoring(callbacks)

    def before_internal(self, frame: FrameType) -> None:
        for adapter in self._adapters:
            if (stream := adapter._stream_of_launch(frame)) is not None:
                self.require_captured(stream, "it launches a kernel")

    def require_captured(self, stream: int | None, what: str) -> None:
        if stream is None or stream == self._stream:
            return
        if stream in streams.LEGACY_STREAMS:
            self._refuse("other_stream", f"{what} on the default stream, which a replay would leave out")
        if streams.capture_status(stream) == "none":
            self._refuse("other_stream", f"{what} on {_NOT_CAPTURED}")

    def _on_line(self, code: CodeType, line: int) -> None:
        if _is_users(code):
            self._enter_line(Source(code.co_filename, line))
        # A second refusal would keep a `with` block from ending.
        for adapter in self._adapters if self._refuse.first is None else ():
            self.require_captured(adapter.current_stream(), "it works")

    def _on_leaving(self, code: CodeType, offset: int, result: object) -> None:
        """The rest of the caller's line has no event of its own."""
        if _is_users(code):
            self._enter_line(source_here(skip=code))

    def _on_call(self, code: CodeType, offset: int, function: object, first: Any) -> None:
        if name := raw.name_of(function):
            self._before_raw(function, name, first)
        elif (always := self._launches(function)) is not None:
            names_stream = any(type(each) is tuple and "stream" in each for each in code.co_consts)
            if names_stream and not raw.asks_for_stream(code.co_names):
                self._refuse("other_stream", "it gives a kernel a stream, but never asks which one is current")
            if always:
                # A kernel object takes the current stream unless it is told another.
                self._expect_node(function, names_stream or isinstance(function, BuiltinFunctionType))
        elif raw.is_native_launcher(function) and self._is_users_call(code, function):
            self._expect_node(function, True)

    def _launches(self, function: object) -> bool | None:
        for adapter in self._adapters:
            if (always := adapter._launches(function)) is not None:
                return always
        return None

    def _is_users_call(self, code: CodeType, function: object) -> bool:
        module = str(getattr(function, "__module__", ""))
        return origin_of_file(code.co_filename) is Origin.USER and not within(module, ("torch", "triton"))

    def _before_raw(self, function: object, name: str, first: Any) -> None:
        if raw.is_unrecorded(name):
            self._refuse("host_read", f"it waits for the device, or uses the default stream, with {name}()")
        if raw.loads_code(name):
            if not self._is_warm:
                raise NeedsWarmup
            self._refuse.add(reason_here(*DEFINES_KERNEL))
        if name == "launch" and hasattr(first, "__cuda_stream__"):
            self.require_captured(stream_handle(first), "it launches a kernel")
        if raw.launches(name):
            self._expect_node(function, name != "launch")

    def _expect_node(self, function: object, may_escape: bool) -> None:
        if may_escape:
            self._back_up()
        self._expected = function, _nodes_so_far()

    def _on_return(self, code: CodeType, offset: int, function: object, first: Any) -> None:
        if self._expected is not None and self._expected[0] is function:
            (_, nodes), self._expected = self._expected, None
            if _nodes_so_far() <= nodes:
                name = f"{function.__name__}()" if hasattr(function, "__name__") else "a kernel"
                self._refuse("other_stream", f"its call of {name} did not reach the capturing stream")

    def _on_handled(self, code: CodeType, offset: int, error: BaseException) -> None:
        if self.swallowed is None and isinstance(error, Exception) and explanation(error):
            self.swallowed = reason_here("capture_failed", f"it catches an error that only a capture raises: {error}")


def _is_users(code: CodeType) -> bool:
    """Generated code may be ours, such as the `__init__` of a dataclass."""
    return origin_of_file(code.co_filename) is Origin.USER and code.co_filename != GENERATED


def _nodes_so_far() -> int:
    """In the graph that launches now go to, which may be a conditional node's body."""
    stream = current_streams.stream_to_launch_on()
    is_active = streams.capture_status(stream) == "active"
    return graphs.node_count(streams.graph_under_capture(stream)) if is_active else 0


@contextlib.contextmanager
def _monitoring(callbacks: dict[str, Callable[..., None]]) -> Iterator[bool]:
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
