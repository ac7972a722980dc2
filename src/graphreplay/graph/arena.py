"""Private device memory for libraries whose own allocators know nothing of captures."""

import bisect
import threading
from collections import deque
from collections.abc import Callable

from graphreplay.driver import device_memory, devices, streams
from graphreplay.graph import cleanup
from graphreplay.ir.spans import Span

GRAIN, _SEGMENT_GRAIN = 512, 2 << 20
# Memory that is reused at once would chain independent kernels, so a capture holds recent blocks back.
HELD_BYTES, LARGEST_HELD = 24 << 20, 6 << 20


class ArenaBlock:
    __slots__ = ("_arena", "_segment", "address", "size")

    def __init__(self, arena: "Arena", segment: Span, address: int, size: int) -> None:
        self._arena, self._segment, self.address, self.size = arena, segment, address, size

    def __del__(self) -> None:
        # This can run in the middle of `allocate`, so it leaves the work to the next one.
        self._arena.returned.append((self._segment, (self.address, self.address + self.size)))


class Arena(cleanup.Finalized):
    """It gives nothing back to the device while a graph or a block holds it."""

    def __init__(self, device: int) -> None:
        self.device = device
        self.returned: deque[tuple[Span, Span]] = deque()
        self._free: dict[Span, list[Span]] = {}  # by segment, in order
        self._lock = threading.Lock()

    def holdings(self) -> dict[int, int]:
        return {id(self): sum(end - start for start, end in list(self._free))}

    def allocate(self, size: int, unused: bool = False) -> ArenaBlock:
        """With `unused`, memory that nothing has had before."""
        size = _rounded(size, GRAIN)
        with self._lock:
            while self.returned:
                segment, span = self.returned.popleft()
                _merge(self._free[segment], span)
            fitting = (
                (end - start, start, segment)
                for segment, spans in self._free.items()
                for start, end in spans
                if end - start >= size and not unused
            )
            room, start, segment = min(fitting, default=None) or self._grow(size)
            spans = self._free[segment]
            index = spans.index((start, start + room))
            spans[index : index + 1] = [(start + size, start + room)] * (room > size)
            return ArenaBlock(self, segment, start, size)

    def _grow(self, size: int) -> tuple[int, int, Span]:
        size = _rounded(size, _SEGMENT_GRAIN)
        with devices.on_device(self.device), streams.relaxed():
            start = device_memory.allocate(size)
        segment = start, start + size
        self._free[segment] = [segment]
        return size, start, segment

    def finalize(self) -> None:
        segments = list(self._free)

        def teardown() -> None:
            for start, _ in segments:
                device_memory.free(start)

        if segments:
            cleanup.after_all_captures(self.device, teardown)


def _rounded(size: int, grain: int) -> int:
    return max(-(-size // grain), 1) * grain


def _merge(spans: list[Span], span: Span) -> None:
    (start, end), low = span, bisect.bisect_left(spans, span)
    high = low
    if low and spans[low - 1][1] == start:
        low -= 1
        start = spans[low][0]
    if high < len(spans) and spans[high][0] == end:
        end = spans[high][1]
        high += 1
    spans[low:high] = [(start, end)]


class ArenaAllocator:
    """Allocates for one capture."""

    def __init__(self, arena: Arena, holds_back: bool = False) -> None:
        self.arena, self._room = arena, HELD_BYTES * holds_back
        self.spans: list[Span] = []
        self.kept: list[object] = [arena]  # for as long as the graph lives
        self._recent: deque[ArenaBlock] = deque()
        self._on_other_streams: list[ArenaBlock] = []

    def allocate(self, size: int, on_other_stream: bool = False) -> ArenaBlock:
        """Only the captured stream's order makes reuse safe, so a block for another stream shares with none."""
        block = self.arena.allocate(size, on_other_stream)
        self.spans.append((block.address, block.address + block.size))
        if on_other_stream:
            self._on_other_streams.append(block)
        elif block.size <= LARGEST_HELD:
            self._recent.append(block)
            self._room -= block.size
            while self._room < 0:
                self._room += self._recent.popleft().size
        return block

    def for_library(self, current_stream: Callable[[], int | None], stream: int) -> Callable[[int], ArenaBlock]:
        return lambda size: self.allocate(size, current_stream() not in (None, stream))

    def end(self) -> None:
        self._recent.clear()
        self._on_other_streams.clear()
