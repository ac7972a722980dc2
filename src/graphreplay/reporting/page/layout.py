"""Where a graph's nodes and edges go: a row for each node, and edges in narrow lanes, as in a log of commits.

Labels then never compete for room, however long or wide the graph is. Lane 0 has the critical path and nothing else.
"""

import itertools
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from graphreplay.ir.picture import Picture
from graphreplay.passes.dependencies import Predecessors, critical_path

_MOST_SEPARATE_EDGES = 4
_MOST_SIDE_RAILS = 10


class Row(NamedTuple):
    node: int  # its position in the picture
    lane: int
    peers: int  # nodes that are as far from the start as it is, itself included

    @property
    def is_critical(self) -> bool:
        return self.lane == 0


@dataclass
class Rail:
    """A line down one lane, from some rows to others. One of the two sets is a single row, so all pairs are edges."""

    sources: set[int] = field(default_factory=set)
    targets: set[int] = field(default_factory=set)
    lane: int = 0

    @property
    def span(self) -> slice:
        return slice(min(self.sources), max(self.targets))


class GraphLayout(NamedTuple):
    rows: list[Row]
    rails: list[Rail]
    far_edges: list[tuple[int, int]]  # between rows; there was no lane for them


def lay_out(picture: Picture) -> GraphLayout:
    before = [list(node.after) for node in picture]
    after: Predecessors = [[] for _ in picture]
    depths: list[int] = []
    for node, earlier in enumerate(before):
        depths.append(1 + max((depths[each] for each in earlier), default=0))
        for each in earlier:
            after[each].append(node)
    path = critical_path(before, [1] * len(picture))
    order = _reading_order(before, after, set(path))
    row_of = {node: row for row, node in enumerate(order)}
    rails, far_edges = _fitted(_side_rails(before, after, set(itertools.pairwise(path)), row_of), len(order))
    lanes = _assign_lanes(len(order), rails, {row_of[node] for node in path})
    rails += [Rail({row_of[source]}, {row_of[target]}) for source, target in itertools.pairwise(path)]
    peers = Counter(depths)
    rows = [Row(node, lane, peers[depths[node]]) for node, lane in zip(order, lanes, strict=True)]
    return GraphLayout(rows, rails, far_edges)


def _reading_order(before: Predecessors, after: Predecessors, critical: set[int]) -> list[int]:
    """A topological order that keeps edges short, so that few lanes are in use at once.

    A branch off the critical path comes whole, as soon as it can. Other work comes just before it is needed.
    """
    downstream = set(critical)
    for node, earlier in enumerate(before):
        if not downstream.isdisjoint(earlier):
            downstream.add(node)
    waiting = {node: sum(each in downstream for each in before[node]) for node in downstream}
    placed: dict[int, None] = {}
    ready = [min(critical)] if critical else []
    while ready:
        node = ready.pop()
        _place_with_ancestors(node, before, placed)
        for each in sorted(after[node], key=lambda each: (each not in critical, -each)):
            waiting[each] -= 1
            if not waiting[each]:
                ready.append(each)
    for node, later in enumerate(after):
        if not later:
            _place_with_ancestors(node, before, placed)
    return list(placed)


def _place_with_ancestors(node: int, before: Predecessors, placed: dict[int, None]) -> None:
    pending = [node]  # a chain is too deep for recursion
    while pending:
        if missing := [each for each in before[pending[-1]] if each not in placed]:
            pending += reversed(missing)
        else:
            placed.setdefault(pending.pop())


def _side_rails(
    before: Predecessors, after: Predecessors, critical_edges: set[tuple[int, int]], row_of: dict[int, int]
) -> list[Rail]:
    """Each edge has its own, except that those of a wide fork or join share one."""
    rails: dict[tuple[int | None, int | None], Rail] = {}
    for target, earlier in enumerate(before):
        for source in earlier:
            if (source, target) in critical_edges:
                continue
            ends: tuple[int | None, int | None] = source, target
            if max(len(after[source]), len(earlier)) > _MOST_SEPARATE_EDGES:
                ends = (source, None) if len(after[source]) > len(earlier) else (None, target)
            rail = rails.setdefault(ends, Rail())
            rail.sources.add(row_of[source])
            rail.targets.add(row_of[target])
    return list(rails.values())


def _fitted(rails: list[Rail], row_count: int) -> tuple[list[Rail], list[tuple[int, int]]]:
    """The rails that fit, and the edges of the rest. A training step can have a long one for each layer."""
    load = [0] * row_count
    kept: list[Rail] = []
    far_edges: list[tuple[int, int]] = []
    for rail in sorted(rails, key=_length_per_edge):
        if max(load[rail.span]) < _MOST_SIDE_RAILS:
            load[rail.span] = [count + 1 for count in load[rail.span]]
            kept.append(rail)
        else:
            far_edges += itertools.product(rail.sources, rail.targets)
    return kept, sorted(far_edges)


def _length_per_edge(rail: Rail) -> float:
    return (max(rail.targets) - min(rail.sources)) / (len(rail.sources) * len(rail.targets))


def _assign_lanes(row_count: int, rails: list[Rail], critical_rows: set[int]) -> list[int]:
    """Set each rail's lane, and return each row's, so that no rail runs through a node or along another rail."""
    starting: list[list[Rail]] = [[] for _ in range(row_count)]
    ending: list[list[Rail]] = [[] for _ in range(row_count)]
    # Short rails choose first, and so lie inside the long ones without crossing them.
    for rail in sorted(rails, key=lambda rail: rail.span.stop):
        starting[rail.span.start].append(rail)
        ending[rail.span.stop].append(rail)
    taken = {0}
    lanes: list[int] = []
    for row in range(row_count):
        freed = sorted(rail.lane for rail in ending[row])
        taken.difference_update(freed)
        lanes.append(0 if row in critical_rows else _free_lane(freed, taken))
        for rail in starting[row]:
            rail.lane = _free_lane([lanes[row]], taken)
            taken.add(rail.lane)
    return lanes


def _free_lane(preferred: Iterable[int], taken: set[int]) -> int:
    return next(lane for lane in itertools.chain(preferred, itertools.count()) if lane not in taken)
