"""Capturing a call that uses no PyTorch."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Sequence, Set
from types import FrameType
from typing import Any, NoReturn

from graphreplay.driver import devices, graphs, nodes, streams
from graphreplay.frameworks.adapted import rewiring
from graphreplay.frameworks.adapted.arrays import adapter_for
from graphreplay.frameworks.adapted.program import Executable, StreamSources, on_streams
from graphreplay.frameworks.adapted.results import Results
from graphreplay.frameworks.adapted.supervision import explanation
from graphreplay.frameworks.adapted.tracing import Tracer
from graphreplay.frameworks.adapted.visit import ExternalCapture, is_alone
from graphreplay.graph import adapters, current, session
from graphreplay.graph.arena import Arena, Lease
from graphreplay.graph.arrays import Layout, span_of
from graphreplay.graph.framework import DriverCapture, NoFramework
from graphreplay.graph.launch_queue import CaptureQueue
from graphreplay.graph.pictures import picture_of
from graphreplay.ir.spans import Region
from graphreplay.passes.trace import Unit
from graphreplay.reasons import Reason, Refusal, refuse
from graphreplay.runtime.external import audit

_HELD_BYTES = 24 << 20
NO_FLOW = "Move that part out of the graphed function, and graph the parts before and after it."


class Recording(Tracer):
    break_count = 0

    def __init__(
        self,
        queue: CaptureQueue,
        arena: Arena,
        arrays: Sequence[Any],
        pinned: set[int],
        reached: Sequence[Any],
        hints: Any,
        optimize: bool,
    ) -> None:
        super().__init__()
        self._queue, self._arrays, self._hints, self._optimize = queue, arrays, hints or Tracer(), optimize
        self._external = ExternalCapture(self._hints, self.guests, Lease(arena, _HELD_BYTES * optimize), adapter_for)
        self.guests.note((), arrays, frozenset())
        self.guests.arrays.clear()  # The call gets stand-ins.
        self._inputs = self._external.stage(arrays, pinned, reached)
        self.guests.arrays += [arrays[index] for index in self._inputs.pinned]
        self.static_inputs = self._inputs.static_inputs
        self._graph_exec: session.GraphExec | None = None
        self._sources: StreamSources = ()

    def decline(self, reason: Reason | None) -> None:
        super().decline(reason)
        if self.refusal is not None:
            raise Refusal(self.refusal)

    def note_reach(self, modules: Iterable[str], arrays: Sequence[Any], names: Set[str]) -> None:
        super().note_reach(modules, arrays, names)
        self._external.note_reach(names)

    def before_internal(self, frame: FrameType) -> None:
        super().before_internal(frame)
        assert self._external.supervision is not None
        self._external.supervision.before_internal(frame)

    def __enter__(self) -> object:
        queue = self._queue
        with contextlib.ExitStack() as exits:
            exits.enter_context(session.turn())
            stream = queue.blocking_stream if is_alone() else queue.stream
            self._external.lend(exits, stream)
            self._session = session.Session(NoFramework(), DriverCapture(), queue.device, stream, "thread_local")
            exits.push(self._end)
            self._external.watch(exits)
            self._exits = exits.pop_all()
        return self

    def __exit__(self, *error: Any) -> None:
        guests = self._hints.guests
        own = [each.current_stream for each in guests.adapters if each.current_stream() is not None]
        asks = self.guests.asked_for_stream or len(own) < max(len(guests.adapters), 1)
        self._sources = [*own, *[current.stream_to_launch_on] * asks]
        self._exits.__exit__(*error)

    def _end(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        ended = vars(self).pop("_session")
        if error is not None:
            ended.abort()
            return
        self._graph_exec = ended.finish()
        self._graph_exec.wait = self._queue.wait

    def explain(self, error: Exception) -> tuple[str, str] | None:
        return explanation(error)

    def is_on_device(self, value: Any) -> bool:
        return False

    def _no_flow(self, *arguments: Any, **keywords: Any) -> NoReturn:
        raise refuse("eager_call", "it calls an eager function, and only a graph of PyTorch's ops can be cut", NO_FLOW)

    switch = loop = prepare_break = break_for_call = _no_flow

    def finish(
        self, outputs: Sequence[Any], lasting: Sequence[bool], reached: Sequence[Any], gradients: set[int]
    ) -> Executable:
        graph_exec, external, inputs, device = self._graph_exec, self._external, self._inputs, self._queue.device
        assert graph_exec is not None and external.supervision is not None
        state, handles = external.state(self.guests.arrays, inputs), nodes.nodes_of(graph_exec.graph)
        if not handles:
            raise refuse("no_gpu_work", "it does no GPU work, so its graph would be empty")
        external.audit(handles, map(span_of, state), tuple(each.array_type for each in adapters.active))
        with streams.relaxed():
            units = audit.units_of(
                handles, self._hints.guests.adapters, Region(external.lease.spans), Region(map(span_of, state))
            )
        is_understood = all(unit.understood for unit in units)
        writes = Region(span for unit in units for span in unit.writes) if is_understood else None
        results = external.plan(inputs, self._arrays, outputs, lasting, state, writes)

        executable, labels = (
            Executable(inputs, results, self._queue, self._sources, len(handles)),
            external.supervision.labels,
        )
        graph_exec.keep_alive += external.kept()
        executable.owner, executable.launch, executable.holdings = (
            graph_exec,
            graph_exec.launch,
            external.lease.arena.holdings,
        )
        executable.is_pure = is_understood and not inputs.has_effects
        graph, drawn = graph_exec.graph, handles
        if self._optimize and inputs.accepts(self._arrays):
            executable.kernel_seconds = 0.0
            written = [each for each in state if writes is None or writes.touches(*span_of(each))]
            attempt = functools.partial(self._rewire, units, results, written)
            clone, note = on_streams(attempt, self._sources[0], self._sources[1:], self._arrays)
            executable.passes.append(note)
            if clone is not None:
                graph_exec.closers.append(clone.close)
                executable.launch, graph, drawn = clone.launch, clone.graph, clone.nodes
        executable.to_dot = functools.partial(graphs.to_dot, graph)
        executable.picture = functools.cache(functools.partial(picture_of, device, graph, labels, drawn))
        return executable

    def _rewire(
        self,
        units: Sequence[Unit],
        results: Results,
        written: list[Layout],
        stream: int,
        arrays: Sequence[Any],
    ) -> tuple[Any, str]:
        inputs, queue, graph_exec = self._inputs, self._queue, self._graph_exec
        assert graph_exec is not None
        load: Callable[[], None] = functools.partial(inputs.load, inputs.addresses(arrays), stream)
        effects = [*results.fresh, *(inputs.spans()[index] for index in inputs.written)]
        trial, made = rewiring.TrialRunner(load, effects, written, stream), Region(self._external.lease.spans)
        if (note := rewiring.obstacle(units, trial)) is not None:
            return None, note
        if any(made.touches(*span) for span in inputs.spans(inputs.addresses(arrays)).values()):
            return None, "launched as captured: a trial would overwrite an argument, which is a borrowed result"
        with devices.on_device(queue.device), streams.relaxed(), queue.lock:
            queue.enter(stream)
            try:
                return rewiring.rewired(graph_exec.graph, units, trial, list(made))
            except RuntimeError as error:
                return None, f"launched as captured: a trial failed ({error})"
            finally:
                queue.leave(stream)
