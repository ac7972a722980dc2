"""The passes give a naive model's answers, for work that grows with the trace and little faster."""

import random

import pytest
from helpers.work import lines_run

from graphreplay.ir.spans import overlap
from graphreplay.passes import dependencies
from graphreplay.passes.footprints import Allocation, Footprint
from graphreplay.passes.sites import Uses, find_sites, first_user


def numbered(accesses):
    """Units from pairs of reads and writes. None is a barrier."""
    return [Footprint("op", range(n, n + 1), *(each or ([], [])), each is not None) for n, each in enumerate(accesses)]


def random_span(generator, size):
    start = generator.randrange(size)
    return start, start + generator.choice([0, 1, 1, 2, 3, size // 4, size])


def random_units(generator):
    size = generator.choice([4, 30, 300])

    def spans():
        return [random_span(generator, size) for _ in range(generator.randrange(3))]

    return [Footprint("op", range(n, n + 1), spans(), spans(), generator.random() > 0.03) for n in range(60)]


def without_implied(required):
    ancestors, found = [], []
    for earlier in required:
        implied = set().union(*(ancestors[each] for each in earlier))
        found.append(sorted(set(earlier) - implied, reverse=True))
        ancestors.append(implied.union(earlier))
    return found


def naive_predecessors(footprints):
    def addresses(spans):
        return {address for span in spans for address in range(*span)}

    writes = [addresses(footprint.writes) for footprint in footprints]
    uses = [addresses(footprint.reads + footprint.writes) for footprint in footprints]

    def conflict(a, b):
        return writes[a] & uses[b] or uses[a] & writes[b] or not (footprints[a].understood and footprints[b].understood)

    return without_implied([[a for a in range(b) if conflict(a, b)] for b in range(len(footprints))])


def cell(n):
    return n, n + 1


PATTERNS = {
    "slice writes, whole reads": lambda n: [([(0, n)], [cell(n + i)]) if i % 2 else ([], [cell(i)]) for i in range(n)],
    "whole writes, slice reads": lambda n: [([cell(i)], [cell(n + i)]) if i % 4 else ([], [(0, n)]) for i in range(n)],
    "a growing prefix": lambda n: [([(0, i)], [cell(i)]) for i in range(n)],
    "a sliding window": lambda n: [([], [(i, i + n // 2)]) for i in range(n)],
    "barriers": lambda n: [([cell(i)], [cell(n + i)]) if i % 10 else None for i in range(n)],
    "a chain": lambda n: [([cell(i)], [cell(i + 1)]) for i in range(n)],
    "a fan": lambda n: [([], [cell(n)]), *(([cell(n)], [cell(i)]) for i in range(n)), ([(0, n)], [])],
}


@pytest.mark.parametrize("seed", range(100))
def test_random_traces_get_the_naive_order(seed):
    footprints = random_units(random.Random(seed))
    before = dependencies.predecessors(footprints)
    assert before == naive_predecessors(footprints)
    limited = dependencies.limited_to(3, before, [1] * len(footprints))
    assert limited == without_implied([old + new for old, new in zip(before, limited, strict=True)])


@pytest.mark.parametrize("name", PATTERNS)
def test_ordering_ten_times_the_units(name):
    def rewire(footprints):
        before = dependencies.limited_to(4, dependencies.predecessors(footprints), [1] * len(footprints))
        dependencies.edges_for(footprints, before, ())

    small, large = (numbered(PATTERNS[name](count)) for count in (100, 1000))
    assert dependencies.predecessors(small) == naive_predecessors(small)
    assert lines_run(rewire, large) < 16 * lines_run(rewire, small)


def test_many_units_after_a_long_one():
    def work(count):
        footprints = [
            Footprint("long", range(count)),
            *(Footprint("op", range(n, n + 1)) for n in range(count, 2 * count)),
        ]
        return lines_run(
            dependencies.edges_for, footprints, [[], *[[0]] * count], [(n, n + 1) for n in range(count - 1)]
        )

    assert work(500) < 11 * work(50)


def naive_first_user(allocations, span):
    *others, own = [None, *(each for each in allocations if overlap(each.span, span))]
    if own is None or own.span != span:
        return None
    first = own.first
    for _ in others:
        concurrent = [each for each in others[1:] if each.last >= first]
        first = min([first, *(each.first for each in concurrent)])
    return first if all(span[0] <= each.span[0] and each.span[1] <= span[1] for each in concurrent) else None


@pytest.mark.parametrize("seed", range(30))
def test_a_narrowed_trace_gives_the_same_sites(seed):
    generator = random.Random(seed)
    footprints, firsts = random_units(generator), sorted(generator.sample(range(60), 30))
    allocations = [Allocation(random_span(generator, 30), at, at + generator.randrange(6)) for at in firsts]
    words = [
        [address for span in footprint.reads + footprint.writes for address in range(*span)] for footprint in footprints
    ]
    uses = Uses(footprints, allocations)
    for block in allocations:
        span, first = block.span, block.first
        assert first_user(uses.allocations(span), span) == naive_first_user(allocations, span)
        assert find_sites(uses.footprints(span, first), words.__getitem__, span) == find_sites(
            footprints[first:], words.__getitem__, span
        )


def test_the_sites_of_ten_times_the_buffers():
    def find_all(count):
        spans = [(8 * n, 8 * n + 4) for n in range(count)]
        uses = Uses(numbered(([], [span]) for span in spans), [Allocation(spans[n], n, count) for n in range(count)])
        for span in spans:
            footprints = uses.footprints(span, first_user(uses.allocations(span), span))
            assert len(find_sites(footprints, lambda node: [8 * node], span)) == 1

    assert lines_run(find_all, 500) < 11 * lines_run(find_all, 50)


def test_ten_times_the_blocks_in_a_results_memory():
    def work(count):
        return lines_run(first_user, [Allocation((0, 8), n, n + 1) for n in range(count)], (0, 8))

    assert work(500) < 11 * work(50)
