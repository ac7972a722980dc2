"""Exceptions in the body reach the caller as they do in eager, and leave the wrapper usable."""

from types import SimpleNamespace

import pytest
import torch
from helpers import CALLS, assert_same, counts, kinds

import graphreplay as gr


class Problem(Exception):
    pass


@pytest.mark.parametrize("warmup", [0, 2])
@pytest.mark.parametrize("strict", [False, True])
def test_an_exception_reaches_the_caller_after_the_effects_before_it(graphed, device, rand, warmup, strict):
    state, problem = SimpleNamespace(total=torch.zeros(1, device=device), fail=True), Problem("from the body")

    @graphed(warmup=warmup, strict=strict)
    def step(x):
        state.total.add_(1)
        if state.fail:
            raise problem
        return x + 1

    for calls in range(1, CALLS):
        with pytest.raises(Problem) as caught:
            step(rand())
        assert caught.value is problem
        assert (problem.__cause__, problem.__context__) == (None, None)
        assert caught.traceback[-1].name == "step"
        assert state.total.item() == calls
    assert counts(step)[:2] == (0, 0)
    state.fail = False
    for _ in range(CALLS):
        x = rand()
        assert_same(step(x), x + 1)
    assert counts(step)[1] >= 2, gr.report(step)


def test_pytorchs_own_error_for_a_bad_shape(pair, rand):
    both = pair(lambda a, b: a @ b)
    both.replays(lambda: (rand(3, 4), rand(4, 2)))
    for _ in range(CALLS):
        with pytest.raises(RuntimeError, match="cannot be multiplied") as caught:
            both.fast(rand(3, 4), rand(3, 4))
        assert caught.type is RuntimeError
    both.replays(lambda: (rand(3, 4), rand(4, 2)), calls=2)


def test_an_exception_caught_inside_the_body(pair):
    def step(x):
        try:
            return x.view(5)
        except RuntimeError:
            return x + 1

    pair(step).replays()


@pytest.mark.parametrize(("error", "kind"), [(Problem, "capture_failed"), (torch.OutOfMemoryError, "out_of_memory")])
def test_an_error_that_only_a_capture_meets(pair, rand, error, kind):
    def step(x):
        y = x + torch.rand_like(x)
        if torch.cuda.is_current_stream_capturing():
            raise error("not while capturing")  # blamed
        return y

    both = pair(step)
    both.plain = lambda x: x + torch.rand_like(x)
    both.falls_back(kind, calls=2 * CALLS)
    pair(both.plain).replays()


def test_an_interrupt_during_capture(graphed, pair, rand):
    state = SimpleNamespace(interrupt=True, last=None)

    @graphed(warmup=0)
    def step(x):
        state.last = x + torch.rand_like(x)
        if state.interrupt:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        step(rand())
    assert state.last is None
    assert not torch.cuda.is_current_stream_capturing()
    state.interrupt = False
    for _ in range(CALLS):
        step(rand())
    assert counts(step)[1] >= 2
    assert kinds(step) == []
    pair(lambda x: x + torch.rand_like(x)).replays()
