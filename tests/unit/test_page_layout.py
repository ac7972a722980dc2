"""Where a picture's nodes and edges go."""

import itertools
import random

import pytest

from graphreplay.ir.picture import Node
from graphreplay.ir.source import Source
from graphreplay.reporting.page.layout import lay_out


def chain():
    return [[index - 1][:index] for index in range(1500)]


def layers():
    """Three branches of unequal length, and a join, over and over."""
    before = [[]]
    while len(before) < 1500:
        fork = len(before) - 1
        before += [[fork], [fork], [fork], [fork + 2], [fork + 1, fork + 3, fork + 4]]
    return before


def fan():
    """A hundred chains of 15, interleaved, between a fork and a join."""
    return [[], *([max(0, index - 100)] for index in range(1, 1501)), list(range(1401, 1501))]


def apart():
    return [[index - 100] if index >= 100 else [] for index in range(1500)]


def there_and_back():
    """As in training: each node of the second half also waits for its mirror image in the first."""
    return [earlier + [1499 - index] * (index > 750) for index, earlier in enumerate(chain())]


def tangle():
    pick = random.Random(0)
    return [pick.sample(range(index), min(index, pick.choice([0, 1, 1, 2, 6]))) for index in range(1500)]


def laid_out(before):
    return lay_out(tuple(Node("op", "", Source(), tuple(earlier)) for earlier in before))


every_shape = pytest.mark.parametrize("shape", [chain, layers, fan, apart, there_and_back, tangle])


@every_shape
def test_each_node_has_a_row_and_exactly_its_edges_lead_down_to_it(shape):
    before = shape()
    rows, rails, far_edges = laid_out(before)
    assert sorted(row.node for row in rows) == list(range(len(before)))
    shown = far_edges + [pair for rail in rails for pair in itertools.product(rail.sources, rail.targets)]
    assert all(source < target for source, target in shown)
    edges = [(each, node) for node, earlier in enumerate(before) for each in earlier]
    assert sorted((rows[source].node, rows[target].node) for source, target in shown) == sorted(edges)


@every_shape
def test_no_rail_runs_through_a_node_or_along_another_and_lanes_are_few(shape):
    rows, rails, _ = laid_out(shape())
    used = set()
    for rail in rails:
        stretch = {(rail.lane, row) for row in range(min(rail.sources), max(rail.targets))}
        assert used.isdisjoint(stretch)
        used |= stretch
        assert all(row.lane != rail.lane for row in rows[min(rail.sources) + 1 : max(rail.targets)])
    assert max(each.lane for each in (*rows, *rails)) <= 11


@pytest.mark.parametrize(("shape", "lanes"), [(chain, 1), (layers, 3), (fan, 4), (apart, 2)])
def test_usual_graphs_are_drawn_whole_in_a_few_lanes(shape, lanes):
    rows, rails, far_edges = laid_out(shape())
    assert (len({each.lane for each in (*rows, *rails)}), far_edges) == (lanes, [])


@pytest.mark.parametrize(("shape", "length", "width"), [(chain, 1500, 1), (layers, 901, 3), (fan, 17, 100)])
def test_the_critical_path_is_a_longest_chain(shape, length, width):
    before = shape()
    rows = laid_out(before).rows
    path = [row.node for row in rows if row.is_critical]
    assert (len(path), max(row.peers for row in rows)) == (length, width)
    assert all(source in before[target] for source, target in itertools.pairwise(path))
