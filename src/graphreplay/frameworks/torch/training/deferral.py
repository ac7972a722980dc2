"""Running the backward passes of many stages as one graph.

A stage by itself costs a launch, and its capture walks all the history before it. So the nodes of a call with many
stages only collect their gradients. They take the leaves through flush nodes, which autograd runs after those stages.
The first flush node runs all that was collected, and each hands on the gradients of its leaves.

A stage runs at once, with those that are waiting, if it takes a value whose gradient the caller can observe:
through a hook, `retain_grad` or the `inputs` of the pass.
"""

import sys
import weakref
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from types import FrameType
from typing import Any

import torch

from graphreplay.frameworks.torch import private_autograd
from graphreplay.frameworks.torch.training.autograd_graph import BackwardStage, Gradients, RetainedGraph
from graphreplay.reasons import reason_here

_FEW_STAGES = 16
_MOST_GRAPHS = 64  # of one call's backward pass
# Each choice of results needs a graph for its batch, where the graphs of single stages serve all choices.
_MOST_BATCHES = 4
_MOST_PLAIN_PASSES = 3


class BackwardPass:
    """One backward pass through the nodes of one forward pass."""

    def __init__(self, observed: set[int], is_plain: bool) -> None:
        self.observed, self.is_plain = observed, is_plain
        self.waiting = self.ends = 0  # the stages that are still to run, and those that they end
        self.gradients: dict[int, torch.Tensor] = {}  # by value
        self._fed: set[int] = set()  # the values that a stage with gradients takes

    def add(self, index: int, stage: BackwardStage, gradients: Gradients) -> None:
        self.accumulate(stage.makes, gradients)
        if any(n in self.gradients or n in self._fed for n in stage.makes):
            self.waiting |= 1 << index
            self.ends |= stage.ends
            self._fed.update(stage.takes)

    def take(self) -> tuple[int, int]:
        """The waiting stages and those that they end, for a caller that now runs them."""
        taken = self.waiting, self.ends
        self.waiting = self.ends = 0
        self._fed.clear()
        return taken

    def close(self) -> None:
        self.gradients.clear()

    def accumulate(self, numbers: Sequence[int], gradients: Gradients) -> None:
        for number, new in zip(numbers, gradients, strict=True):
            if new is not None:
                old = self.gradients.get(number)
                self.gradients[number] = new if old is None else new + old if old.is_sparse else old + new


class ResultUses:
    """What the caller does with the results of one forward pass."""

    def __init__(self, results: Mapping[int, torch.Tensor]) -> None:
        self._results = {number: weakref.ref(each) for number, each in results.items()}
        self.hooked: set[int] = set()  # stages
        self.passes: weakref.WeakValueDictionary[int, BackwardPass] = weakref.WeakValueDictionary()

    def retaining(self) -> list[int]:
        return [number for number, each in self._results.items() if getattr(each(), "retains_grad", False)]


class Deferral:
    """Leaves that the same stages take share a flush node, so a pass reaches no leaf that it would not in eager."""

    @staticmethod
    def suits(retained: RetainedGraph) -> bool:
        return len(retained.stages) > _FEW_STAGES

    def __init__(self, retained: RetainedGraph, device: torch.device) -> None:
        self._stages, leaves = retained.stages, len(retained.leaves)
        takers: defaultdict[int, list[int]] = defaultdict(list)
        for index, stage in enumerate(self._stages):
            for number in stage.takes:
                takers[number].append(index)
        leaf_groups: defaultdict[tuple[int, ...], list[int]] = defaultdict(list)
        for number in range(leaves):
            leaf_groups[tuple(takers[number])].append(number)
        self.leaf_groups = list(leaf_groups.values())  # one for each flush node
        with torch.inference_mode(False):
            self.blank = torch.empty((), device=device)
        self._batches: set[tuple[int, tuple[bool, ...]]] = set()
        self._plain_passes = 0  # in a row
        self.is_on = True
        self.reason = reason_here(
            "gradients",
            f"the gradients of results that it goes on to use are observed, which takes over {_MOST_GRAPHS} graphs",
            "Use hooks, retain_grad() and autograd.grad on fewer of its results, or graph the whole step.",
        )

    @property
    def should_fall_back(self) -> bool:
        """Stages that run eagerly one by one take time that grows with the square of their number."""
        return self._plain_passes >= _MOST_PLAIN_PASSES

    def begin(self, deferred: ResultUses, asked: Iterable[int]) -> BackwardPass:
        """`asked` are the stages that make an input of the pass."""
        stages = [self._stages[index] for index in deferred.hooked.union(asked) if index < len(self._stages)]
        observed = {*deferred.retaining(), *(number for stage in stages for number in stage.makes)}
        stops = sum(not observed.isdisjoint(stage.takes) for stage in self._stages) if observed else 0
        current = deferred.passes[private_autograd.backward_id()] = BackwardPass(observed, stops >= _MOST_GRAPHS)
        self._plain_passes = self._plain_passes + 1 if current.is_plain else 0
        # Only this holds it, so it goes with the pass even if that fails.
        private_autograd.after_backward(current.close)
        return current

    def count(self, mask: int, gradients: Gradients) -> None:
        if mask.bit_count() > 1 and len(self._stages) + _MOST_BATCHES <= _MOST_GRAPHS:
            self._batches.add((mask, tuple(each is None for each in gradients)))
            self.is_on = len(self._batches) < _MOST_BATCHES


def running_inputs() -> list[Any] | None:
    """The nodes of at least the running pass's `inputs`, or None if those cannot be found."""
    if private_autograd.backward_reaches_all():
        return []
    inputs: list[Any] = []
    # On a GPU the pass runs on another thread than the one that asked for it.
    frame: FrameType | None
    for frame in sys._current_frames().values():
        while frame is not None:
            if (request := private_autograd.backward_request(frame)) is not None:
                inputs += request.inputs
            frame = frame.f_back
    return [each.grad_fn if isinstance(each, torch.Tensor) else each.node for each in inputs] if inputs else None
