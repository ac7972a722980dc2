"""A call that no profile hook can follow runs plainly, and says why."""

import cProfile
import functools
import io
import pdb
import sys
from types import SimpleNamespace

import pytest
from helpers import CALLS, assert_same, counts, falls_back, kinds

import graphreplay as gr

WARMUPS = pytest.mark.parametrize("warmup", [0, 2])


@pytest.fixture(autouse=True)
def _hooks_come_back():
    trace, profile = sys.gettrace(), sys.getprofile()
    yield
    sys.settrace(trace)
    sys.setprofile(profile)


def at_a_prompt(action):
    pdb.Pdb(stdin=io.StringIO("action()\nc\n"), stdout=io.StringIO(), nosigint=True, readrc=False).set_trace()
    return action


def in_a_profile_function(action):
    actions = [action]
    sys.setprofile(lambda *event: actions and actions.pop()())
    sys.setprofile(None)


@WARMUPS
@pytest.mark.parametrize("inside", [at_a_prompt, in_a_profile_function])
def test_calls_inside_a_trace_function(graphed, rand, inside, warmup):
    s, xs, ys = SimpleNamespace(gain=1.0), [rand() for _ in range(4)], []
    fast = graphed(lambda x: x * s.gain, warmup=warmup)
    with pytest.warns(gr.FallbackWarning, match="debugger's prompt"):
        inside(lambda: ys.extend(map(fast, xs)))
    assert_same(ys, xs)
    assert counts(fast) == (0, 0, 4)
    for s.gain in (1.0, 2.0):
        for _ in range(CALLS):
            assert_same(fast(x := rand()), x * s.gain)
    assert counts(fast)[0] == 2


@WARMUPS
def test_a_body_that_sets_a_profile_function(graphed, rand, warmup):
    s, seen = SimpleNamespace(gain=1.0), []

    def scaled(x):
        return x * s.gain

    def profile(frame, event, argument):
        if event == "call" and frame.f_code is scaled.__code__:
            seen.append(event)

    def step(x):
        sys.setprofile(profile)  # blamed
        return scaled(x)

    fast = graphed(step, warmup=warmup)
    with falls_back(fast, "profiler"):
        for s.gain in range(CALLS):
            y = fast(x := rand())
            assert sys.getprofile() is profile
            sys.setprofile(None)
            assert_same(y, x * s.gain)
    assert len(seen) == CALLS


@pytest.mark.falls_back("profiler")
@WARMUPS
def test_a_body_that_uses_cprofile(graphed, rand, warmup):
    def inner(x):
        return x + 1

    def step(x):
        with cProfile.Profile() as profiler:
            y = inner(x)
        return y, [each.callcount for each in profiler.getstats() if each.code is inner.__code__]

    fast = graphed(step, warmup=warmup)
    for _ in range(CALLS):
        assert_same(fast(x := rand()), (x + 1, [1]))
    assert kinds(fast) == ["profiler"]


def test_a_capture_under_cprofile(pair):
    both = pair(lambda x: x + 1)
    with cProfile.Profile() as profiler:
        both.replays()
        counts(both.fast)
    assert any(each.code is counts.__code__ for each in profiler.getstats())


@WARMUPS
def test_a_breakpoint_stops_each_call_once(graphed, rand, monkeypatch, warmup):
    stops = []
    monkeypatch.setattr(sys, "breakpointhook", lambda: stops.append(sys.getprofile()))

    def step(x):
        breakpoint()  # blamed
        return x + 1

    fast = graphed(step, warmup=warmup)
    with falls_back(fast, "profiler"):
        for _ in range(CALLS):
            fast(rand())
    assert stops == [None] * CALLS


def test_a_hook_that_is_removed_unseen(graphed, rand):
    s, remove = SimpleNamespace(inner=SimpleNamespace(gain=1.0)), functools.partial(sys.setprofile, None)

    def scaled(x):
        return x * s.inner.gain

    fast = graphed(lambda x: (remove(), scaled(x))[1])
    with falls_back(fast, "profiler", blamed=False):
        for s.inner.gain in [1.0] * CALLS + [2.0]:
            assert_same(fast(x := rand()), x * s.inner.gain)


def test_strict_only_warns_of_a_tool_that_prevents_the_capture(graphed, rand):
    fast, xs, ys = graphed(lambda x: x + 1, strict=True), [rand() for _ in range(5)], []
    with falls_back(fast, "profiler", blamed=False):
        in_a_profile_function(lambda: ys.extend(map(fast, xs)))
    assert_same(ys, [x + 1 for x in xs])
    assert counts(fast) == (0, 0, 5) and "profiler" in gr.report(fast).reasons[0].message
