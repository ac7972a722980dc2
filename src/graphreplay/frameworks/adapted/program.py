"""One replay: copy the inputs, launch, hand out the results."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from graphreplay.backend import Backward, Breaks
from graphreplay.driver import devices
from graphreplay.frameworks.adapted.results import Results
from graphreplay.frameworks.adapted.staging import Inputs
from graphreplay.graph import current
from graphreplay.graph.launch_queue import LaunchQueue
from graphreplay.ir.picture import Picture

StreamSources = Sequence[Callable[[], Any]]  # the first gives the stream to launch on, and the others keep in step

_SLOWEST_COPY = 25e9  # bytes per second


class Executable:
    early: Callable[[], bool] | None = None
    draws = has_flow = False
    needs_warm_up = True
    tolerance = 0.0
    backward: Backward | None = None
    breaks: Breaks | None = None

    def __init__(
        self, inputs: Inputs, results: Results, queue: LaunchQueue, sources: StreamSources, nodes: int
    ) -> None:
        self._inputs, self._results, self._queue, self._sources, self.nodes = inputs, results, queue, sources, nodes
        self.checks_inputs, self.accepts, self.accepts_unpadded = (
            inputs.checks_inputs,
            inputs.accepts,
            inputs.accepts_unpadded,
        )
        self.conditions: dict[str, Callable[[], bool]] = {}
        self.passes: list[str] = []
        self.kernel_seconds: float | None = None
        self.unused_settings: frozenset[str] = frozenset()
        self.unused_inputs: set[int] = set()
        self.is_pure = False
        self.owner: object = None  # of the graph
        self.launch: Callable[[int], object]
        self.to_dot: Callable[[], str]
        self.holdings: Callable[[], dict[int, int]]
        self.picture: Callable[[], Picture]

    def copy_seconds(self, arrays: Sequence[Any]) -> float:
        inputs = self._inputs
        arguments = sum(size * (1 + (index in inputs.written)) for index, (_, size) in inputs.extents.items())
        results = sum(end - start for start, end in self._results.copied)
        return (arguments + results) / max(devices.memory_bandwidth(self._queue.device) / 8, _SLOWEST_COPY)

    @functools.cached_property
    def run(self) -> Callable[[Sequence[Any]], list[Any]]:
        inputs, makers, queue, launch = self._inputs, self._results.makers, self._queue, self.launch
        (first, *others), no_results = self._sources, [None] * self._results.count

        def run_on(stream: int, arrays: Sequence[Any]) -> list[Any]:
            results, addresses = no_results.copy(), inputs.addresses(arrays)
            with queue.lock:
                if stream or queue.last_stream != 0:
                    queue.enter(stream, may_be_new=True)
                try:
                    inputs.load(addresses, stream)
                    launch(stream)
                    for make in makers:
                        make(results, arrays, addresses, stream)
                    if inputs.written:
                        inputs.store(addresses, stream)
                finally:
                    queue.leave(stream)
            return results

        return functools.partial(on_streams, run_on, first, others)


def on_streams(run_on: Callable[[int, Any], Any], first: Callable[[], int], others: StreamSources, arrays: Any) -> Any:
    stream = first()
    apart = [each for source in others if (each := source()) != stream] if others else None
    if not apart:
        return run_on(stream, arrays)
    with current.in_step_with(apart, stream):
        return run_on(stream, arrays)
