"""Our own frames cause no RecursionError where the plain call raises none."""

import inspect
import sys
import traceback
from types import SimpleNamespace

import pytest
from helpers import CALLS, assert_same, counts, kinds
from helpers.obstacles import through_text

import graphreplay as gr


def nested(value, depth, kind=tuple):
    for _ in range(depth):
        value = kind([value])
    return value


def innermost(value):
    while isinstance(value, tuple | list):
        value = value[0]
    return value


def room():
    return sys.getrecursionlimit() - len(list(traceback.walk_stack(None)))


def beneath(depth, function, *args):
    return beneath(depth - 1, function, *args) if depth else function(*args)


@pytest.mark.falls_back("limit")
@pytest.mark.parametrize("kind", [tuple, list])
def test_a_very_deep_result(graphed, rand, kind):
    fast = graphed(lambda x: nested(x + 1, 3000, kind))
    for _ in range(CALLS):
        assert_same(innermost(fast(x := rand())), x + 1)
    assert kinds(fast) == ["limit"]
    gr.check(fast, [(rand(),)])


@pytest.mark.parametrize("holds_a_tensor", [False, pytest.param(True, marks=pytest.mark.falls_back("limit"))])
def test_a_very_deep_tuple_is_stored(graphed, rand, holds_a_tensor):
    s = SimpleNamespace(last=None)

    def step(x):
        s.last = nested(x + 1 if holds_a_tensor else 1, 3000)
        return x + 1

    fast = graphed(step)
    for _ in range(CALLS):
        y = fast(rand())
        assert_same(innermost(s.last), y if holds_a_tensor else 1)
    assert bool(counts(fast)[1]) != holds_a_tensor


def test_a_very_deep_key(graphed, rand):
    fast = graphed(lambda x: {nested(1, 1800): x + 1})
    for _ in range(CALLS):
        assert_same(*fast(x := rand()).values(), x + 1)
    assert counts(fast)[1]


@pytest.mark.parametrize("warmup", [0, 2])
def test_a_body_that_nearly_fills_the_stack(graphed, rand, warmup):
    depth, limit = room() - 60, sys.getrecursionlimit()
    fast = graphed(lambda x: beneath(depth, x.add, 1), warmup=warmup)
    for _ in range(CALLS):
        assert_same(fast(x := rand()), x + 1)
    assert counts(fast)[1] == CALLS - warmup
    assert sys.getrecursionlimit() == limit


def test_a_deep_result_of_a_call_near_the_limit(graphed, rand):
    fast = graphed(lambda x: nested(x + 1, 90))
    fast(rand())
    for _ in range(CALLS):
        assert_same(innermost(beneath(room() - 80, fast, x := rand())), x + 1)
    assert counts(fast)[1] == CALLS - 1


def test_endless_recursion_still_raises(graphed, rand):
    fast = graphed(lambda x: beneath(-1, x.add, 1))
    for _ in range(CALLS):
        with pytest.raises(RecursionError):
            fast(rand())
    assert sys.getprofile() is None
    assert kinds(fast) == ["raises"]


@pytest.mark.falls_back("changing_signature")
def test_recursion_goes_as_deep_as_plain_code(graphed, rand):
    @graphed
    def descend(x, depth):
        return descend(x + 1, depth - 1) if through_text(depth) else x

    limit = sys.getrecursionlimit()
    # Python 3.12 also limits calls through C.
    depth = min(limit - len(inspect.stack(0)) - 150, 400 if sys.version_info[:2] == (3, 12) else 800)
    for _ in range(4):
        assert_same(descend(x := rand().round(), depth), x + depth)
        with pytest.raises(RecursionError):
            descend(rand(), -1)
    assert sys.getrecursionlimit() == limit


def test_a_recursive_function_replays_from_its_third_call(graphed, rand):
    @graphed
    def descend(x, depth):
        return descend(x + 1, depth - 1) if through_text(depth) else x

    for _ in range(4):
        assert_same(descend(x := rand().round(), 100), x + 100)
    assert counts(descend)[:2] == (1, 2)


def test_a_recursion_limit_that_the_body_sets_stays(graphed, rand):
    limit = sys.getrecursionlimit()
    fast = graphed(lambda x: (sys.setrecursionlimit(limit + 7), x + 1)[1], warmup=1)
    try:
        fast(rand())
        assert sys.getrecursionlimit() == limit + 7 and counts(fast) == (0, 0, 1)
    finally:
        sys.setrecursionlimit(limit)


@pytest.mark.falls_back("limit")
def test_deep_tuples_from_a_deep_stack(graphed, rand):
    fast, deep = graphed(lambda x, extra: x + 1), nested((), 95)
    fast(x := rand(), ())
    depth = sys.getrecursionlimit() - len(inspect.stack(0)) - 150
    for _ in range(CALLS):
        assert_same(beneath(depth, lambda: fast(x, deep)), x + 1)
    assert kinds(fast) == ["limit"]
