"""The passes as pure functions, against a brute-force model."""

import itertools
import random

import pytest
import torch

import graphreplay as gr
from graphreplay.ir.spans import Region, overlap
from graphreplay.passes import dependencies
from graphreplay.passes.footprints import Allocation, Footprint
from graphreplay.passes.sites import Site, find_sites, first_user


def random_units(seed):
    generator = random.Random(seed)

    def spans():
        starts = [generator.randrange(60) for _ in range(generator.randrange(3))]
        return [(start, start + generator.randint(1, 6)) for start in starts]

    return [Footprint("op", range(n, n + 1), spans(), spans(), generator.random() > 0.05) for n in range(25)]


def conflict(first, second):
    pairs = [(first.writes, second.reads + second.writes), (first.reads, second.writes)]
    touching = any(overlap(a, b) for ours, theirs in pairs for a in ours for b in theirs)
    return touching or not (first.understood and second.understood)


def closure(before):
    ancestors = []
    for earlier in before:
        ancestors.append(set(earlier).union(*(ancestors[each] for each in earlier)))
    return ancestors


@pytest.mark.parametrize("seed", range(40))
def test_the_order_is_exactly_what_conflicts_require(seed):
    footprints = random_units(seed)
    before = dependencies.predecessors(footprints)
    required = [
        [n for n in range(index) if conflict(footprints[n], footprint)] for index, footprint in enumerate(footprints)
    ]
    ancestors = closure(before)
    assert ancestors == closure(required)
    assert not any(a in ancestors[b] for earlier in before for a in earlier for b in earlier)


@pytest.mark.parametrize("seed", range(10))
def test_limiting_branches_only_adds_order(seed):
    before = dependencies.predecessors(random_units(seed))
    limited = closure(dependencies.limited_to(2, before, [1] * len(before)))
    assert all(old <= new for old, new in zip(closure(before), limited, strict=True))
    for a, b, c in itertools.combinations(range(len(before)), 3):
        assert a in limited[b] or a in limited[c] or b in limited[c]


def test_random_orders_are_allowed_and_differ():
    before, generator = dependencies.predecessors(random_units(1)), random.Random(0)
    orders = {tuple(dependencies.random_order(before, generator)) for _ in range(10)}
    assert len(orders) > 1
    for order in orders:
        assert all(order.index(each) < order.index(index) for index, earlier in enumerate(before) for each in earlier)


def test_the_critical_path_is_the_costliest():
    assert dependencies.critical_path([[], [0], [0], [1], [2, 3]], [1, 1, 5, 1, 1]) == [0, 2, 4]


def test_inner_edges_stay_and_units_meet_at_their_ends():
    footprints = [Footprint("a", range(2)), Footprint("b", range(2, 3)), Footprint("c", range(3, 6))]
    captured = {(0, 1), (1, 2), (2, 3), (2, 4), (3, 5), (4, 5)}
    assert dependencies.matches_nodes(footprints, 6, captured)
    assert not dependencies.matches_nodes(footprints, 7, captured)
    assert not dependencies.matches_nodes(footprints, 6, {(1, 0)})
    assert dependencies.edges_for(footprints, [[], [], [0]], captured) == {(0, 1), (1, 3), (1, 4), (3, 5), (4, 5)}


def test_sites_are_found_or_the_buffer_stays():
    reader, other = (
        Footprint("op", range(1), [(100, 120)], [], True),
        Footprint("op", range(1, 2), [(300, 310)], [], True),
    )
    words = [[7, 100, 108], [100, 300]]
    assert find_sites([reader, other], words.__getitem__, (100, 120)) == [Site(0, 1, 0), Site(0, 2, 8)]
    assert find_sites([reader], lambda node: [7], (100, 120)) is None
    assert find_sites([reader], lambda node: [100, 120], (100, 120)) is None
    assert find_sites([Footprint("foreign", range(1))], lambda node: None, (100, 120)) is None


def test_a_result_moves_only_with_blocks_inside_it():
    result = Allocation((100, 200), 5, 9)
    assert first_user([Allocation((50, 400), 0, 4), result], (100, 200)) == 5
    assert first_user([Allocation((120, 140), 3, 5), result], (100, 200)) == 3
    assert first_user([Allocation((150, 250), 5, 5), result], (100, 200)) is None
    assert first_user([result], (100, 150)) is None
    assert first_user([], (100, 200)) is None


def test_a_region_is_the_union_of_its_spans():
    region = Region([(10, 20), (15, 30), (40, 50), (60, 60)])
    assert [n for n in range(70) if region.touches(n, n + 1)] == [*range(10, 30), *range(40, 50)]


def mismatches(function):
    fast = gr.graphed(function, backend="rehearsal", strict=True)
    wrong = sum(not torch.equal(fast(x), function(x)) for x in torch.randn(30, 8))
    assert gr.report(fast).replays == 28
    return wrong


def overwrite_after_reading(x):
    y = x + 1
    z = y * 2
    y.add_(3)
    return z + y


@pytest.mark.parametrize("edge", [(0, 1), (1, 2), (2, 3)])
def test_rehearsal_catches_each_dropped_edge(edge, monkeypatch, unfused):
    assert mismatches(overwrite_after_reading) == 0
    find = dependencies.predecessors

    def without_edge(footprints):
        before = find(footprints)
        before[edge[1]].remove(edge[0])
        return before

    monkeypatch.setattr(dependencies, "predecessors", without_edge)
    assert mismatches(overwrite_after_reading) > 0


def test_constants_are_left_out_of_the_replay():
    def masked(x):
        return x * torch.ones(8).cumsum(0).sqrt()

    fast, captured = (gr.graphed(masked, backend="rehearsal", optimize=each) for each in (True, False))
    for x in torch.randn(5, 8):
        assert torch.equal(fast(x), captured(x))
    assert [gr.report(each).graphs[0].nodes for each in (fast, captured)] == [1, 4]


def accumulate_into_a_constant(x):
    return torch.ones(8).add_(x)


def overwrite_a_constant_after_use(x):
    constant = torch.ones(8)
    y = x + constant
    return y + constant.mul_(x)


def change_a_constant_after_use(x):
    constant = torch.ones(8)
    y = x + constant
    return y + constant.mul_(2)


@pytest.mark.parametrize(
    "function", [accumulate_into_a_constant, overwrite_a_constant_after_use, change_a_constant_after_use]
)
def test_a_constant_that_is_written_starts_anew_on_each_replay(function):
    assert mismatches(function) == 0
