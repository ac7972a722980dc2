"""Copies of older memory, for undoing the writes of a dry run, a trial or a launch that escaped its capture."""

import functools
from collections.abc import Callable, Hashable, Iterable

from graphreplay.driver import devices, streams
from graphreplay.graph import current_streams, layouts
from graphreplay.graph.arena import Arena
from graphreplay.graph.launch_queue import queue_for
from graphreplay.graph.layouts import Layout, span_of

Restore = Callable[[], object]


class Backups:
    def __init__(self) -> None:
        self._keys: set[Hashable] = set()
        self._restores: list[Restore] = []
        self._arenas: dict[int, Arena] = {}

    def __bool__(self) -> bool:
        return bool(self._restores)

    def add(self, key: Hashable, back_up: Callable[[], Restore]) -> None:
        """For a framework's own way. Only the first for each key is called."""
        if key not in self._keys:
            self._restores.append(back_up())
            self._keys.add(key)

    def save(self, layouts: Iterable[Layout]) -> None:
        """By address, which also works during a capture. The caller waits for other work on the arrays first."""
        pairs, blocks = [], []
        for layout in dict.fromkeys(layouts):
            (start, end), device = span_of(layout), layout.device
            if start < end and layout not in self._keys:
                arena = self._arenas.get(device) or self._arenas.setdefault(device, Arena(device))
                blocks.append(arena.allocate(end - start))
                pairs.append((layout._replace(address=blocks[-1].address + layout.address - start), layout))
        if pairs:
            _copy_now(pairs)
            self._keys.update(layout for _, layout in pairs)
            self._restores.append(functools.partial(_copy_back, pairs, blocks))

    def restore(self) -> None:
        # Where arrays overlap, the earliest copy has the original values.
        for restore in reversed(self._restores):
            restore()


def _copy_back(pairs: list[tuple[Layout, Layout]], owners: object) -> None:
    current_streams.wait()
    _copy_now([(layout, copy) for copy, layout in pairs])


def _copy_now(pairs: list[tuple[Layout, Layout]]) -> None:
    for device in {target.device for target, _ in pairs}:
        with devices.on_device(device), streams.relaxed():
            stream = queue_for(device, 0).side_stream
            for target, source in pairs:
                if target.device == device:
                    layouts.copy(target, source, stream)
            streams.synchronize(stream)
