"""Capturing a call that uses no PyTorch. Its program has only opaque launches."""

import contextlib
import functools
from collections.abc import Iterable, Sequence, Set
from types import FrameType
from typing import Any, NoReturn

from graphreplay.driver import graphs, nodes, streams
from graphreplay.driver.api import DriverError
from graphreplay.frameworks.adapted.arrays import adapter_for
from graphreplay.frameworks.adapted.tracer import AdaptedTracer
from graphreplay.graph import adapters, current_streams, session
from graphreplay.graph.arena import Arena, ArenaAllocator
from graphreplay.graph.framework import Framework, StreamCapture
from graphreplay.graph.launch_queue import CaptureQueue
from graphreplay.graph.layouts import span_of
from graphreplay.ir.picture import picture_of
from graphreplay.ir.program import Program
from graphreplay.ir.source import Source
from graphreplay.ir.spans import Region
from graphreplay.passes.footprints import Footprint, footprints_of
from graphreplay.reasons import refuse
from graphreplay.runtime import rewiring
from graphreplay.runtime.executable import Executable
from graphreplay.runtime.external import audit
from graphreplay.runtime.external.external_capture import NO_FLOW, ExternalCapture, is_alone
from graphreplay.runtime.external.launch_monitor import explanation
from graphreplay.runtime.graph_passes import GraphPasses
from graphreplay.runtime.hints import CaptureRequest
from graphreplay.runtime.inputs import NO_ROOM, StaticInputs
from graphreplay.runtime.memory import ArrayMemory
from graphreplay.runtime.node_counter import NodeCounter
from graphreplay.runtime.results import Results
from graphreplay.runtime.trials import TrialRunner

_MOST_TRIAL_BYTES = 64 << 20  # which a trial reads on the host


class AdaptedCapture(AdaptedTracer):
    break_count = 0
    ops_run: Sequence[Any] = ()

    def __init__(self, queue: CaptureQueue, arena: Arena, request: CaptureRequest) -> None:
        super().__init__(stop=True)
        arguments, _, _, hints, optimize, *_ = request
        self._queue, self._arguments, self._hints, self._optimize = queue, arguments, hints, optimize
        memory, allocator = ArrayMemory(queue.device, adapter_for, arena), ArenaAllocator(arena, bool(optimize))
        self._external = ExternalCapture(hints, self.libraries, self.refuse, allocator, memory)
        try:
            self._inputs = StaticInputs(arguments, self._external.pin(request, arguments), memory)
        except DriverError:
            raise refuse("out_of_memory", NO_ROOM) from None
        self.static_inputs = self._inputs.arrays
        self._program, self._line = Program(), Source()

    def note_reach(self, modules: Iterable[str], arrays: Sequence[Any], names: Set[str]) -> None:
        super().note_reach(modules, arrays, names)
        self._external.note_reach()

    def before_internal(self, frame: FrameType) -> None:
        super().before_internal(frame)
        self._external.before_internal(frame)

    def __enter__(self) -> object:
        queue = self._queue
        with contextlib.ExitStack() as exits:
            exits.enter_context(session.lock_capture_streams())
            stream = self._stream = queue.blocking_stream if is_alone() else queue.stream
            self._external.begin(exits, stream, self._enter_line)
            begun = session.CaptureSession(Framework(), StreamCapture(), queue.device, stream, "thread_local")
            exits.push(functools.partial(self._end, begun))
            self._counter = NodeCounter(stream)
            self._external.watch(exits)
            self._exits = exits.pop_all()
        return self

    def _enter_line(self, line: Source) -> None:
        if streams.capture_status(self._stream) == "active":
            self._flush()
        self._line = line

    def _flush(self) -> None:
        self._program.body += filter(None, [self._counter.flush(self._line)])

    def __exit__(self, *error: Any) -> None:
        own = self._external.streams()
        asks = self.libraries.asked_for_stream or len(own) < max(len(self._hints.adapters), 1)
        self._streams = [*own, *[current_streams.stream_to_launch_on] * asks]
        self._exits.__exit__(*error)

    def _end(self, begun: session.CaptureSession, kind: Any, error: BaseException | None, traceback: Any) -> None:
        if error is not None:
            begun.abort()
            return
        self._graph = begun.finish()
        self._graph.wait = self._queue.wait
        self._flush()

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
        graph, external, inputs, program = self._graph, self._external, self._inputs, self._program
        state, handles = external.state(), nodes.nodes_of(graph.graph)
        if inputs.were_altered():
            raise refuse("tensor_metadata", "it changes the shape or the memory of an array argument")
        if not handles:
            raise refuse("no_gpu_work", "it does no GPU work, so its graph would be empty")
        known, static, made = Region(state), Region(inputs.spans.values()), Region(external.allocator.spans)
        external.audit(handles, [*known, *static], tuple(each.array_type for each in adapters.active))
        opaque = self._counter.handles(lambda each: True)
        with streams.relaxed():
            launches = audit.launches_of(opaque, self._hints.adapters, {}, Region([*made, *static]), known)
        program.body = [launch for each in launches.values() for launch in each]
        footprints = footprints_of(program.body)
        unknown = audit.unknown_writer(program.body)
        writes = None if unknown else Region(span for each in footprints for span in each.writes)
        written, writable = inputs.reached_by(writes, state)
        try:
            inputs.plan(written, set(), known, Region(writable))
        except DriverError:
            raise refuse("out_of_memory", NO_ROOM) from None
        external.require_accepted(inputs, self._arguments)
        for output in outputs:
            external.check_array(output, "returns or stores")
        new = {id(each) for each in outputs if external.is_new(inputs.memory.placed(each), known, static, made)}
        # An argument that is copied back may be a borrowed result of the call before.
        lasting = [each or bool(written) for each in lasting]

        graph.keep_alive += [*external.kept(), inputs]
        device = self._queue.device
        executable = Executable(
            *(program, inputs, self._queue, self._streams[0], graph.launch, len(handles)),
            to_dot=functools.partial(graphs.to_dot, graph.graph),
            picture=lambda: picture_of(program, [nodes.topology_of(device, graph.graph)]),
            pool_holdings=external.allocator.arena.holdings,
            owner=graph,
            keep_alive=graph.keep_alive,
            results=Results(outputs, lasting, gradients, inputs, lambda x: id(x) in new),
            other_streams=self._streams[1:],
            has_external=True,
            needs_warm_up=True,
            is_pure=not (unknown or written or writable),
        )
        if self._optimize and inputs.accepts(self._arguments):
            executable.kernel_seconds = 0.0
            if writes is None:
                executable.skip_trials(str(unknown))
            else:
                changed = [x for x in self.libraries.arrays if writes.touches(*span_of(inputs.memory.placed(x)))]
                executable = self._rewired(executable, footprints, [x for x in outputs if id(x) in new], changed, made)
        return executable.prepare()

    def _rewired(
        self, executable: Executable, footprints: list[Footprint], new: list[Any], written: list[Any], made: Region
    ) -> Executable:
        inputs = self._inputs
        trials = TrialRunner(self._arguments, inputs, new, written, made, is_short=True)
        spans = (span_of(inputs.memory.placed(each)) for each in trials.effects(new, inputs.arrays))
        if (obstacle := rewiring.obstacle(footprints, "kernels")) is not None:
            executable.passes.append(f"not rewired: {obstacle}")
            return executable
        if sum(end - start for start, end in spans) > _MOST_TRIAL_BYTES:
            return executable.skip_trials("its arrays are too large for launches to matter")
        return GraphPasses(self._graph, footprints, [self._queue], trials, is_foreign=True).apply(executable)
