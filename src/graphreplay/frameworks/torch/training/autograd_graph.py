"""Walking a call's autograd graph, and splitting it into stages, each of which becomes one node of the caller's graph.

A stage holds the nodes that lead to the same set of results. The caller's graph then has the eager one's shape: a
backward pass reaches only what it would reach in eager, and a result that another is made from gets its whole gradient.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch.autograd.graph import GradientEdge, get_gradient_edge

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
