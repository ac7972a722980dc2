"""Runs the passes that edit a captured graph, and keeps those that are proved and pay."""

import contextlib
import copy
import dataclasses
import functools
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, NoReturn

from graphreplay.driver import devices, nodes, streams
from graphreplay.graph import current_streams
from graphreplay.graph.clone import GraphClone
from graphreplay.graph.launch_queue import LaunchQueue
from graphreplay.graph.session import GraphExec
from graphreplay.ir.picture import picture_of
from graphreplay.ir.spans import Region, Span
from graphreplay.passes.footprints import Footprint
from graphreplay.runtime import rewiring
from graphreplay.runtime.executable import Executable
from graphreplay.runtime.trials import TrialRunner
from graphreplay.tuning import TUNING

# Given the clone that is launched and the reference bits, if they are steady.
Rebind = Callable[[Executable, GraphClone, list[Any] | None], Executable]

# Kernels that add with atomics often give the same bits twice, but seldom this often.
_STEADY_LAUNCHES = 6


class Unfused(NamedTuple):
    """The graph that a fused one was made from, which it must match and beat."""

    graph: GraphExec
    outputs: Sequence[Any]
    scratch: Region  # their memory, of which kernels may leave some unwritten
    is_comparable: bool
    give_up: Callable[[str], NoReturn]
    # If the fused graph rounds in other ways: whether its bits are close to these arrays.
    is_close: Callable[[Sequence[Any], Sequence[Any]], bool] | None = None
    is_timed: bool = True


@dataclasses.dataclass
class GraphPasses:
    graph: GraphExec
    footprints: Sequence[Footprint]
    queues: Sequence[LaunchQueue]
    trials: TrialRunner
    workspaces: Sequence[Span] = ()  # of cuBLAS
    rebind: Rebind | None = None
    unfused: Unfused | None = None
    is_foreign: bool = False  # it has other libraries' kernels, whose footprints are less certain than those of ops

    def apply(self, executable: Executable) -> Executable:
        """Returns the same one if it is to be launched as captured."""
        if self.trials.overwrites_an_argument():
            return executable.skip_trials("a trial would overwrite an argument, a borrowed result")
        device, stream = self.queues[0].device, executable.current_stream()
        clones: list[GraphClone] = []
        try:
            with contextlib.ExitStack() as exits:
                exits.enter_context(devices.on_device(device))
                exits.enter_context(streams.relaxed())
                exits.enter_context(current_streams.ordered_with([each() for each in executable.other_streams], stream))
                exits.callback(_close_all, clones)
                for queue in self.queues:
                    exits.enter_context(queue.lock)
                    queue.enter(stream, executable.has_external)
                    exits.callback(queue.leave, stream)
                exits.enter_context(self.trials.running_on(stream))
                return self._improved(executable, clones)
        except RuntimeError as error:
            return executable.skip_trials(f"a trial failed ({str(error).partition('.')[0]})")

    def _improved(self, executable: Executable, clones: list[GraphClone]) -> Executable:
        """The clone that it launches is taken out of `clones`."""

        def new_clone(of: GraphExec = self.graph) -> GraphClone:
            clones.append(GraphClone(of.graph))
            return clones[-1]

        trials, clone = self.trials, new_clone()
        clone.instantiate()
        first = trials.bits(trials.outcome(clone.launch))
        streams.synchronize(trials.stream)
        start = time.perf_counter()
        outcome = trials.outcome(clone.launch)
        streams.synchronize(trials.stream)
        if time.perf_counter() - start > TUNING.longest_trial_seconds / (10 if self.is_foreign else 1):
            return executable.skip_trials("its kernels run too long for launches to matter")
        reference = first if trials.have_bits(outcome, first) else None
        if self.unfused is not None:
            self._require_gain(self.unfused, new_clone(self.unfused.graph), clone, first, reference is not None)
        improved = dataclasses.replace(executable, passes=list(executable.passes))
        (improved.kernel_seconds,) = trials.seconds([functools.partial(clone.launch, trials.stream)])

        if self.is_foreign and reference is None:
            rewired: tuple[GraphClone, str] | str = "its results differed in a trial"
        else:
            candidates = rewiring.Rewiring(new_clone, clone, self.footprints, self.workspaces, trials)
            rewired = rewiring.obstacle(self.footprints, "ops") or candidates.best(reference)
        if isinstance(rewired, str):
            improved.passes.append(f"not rewired: {rewired}")
        else:
            clone, note = rewired
            improved.passes.append(f"rewired: {note}")
        improved.launch, improved.to_dot = clone.launch, clone.to_dot
        program, device = improved.program, self.queues[0].device
        improved.picture = lambda: picture_of(program, [nodes.topology_of(device, clone.graph, clone.nodes)])
        if self.rebind is not None:
            improved = self.rebind(improved, clone, reference)
        clones.remove(clone)
        self.graph.closers.append(clone.close)
        return improved

    def _require_gain(
        self, unfused: Unfused, old: GraphClone, new: GraphClone, bits: list[Any], is_steady: bool
    ) -> None:
        trials = copy.copy(self.trials)
        trials.outputs, trials.scratch = unfused.outputs, unfused.scratch
        old.instantiate()
        if unfused.is_close is not None:
            if not unfused.is_close(bits, trials.outcome(old.launch)):
                unfused.give_up("its results differed in a trial")
        elif unfused.is_comparable and not (is_steady and trials.have_bits(trials.outcome(old.launch), bits)):
            wanted = trials.bits(trials.outcome(old.launch))
            if all(trials.have_bits(trials.outcome(old.launch), wanted) for _ in range(_STEADY_LAUNCHES)):
                unfused.give_up("its results differed in a trial")
        before, after = trials.seconds([functools.partial(each.launch, trials.stream) for each in (old, new)])
        if unfused.is_timed and after > TUNING.fusion_margin * before:
            unfused.give_up("the unfused graph was as fast")


def _close_all(clones: Sequence[GraphClone]) -> None:
    for clone in clones:
        clone.close()
