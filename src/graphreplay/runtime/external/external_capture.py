"""Other libraries' part in one capture, whether it is PyTorch's or their own."""

import contextlib
import threading
from collections.abc import Callable, Iterable, Sequence
from types import FrameType
from typing import Any

from graphreplay.driver import devices, streams
from graphreplay.driver.api import DriverError
from graphreplay.graph import current_streams
from graphreplay.graph.adapters import Adapter
from graphreplay.graph.arena import ArenaAllocator, ArenaBlock
from graphreplay.graph.layouts import Layout, span_of
from graphreplay.ir.source import Source
from graphreplay.ir.spans import Region, Span
from graphreplay.reasons import Reason, Refusals, refuse
from graphreplay.runtime.backups import Backups
from graphreplay.runtime.external import audit
from graphreplay.runtime.external.launch_monitor import LaunchMonitor
from graphreplay.runtime.external.libraries import ExternalLibraries
from graphreplay.runtime.hints import CaptureHints, CaptureRequest, NeedsWarmup, Retry
from graphreplay.runtime.inputs import StaticInputs
from graphreplay.runtime.memory import ArrayMemory

NO_FLOW = "Move that part out of the graphed function, and graph the parts before and after it."


def is_alone() -> bool:
    """A blocking stream turns a stray launch into an error, but would do the same to innocent threads."""
    return threading.active_count() == 1


class ExternalCapture:
    """Gives the libraries in `hints` the capture's stream and memory. `met` are those that the call reaches."""

    def __init__(
        self,
        hints: CaptureHints,
        met: ExternalLibraries,
        refusals: Refusals,
        allocator: ArenaAllocator,
        memory: ArrayMemory,
    ) -> None:
        self._hints, self._met, self._refuse, self.allocator, self._memory = hints, met, refusals, allocator, memory
        self._monitor: LaunchMonitor | None = None
        self._swallowed: Reason | None = None
        self._is_monitored: bool | None = None  # until it has begun
        self._backups = Backups()  # for after a launch that turns out to have escaped

    def _layouts(self, arrays: Iterable[Any]) -> list[Layout]:
        return [layout for each in arrays if (layout := self._memory.adapter_for(each).layout(each))]

    def check_array(self, array: Any, verb: str) -> None:
        adapter, device = self._memory.adapter_for(array), self._memory.device
        layout = adapter.layout(array)
        if layout is None or type(array) is not adapter.array_type:
            raise refuse("unsupported_tensor", f"it {verb} a {type(array).__name__} that is no plain array on a GPU")
        if layout.device != device:
            raise refuse("several_devices", f"it {verb} an array on cuda:{layout.device}, but cuda:{device} is current")

    def pin(self, request: CaptureRequest, theirs: Iterable[Any]) -> set[int]:
        """Checks their arrays among the arguments. Returns the positions of all that are used in place, as state."""
        arguments, pinned, reached = request[:3]
        for array in theirs:
            self.check_array(array, "is given")
        if self._hints.arguments_overlap_state:
            state = Region(map(span_of, self._layouts(reached)))
            spans = ((index, span_of(x)) for index, each in enumerate(arguments) for x in self._layouts([each]))
            pinned = pinned | {index for index, span in spans if state.touches(*span)}
        ExternalLibraries(self._met.found).note((), arguments, frozenset())
        self._met.note((), [arguments[index] for index in pinned], frozenset())
        return pinned

    def begin(self, exits: contextlib.ExitStack, stream: int, on_line: Callable[[Source], None]) -> None:
        """Before the stream's capture begins."""
        self._monitor = LaunchMonitor(self._hints, self._refuse, stream, self._back_up, on_line)
        # A backup may be called for at any time, and must see the work that is already queued.
        exits.push(self._end)
        current_streams.wait()
        exits.callback(self.allocator.end)
        exits.enter_context(current_streams.using_capture_stream(stream, self._hints.adapters))
        for adapter in self._hints.adapters:
            exits.enter_context(adapter.capturing(self._allocator(adapter, stream), self.allocator.kept.append))

    def watch(self, exits: contextlib.ExitStack) -> None:
        """Once it has begun."""
        assert self._monitor is not None
        self._is_monitored = exits.enter_context(self._monitor.watch())
        self._check_names()

    def _end(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        assert self._monitor is not None
        self._swallowed, self._monitor = self._monitor.swallowed, None
        backups, self._backups = self._backups, Backups()
        if backups and (error is not None or self._refuse.first is not None):
            with streams.relaxed():
                devices.synchronize(self._memory.device)
            backups.restore()

    def _allocator(self, adapter: Adapter, captured: int) -> Callable[[int], ArenaBlock]:
        device, monitor = self._memory.device, self._monitor
        assert monitor is not None

        def allocate(size: int) -> ArenaBlock:
            if (other := devices.current_device()) != device:
                self._refuse("several_devices", f"it works on both cuda:{device} and cuda:{other}")
            stream = adapter.current_stream()
            monitor.require_captured(stream, "it makes an array")
            return self.allocator.allocate(size, stream not in (None, captured))

        return allocate

    def before_internal(self, frame: FrameType) -> None:
        if self._monitor is not None:
            self._monitor.before_internal(frame)

    def note_reach(self) -> None:
        """The call has reached more code or more arrays."""
        if self._met.has_cache and not self._hints.has_run:
            raise NeedsWarmup
        if self._met.add_to(self._hints) and self._monitor is not None:
            raise Retry
        self._check_names()

    def _check_names(self) -> None:
        """Where calls and lines cannot be followed, the names in the code must do."""
        if self._is_monitored is not False:
            return
        if self.streams() and "Stream" in self._met.names and "from_external" not in self._met.names:
            raise refuse("other_stream", "it uses a stream of its own")
        if self._met.raw_launch:
            self._back_up()

    def _back_up(self) -> None:
        """A raw launch is only seen to have escaped once it has run."""
        try:
            self._met.back_up(self._backups, self._memory.adapter_for, wait=False)
        except DriverError:
            raise refuse("out_of_memory", "there is no memory to back up what its raw launches may write") from None

    def streams(self) -> list[Callable[[], Any]]:
        """For each library that has a current stream, the function that gives it."""
        return [each.current_stream for each in self._hints.adapters if each.current_stream() is not None]

    def state(self) -> list[Span]:
        """After the call: the memory of the guarded arrays, and of the arguments that are used in place."""
        self._refuse.add(self._swallowed)
        return list(map(span_of, self._layouts([*self._met.arrays, *self._met.tensors])))

    def audit(self, handles: Sequence[Any], known: Iterable[Span], types: tuple[type, ...]) -> None:
        with devices.on_device(self._memory.device), streams.relaxed():
            region = Region([*known, *self.allocator.spans])
            audit.check(handles, region, types, lambda array: next(iter(self._layouts([array])), None))

    def kept(self) -> list[object]:
        """What the finished graph must hold."""
        return [self.allocator.kept, self._met.arrays, *(each._loaded_kernels() for each in self._hints.adapters)]

    def require_accepted(self, inputs: StaticInputs, arguments: Sequence[Any]) -> None:
        if not (inputs.accepts(arguments) or self._hints.arguments_overlap_state):
            self._hints.arguments_overlap_state = True
            raise Retry

    def is_new(self, layout: Layout, known: Region, inputs: Region, made: Region) -> bool:
        """Whether the call made this output. Refuses one whose memory is neither new nor `known` to the guards."""
        start, end = span_of(layout)
        if start < end and (inputs.covers(start, end) or known.covers(start, end)):
            return False
        if start < end and (inputs.touches(start, end) or not made.covers(start, end)):
            message = f"it returns or stores an array of shape {layout.shape} whose memory no guard can see"
            raise refuse("unreachable_tensor", message)
        return True
