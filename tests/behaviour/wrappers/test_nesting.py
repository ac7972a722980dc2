"""A graphed function called inside another joins its graph."""

from types import SimpleNamespace

import pytest
import torch
from helpers import CALLS, assert_same, counts, falls_back
from helpers.pytorch import network


@pytest.mark.parametrize("inner_first", [False, True])
def test_the_inner_function_joins_the_outer_graph(graphed, rand, inner_first):
    state = SimpleNamespace(scale=2.0)
    inner = graphed(lambda x: x.sin() * state.scale)
    outer = graphed(lambda x: inner(inner(x) + 1))
    for _ in range(CALLS * inner_first):
        inner(rand())
    for state.scale in (2.0, 3.0):
        for _ in range(CALLS):
            x, replays, before = rand(), counts(outer)[1], counts(inner)
            assert_same(outer(x), (x.sin() * state.scale + 1).sin() * state.scale)
        assert counts(outer)[1] == replays + 1
        assert counts(inner) == before


def test_using_the_inner_function_does_not_disturb_the_outer(graphed, device, rand):
    model = network(device)
    inner = graphed(model)
    outer = graphed(lambda x: inner(x) + 1)
    for _ in range(CALLS):
        x = rand()
        assert_same((outer(x), inner(x)), (model(x) + 1, model(x)))
    assert counts(outer) == (1, CALLS - 2, 2)
    assert counts(inner)[0] == 1


def test_the_inner_function_replays_when_the_outer_cannot(graphed, rand):
    inner = graphed(lambda x: x.abs() + 1)

    @graphed
    def outer(x):
        return x / float(str(inner(x).max().item()))  # blamed

    with falls_back(outer, "host_read"):
        for _ in range(2 * CALLS):
            x = rand()
            assert_same(outer(x), x / (x.abs() + 1).max().item())
    assert counts(inner)[1] >= CALLS


def test_recursion(graphed, rand):
    @graphed
    def power(x, n):
        return x if n == 1 else x * power(x, n - 1)

    for _ in range(CALLS):
        x, replays = rand(), counts(power)[1]
        assert_same(power(x, 3), x * x * x)
    assert counts(power)[1] == replays + 1


def test_the_inner_functions_key_still_counts(graphed, rand):
    inner = graphed(lambda x: x * torch.get_num_threads(), key=lambda x: torch.get_num_threads())
    outer, threads = graphed(lambda x: inner(x) + 1), torch.get_num_threads()
    try:
        with falls_back(outer, "opaque_state", blamed=False):
            for count in (1, 2):
                torch.set_num_threads(count)
                for _ in range(CALLS):
                    x = rand()
                    assert_same(outer(x), x * count + 1)
    finally:
        torch.set_num_threads(threads)
