"""A function that cannot replay is observed only a few times, and replays soon after the cause is gone."""

import gc
import weakref
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from helpers import assert_same, counts, expect_fallbacks, kinds
from helpers.obstacles import refused_read, through_text
from helpers.work import python_runs

import graphreplay as gr

SOON = 16


@pytest.fixture
def observed_runs():
    """A function that says how often the body has been observed or captured, which is slow."""
    with python_runs(__file__) as runs:
        yield lambda: sum(runs)


class Cache:
    def __init__(self, first):
        self.layers = [SimpleNamespace(keys=first)]

    def attend(self, x, window=None):
        layer = self.layers[0]
        keys = torch.cat([layer.keys, x])
        layer.keys = keys[-window:].clone() if window else keys
        return layer.keys.sum(0)


def replays_soon(fast, call):
    """`call()` makes one call, and checks its result."""
    before = counts(fast)[1]
    for _ in range(SOON):
        call()
    assert counts(fast)[1] >= before + 2, gr.report(fast)
    assert kinds(fast) == []


@pytest.mark.falls_back("changing_state")
@pytest.mark.parametrize("where", ["argument", "attribute"])
def test_a_new_growing_cache_for_each_request(graphed, rand, observed_runs, where):
    app = SimpleNamespace()
    fast = graphed(lambda x, cache: (cache or app.cache).attend(x))
    for _ in range(20):
        first = rand(1, 4)
        app.cache, plain = Cache(first), Cache(first)
        for _ in range(30):
            x = rand(1, 4)
            assert_same(fast(x, app.cache if where == "argument" else None), plain.attend(x))
    assert observed_runs() == 1
    (reason,) = gr.report(fast).reasons
    assert "cache.layers[0].keys shape went from" in reason.message


@pytest.mark.falls_back("changing_state")
def test_the_first_step_of_each_request_waits_until_its_capture_would_pay(graphed, rand, observed_runs):
    fast = graphed(lambda x, cache: x * 2 if cache is None else cache.attend(x))
    for request in range(40):
        x, cache = rand(1, 4), Cache(rand(1, 4))
        assert_same(fast(x, None), x * 2)
        for _ in range(12):
            fast(rand(1, 4), cache)
        assert request > 20 or observed_runs() == 1
    assert counts(fast)[1] >= 2
    assert kinds(fast) == ["changing_state"]


@pytest.mark.falls_back("changing_state")
@pytest.mark.parametrize("window", [5, 100, 303])
def test_a_cache_that_stops_growing(graphed, rand, observed_runs, window):
    first = rand(1, 4)
    fast, plain = graphed(Cache(first).attend), Cache(first)

    def call():
        x = rand(1, 4)
        assert_same(fast(x, window), plain.attend(x, window))

    for _ in range(window - 1):
        call()
    assert observed_runs() == 1
    replays_soon(fast, call)


@pytest.mark.falls_back("changing_state")
def test_a_fixed_cache_after_growing_ones(graphed, rand):
    fast = graphed(lambda x, cache, window: cache.attend(x, window))
    for _ in range(10):
        cache = Cache(rand(1, 4))
        for _ in range(20):
            fast(rand(1, 4), cache, 50)
    first = rand(50, 4)
    cache, plain = Cache(first), Cache(first)
    replays_soon(fast, lambda: assert_same(fast(x := rand(1, 4), cache, 50), plain.attend(x, 50)))


CAUSES = {
    "counter": "changing_state",
    "append": "changing_state",
    "schedule": "changing_state",
    "print": "io",
    "raises": "raises",
    "shape": "changing_signature",
    "number": "changing_signature",
}


@pytest.mark.parametrize("calls", [500, 503])
@pytest.mark.parametrize("cause", CAUSES)
def test_a_cause_that_goes_away(graphed, rand, observed_runs, capsys, cause, calls):
    state = SimpleNamespace(cause=cause, count=0, log=[], rate=1.0)

    @graphed
    def step(x, gain):
        if state.cause == "counter":
            state.count = int(str(state.count)) + 1
        elif state.cause == "append":
            state.log.append(state.log.count(None))
        elif state.cause == "print":
            print("step")
        elif state.cause == "raises":
            raise LookupError
        return x * through_text(gain) * through_text(state.rate)

    with expect_fallbacks(*[] if cause == "raises" else [CAUSES[cause]]):
        for n in range(calls):
            state.rate = 1 / (n + 1) if cause == "schedule" else 1.0
            x, gain = rand(n + 1 if cause == "shape" else 3), n / 7 if cause == "number" else 2.0
            if cause == "raises":
                with pytest.raises(LookupError):
                    step(x, gain)
            else:
                assert_same(step(x, gain), x * gain * state.rate)
    assert state.count + len(state.log) + capsys.readouterr().out.count("step") in (0, calls)
    # Finding that changing state cannot be followed takes more attempts.
    assert observed_runs() <= {"raises": 16, "changing_state": 8}.get(CAUSES[cause], 3)
    assert kinds(step) == [CAUSES[cause]]
    state.cause = None
    replays_soon(step, lambda: assert_same(step(x := rand(), 2.0), x * 2.0 * state.rate))


@pytest.mark.falls_back("too_many_graphs")
def test_a_steady_shape_after_more_shapes_than_max_graphs(graphed, rand):
    fast = graphed(lambda x: x + 1, max_graphs=2)
    for n in range(1500):
        fast(rand(1 + n % 7))
    assert kinds(fast) == ["too_many_graphs"]
    replays_soon(fast, lambda: assert_same(fast(x := rand()), x + 1))


@pytest.mark.falls_back("io")
@pytest.mark.parametrize("new", ["shape", "object"])
def test_a_refusal_is_not_found_anew_for_each_request(graphed, rand, observed_runs, capsys, new):
    settings = SimpleNamespace(verbose=True)

    @graphed
    def step(x, cache):
        if settings.verbose:
            print("step")
        return x * 2

    for request in range(40):
        cache = Cache(rand()) if new == "object" else None
        for _ in range(15):
            x = rand(request + 1 if new == "shape" else 3)
            assert_same(step(x, cache), x * 2)
    assert capsys.readouterr().out.count("step") == 600
    assert observed_runs() <= 5
    settings.verbose, cache = False, cache and Cache(rand())
    replays_soon(step, lambda: assert_same(step(x := rand(), cache), x * 2))


@pytest.mark.falls_back("host_read")
def test_a_refusal_for_some_shapes_spares_the_others(graphed, rand):
    fast = graphed(lambda x: x * refused_read(x) if len(x) > 1 else x * 2)
    for size in range(2, 30):
        for _ in range(3):
            fast(rand(size))
    assert kinds(fast) == ["host_read"]
    for _ in range(SOON):
        assert_same(fast(x := rand(1)), x * 2)
    assert counts(fast)[1] >= 2


@pytest.mark.falls_back("host_read")
def test_a_reason_that_keeps_coming_back_stays_in_the_report(graphed, rand):
    settings = SimpleNamespace(verbose=False)
    fast = graphed(lambda x: x * refused_read(x) if settings.verbose else x * 2)
    for n in range(400):
        settings.verbose = n % 40 == 0
        fast(rand())
    assert kinds(fast) == ["host_read"]
    for _ in range(100):
        fast(rand())
    assert kinds(fast) == []


CHANGES = {
    "host array": lambda state, n: state.array.fill(n),
    "keys": lambda state, n: (state.table.clear(), state.table.update({n: n})),
    "moved tensor": lambda state, n: (state.old.append(state.bias.data), setattr(state.bias, "data", state.bias + 1)),
    "new object": lambda state, n: setattr(state, "scale", lambda x: x * n),
}


@pytest.mark.falls_back("changing_state")
@pytest.mark.parametrize("name", CHANGES)
def test_outside_state_that_settles(graphed, rand, name):
    state = SimpleNamespace(array=np.zeros(2), table={}, bias=rand(), old=[], scale=torch.sin)

    def step(x):
        return state.scale(x) * through_text(state.array[0] + sum(state.table.values()) + 1) + state.bias

    fast = graphed(step)
    for n in range(500):
        CHANGES[name](state, n)
        assert_same(fast(x := rand()), step(x))
    replays_soon(fast, lambda: assert_same(fast(x := rand()), step(x)))


@pytest.mark.falls_back("changing_state")
def test_a_new_instance_with_a_growing_cache_for_each_request(graphed, rand, observed_runs):
    class Session(Cache):
        step = graphed(Cache.attend)

    for window in [None] * 10 + [2]:
        first = rand(1, 4)
        session, plain = Session(first), Cache(first)
        assert observed_runs() <= 2
        for _ in range(30):
            x = rand(1, 4)
            assert_same(session.step(x, window), plain.attend(x, window))
    assert counts(session.step)[1] >= 30 - SOON


@pytest.mark.falls_back("changing_signature")
def test_more_shapes_than_graphs_that_seldom_come_back(graphed, rand):
    fast = graphed(lambda x: x * 2)
    for request in range(20):
        for step in range(30):
            assert_same(fast(x := rand(1 + request * 73 % 200 + step)), x * 2)
    assert counts(fast)[0] <= 16


@pytest.mark.falls_back("host_read")
@pytest.mark.parametrize("calls", [200, 205, 331])
@pytest.mark.parametrize("cause", ["argument", "keyword", "state", "setting"])
def test_a_refusal_that_ends_after_many_calls(graphed, rand, cause, calls):
    state, args, kwargs = SimpleNamespace(logs=True), [True], {"verbose": True}

    def step(x, logs, verbose=False, other=False):
        return x * refused_read(x.sum()) if logs and verbose and state.logs and torch.is_grad_enabled() else x * 2

    def call():
        assert_same(fast(x := rand(), *args, **kwargs), step(x, *args, **kwargs))

    fast = graphed(step)
    for _ in range(calls):
        call()
    args, state.logs = [cause != "argument"], cause != "state"
    kwargs = {"other": True} if cause == "keyword" else kwargs
    with torch.set_grad_enabled(cause != "setting"):
        for _ in range(SOON):
            call()
    assert counts(fast)[1] >= 2


@pytest.mark.falls_back("host_read")
def test_a_long_run_of_refusals_does_not_keep_a_model_that_was_replaced(graphed, device, rand):
    fast = graphed(lambda model, x: model(x) * refused_read(x))
    model = torch.nn.Linear(4, 4).to(device)
    weight = weakref.ref(model.weight)
    for _ in range(200):
        fast(model, rand(2, 4))
    model = torch.nn.Linear(4, 4).to(device)
    for _ in range(SOON):
        fast(model, rand(2, 4))
    gc.collect()
    assert weight() is None
