"""The autograd graph that a capture built, kept as the backward pass of all its replays.

Its saved tensors lie in the memory that each replay of the forward pass fills, so it is right to run it plainly after
one. It is also an ordinary function of the incoming gradients, which is graphed like any other.
"""

import contextlib
import functools
from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.autograd.graph import GradientEdge, get_gradient_edge

from graphreplay.frameworks.torch import private
from graphreplay.frameworks.torch.arrays import is_dense
from graphreplay.frameworks.torch.training.history import Edge, edge_of, history_of

Exclusive = Callable[[], contextlib.AbstractContextManager[object]]
Gradients = Sequence[torch.Tensor | None]


@dataclass
class Stage:
    """Results of which none is made from another. Values are numbered: first the leaves, then each stage's results."""

    results: list[int]
    sources: list[int]


class Retained:
    """Where one result is made from another, the backward pass stops between them.

    Hooks, `retain_grad` and `autograd.grad` then see the whole gradient of each result.
    """

    def __init__(self, results: Sequence[torch.Tensor], leaves: Sequence[torch.Tensor], exclusive: Exclusive) -> None:
        self._exclusive = exclusive
        self.reused_storages: Container[int] = ()
        edges = [edge_of(each) for each in results]
        result_at = {edge: index for index, edge in enumerate(edges)}
        direct = [history_of([edge], result_at) for edge in edges]
        self.accumulators = {node for each in direct for node in each.accumulators}
        reached = {id(node.variable) for node in self.accumulators}
        self.used_leaves = [index for index, leaf in enumerate(leaves) if id(leaf) in reached]
        self.leaves = [leaves[index] for index in self.used_leaves]

        # A node is numbered after those that it is made from.
        levels: dict[int, int] = {}
        histories: dict[int, set[Any]] = {}
        for index in sorted(range(len(edges)), key=lambda index: private.node_number(edges[index][0])):
            earlier = [result_at[edge] for edge in direct[index].stops]
            levels[index] = 1 + max((levels[each] for each in earlier), default=-1)
            histories[index] = direct[index].nodes.union(*(histories[each] for each in earlier))
        self.order = sorted(range(len(edges)), key=levels.__getitem__)
        self.nodes = set().union(*histories.values())

        first = len(self.leaves)
        self.edges = [get_gradient_edge(each) for each in (*self.leaves, *(results[index] for index in self.order))]
        number_of = {edge_of(edge): number for number, edge in enumerate(self.edges)}
        numbers = {index: number_of[edge] for index, edge in enumerate(edges)}
        self.stages = [Stage([], []) for _ in range(max(levels.values()) + 1)]
        for index in self.order:
            stage = self.stages[levels[index]]
            stage.results.append(numbers[index])
            sources = [*direct[index].stops, *((node, 0) for node in direct[index].accumulators)]
            stage.sources = sorted({*stage.sources, *(number_of[each] for each in sources if each in number_of)})
        # By a result's number: the nodes of its own stage, and the results whose buffers its backward pass frees.
        self.own_nodes = {numbers[index]: direct[index].nodes for index in self.order}
        self.frees = {
            numbers[index]: {
                numbers[other]
                for other in self.order
                if levels[other] >= levels[index] and not direct[index].nodes.isdisjoint(histories[other])
            }
            for index in self.order
        }
        self._cuts = [[edge_of(self.edges[each]) for each in stage.sources if each >= first] for stage in self.stages]
        self._contexts = [(vars(node), dict(vars(node))) for node in self.nodes if private.is_python_node(node)]

    def backward(self, stage: int, *gradients: torch.Tensor | None) -> Gradients:
        return self.run(*self.ends_of(stage), gradients, create_graph=False)

    def ends_of(self, stage: int) -> tuple[list[GradientEdge], list[GradientEdge], list[Edge]]:
        results, sources = self.stages[stage].results, self.stages[stage].sources
        return [self.edges[each] for each in results], [self.edges[each] for each in sources], self._cuts[stage]

    def run(
        self,
        roots: Sequence[Any],
        wanted: Sequence[Any],
        cuts: Sequence[Edge],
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
            exits.enter_context(self._exclusive())
            exits.enter_context(torch.autograd.set_multithreading_enabled(False))
            for node, slot in cuts:
                exits.enter_context(node.register_prehook(functools.partial(_without, slot)))
            starts, seeds = zip(*given, strict=True)
            found = private.run_backward(starts, seeds, tuple(wanted), create_graph)
        # A sparse gradient shares its indices with the forward pass, and a custom function may return what it saved.
        return tuple(each.clone() if each is not None and self._is_reused(each) else each for each in found)

    def _is_reused(self, gradient: torch.Tensor) -> bool:
        return not is_dense(gradient) or private.storage_id(gradient) in self.reused_storages


def _without(slot: int, gradients: tuple[Any, ...]) -> tuple[Any, ...]:
    return (*gradients[:slot], None, *gradients[slot + 1 :])
