"""Any callable can be wrapped, and the wrapper passes for the original."""

import functools
import inspect

import pytest
import torch
from helpers import CALLS, assert_replays, counts
from helpers.pytorch import network

import graphreplay as gr

from .shared import Scaler, affine


def test_two_plain_calls_then_one_capture_then_replays(pair):
    both = pair(affine)
    for expected in [(0, 0, 1), (0, 0, 2), (1, 1, 2), (1, 2, 2), (1, 3, 2)]:
        both.call()
        assert counts(both.fast) == expected


def test_decorator_with_options(graphed, rand):
    @graphed(warmup=1)
    def fast(x):
        return affine(x)

    assert_replays(fast, affine, rand)
    assert counts(fast) == (1, CALLS - 1, 1)


@pytest.mark.usefixtures("backend_in_environment")
def test_bare_decorator(rand):
    @gr.graphed
    def fast(x):
        return affine(x)

    assert_replays(fast, affine, rand)


def test_function_keeps_its_name_signature_and_attributes(graphed):
    def tagged(x, y=1):
        """Text."""

    tagged.tag = "old"
    fast = graphed(tagged)
    for name in ("__name__", "__qualname__", "__doc__", "__module__", "tag"):
        assert getattr(fast, name) == getattr(tagged, name)
    assert inspect.signature(graphed(affine)) == inspect.signature(affine)
    assert inspect.unwrap(fast) is tagged
    fast.tag = "new"
    assert tagged.tag == "new"
    assert not hasattr(fast, "missing")


@pytest.mark.parametrize(
    "function",
    [torch.tanh, torch.Tensor.exp, functools.partial(affine, scale=3.0), Scaler(3.0), Scaler(4.0).__call__],
    ids=["builtin", "method descriptor", "partial", "callable object", "bound method"],
)
def test_any_callable(pair, function):
    pair(function).replays()


def test_keywords_named_like_the_wrappers_own_parameters(pair, rand):
    both = pair(lambda self, function, args, kwargs: self + function * args - kwargs)
    both.replays(lambda: {"self": rand(), "function": rand(), "args": rand(), "kwargs": rand()})


def test_a_wrong_call_raises_as_the_plain_one_does(pair, rand):
    both = pair(affine)
    both.replays()
    for _ in range(CALLS):
        with pytest.raises(TypeError, match="unexpected keyword argument 'bias'"):
            both.fast(rand(), bias=1)


def test_wrapping_twice_is_wrapping_once(graphed, device, rand):
    for plain in (affine, network(device)):
        assert_replays(graphed(graphed(plain)), plain, rand)
