"""The order that a program's reads and writes require, and no more, and the edges between nodes that give it.

Sets of footprints are the bits of an integer.
"""

import random
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from graphreplay.ir.spans import Span
from graphreplay.passes.footprints import Footprint

Predecessors = list[list[int]]
Edge = tuple[int, int]


class _TreeSpan(NamedTuple):
    """A span in a segment tree over the addresses."""

    parts: list[int]  # the nodes that make it up
    around: list[int]  # the parts of other spans that hold its first or last byte


class _Accesses:
    """Which footprints have touched which spans."""

    def __init__(self) -> None:
        self._covering: defaultdict[int, int] = defaultdict(int)
        self._touching: defaultdict[int, int] = defaultdict(int)

    def overlapping(self, place: _TreeSpan) -> int:
        found = 0
        for node in place.parts:
            found |= self._touching[node]
        for node in place.around:
            found |= self._covering[node]
        return found

    def add(self, place: _TreeSpan, bit: int, is_write: bool) -> None:
        for node in place.parts:
            # A write waits for all that was there, so waiting for it is enough.
            self._covering[node] = bit if is_write else self._covering[node] | bit
            self._touching[node] = bit if is_write else self._touching[node] | bit
        for node in place.around:
            self._touching[node] |= bit


def _places(spans: set[Span]) -> dict[Span, _TreeSpan]:
    """Node n has the children 2n and 2n + 1. The leaves are the ranges between neighbouring bounds."""
    bounds = sorted({bound for span in spans for bound in span})
    depth = len(bounds).bit_length()
    leaf_at = {bound: leaf for leaf, bound in enumerate(bounds, 1 << depth)}
    places = {span: _TreeSpan([], []) for span in spans}
    for (start, end), place in places.items():
        low, high = leaf_at[start], leaf_at[end]
        while low < high:
            if low % 2:
                place.parts.append(low)
            if high % 2:
                place.parts.append(high - 1)
            low, high = (low + 1) // 2, high // 2
    used = {node for place in places.values() for node in place.parts}
    for (start, end), place in places.items():
        ends = {leaf_at[start], leaf_at[end] - 1} if start < end else ()
        paths = {leaf >> level for leaf in ends for level in range(1, depth + 1)}
        place.around.extend((paths & used).difference(place.parts))
    return places


def predecessors(footprints: Sequence[Footprint]) -> Predecessors:
    """For each footprint, the earlier ones that it must wait for, without those that others already imply."""
    places = _places({span for footprint in footprints for span in (*footprint.reads, *footprint.writes)})
    writers, users = _Accesses(), _Accesses()
    barrier = 0
    with_ancestors: list[int] = []
    found: Predecessors = []
    for index, footprint in enumerate(footprints):
        bit = 1 << index
        if footprint.understood:
            needed = barrier
            for span in footprint.reads:
                needed |= writers.overlapping(places[span])
            for span in footprint.writes:
                needed |= users.overlapping(places[span])
            for span in footprint.reads:
                users.add(places[span], bit, is_write=False)
            for span in footprint.writes:
                users.add(places[span], bit, is_write=True)
                writers.add(places[span], bit, is_write=True)
        else:
            needed, barrier = bit - 1, bit
        direct, implied = _reduced(needed, with_ancestors)
        with_ancestors.append(implied | bit)
        found.append(direct)
    return found


def _reduced(needed: int, with_ancestors: Sequence[int]) -> tuple[list[int], int]:
    """The needed footprints that no other implies, the latest first, and all that they stand for."""
    direct, implied = [], 0
    while needed:
        direct.append(needed.bit_length() - 1)
        implied |= with_ancestors[direct[-1]]
        needed ^= needed & implied
    return direct, implied


def is_chain(before: Predecessors) -> bool:
    return all(index - 1 in earlier for index, earlier in enumerate(before) if index)


def critical_path(before: Predecessors, costs: Sequence[float]) -> list[int]:
    """The costliest run of footprints that must follow one another."""
    finish: list[float] = []
    for earlier, cost in zip(before, costs, strict=True):
        finish.append(cost + max((finish[each] for each in earlier), default=0))
    path: list[int] = []
    choices: Sequence[int] = range(len(before))
    while choices:
        path.append(max(choices, key=finish.__getitem__))
        choices = before[path[-1]]
    return path[::-1]


def limited_to(branches: int, before: Predecessors, costs: Sequence[float]) -> Predecessors:
    """Add order until no more than `branches` footprints can run at once.

    A branch costs CUDA a stream and a signal at each end, so many short ones can lose more than they win.
    The critical path keeps a branch to itself.
    """
    critical = set(critical_path(before, costs))
    finish: list[float] = []
    last: list[int | None] = [None] * branches
    with_ancestors: list[int] = []
    found: Predecessors = []
    for index, earlier in enumerate(before):
        if index in critical:
            branch = 0
        else:
            ready = max((finish[each] for each in earlier), default=0)
            starts = {
                branch: (max(ready, 0 if tail is None else finish[tail]), tail not in earlier)
                for branch, tail in enumerate(last)
                if branch
            }
            branch = min(starts, key=starts.__getitem__)
        tail = last[branch]
        needed = sum(1 << each for each in {*earlier, tail} if each is not None)
        direct, implied = _reduced(needed, with_ancestors)
        finish.append(costs[index] + max((finish[each] for each in direct), default=0))
        last[branch] = index
        with_ancestors.append(implied | 1 << index)
        found.append(direct)
    return found


def random_order(before: Predecessors, generator: random.Random) -> Iterator[int]:
    """One of the orders that the dependencies allow."""
    waiting = [len(earlier) for earlier in before]
    after: Predecessors = [[] for _ in before]
    for index, earlier in enumerate(before):
        for each in earlier:
            after[each].append(index)
    ready = [index for index, count in enumerate(waiting) if not count]
    while ready:
        index = ready.pop(generator.randrange(len(ready)))
        yield index
        for each in after[index]:
            waiting[each] -= 1
            if not waiting[each]:
                ready.append(each)


def edges_for(footprints: Sequence[Footprint], before: Predecessors, captured: Collection[Edge]) -> set[Edge]:
    """Edges inside a footprint stay. Between two, every last node of one leads to every first node of the other."""
    owner = {node: index for index, footprint in enumerate(footprints) for node in footprint.nodes}
    edges = {(source, target) for source, target in captured if owner[source] == owner[target]}
    sources, targets = {source for source, _ in edges}, {target for _, target in edges}
    lasts = [[node for node in footprint.nodes if node not in sources] for footprint in footprints]
    for footprint, earlier in zip(footprints, before, strict=True):
        firsts = [node for node in footprint.nodes if node not in targets]
        edges.update((source, target) for each in earlier for source in lasts[each] for target in firsts)
    return edges


def matches_nodes(footprints: Sequence[Footprint], node_count: int, captured: Collection[Edge]) -> bool:
    """Whether the driver lists the nodes in the order they were made, which is how footprints know theirs."""
    if [node for footprint in footprints for node in footprint.nodes] != list(range(node_count)):
        return False
    return all(source < target for source, target in captured)
