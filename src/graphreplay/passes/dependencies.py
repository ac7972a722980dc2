"""The order that a trace's reads and writes require, and no more. Sets of units are the bits of an integer."""

import random
from collections.abc import Iterator, Sequence

from graphreplay.passes.trace import Unit

Predecessors = list[list[int]]


def predecessors(units: Sequence[Unit]) -> Predecessors:
    """For each unit, the earlier ones that it must wait for, without those that others already imply."""
    bounds = sorted({bound for unit in units for span in (*unit.reads, *unit.writes) for bound in span})
    cell_at = {bound: index for index, bound in enumerate(bounds)}
    writer, readers = [0] * len(bounds), [0] * len(bounds)
    barrier = 0
    ancestors: list[int] = []
    found: Predecessors = []
    for index, unit in enumerate(units):
        bit = 1 << index
        needed = barrier if unit.understood else bit - 1
        for start, end in unit.reads:
            for cell in range(cell_at[start], cell_at[end]):
                needed |= writer[cell]
                readers[cell] |= bit
        for start, end in unit.writes:
            for cell in range(cell_at[start], cell_at[end]):
                needed |= writer[cell] | readers[cell]
                writer[cell], readers[cell] = bit, 0
        if not unit.understood:
            barrier = bit
        needed &= ~bit
        direct, implied = [], 0
        while needed:
            latest = needed.bit_length() - 1
            direct.append(latest)
            implied |= ancestors[latest] | 1 << latest
            needed &= ~implied
        ancestors.append(implied)
        found.append(direct)
    return found


def is_chain(before: Predecessors) -> bool:
    return all(index - 1 in earlier for index, earlier in enumerate(before) if index)


def critical_path(before: Predecessors, costs: Sequence[float]) -> list[int]:
    """The costliest run of units that must follow one another."""
    finish: list[float] = []
    for earlier, cost in zip(before, costs, strict=True):
        finish.append(cost + max((finish[each] for each in earlier), default=0))
    path: list[int] = []
    choices: Sequence[int] = range(len(before))
    while choices:
        path.append(max(choices, key=finish.__getitem__))
        choices = before[path[-1]]
    return path[::-1]


def limited_to(lanes: int, before: Predecessors, costs: Sequence[float]) -> Predecessors:
    """Add order until no more than `lanes` units can run at once.

    A branch costs CUDA a stream and a signal at each end, so many short ones can lose more than they win.
    The critical path keeps a lane to itself.
    """
    critical = set(critical_path(before, costs))
    finish: list[float] = []
    last: list[int | None] = [None] * lanes
    ancestors: list[int] = []
    found: Predecessors = []
    for index, earlier in enumerate(before):
        if index in critical:
            lane = 0
        else:
            ready = max((finish[each] for each in earlier), default=0)
            starts = {
                lane: (max(ready, 0 if tail is None else finish[tail]), tail not in earlier)
                for lane, tail in enumerate(last)
                if lane
            }
            lane = min(starts, key=starts.__getitem__)
        tail = last[lane]
        direct, implied = [], 0
        for each in sorted({*earlier} if tail is None else {*earlier, tail}, reverse=True):
            if not implied >> each & 1:
                direct.append(each)
                implied |= ancestors[each] | 1 << each
        finish.append(costs[index] + max((finish[each] for each in direct), default=0))
        last[lane] = index
        ancestors.append(implied)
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
