"""Copies of arrays that may be written unseen, by their addresses."""

from collections.abc import Iterable

from graphreplay.driver import devices, streams
from graphreplay.graph import arrays
from graphreplay.graph.arena import Arena, Block
from graphreplay.graph.arrays import Layout, span_of
from graphreplay.graph.launch_queue import queue_for


class Backups:
    """Each step is finished when it returns. The caller waits for other work on the arrays first."""

    def __init__(self) -> None:
        self._arenas: dict[int, Arena] = {}
        self._copies: dict[Layout, tuple[Layout, Block]] = {}

    def __bool__(self) -> bool:
        return bool(self._copies)

    def save(self, layouts: Iterable[Layout]) -> None:
        pairs = []
        for layout in layouts:
            start, end = span_of(layout)
            if start < end and layout not in self._copies:
                arena = self._arenas.get(layout.device) or self._arenas.setdefault(layout.device, Arena(layout.device))
                block = arena.allocate(end - start)
                copy = layout._replace(address=block.address + layout.address - start)
                self._copies[layout] = copy, block
                pairs.append((copy, layout))
        _copy_now(pairs)

    def restore(self) -> None:
        # Where arrays overlap, the earliest copy has the original values.
        _copy_now([(layout, copy) for layout, (copy, _) in reversed(self._copies.items())])


def _copy_now(pairs: list[tuple[Layout, Layout]]) -> None:
    for device in {target.device for target, _ in pairs}:
        with devices.on_device(device), streams.relaxed():
            stream = queue_for(device, 0).side_stream
            for target, source in pairs:
                if target.device == device:
                    arrays.copy(target, source, stream)
            streams.synchronize(stream)
