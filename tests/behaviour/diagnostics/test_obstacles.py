"""One report lists all of a function's obstacles, and says when it keeps capturing in vain."""

import linecache
import random
import time
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from helpers import kinds
from helpers.sources import load

import graphreplay as gr


def listed(fast):
    """Each reason's kind, with the comment at the end of its line."""
    reasons = gr.report(fast).reasons
    return [(each.kind, linecache.getline(each.file, each.line).rpartition("# ")[2].strip()) for each in reasons]


def call(fast, make, calls=8):
    """Returns how many warnings that gave."""
    with pytest.warns(gr.FallbackWarning) as told:
        for _ in range(calls):
            fast(make())
    return sum(each.category is gr.FallbackWarning for each in told)


def test_four_obstacles_give_four_reasons_and_one_warning(graphed, rand):
    @graphed
    def step(x):
        start = time.time()  # 1
        x = x * random.random()  # 2
        for row in x:
            print(row, start)  # 3
        return x[x > 0]  # 4

    assert call(step, rand) == 1
    assert listed(step) == [("clock", "1"), ("host_random", "2"), ("io", "3"), ("dynamic_shape", "4")]
    assert all(each.message.startswith("step() runs plainly because") for each in gr.report(step).reasons)


def test_those_after_the_one_that_stops_a_capture_are_listed(graphed, rand):
    @graphed
    def step(x):
        found = x.nonzero()  # 1
        x[x > 9] = 0
        distinct = x.unique()  # 2
        return found, distinct, x.to_sparse()  # 3

    assert call(step, rand) == 1
    assert listed(step) == [("dynamic_shape", "1"), ("dynamic_shape", "2"), ("unsupported_tensor", "3")]


def test_obstacles_in_the_state_are_listed(graphed, rand):
    scales, counts = iter(range(99)), np.zeros(2)

    @graphed
    def step(x):
        counts[0] += 1
        print()
        return x * next(scales)

    call(step, rand)
    assert sorted(kinds(step)) == ["host_array", "io", "iterator"]


@pytest.mark.gpu
def test_waits_and_draws_on_the_cpu_are_listed_on_a_gpu():
    @gr.graphed
    def step(x):
        print()  # 1
        noise = torch.randn(3)  # 2
        torch.cuda.synchronize()  # 3
        return x + noise.cuda() + torch.randn(3, device="cuda") + torch.arange(4).nonzero().sum()

    call(step, lambda: torch.ones(3, device="cuda"))
    assert listed(step) == [("io", "1"), ("host_random", "2"), ("host_read", "3")]


def test_an_op_that_a_capture_would_skip_is_not_listed(graphed, rand):
    def step(x, loud):
        if loud:
            print()
        if not torch.cuda.is_current_stream_capturing():
            assert len(x[x > 99]) == 0
        return x * 2

    fast = graphed(step)
    call(lambda x: (fast(x, False), fast(x, True)), rand)
    assert kinds(fast) == ["io"]
    assert gr.report(fast).replays


def test_an_op_of_a_library_is_not_listed(graphed, rand, monkeypatch, tmp_path):
    library = load(monkeypatch, tmp_path, "pynvml", "def positive(x): return x[x > 0]")

    @graphed
    def step(x):
        print()
        return library.positive(x)

    call(step, rand)
    assert kinds(step) == ["io"]


def test_they_leave_the_report_with_the_first(graphed, rand):
    state = SimpleNamespace(debug=True)

    @graphed
    def step(x):
        if state.debug:
            print()
            x[x > 0].sum()
        return x * 2

    call(step, rand)
    assert kinds(step) == ["io", "dynamic_shape"]
    state.debug = False
    for _ in range(16):
        step(rand())
    assert kinds(step) == []


def wasteful(fast, kind):
    report = gr.report(fast)
    (reason,) = report.reasons
    assert report.replays > report.eager_calls
    assert (reason.kind, reason.file) == (kind, __file__)
    assert "keeps capturing graphs that replay only a few times" in reason.message
    return reason


def test_state_that_changes_every_few_calls_gets_a_reason_until_it_settles(graphed, rand):
    state = SimpleNamespace(name="")

    @graphed
    def step(x):
        return x * len(state.name)  # here

    for n in range(7 * 12):
        state.name = "a" * (n // 12)
        step(rand())
    assert "state.name went from 'aaaaa' to 'aaaaaa'" in wasteful(step, "changing_state").message
    assert listed(step) == [("changing_state", "here")]
    for _ in range(64):
        step(rand())
    assert kinds(step) == []


def test_shapes_that_change_every_few_calls_get_a_reason_until_they_come_round(graphed, rand):
    fast = graphed(lambda x: x * 2)
    for n in range(8 * 8):
        fast(rand(1 + n // 8, 4))
    reason = wasteful(fast, "changing_signature")
    assert "x shape went from (7, 4) to (8, 4)" in reason.message
    assert "buckets=" in reason.fix
    for n in range(8):
        fast(rand(1 + n, 4))
    assert kinds(fast) == []


def test_a_counter_that_keeps_taking_new_paths_gets_a_reason(graphed, rand):
    state = SimpleNamespace(n=0)

    @graphed
    def step(x):
        state.n += 1  # here
        for limit in range(20, 200, 20):
            x = x * 2 if state.n > limit else x + 1
        return x

    for _ in range(7 * 20):
        step(rand())
    assert "state.n" in wasteful(step, "changing_state").message
    assert listed(step) == [("changing_state", "here")]


def test_graphs_that_pay_or_were_asked_for_get_no_reason(graphed, rand):
    paying, asked_for = graphed(lambda x: x * 2), graphed(lambda x: x * 2)
    for size in range(1, 9):
        for _ in range(70 if size < 8 else 3):
            paying(rand(size))
        for name in ("warmup", "capture"):
            with gr.phase(name):
                asked_for(rand(size))
    assert gr.report(paying).captures == gr.report(asked_for).captures == 8
    assert kinds(paying) == kinds(asked_for) == []
