"""Changing numbers feed one graph."""

import numpy as np
import pytest
import torch
from helpers import CALLS, counts

import graphreplay as gr


def test_numbers_need_no_new_graph(graphed, rand):
    def step(x, t, *, count, on, scale=0.5):
        return x * t * scale + count * on

    fast = graphed(step, dynamic=("t", "count", "on", "scale"))
    for number in range(CALLS):
        x, keywords = rand(), {"count": number, "on": number % 2 == 0}
        t = np.float32(number / 3) if number % 3 else number / 3
        torch.testing.assert_close(fast(x, t, **keywords), step(x, float(t), **keywords))
    assert counts(fast) == (1, CALLS - 2, 2)


def test_they_arrive_as_arrays_on_every_call(graphed, device, rand):
    fast = graphed(lambda x, t: x * t.sin(), dynamic=("t",))
    for number in range(CALLS):
        x, t = rand().double(), number / 7
        torch.testing.assert_close(fast(x, t), x * np.sin(t), rtol=1e-14, atol=0)
    assert counts(fast) == (1, CALLS - 2, 2)
    assert graphed(lambda t: t, dynamic=("t",), warmup=9)(0.5).device.type == device
    assert gr.graphed(lambda x, t: t, dynamic=("t",), backend="off")(rand(), 2).dtype is torch.int64


def test_tensors_and_none_pass_as_they_are(pair, rand):
    both = pair(lambda x, t: x + 1 if t is None else x * t, dynamic=("t",), tolerance=0)
    both.replays(lambda: (rand(), None))
    both.replays(lambda: (rand(),) * 2)


def test_mistakes_are_named(graphed, rand):
    with pytest.raises(gr.InputError, match="dynamic names the argument 'dt'"):
        graphed(lambda x, t: x, dynamic=("dt",))
    with pytest.raises(gr.InputError, match="dynamic must be a tuple"):
        graphed(lambda x, t: x, dynamic="t")
    with pytest.raises(gr.InputError, match="t, which must be a number, not a str"):
        graphed(lambda x, t: x, dynamic=("t",))(rand(), "soon")


def test_a_number_that_keeps_changing_gets_the_proposal(pair, rand):
    times = iter(np.repeat(np.arange(99) / 7, 2).tolist())

    def power(x, t):
        return x.abs() ** t

    reason = pair(power).falls_back("changing_signature", lambda: (rand(), next(times)), 16, blamed=False)
    assert "dynamic=('t',)" in reason.fix
    pair(power, dynamic=("t",)).replays(lambda: (rand(), next(times)))
