"""Runs the passes on one captured graph, and keeps those that are proved and pay."""

import contextlib
import dataclasses
import functools
import time
from collections.abc import Sequence

import torch

from graphreplay import passes
from graphreplay.driver import devices, streams
from graphreplay.frameworks.torch.cuda.bench import Bench, identical, kept
from graphreplay.frameworks.torch.cuda.rebinding import Rebinding
from graphreplay.frameworks.torch.cuda.rewiring import Rewiring
from graphreplay.frameworks.torch.cuda.tracing import Trace
from graphreplay.frameworks.torch.inputs import Inputs
from graphreplay.frameworks.torch.outputs import Maker
from graphreplay.frameworks.torch.program import Plan
from graphreplay.graph import quiet
from graphreplay.graph.clone import GraphClone
from graphreplay.graph.launch_queue import LaunchQueue
from graphreplay.ir.spans import Region, Span

_MOST_BACKUP_BYTES = 2 << 30
_LONGEST_SECONDS = 0.1
# Trials that needed more than this leave the allocator's cache emptied of it.
_NEGLIGIBLE_BYTES = 8 << 20


class Optimizer:
    """`chosen` is the draft that the improved plan launches, if there is one. The caller closes it."""

    def __init__(
        self, graph: int, trace: Trace, lanes: Sequence[LaunchQueue], workspaces: Sequence[Span], short_trials: bool
    ) -> None:
        self._graph, self._trace, self._queues, self._workspaces = graph, trace, lanes, workspaces
        self._short_trials = short_trials
        self._drafts: list[GraphClone] = []
        self.chosen: GraphClone | None = None

    def improve(
        self,
        plan: Plan,
        arrays: Sequence[torch.Tensor],
        inputs: Inputs,
        outputs: Sequence[torch.Tensor],
        copies: dict[int, Maker],
        written: Sequence[torch.Tensor],
    ) -> Plan:
        if sum(tensor.nbytes for tensor in written) > _MOST_BACKUP_BYTES:
            plan.passes.append("launched as captured: it may write more memory than a trial can back up")
            return plan
        device, stream = self._queues[0].device, plan.current_stream()
        reserved = torch.cuda.memory_reserved(device)
        scratch = Region(allocation.span for allocation in self._trace.allocations)
        try:
            with contextlib.ExitStack() as exits:
                exits.enter_context(devices.on_device(device))
                exits.enter_context(streams.relaxed())
                exits.callback(self._close_others)
                for queue in self._queues:
                    exits.enter_context(queue.lock)
                    queue.enter(stream)
                    exits.callback(queue.leave, stream)
                self._bench = Bench(arrays, inputs, outputs, written, scratch, stream, self._short_trials)
                exits.callback(delattr, self, "_bench")
                exits.callback(self._bench.restore)
                plan = self._run_passes(plan, copies)
        except RuntimeError as error:
            plan.passes.append(f"launched as captured: a trial failed ({str(error).partition('.')[0]})")
        if torch.cuda.memory_reserved(device) - reserved > _NEGLIGIBLE_BYTES:
            quiet.when_quiet(device, torch.cuda.empty_cache)
        return plan

    def _new_draft(self) -> GraphClone:
        self._drafts.append(GraphClone(self._graph))
        return self._drafts[-1]

    def _run_passes(self, plan: Plan, copies: dict[int, Maker]) -> Plan:
        bench, trace = self._bench, self._trace
        clone = self._new_draft()
        clone.instantiate()
        reference: list[torch.Tensor] | None = kept(bench.outcome(clone.launch))
        streams.synchronize(bench.stream)
        start = time.perf_counter()
        outcome = bench.outcome(clone.launch)
        streams.synchronize(bench.stream)
        if time.perf_counter() - start > _LONGEST_SECONDS:
            plan.passes.append("launched as captured: its kernels run too long for launches to matter")
            return plan
        if not identical(outcome, reference or ()):
            reference = None
        plan = dataclasses.replace(plan, passes=list(plan.passes), units=trace.units)
        (plan.kernel_seconds,) = bench.seconds([functools.partial(clone.launch, bench.stream)])

        rewiring = Rewiring(self._new_draft, clone, trace.units, self._workspaces, bench)
        rewired = rewiring.best(reference) if "rewiring" in passes.ENABLED else "switched off"
        if isinstance(rewired, str):
            plan.passes.append(f"not rewired: {rewired}")
        else:
            clone = rewired.clone
            plan.passes.append(f"rewired: {rewired.note}")
        plan.launch = clone.launch

        rebound: Plan | str = "its results vary from launch to launch, so nothing can be proved"
        if "rebinding" not in passes.ENABLED:
            rebound = "switched off"
        elif not plan.can_rebind:
            rebound = "its backward pass reads its buffers"
        elif reference is not None:
            rebound = Rebinding(clone, trace, bench, plan, copies).best(reference)
        if isinstance(rebound, str):
            plan.passes.append(f"not rebound: {rebound}")
        else:
            plan = rebound
            inputs, outputs = (
                f"{len(plan.bound_inputs)} of {len(bench.inputs.sizes)}",
                f"{len(plan.bound_outputs)} of {len(copies)}",
            )
            plan.passes.append(f"rebound: {inputs} inputs, {outputs} results")
        self.chosen = clone
        return plan

    def _close_others(self) -> None:
        for clone in self._drafts:
            if clone is not self.chosen:
                clone.close()
