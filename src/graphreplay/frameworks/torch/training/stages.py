"""Cutting a call's autograd graph into stages, each of which becomes one node of the caller's graph.

A stage holds the nodes that lead to the same set of results. The caller's graph then has the plain one's shape: a
backward pass reaches only what it would reach plainly, and a result that another is made from gets its whole gradient.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from graphreplay.frameworks.torch.training.autograd_graph import Edge, results_reached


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
