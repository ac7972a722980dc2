"""Pointing the graph at the caller's inputs and at new outputs, where a trial proves that it follows."""

import copy
import dataclasses
import functools
import itertools
from collections.abc import Callable, Sequence

import torch

from graphreplay.frameworks.torch import private
from graphreplay.frameworks.torch.cuda.bench import Bench, identical, is_telling
from graphreplay.frameworks.torch.cuda.tracing import Trace
from graphreplay.frameworks.torch.extents import span_of, storage_span
from graphreplay.frameworks.torch.outputs import BoundOutput, Maker, is_worth_binding
from graphreplay.frameworks.torch.program import Executable, Plan
from graphreplay.graph.binding import Binding
from graphreplay.graph.clone import GraphClone
from graphreplay.ir.spans import Span
from graphreplay.passes.sites import find_sites, first_user

# Setting one node's parameters takes about a third of a small copy's time, or that of copying this much.
_NODES_PER_COPY, _BYTES_PER_NODE = 6, 1 << 20
# Rebinding also frees the device of work, so it stays unless it clearly loses.
TOLERANCE = 1.03


class Rebinding:
    """`copies` has the makers that copy results out of the graph, by storage."""

    def __init__(self, clone: GraphClone, trace: Trace, bench: Bench, plan: Plan, copies: dict[int, Maker]) -> None:
        self._draft, self._trace, self._bench, self._plan, self._copies = clone, trace, bench, plan, copies

    def best(self, reference: list[torch.Tensor]) -> Plan | str:
        """A plan with bindings, or why everything is still copied."""
        inputs, outputs = self._inputs(), self._outputs()
        if not inputs and not outputs:
            return "no buffer is used only by a few kernels whose parameters name it"
        choices = [(inputs, outputs)] + [(inputs, {}), ({}, outputs)] * bool(inputs and outputs)
        results_tell = is_telling(self._bench.outcome(self._draft.launch))
        for chosen_inputs, chosen_outputs in choices:
            plan = self._with(chosen_inputs, chosen_outputs)
            proved = self._follows(plan, reference, results_tell)
            if proved and self._is_fast(plan):
                return plan
            _send_home(plan)
            if proved:
                return "copying was faster"
        return "its results differed in a trial"

    def _binding(self, span: Span, first: int) -> Binding | None:
        sites = find_sites(self._trace.units[first:], self._draft.words, span)
        if sites is None:
            return None
        users = {site.node for site in sites}
        # A copy or a fill refers to its operands' allocations, which the caller is free to give back to the driver.
        if not all(map(self._draft.is_kernel, users)):
            return None
        is_cheap = len(users) <= _NODES_PER_COPY + (span[1] - span[0]) // _BYTES_PER_NODE
        return Binding(self._draft, span[0], sites) if is_cheap else None

    def _inputs(self) -> dict[int, Binding]:
        inputs = self._bench.inputs
        alone = [members[0] for members in inputs.members.values() if len(members) == 1 and members[0] in inputs.sizes]
        return {
            index: binding for index in alone if (binding := self._binding(span_of(inputs.static_inputs[index]), 0))
        }

    def _outputs(self) -> dict[int, BoundOutput]:
        found = {}
        for storage in self._copies:
            group = {at: each for at, each in enumerate(self._bench.outputs) if private.storage_id(each) == storage}
            span = storage_span(next(iter(group.values())).untyped_storage())
            first = first_user(self._trace.allocations, span) if is_worth_binding(group) else None
            if first is not None and (binding := self._binding(span, first)):
                found[storage] = BoundOutput(group, binding)
        return found

    def _with(self, inputs: dict[int, Binding], outputs: dict[int, BoundOutput]) -> Plan:
        replaced = [self._copies[storage] for storage in outputs]
        makers = [maker for maker in self._plan.makers if maker not in replaced]
        return dataclasses.replace(self._plan, makers=makers, bound_inputs=inputs, bound_outputs=list(outputs.values()))

    def _runner(self, plan: Plan) -> Callable[[Sequence[torch.Tensor]], list[torch.Tensor]]:
        trial = dataclasses.replace(plan, launch=self._draft.launch, written_inputs=[], written_outside=[])
        return Executable(trial, self._bench.inputs).run

    def _follows(self, plan: Plan, reference: list[torch.Tensor], results_tell: bool) -> bool:
        """Launch at other addresses, with other values at the old ones and in the new results."""
        bench, bound = self._bench, list(plan.bound_inputs)
        homes = [(each.binding.home, each.binding.home + each.size) for each in plan.bound_outputs]
        steps = None
        if not results_tell:
            # The values that lead to them must then be the same too.
            bench.outcome(self._draft.launch)
            steps = bench.temporaries(homes)
        moved = bench.moved_inputs(bound)
        bench.reset()
        bench.poison(bound)
        outputs = [copy.copy(output) for output in plan.bound_outputs]
        for output in outputs:
            output.allocate = functools.partial(bench.poisoned, output.allocate)
        run = self._runner(dataclasses.replace(plan, bound_outputs=outputs))
        effects = bench.effects(run(moved), moved)
        return identical(effects, reference) and (steps is None or steps == bench.temporaries(homes))

    def _is_fast(self, plan: Plan) -> bool:
        seconds = []
        for candidate in (self._plan, plan):
            _send_home(plan)
            seconds.append(_time_runs(self._runner(candidate), self._bench, list(candidate.bound_inputs)))
        return seconds[1] <= TOLERANCE * seconds[0]


def _send_home(plan: Plan) -> None:
    for binding in [*plan.bound_inputs.values(), *(each.binding for each in plan.bound_outputs)]:
        if binding.address != binding.home:
            binding.move(binding.home)


def _time_runs(run: Callable[[Sequence[torch.Tensor]], object], bench: Bench, bound: Sequence[int]) -> float:
    """With an input that the graph writes, each run needs new copies, and that is timed too."""
    if bench.inputs.written:
        return bench.seconds([lambda: run(bench.moved_inputs(()))])[0]
    # Bound inputs cost nothing unless their addresses change.
    turns = itertools.cycle([bench.arrays, bench.moved_inputs(bound)])
    return bench.seconds([lambda: run(next(turns))])[0]
