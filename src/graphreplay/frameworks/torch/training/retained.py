"""The autograd graph that a capture built, kept as the backward pass of all its replays.

Its saved tensors lie in the memory that each replay of the forward pass fills, so it is right to run it plainly after
one. It is also an ordinary function of the incoming gradients, which is graphed like any other.
"""

import contextlib
import functools
from collections.abc import Callable, Container, Sequence
from typing import Any

import torch
from torch.autograd.graph import GradientEdge, get_gradient_edge

from graphreplay.frameworks.torch import private
from graphreplay.frameworks.torch.tensors import is_dense
from graphreplay.frameworks.torch.training.autograd_graph import Edge, boundary, edge_of, history_of, stages_of

AroundBackward = Callable[[], contextlib.AbstractContextManager[object]]
Gradients = Sequence[torch.Tensor | None]


class RetainedGraph:
    def __init__(
        self, results: Sequence[torch.Tensor], leaves: Sequence[torch.Tensor], around_backward: AroundBackward
    ) -> None:
        self._around_backward = around_backward
        self.reused_storages: Container[int] = ()
        # A custom function's node lives only as long as a tensor or one of these leads to it.
        self._roots = [get_gradient_edge(each) for each in results]
        ends = [edge_of(each) for each in self._roots]
        self.nodes, self.accumulators = history_of(ends)
        reached = {id(node.variable) for node in self.accumulators}
        self.used_leaves = [index for index, leaf in enumerate(leaves) if id(leaf) in reached]
        self.leaves = [leaves[index] for index in self.used_leaves]
        self.stages, self.edges = stages_of(ends, [edge_of(each) for each in self.leaves])
        numbers = {edge: number for number, edge in enumerate(self.edges)}
        self.result_numbers = [numbers[each] for each in ends]
        self._contexts = [(vars(node), dict(vars(node))) for node in self.nodes if private.is_python_node(node)]

    def backward(self, stages: int, *gradients: torch.Tensor | None) -> Gradients:
        return self.run(*self.ends_of(stages), gradients, create_graph=False)

    def ends_of(self, stages: int) -> tuple[list[GradientEdge], list[GradientEdge], list[Edge]]:
        makes, takes = boundary(self.stages, stages)
        roots, wanted = ([GradientEdge(*self.edges[number]) for number in each] for each in (makes, takes))
        return roots, wanted, [self.edges[number] for number in takes if number >= len(self.leaves)]

    def run(
        self,
        roots: Sequence[Any],
        wanted: Sequence[Any],
        breaks: Sequence[Edge],
        gradients: Gradients,
        create_graph: bool,
    ) -> Gradients:
        given = [(root, each) for root, each in zip(roots, gradients, strict=True) if each is not None]
        if not given or not wanted:
            return (None,) * len(wanted)
        # A custom function may count on running once.
        for attributes, first_values in self._contexts:
            attributes.update(first_values)
        with contextlib.ExitStack() as exits:
            exits.enter_context(self._around_backward())
            exits.enter_context(torch.autograd.set_multithreading_enabled(False))
            for node, slot in breaks:
                exits.enter_context(node.register_prehook(functools.partial(_without, slot)))
            starts, seeds = zip(*given, strict=True)
            found = private.run_backward(starts, seeds, tuple(wanted), create_graph)
        # A sparse gradient shares its indices with the forward pass, and a custom function may return what it saved.
        return tuple(each.clone() if each is not None and self._is_reused(each) else each for each in found)

    def _is_reused(self, gradient: torch.Tensor) -> bool:
        if private.is_batched(gradient):
            return False
        return not is_dense(gradient) or private.storage_id(gradient) in self.reused_storages


def _without(slot: int, gradients: tuple[Any, ...]) -> tuple[Any, ...]:
    return (*gradients[:slot], None, *gradients[slot + 1 :])
