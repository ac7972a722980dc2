"""Cutting a call's autograd graph into stages, each of which becomes one node of the caller's graph.

A stage holds the nodes that lead to the same set of results. The caller's graph then has the plain one's shape: a
backward pass reaches only what it would reach plainly, and a result that another is made from gets its whole gradient.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from graphreplay.frameworks.torch.training.history import Edge, history_of


@dataclass
class Stage:
    """Values are numbered: first the leaves, then those that each stage makes."""

    nodes: set[Any]
    makes: list[int] = field(default_factory=list)
    takes: list[int] = field(default_factory=list)
    ends: list[int] = field(default_factory=list)  # the stages that cannot run once this one has freed its buffers


def stages_of(results: Sequence[Edge], leaves: Sequence[Edge]) -> tuple[list[Stage], list[Edge]]:
    """The stages in forward order, and the edge of each value."""
    leads_to: defaultdict[Any, set[int]] = defaultdict(set)
    for index, edge in enumerate(results):
        for node in history_of([edge]).nodes:
            leads_to[node].add(index)
    groups: defaultdict[frozenset[int], set[Any]] = defaultdict(set)
    for node, reached in leads_to.items():
        groups[frozenset(reached)].add(node)
    keys = sorted(groups, key=lambda key: (-len(key), sorted(key)))
    stages = [Stage(groups[key]) for key in keys]
    taken = [
        {edge for node in each.nodes for edge in node.next_functions if edge[0] not in each.nodes} for each in stages
    ]
    crossing = sorted({*results}.union(*taken), key=lambda edge: edge[1])
    edges = list(leaves)
    for stage, key in zip(stages, keys, strict=True):
        made = [edge for edge in crossing if edge[0] in stage.nodes]
        stage.makes = list(range(len(edges), len(edges) + len(made)))
        stage.ends = [index for index, other in enumerate(keys) if other <= key]
        edges += made
    for stage, wanted in zip(stages, taken, strict=True):
        stage.takes = [number for number, edge in enumerate(edges) if edge in wanted]
    return stages, edges
