"""Pointing the graph at the caller's inputs and at new outputs, where a trial proves that it follows."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from graphreplay.driver import device_memory
from graphreplay.frameworks.torch.memory import bytes_of
from graphreplay.frameworks.torch.tensors import collapsed, storage_span
from graphreplay.graph.clone import Binding, GraphClone
from graphreplay.ir.spans import Span
from graphreplay.passes.footprints import Allocation, Footprint
from graphreplay.passes.sites import Uses, find_sites, first_user
from graphreplay.runtime.executable import Executable, Run
from graphreplay.runtime.memory import Allocator, Maker
from graphreplay.runtime.trials import TrialRunner
from graphreplay.tuning import TUNING

# Setting one node's parameters takes about a third of a small copy's time, or that of copying this much.
_NODES_PER_COPY, _BYTES_PER_NODE = 6, 1 << 20
_SMALL = 1 << 20
# As floats of any width, these bytes are small and finite.
_FLOAT_POISON = 0x3C


def rebind(
    footprints: Sequence[Footprint],
    allocations: Sequence[Allocation],
    trials: TrialRunner,
    is_allowed: bool,
    executable: Executable,
    clone: GraphClone,
    reference: list[Any] | None,
) -> Executable:
    rebound: Executable | str = "its results vary from launch to launch, so nothing can be proved"
    if "rebinding" not in TUNING.passes:
        rebound = "switched off"
    elif not is_allowed:
        rebound = "its backward pass reads its buffers"
    elif reference is not None:
        rebound = _Rebinding(clone, Uses(footprints, allocations), trials, executable).best(reference)
    if isinstance(rebound, str):
        executable.passes.append(f"not rebound: {rebound}")
        return executable
    inputs = f"{len(rebound.bound_inputs)} of {len(rebound.inputs.extents)}"
    results = f"{len(rebound.bound_outputs)} of {len(rebound.results.groups)}"
    rebound.passes.append(f"rebound: {inputs} inputs, {results} results")
    return rebound


class _Rebinding:
    def __init__(self, clone: GraphClone, uses: Uses, trials: TrialRunner, executable: Executable) -> None:
        self._clone, self._uses, self._trials, self._copying = clone, uses, trials, executable
        self._homes: dict[Maker, Span] = {}

    def best(self, reference: list[Any]) -> Executable | str:
        """An executable with bindings, or why everything is still copied."""
        inputs, outputs = self._inputs(), self._outputs()
        if not inputs and not outputs:
            return "no buffer is used only by a few kernels whose parameters name it"
        choices = [(inputs, outputs)] + [(inputs, {}), ({}, outputs)] * bool(inputs and outputs)
        # A misread input may not show in the results: an argmax, a test or a layer of zeros can hide one.
        results = self._trials.outcome(self._clone.launch)
        results_tell = any((each.is_floating_point() or each.is_complex()) and each.any() for each in results)
        for chosen_inputs, chosen_outputs in choices:
            bound = dataclasses.replace(self._copying, bound_inputs=chosen_inputs, bound_outputs=chosen_outputs)
            proved = self._follows(bound, reference, results_tell)
            if proved and self._is_fast(bound):
                return bound
            _send_home(bound)
            if proved:
                return "copying was faster"
        return "its results differed in a trial"

    def _binding(self, span: Span, first: int) -> Binding | None:
        sites = find_sites(self._uses.footprints(span, first), self._clone.words, span)
        if sites is None:
            return None
        users = {site.node for site in sites}
        # A copy or a fill refers to its operands' allocations, which the caller is free to give back to the driver.
        if not all(map(self._clone.is_kernel, users)):
            return None
        is_cheap = len(users) <= _NODES_PER_COPY + (span[1] - span[0]) // _BYTES_PER_NODE
        return Binding(self._clone, span[0], sites) if is_cheap else None

    def _inputs(self) -> dict[int, Binding]:
        inputs = self._trials.inputs
        alone = [group[0] for group in inputs.groups if len(group) == 1 and group[0] in inputs.spans]
        return {index: binding for index in alone if (binding := self._binding(inputs.spans[index], 0))}

    def _outputs(self) -> dict[Maker, tuple[Binding, Allocator]]:
        found, arrays = {}, self._trials.inputs.memory
        for outputs, (start, end), maker in self._copying.results.groups:
            span = self._homes[maker] = arrays.allocation(next(iter(outputs.values())))
            # A bound result gets all of its storage, which a small view of a large one should not keep alive.
            if span[0] <= start < end <= span[1] and span[1] - span[0] <= max(2 * (end - start), _SMALL):
                first = first_user(self._uses.allocations(span), span)
                if first is not None and (binding := self._binding(span, first)):
                    found[maker] = binding, arrays.allocator(outputs, span)
        return found

    def _runner(self, executable: Executable, **changes: Any) -> Run:
        return dataclasses.replace(executable, written_inputs=[], written_state=[], **changes).prepare().run

    def _follows(self, bound: Executable, reference: list[Any], results_tell: bool) -> bool:
        """Launch at other addresses, with other values at the old ones and in the new results."""
        trials, homes = self._trials, [self._homes[each] for each in bound.bound_outputs]
        steps = None
        if not results_tell:
            # The values that lead to them must then be the same too.
            trials.outcome(self._clone.launch)
            steps = trials.temporaries(homes)
        moved = self._moved_arguments(list(bound.bound_inputs))
        trials.reset()
        for index in bound.bound_inputs:
            self._poison_input(index)
        outputs = {
            maker: (binding, allocator._replace(allocate=functools.partial(self._poisoned, allocator.allocate)))
            for maker, (binding, allocator) in bound.bound_outputs.items()
        }
        effects = trials.effects(self._runner(bound, bound_outputs=outputs)(moved), moved)
        return trials.have_bits(effects, reference) and (steps is None or steps == trials.temporaries(homes))

    def _moved_arguments(self, indices: Sequence[int]) -> list[torch.Tensor]:
        """The call's arguments, with these and all written ones copied to new addresses."""
        trials, inputs = self._trials, self._trials.inputs
        moved, chosen = list(trials.arguments), {*indices, *inputs.written} & inputs.extents.keys()
        for group in (each for each in inputs.groups if not chosen.isdisjoint(each)):
            # Arguments that overlap move together, laid out as their static inputs are.
            start, end = storage_span(inputs.arrays[group[0]].untyped_storage())
            likes, offsets = {i: inputs.arrays[i] for i in group}, {i: inputs.spans[i][0] - start for i in group}
            for index, tensor in inputs.memory.static_inputs(likes, offsets, end - start).items():
                moved[index], size = tensor.detach(), inputs.extents[index][1]
                inputs.memory.copy(tensor.data_ptr(), trials.arguments[index].data_ptr(), size, trials.stream)
        return moved

    def _poison_input(self, index: int) -> None:
        """Fills it with other values than the call's, chosen to be valid as indices too."""
        static_input = self._trials.inputs.arrays[index]
        if static_input.is_floating_point() or static_input.is_complex():
            self._poisoned(lambda: static_input)
        else:
            collapsed(static_input).fill_(0 if bytes_of(self._trials.arguments[index]).any() else 1)

    def _poisoned(self, allocate: Callable[[], torch.Tensor]) -> torch.Tensor:
        """New memory may well hold the right results already, from an earlier trial."""
        block = allocate()
        start, end = storage_span(block.untyped_storage())
        device_memory.fill(start, _FLOAT_POISON, end - start, self._trials.stream)
        return block

    def _is_fast(self, bound: Executable) -> bool:
        seconds = []
        for candidate in (self._copying, bound):
            _send_home(bound)
            seconds.append(self._seconds(self._runner(candidate), list(candidate.bound_inputs)))
        return seconds[1] <= TUNING.rebinding_margin * seconds[0]

    def _seconds(self, run: Run, bound: Sequence[int]) -> float:
        """With an input that the graph writes, each run needs new copies, and that is timed too."""
        trials = self._trials
        if trials.inputs.written:
            return trials.seconds([lambda: run(self._moved_arguments(()))])[0]
        # Bound inputs cost nothing unless their addresses change.
        turns = itertools.cycle([trials.arguments, self._moved_arguments(bound)])
        return trials.seconds([lambda: run(next(turns))])[0]


def _send_home(executable: Executable) -> None:
    for binding in [*executable.bound_inputs.values(), *(each for each, _ in executable.bound_outputs.values())]:
        if binding.address != binding.home:
            binding.move(binding.home)
