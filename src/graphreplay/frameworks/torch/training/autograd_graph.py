"""Walking the autograd graph."""

from collections import Counter
from collections.abc import Iterable, Sequence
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
