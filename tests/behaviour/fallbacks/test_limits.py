"""Input past the stated limits, and signatures or state that never settle, get a named fallback."""

import functools
import itertools
from types import SimpleNamespace

import pytest
import torch
from helpers import CALLS, assert_same, counts, falls_back, kinds
from helpers.obstacles import through_text
from helpers.work import python_runs

import graphreplay as gr


def nested(depth):
    value = None
    for _ in range(depth):
        value = [value]
    return value


def cyclic(container):
    container[0] = container
    return container


@pytest.mark.parametrize(
    "make",
    [lambda: cyclic([None]), lambda: cyclic({}), lambda: nested(101), lambda: nested(5000), lambda: [0] * 100_001],
    ids=["cyclic list", "cyclic dict", "too deep", "deeper than Python recurses", "too many leaves"],
)
def test_arguments_past_the_limits(graphed, rand, make):
    fast, extra = graphed(lambda x, extra: x * len(extra)), make()
    with falls_back(fast, "limit"):
        for _ in range(4):
            x = rand()
            assert_same(fast(x, extra), x * len(extra))  # blamed
    assert counts(fast) == (0, 0, 4)


@pytest.mark.parametrize("make", [lambda: nested(90), lambda: [0] * 5000], ids=["deep", "wide"])
def test_arguments_within_the_limits(graphed, rand, make):
    fast, extra = graphed(lambda x, extra: x * len(extra)), make()
    for _ in range(4):
        x = rand()
        assert_same(fast(x, extra), x * len(extra))
    assert counts(fast) == (1, 2, 2)


def test_a_result_past_the_limits(pair):
    pair(lambda x: (x + 1, nested(150))).falls_back("limit", calls=4, blamed=False)


def test_state_past_the_limit(graphed, rand):
    rows = [[n] for n in range(1_000_001)]
    fast = graphed(lambda x: x * rows[5][0])
    with falls_back(fast, "limit", blamed=False):
        for rows[5][0] in (2, 2, 2, 2, 3):
            x = rand()
            assert_same(fast(x), x * rows[5][0])


def test_state_that_is_cyclic_and_very_deep(twins):
    def build():
        first = last = SimpleNamespace()
        for _ in range(3000):
            last.next = SimpleNamespace(first=first, gain=2.0)
            last = last.next

        def scale(x):
            node = first
            while hasattr(node, "next"):
                node = node.next
            return x * node.gain

        return scale, lambda: last

    twins(build).follows(lambda last: setattr(last(), "gain", 5.0))


@pytest.mark.parametrize("warmup", [0, 2])
@pytest.mark.parametrize(
    ("make", "culprit"),
    [
        pytest.param(lambda rand, n: (rand(), n / 7), "scale", id="number"),
        pytest.param(lambda rand, n: (rand(n + 1), 2), "x shape", id="shape"),
    ],
)
def test_a_signature_that_keeps_changing_stops_being_captured(graphed, rand, make, culprit, warmup):
    fast = graphed(lambda x, scale: x * through_text(scale), warmup=warmup, max_graphs=4)
    with pytest.warns(gr.FallbackWarning, match=culprit) as caught:
        for n in range(100):
            x, scale = make(rand, n)
            assert_same(fast(x, scale), x * scale)
    assert len(caught) == 1
    assert kinds(fast) in (["changing_signature"], ["too_many_graphs"])
    assert counts(fast)[0] <= 30
    for _ in range(100):
        x = rand(2, 2)
        assert_same(fast(x, 3), x * 3)
    assert gr.report(fast).graphs[-1].replays > 1


def test_more_signatures_than_max_graphs_do_not_thrash(graphed, rand):
    fast = graphed(lambda x: x + 1, max_graphs=2)
    with falls_back(fast, "too_many_graphs"):
        for size in itertools.islice(itertools.cycle(range(1, 6)), 300):
            x = rand(size)
            assert_same(fast(x), x + 1)  # blamed
    assert counts(fast)[0] <= 25
    assert len(gr.report(fast).graphs) == 2


@pytest.mark.parametrize("period", [1, 3])
def test_state_that_keeps_changing_stops_being_captured_until_it_settles(graphed, rand, period):
    schedule = SimpleNamespace(rate=1.0)

    @graphed
    def step(x):
        return x * float(str(schedule.rate))  # blamed

    with falls_back(step, "changing_state"):
        for n in range(150):
            x, schedule.rate = rand(), 1 / (1 + n // period)
            assert_same(step(x), x * schedule.rate)
    assert "schedule.rate" in gr.report(step).reasons[0].message
    assert counts(step)[0] <= 12
    for _ in range(50 * CALLS):
        replays = counts(step)[1]
        assert_same(step(x), x * schedule.rate)
    assert counts(step)[1] == replays + 1


def test_captures_that_never_fit_are_given_up(graphed, device, rand):
    table = functools.cache(lambda: torch.ones(4, device=device))

    def step(x):
        # A capture that caches a tensor is discarded, and no eager call fills the cache for the next one.
        if torch.cuda.is_current_stream_capturing():
            table()
        return x + 1

    fast = graphed(step)
    with falls_back(fast, "changing_state", blamed=False), python_runs(__file__) as runs:
        for _ in range(100):
            assert_same(fast(x := rand()), x + 1)
    attempts = len(runs) - 100
    assert counts(fast) == (0, 0, 100) and 0 < attempts < 12
