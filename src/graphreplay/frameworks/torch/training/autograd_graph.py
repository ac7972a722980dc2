"""A call's autograd graph: walking it, splitting it into stages, and keeping it for the replays.

A stage holds the nodes that lead to the same set of results, and becomes one node of the caller's graph. That then has
the eager one's shape: a backward pass reaches only what it would reach in eager, and a result that another is made from
gets its whole gradient.
"""

import contextlib
import functools
from collections import Counter, defaultdict
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch.autograd.graph import GradientEdge, get_gradient_edge

from graphreplay.frameworks.torch import private, private_autograd
from graphreplay.frameworks.torch.tensors import is_dense

Edge = tuple[Any, int]  # a node, and which of its incoming gradients


class AutogradGraph(NamedTuple):
    nodes: set[Any]  # without the accumulators
    accumulators: set[Any]


def edge_of(source: torch.Tensor | GradientEdge) -> Edge:
    edge = source if isinstance(source, GradientEdge) else get_gradient_edge(source)
    return edge.node, edge.output_nr


def history_of(starts: Iterable[Edge]) -> AutogradGraph:
    """All that a backward pass from these edges reaches."""
    found = AutogradGraph(set(), set())
    pending = [node for node, _ in starts]
    while pending:
        node = pending.pop()
        if type(node).__name__ == "AccumulateGrad":
            found.accumulators.add(node)
        elif node is not None and node not in found.nodes:
            found.nodes.add(node)
            pending += [earlier for earlier, _ in node.next_functions]
    return found


def results_reached(results: Sequence[Edge]) -> dict[Any, int]:
    """For each node in their history, a bit mask of the results that it leads to."""
    reached = dict.fromkeys(history_of(results).nodes, 0)
    for index, (node, _) in enumerate(results):
        reached[node] |= 1 << index
    users = Counter(earlier for node in reached for earlier, _ in node.next_functions)
    ready = [node for node in reached if not users[node]]
    while ready:
        node = ready.pop()
        for earlier, _ in node.next_functions:
            if earlier in reached:
                reached[earlier] |= reached[node]
                users[earlier] -= 1
                if not users[earlier]:
                    ready.append(earlier)
    return reached


def history_of_pass(roots: Iterable[torch.Tensor | GradientEdge]) -> AutogradGraph:
    """For roots as the engine is given them, of which some may need no gradient."""
    return history_of(edge_of(root) for root in roots if getattr(root, "requires_grad", True))


@dataclass
class BackwardStage:
    """Values are numbered: first the leaves, then those that each stage makes. A set of stages is a bit mask."""

    nodes: set[Any]
    makes: list[int] = field(default_factory=list)
    takes: list[int] = field(default_factory=list)
    ends: int = 0  # the stages that cannot run once this one has freed its buffers


def stages_of(results: Sequence[Edge], leaves: Sequence[Edge]) -> tuple[list[BackwardStage], list[Edge]]:
    """The stages in forward order, and the edge of each value."""
    groups: defaultdict[int, set[Any]] = defaultdict(set)
    for node, reached in results_reached(results).items():
        groups[reached].add(node)
    keys = sorted(groups, key=lambda key: (-key.bit_count(), key & -key, key))
    stages = [BackwardStage(groups[key], ends=1 << index) for index, key in enumerate(keys)]
    owners = {node: index for index, stage in enumerate(stages) for node in stage.nodes}
    taken = [
        {edge for node in each.nodes for edge in node.next_functions if edge[0] not in each.nodes} for each in stages
    ]
    crossing = [edge for edge in {*results}.union(*taken) if edge[0] in owners]
    edges = [*leaves, *sorted(crossing, key=lambda edge: (owners[edge[0]], edge[1]))]
    numbers = {edge: number for number, edge in enumerate(edges)}
    for edge in edges[len(leaves) :]:
        stages[owners[edge[0]]].makes.append(numbers[edge])
    for stage, wanted in zip(reversed(stages), reversed(taken), strict=True):
        stage.takes = sorted(numbers[edge] for edge in wanted if edge in numbers)
        for node, _ in wanted:
            if node in owners:
                stages[owners[node]].ends |= stage.ends
    # A stage that makes no result also ends with one that leads to all of its results.
    for index in set(range(len(stages))).difference(owners[node] for node, _ in results):
        for stage, key in zip(stages[:index], keys, strict=False):
            if not keys[index] & ~key:
                stage.ends |= 1 << index
    return stages, edges


def members(mask: int) -> Iterator[int]:
    while mask:
        lowest = mask & -mask
        yield lowest.bit_length() - 1
        mask ^= lowest


def boundary(stages: Sequence[BackwardStage], mask: int) -> tuple[list[int], list[int]]:
    """The values that these stages make, and those that they take from elsewhere."""
    chosen = [stages[index] for index in members(mask)]
    makes = [number for stage in chosen for number in stage.makes]
    return makes, sorted({number for stage in chosen for number in stage.takes}.difference(makes))


AroundBackward = Callable[[], contextlib.AbstractContextManager[object]]
Gradients = Sequence[torch.Tensor | None]


class RetainedGraph:
    """The autograd graph that a capture built, kept as the backward pass of all its replays.

    Its saved tensors lie in the memory that each replay of the forward pass fills, so it is right to run it eagerly
    after one. It is also an ordinary function of the incoming gradients, which is graphed like any other.
    """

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
        self._contexts = [
            (vars(node), dict(vars(node))) for node in self.nodes if private_autograd.is_python_node(node)
        ]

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
            found = private_autograd.run_backward(starts, seeds, tuple(wanted), create_graph)
        # A sparse gradient shares its indices with the forward pass, and a custom function may return what it saved.
        return tuple(each.clone() if each is not None and self._is_reused(each) else each for each in found)

    def _is_reused(self, gradient: torch.Tensor) -> bool:
        if private_autograd.is_batched(gradient):
            return False
        return not is_dense(gradient) or private.storage_id(gradient) in self.reused_storages


def _without(slot: int, gradients: tuple[Any, ...]) -> tuple[Any, ...]:
    return (*gradients[:slot], None, *gradients[slot + 1 :])
