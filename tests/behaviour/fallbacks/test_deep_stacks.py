"""Our own frames cause no RecursionError where the plain call raises none."""

import sys
import traceback
from types import SimpleNamespace

import pytest
from helpers import CALLS, assert_same, counts, kinds

import graphreplay as gr

pytestmark = pytest.mark.filterwarnings("ignore::graphreplay.FallbackWarning")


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


@pytest.mark.parametrize("kind", [tuple, list])
def test_a_very_deep_result(graphed, rand, kind):
    fast = graphed(lambda x: nested(x + 1, 3000, kind))
    for _ in range(CALLS):
        assert_same(innermost(fast(x := rand())), x + 1)
    assert kinds(fast) == ["limit"]
    gr.check(fast, [(rand(),)])


@pytest.mark.parametrize("holds_a_tensor", [False, True])
def test_a_very_deep_tuple_is_stored(graphed, rand, holds_a_tensor):
    s = SimpleNamespace(last=None)

    def step(x):
        s.last = nested(x + 1 if holds_a_tensor else 1, 3000)
        return x + 1

    fast = graphed(step)
    for _ in range(CALLS):
        y = fast(rand())
        assert_same(innermost(s.last), y if holds_a_tensor else 1)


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
