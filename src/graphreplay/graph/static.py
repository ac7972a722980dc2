"""`StaticGraph`: a graph that owns its inputs and its outputs."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Self

from graphreplay.driver import devices, streams
from graphreplay.errors import CaptureError, GraphError, InputError
from graphreplay.graph.combined_framework import CombinedFramework
from graphreplay.graph.handles import device_index, private_stream, stream_handle
from graphreplay.graph.launch_queue import LaunchQueue
from graphreplay.graph.layouts import ArrayFacts
from graphreplay.graph.manual import Graph, capture

_WARM_UPS = 2


@functools.cache
def _queue_of(device: int, capture_stream: int) -> LaunchQueue:
    """Graphs that were captured on one stream share its library workspaces."""
    return LaunchQueue(device)


class StaticGraph:
    """Captures `run(inputs)` on the list that `create_inputs()` makes, after running it twice for real.

    Either function is given the stream's handle if it has a parameter named `stream`. They, and the objects
    in `keep_alive`, live until the graph is closed and its last launch has finished.
    """

    def __init__(self, create_inputs: Callable[..., Any], run: Callable[..., Any], keep_alive: Iterable[Any] = ()):
        for name, function in (("create_inputs", create_inputs), ("run", run)):
            if not callable(function):
                raise InputError(f"{name} must be a function, not {function!r}.")
        if not isinstance(keep_alive, Iterable):
            raise InputError(f"keep_alive must be a list of objects, not {keep_alive!r}.")
        self._device, self._framework = device_index(None), CombinedFramework()
        graph = Graph(self._device)
        with private_stream(self._device) as stream, self._ordered_with_current(stream):
            self._record(graph, stream, _with_stream(create_inputs, stream), _with_stream(run, stream))
        self._launch_queue = _queue_of(self._device, stream)
        assert graph._executable is not None
        graph._executable.wait = self._launch_queue.wait
        graph._executable.keep_alive += [create_inputs, run, keep_alive, *keep_alive, *self._inputs, *self._outputs]
        self._graph: Graph | None = graph

    @contextlib.contextmanager
    def _ordered_with_current(self, stream: int) -> Iterator[None]:
        current = self._framework.current_stream(self._device)
        with devices.on_device(self._device), self._framework.using_stream(self._device, stream):
            if streams.capture_status(current) != "none":
                raise CaptureError("A StaticGraph cannot be made during a capture, since its warm-up must run.")
            streams.order(current, stream)
            try:
                yield
            finally:
                streams.order(stream, current)

    def _record(self, graph: Graph, stream: int, create_inputs: Callable[[], Any], run: Callable[[Any], Any]) -> None:
        framework, device = self._framework, self._device
        with framework.peak_memory(device) as usage:
            with framework.allocating(device, graph.pool, stream):
                self._inputs = _as_list(create_inputs())
                self._facts = [self._own_facts(index, array) for index, array in enumerate(self._inputs)]
                for _ in range(_WARM_UPS):
                    usage.measure(functools.partial(run, list(self._inputs)))
            with capture(graph, stream=stream):
                self._outputs = _as_list(usage.measure(functools.partial(run, list(self._inputs))))
            *warm_ups, captured = usage.peaks()
        if captured > max(warm_ups):
            graph.close()
            raise CaptureError(
                f"The captured run needs {captured:,} bytes of memory, but its warm-up needed only "
                f"{max(warm_ups):,}. It must do the same work on every call."
            )

    def _own_facts(self, index: int, array: Any) -> ArrayFacts:
        facts = self._framework.facts_of(array)
        if facts is None or facts.device != f"cuda:{self._device}" or not facts.has_data:
            raise InputError(f"Input {index} from create_inputs must be an array with data on cuda:{self._device}.")
        return facts

    @property
    def inputs(self) -> list[Any]:
        """The graph's own input arrays, which may be filled directly."""
        self._require_open()
        return list(self._inputs)

    @property
    def outputs(self) -> list[Any]:
        """The graph's own results. Each run overwrites them."""
        self._require_open()
        return list(self._outputs)

    def copy_inputs(self, inputs: Sequence[Any], stream: Any = None) -> None:
        """Copy these arrays into the graph's own, on `stream`, by default the current one."""
        self._enqueue(inputs, stream, launch=False)

    def run_async(self, inputs: Sequence[Any] | None = None, stream: Any = None) -> list[Any]:
        """Queue the copies and the launch. The outputs are ready once that stream gets there."""
        self._enqueue(inputs, stream, launch=True)
        return self.outputs

    def run(self, inputs: Sequence[Any] | None = None) -> list[Any]:
        """Run on the current stream, and wait for the outputs."""
        outputs = self.run_async(inputs)
        with devices.on_device(self._device):
            streams.synchronize(self._framework.current_stream(self._device))
        return outputs

    def __call__(self, *inputs: Any) -> Any:
        """As `run`, but a single output is returned bare."""
        outputs = self.run(inputs or None)
        return outputs[0] if len(outputs) == 1 else outputs

    def _enqueue(self, inputs: Sequence[Any] | None, stream: Any, launch: bool) -> None:
        graph, queue, framework = self._require_open(), self._launch_queue, self._framework
        current = framework.current_stream(self._device)
        handle = current if stream is None else stream_handle(stream)
        with devices.on_device(self._device), queue.lock, framework.ordered_with_libraries(current):
            if inputs is not None or not launch:
                self._check(inputs)
            if streams.capture_status(handle) != "none":
                raise CaptureError("A StaticGraph cannot run on a stream that is being captured.")
            if handle != current and streams.capture_status(current) == "none":
                streams.order(current, handle)
            queue.enter(handle)
            try:
                if inputs is not None:
                    framework.copy_arrays(self._inputs, inputs, self._device, handle)
                if launch:
                    graph.replay(handle)
            finally:
                queue.leave(handle)

    def _check(self, inputs: Any) -> None:
        if not isinstance(inputs, list | tuple):
            raise InputError(f"inputs must be a list of {len(self._facts)} arrays, not a {type(inputs).__name__}.")
        if len(inputs) != len(self._facts):
            raise InputError(f"The graph takes {len(self._facts)} inputs, but got {len(inputs)}.")
        for index, (array, wanted) in enumerate(zip(inputs, self._facts, strict=True)):
            facts = self._framework.facts_of(array)
            if facts is None:
                raise InputError(f"Input {index} must be an array on {wanted.device}, not a {type(array).__name__}.")
            if not facts.has_data:
                raise InputError(f"Input {index} has no data.")
            for name, found, expected in zip(ArrayFacts._fields, facts, wanted, strict=True):
                if found != expected:
                    raise InputError(f"Input {index} has {name} {found}, but the graph was captured with {expected}.")

    def close(self) -> None:
        """Free the graph once its last launch has finished. Closing twice is harmless."""
        graph, self._graph = self._graph, None
        self._inputs, self._outputs = [], []
        if graph is not None:
            graph.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def _require_open(self) -> Graph:
        if self._graph is None:
            raise GraphError("This graph is closed. Make a new one.")
        return self._graph


def _with_stream(function: Callable[..., Any], stream: int) -> Callable[..., Any]:
    try:
        takes_stream = "stream" in inspect.signature(function).parameters
    except (TypeError, ValueError):
        takes_stream = False
    return functools.partial(function, stream=stream) if takes_stream else function


def _as_list(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [] if value is None else [value]
