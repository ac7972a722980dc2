"""The graphs of a finished CUDA capture, and their way through the passes."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn

import torch

from graphreplay.driver import graphs, nodes
from graphreplay.frameworks.torch import fft_plans, private, private_settings
from graphreplay.frameworks.torch.arrays import TF32_TOLERANCE
from graphreplay.frameworks.torch.cuda import fused, recapture
from graphreplay.frameworks.torch.cuda.builder import GraphBuilder
from graphreplay.frameworks.torch.cuda.foreign_launches import ForeignLaunches, is_custom_op, is_unknown_launch
from graphreplay.frameworks.torch.cuda.pools import PrivatePool
from graphreplay.frameworks.torch.cuda.rebinding import rebind
from graphreplay.frameworks.torch.cuda.stream_capture import random_queue
from graphreplay.frameworks.torch.cuda.timing import Timer
from graphreplay.frameworks.torch.fusion.approximate.closeness import are_close
from graphreplay.frameworks.torch.fusion.in_call import FusingCall, FusionPlan
from graphreplay.frameworks.torch.interpreter import tensor_on
from graphreplay.frameworks.torch.memory import bytes_of
from graphreplay.frameworks.torch.ops import tensors_in
from graphreplay.frameworks.torch.rewrites import CHANNELS_LAST, FAST, Trials, approximated_ops, fuse, rewrite
from graphreplay.frameworks.torch.target import CaptureParts, FinishedCapture
from graphreplay.frameworks.torch.tensor_words import storage_matcher
from graphreplay.frameworks.torch.tensors import collapsed, has_memory, storage_span
from graphreplay.graph import adapters, cleanup
from graphreplay.graph.launch_queue import CaptureQueue
from graphreplay.graph.layouts import span_of
from graphreplay.ir.picture import picture_of
from graphreplay.ir.program import Buffer, Fused, Instruction, Kind, Op, Program, View, walk
from graphreplay.ir.spans import Region, Span
from graphreplay.passes.footprints import footprints_of
from graphreplay.runtime.executable import Executable, Launch
from graphreplay.runtime.external import audit
from graphreplay.runtime.external.external_capture import ExternalCapture
from graphreplay.runtime.graph_passes import GraphPasses, Unfused
from graphreplay.runtime.hints import Retry
from graphreplay.runtime.inputs import StaticInputs
from graphreplay.runtime.results import Results
from graphreplay.runtime.trials import TrialRunner
from graphreplay.tuning import TUNING

_MOST_BACKUP_BYTES = 2 << 30
# Two graphs that round differently in every layer drift further apart than the tolerance of a replay allows.
_LAYERS_OF_ERROR = 4
# Trials that needed more than this leave the allocator's cache emptied of it.
_NEGLIGIBLE_BYTES = 8 << 20


@dataclasses.dataclass
class FinishedCudaCapture(FinishedCapture):
    parts: CaptureParts
    queue: CaptureQueue
    pool: PrivatePool
    builder: GraphBuilder
    external: ExternalCapture | None
    kept: list[object]  # for as long as the graphs live
    fusing: FusingCall | None
    _made_without_ops: set[int] = dataclasses.field(default_factory=set)  # the ids of storages
    _changes_layouts: bool = False
    _foreign: ForeignLaunches = dataclasses.field(default_factory=ForeignLaunches)

    @functools.cached_property
    def _segments(self) -> Region:
        """A pool grows only during a capture."""
        return self.pool.measure()

    def _nodes_of(self, is_wanted: Callable[[Instruction], bool]) -> list[Any]:
        return [node for _, handles in self.builder.handles(is_wanted) for node in handles]

    def check(self, inputs: StaticInputs, is_idle: bool) -> None:
        parts, external = self.parts, self.external
        if external is not None:
            tensors = (*parts.libraries.tensors, *tensors_in(inputs.arrays))
            storages = (storage_span(each.untyped_storage()) for each in tensors if has_memory(each) and each.is_cuda)
            self._static, self._known = Region(inputs.spans.values()), Region([*external.state(), *storages])
            types = (torch.Tensor, *(each.array_type for each in adapters.active))
            external.audit(self._nodes_of(is_unknown_launch), [*self._known, *self._static, *self._segments], types)
        if is_idle and not self.builder.node_count():
            parts.refuse("no_gpu_work", "it does no GPU work, so its graph would be empty")
        audit.check_host_copies(self._nodes_of(lambda each: is_unknown_launch(each) or is_custom_op(each)))
        fft_plans.note_unseen(parts.found)
        fft_plans.require_kept(parts.found, self.queue.device)

    def has_foreign_work(self) -> bool:
        """Beside other libraries, even an op may write an argument or a weight through their name for it."""
        opaque = self.builder.opaque
        is_unknown = any(map(is_unknown_launch, opaque)) or (self.parts.found.uses_foreign_code and bool(opaque))
        return is_unknown or self.external is not None

    def find_writes(self, inputs: StaticInputs, state: Sequence[Span]) -> Region | None:
        blocks = Region([*(self._known if self.external else state), *inputs.spans.values(), *self._scratch()])
        return self._foreign.find_writes(self.parts, self.builder, self.kept, blocks)

    def _scratch(self) -> Region:
        """The memory of its temporaries, block by block if the allocator's history is known."""
        history = self.builder.history
        pooled = self._segments if history is None else (each.span for each in history.allocations)
        return Region([*pooled, *(self.external.allocator.spans if self.external else ())])

    def _is_pooled(self, tensor: torch.Tensor) -> bool:
        """Whether its memory stays the graph's after it is freed."""
        address = tensor.untyped_storage().data_ptr()
        regions = [self._segments, Region(self.external.allocator.spans if self.external else ())]
        return any(each.around(address) for each in regions)

    def is_accounted_for(self, tensor: torch.Tensor) -> bool:
        if self.external is not None and tensor.is_cuda:
            # One that came by way of another library has a storage of its own.
            span = span_of(self.parts.memory.placed(tensor))
            if self._known.covers(*span) or self._static.covers(*span):
                return True
        if self._is_pooled(tensor):
            self._made_without_ops.add(private.storage_id(tensor))
        return private.storage_id(tensor) in self._made_without_ops

    def is_new(self, output: Any) -> bool:
        if self.external is None:
            return private.storage_id(output) in self._made_without_ops
        made = Region([*self.external.allocator.spans, *self._segments])
        return self.external.is_new(self.parts.memory.placed(output), self._known, self._static, made)

    def obstacle_to_rewriting(self) -> str | None:
        return self.parts.hints.recapture_fault or recapture.obstacle(self.parts.recorder.program, self.builder)

    def node_count(self, program: Program) -> int:
        return self.fusing.plan.kernels if self.fusing else self.builder.node_count()

    def fused_in_call(self, program: Program) -> tuple[Program, list[str]]:
        if self.fusing is not None:
            return self.fusing.applied(program), list(self.fusing.plan.notes)
        if self.builder.uses_other_streams or not self.builder.is_chain():
            return program, ["not fused: it uses streams of its own"]
        with _returning_memory(self.queue.device):
            planned, notes = fuse(program, self._faults_of, in_order=True)
        if planned is program:
            return program, notes
        self.parts.hints.fusion_plan = FusionPlan(planned, self.builder.node_count(), notes)
        raise Retry

    def rewritten(self, program: Program, passes: frozenset[str]) -> tuple[Program, list[str]]:
        with _returning_memory(self.queue.device):
            keeps_bits = functools.partial(fused.keeps_bits, device=self.parts.device)
            timer = Timer(self.queue)
            trials = Trials(self._faults_of, keeps_bits, timer.choose, timer.prefers_channels_last)
            result, notes = rewrite(program, passes, trials)
        self._changes_layouts = any(note.startswith(CHANNELS_LAST) for note in notes)
        return result, notes

    def _faults_of(self, templates: Sequence[Fused]) -> dict[Fused, str]:
        return fused.faults_of(templates, self.parts.device)

    def load(self, program: Program, storages: dict[Buffer, Any], is_rewritten: bool) -> list[Launch]:
        self._program, self._storages = program, storages
        self._is_approximate = bool(approximated_ops(program))
        is_forced = TUNING.always_recapture and not (self.parts.hints.uses_foreign_code or self.fusing)
        self._is_recaptured = is_rewritten or (is_forced and not self.obstacle_to_rewriting())
        self._constants: list[Any] = []
        self._unfused: Unfused | None = None
        if is_rewritten and (self._is_approximate or any(isinstance(each, Fused) for each in program.body)):
            self._unfused = self._first_graph()
        if self._is_recaptured:
            self.builder.note_kernels()
            calls = [call for _, call in self.builder.host_calls]
            self.builder = GraphBuilder(self.parts, self.queue, self.pool)
            vars(self).pop("_segments", None)
            try:
                self._constants = recapture.Recapture(program, storages, self.parts.device).capture(self.builder)
            except Exception as error:
                fault = f"in a second capture, {str(error).partition('. ')[0]}"
                if self._is_approximate or self._changes_layouts:
                    self._give_up(fault)
                self.parts.hints.recapture_fault = fault
                raise Retry from None
            # Their tensors have escaped, and so now have the second capture's memory.
            self.builder.host_calls = [(at, x) for (at, _), x in zip(self.builder.host_calls, calls, strict=True)]
        return self.builder.launches

    def _first_graph(self) -> Unfused:
        """Its memory stays in the pool, so it can still be launched after a second capture."""
        hints, device = self.parts.hints, self.parts.device
        views = self._program.outputs
        outputs = [tensor_on(private.borrowed_storage(x.buffer.address, device, x.buffer.nbytes), x) for x in views]
        scratch = Region(each.buffer.whole().span for each in views if each.buffer.kind is Kind.TEMPORARY)
        # From PyTorch 2.12 on, each capture reads its seed from a place of its own.
        is_comparable = not hints.draws or private.DRIVER_CAN_CAPTURE
        if self._is_approximate and not is_comparable:
            self._give_up("on this PyTorch, two graphs that draw random numbers cannot be compared")
        return Unfused(self.builder.graphs[-1], outputs, scratch, is_comparable, self._give_up)

    @property
    def _give_up(self) -> Callable[[str], NoReturn]:
        """On the boldest pass that changed the program. A bound method would keep the first graph in a cycle."""
        name = FAST if self._is_approximate else "layouts" if self._changes_layouts else "fusion"
        return functools.partial(self.parts.hints.give_up, name)

    def require_checked(self, executable: Executable) -> None:
        if self._is_approximate and not executable.kernel_seconds:
            self._give_up(executable.trial_fault or "it could have no trial")

    def executable(self, inputs: StaticInputs, results: Results, outputs: Sequence[Any]) -> Executable:
        builder, device, program, pool = self.builder, self.queue.device, self._program, self.pool
        last, pieces = builder.graphs[-1], [each.graph for each in builder.graphs]
        # Results that are copied out leave their place in the pool to later captures.
        unpooled = [each.untyped_storage() for each in tensors_in(outputs) if not self._is_pooled(each)]
        last.keep_alive += [self._segments, self.kept, self._constants, unpooled, *builder.graphs[:-1]]
        constants = {id(each): each.nbytes() for each in self._constants}
        executable = Executable(
            *(program, inputs, self.queue, functools.partial(private.current_raw_stream, device)),
            launch=builder.last_launch(),
            nodes=builder.node_count(),
            to_dot=lambda: "".join(map(graphs.to_dot, pieces)),
            picture=lambda: picture_of(program, [nodes.topology_of(device, each) for each in pieces]),
            pool_holdings=lambda: pool.holdings() | constants,
            owner=last,
            keep_alive=last.keep_alive,
            results=results,
            is_recaptured=self._is_recaptured,
        )
        if self.external is not None:
            last.keep_alive += self.external.kept()
            executable.other_streams, executable.has_external = self.external.streams(), True
        convolves = any("conv" in each.name or "rnn" in each.name for each in walk(program.body))
        if private_settings.uses_tf32("matmul") or (convolves and private_settings.uses_tf32("conv")):
            executable.tolerance = TF32_TOLERANCE
        if (are_kept := self.parts.found.fft_plans_are_kept) is not None:
            executable.has_its_kernels = executable.conditions["PyTorch may have freed a cuFFT plan"] = are_kept
        return executable

    def improve(self, executable: Executable, outputs: Sequence[Any], state: list[Any]) -> Executable:
        builder, device, inputs, foreign = self.builder, self.queue.device, executable.inputs, self._foreign
        body = foreign.split(self._program.body)
        # The time of a collective says more about the other ranks than about the graph.
        executable.kernel_seconds = None if builder.host_calls else 0.0
        guarded = set(map(id, state))
        older = {buffer for buffer, x in self._storages.items() if buffer.kind is Kind.STATE and id(x) in guarded}
        views = {View(*view[:5]): None for each in body for view in each.writes if view.buffer in older}
        scratch, footprints = self._scratch(), footprints_of(body)
        fault = builder.fault or ("it uses streams of its own" if builder.uses_other_streams else None)
        if self.has_foreign_work() or self.parts.found.uses_foreign_code:
            own = Region([*scratch, *inputs.spans.values()])
            fault = fault or foreign.obstacle(builder, (*self.parts.request.arguments, *outputs), body, older, own)
        if builder.history is None or (fault := fault or builder.history.complete(footprints)):
            return executable.skip_trials(str(fault))
        written = [collapsed(tensor_on(self._storages[view.buffer], view)) for view in views]
        draws, can_trap = self.parts.hints.draws, any(_can_trap(x) for x in body if x.nodes)
        if executable.results.lends or self.pool.is_shared:
            # An argument may be a borrowed result from this pool, in memory that a launch overwrites.
            lent = (storage_span(each.untyped_storage()) for each in outputs)
            executable.unbindable = Region([*self._segments, *scratch, *lent])
        elif not (can_trap or written or inputs.written or draws):
            executable.early = _while_current(device, storage_matcher(state))
        if sum(each.nbytes for each in written) > _MOST_BACKUP_BYTES:
            return executable.skip_trials("it may write more memory than a trial can back up")

        allocations, request = builder.history.allocations, self.parts.request
        trials = TrialRunner(request.arguments, inputs, outputs, written, scratch, request.short_trials)
        queues = [self.queue, random_queue(device)] if draws else [self.queue]
        rebinding = functools.partial(rebind, footprints, allocations, trials, not self.parts.hints.keeps_history)
        if (unfused := self._unfused) is not None and self._is_approximate:
            is_close = functools.partial(_is_close, _LAYERS_OF_ERROR * executable.tolerance)
            unfused = unfused._replace(is_close=is_close, is_timed=not fused.is_choice_fixed())
        graph, workspaces = builder.graphs[-1], builder.workspaces
        passes = GraphPasses(graph, footprints, queues, trials, workspaces, rebinding, unfused, bool(foreign.launches))
        with _returning_memory(device):
            improved = passes.apply(executable)
        if improved is not executable:
            improved.launch = builder.seeded(improved.launch)
        return improved


def _is_close(tolerance: float, bits: Sequence[Any], arrays: Sequence[Any]) -> bool:
    pairs = [(x.view(y.dtype), bytes_of(y).view(y.dtype)) for x, y in zip(bits, arrays, strict=True) if y.numel()]
    return are_close(pairs, tolerance)


@contextlib.contextmanager
def _returning_memory(device: int) -> Iterator[None]:
    reserved = torch.cuda.memory_reserved(device)
    yield
    if torch.cuda.memory_reserved(device) - reserved > _NEGLIGIBLE_BYTES:
        cleanup.after_all_captures(device, torch.cuda.empty_cache)


def _can_trap(instruction: Instruction) -> bool:
    ops = instruction.ops if isinstance(instruction, Fused) else [instruction]
    return any(not isinstance(each, Op) or each.can_trap for each in ops)


def _while_current(device: int, test: Callable[[], bool] | None) -> Callable[[], bool] | None:
    """Results are allocated on the current device, so that setting cannot wait for the guards."""
    if test is None or torch.cuda.device_count() == 1:
        return test
    return lambda: private.current_device() == device and test()
