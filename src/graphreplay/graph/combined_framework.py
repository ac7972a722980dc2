"""The main framework and the adapted libraries together, as the manual graphs use them."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from graphreplay.driver import streams
from graphreplay.graph import adapters, current_streams, layouts
from graphreplay.graph.arena import Arena, ArenaAllocator
from graphreplay.graph.framework import Framework, StreamCapture, active_framework
from graphreplay.graph.layouts import ArrayFacts, Layout
from graphreplay.graph.pool import Pool


class CombinedFramework:
    """The current stream is the main framework's, if there is one, and the others' streams are ordered with it."""

    def __init__(self) -> None:
        main = self._main = active_framework()
        self._adapters = current_streams.working_adapters()
        self.allocating, self.keeps_memory, self.peak_memory = main.allocating, main.keeps_memory, main.peak_memory
        self.current_stream = self._first_stream if self._adapters and type(main) is Framework else main.current_stream

    def _first_stream(self, device: int) -> int:
        return next(filter(None, current_streams.library_streams(self._adapters)), 0)

    def ordered_with_libraries(self, stream: int) -> contextlib.AbstractContextManager[object]:
        others = current_streams.library_streams(self._adapters)
        return current_streams.ordered_with(others, stream) if others else contextlib.nullcontext()

    def on_current_stream(self, device: int, launch: Callable[[int], None]) -> Callable[[], None]:
        current_stream = functools.partial(self.current_stream, device)

        def ordered_launch() -> None:
            stream, others = current_stream(), current_streams.library_streams(self._adapters)
            if others.count(stream) == len(others):
                return launch(stream)
            with current_streams.ordered_with(others, stream):
                return launch(stream)

        return ordered_launch if self._adapters else lambda: launch(current_stream())

    @contextlib.contextmanager
    def using_stream(self, device: int, stream: int, original: Any = None) -> Iterator[None]:
        with (
            self.ordered_with_libraries(stream),
            self._main.using_stream(device, stream, original),
            current_streams.using_capture_stream(stream, self._adapters),
        ):
            yield

    def stream_capture(self, device: int, pool: Pool) -> StreamCapture:
        stream_capture = self._main.stream_capture(device, pool)
        if not self._adapters:
            return stream_capture
        arena = pool._shared(("arena", device), lambda: Arena(device))
        return _CaptureWithAdapters(stream_capture, self._adapters, ArenaAllocator(arena))

    def facts_of(self, array: Any) -> ArrayFacts | None:
        if (facts := self._main.facts_of(array)) is not None:
            return facts
        layout = self._layout(array)
        return layout and layouts.facts_from(layout)

    def _layout(self, array: Any) -> Layout | None:
        if (adapter := adapters.adapter_of(array)) is not None:
            return adapter.layout(array)
        has_interface = hasattr(array, "__cuda_array_interface__")
        return layouts.layout_by_interface(array, self._main.current_device()) if has_interface else None

    def copy_arrays(self, targets: Sequence[Any], sources: Sequence[Any], device: int, stream: int) -> None:
        if not self._main.copy_arrays(targets, sources, device, stream):
            for source in sources:
                if (producer := getattr(source, "__cuda_array_interface__", {}).get("stream")) not in (None, stream):
                    streams.order(producer, stream)
            to, origins = ([layout for each in side if (layout := self._layout(each))] for side in (targets, sources))
            layouts.copy_inputs(to, origins, stream)


class _CaptureWithAdapters(StreamCapture):
    """Another capture, during which the adapted libraries allocate from an arena."""

    def __init__(self, stream_capture: StreamCapture, to: list[adapters.Adapter], allocator: ArenaAllocator) -> None:
        self._stream_capture, self._adapters, self._allocator = stream_capture, to, allocator
        self._exits = contextlib.ExitStack()
        for name in ("launch_detached", "instantiate", "require_kernels"):
            setattr(self, name, getattr(stream_capture, name))

    def begin(self, stream: int, mode: str) -> None:
        allocator = self._allocator
        with contextlib.ExitStack() as exits:
            exits.callback(allocator.end)
            for each in self._adapters:
                allocate = allocator.for_library(each.current_stream, stream)
                exits.enter_context(each.capturing(allocate, allocator.kept.append))
            self._stream_capture.begin(stream, mode)
            self._exits = exits.pop_all()

    def end(self) -> int:
        with self._exits:
            return self._stream_capture.end()

    def detach(self) -> int:
        with self._exits:
            return self._stream_capture.detach()

    def close(self) -> None:
        self._stream_capture.close()
        self._allocator.kept.clear()
