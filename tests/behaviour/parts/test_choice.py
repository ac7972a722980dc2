"""Which modules become parts, and which functions have none."""

import itertools
import random
from types import SimpleNamespace

import pytest
import torch
from helpers import assert_same, falls_back
from helpers.pytorch import network
from torch import nn

import graphreplay as gr
from behaviour.parts.shared import SETTLED, Filtering, noisy, replays_in_part
from graphreplay.function import capture
from graphreplay.function.cache import speed_check
from graphreplay.function.wrapper import engine_of

draws = pytest.mark.falls_back("host_random")


def part_engines(wrapper):
    return [part.engine for part in engine_of(wrapper).parts._parts.values()]


def test_the_largest_module_replays_and_only_the_function_warns(graphed, device, rand, capsys):
    model = nn.Sequential(network(device), network(device))

    def step(x):
        print("step")  # blamed
        return model(x)

    fast = graphed(step)
    with falls_back(fast, "io"):
        assert replays_in_part(fast, model, rand) == ["Sequential"]
    assert capsys.readouterr().out == "step\n" * SETTLED
    assert (gr.report(fast).captures, gr.report(fast).replays, gr.report(fast).graphs) == (0, 0, [])


@pytest.mark.falls_back("dynamic_shape")
def test_the_parts_of_a_graphed_module(graphed, device, rand):
    model = Filtering(device)
    assert replays_in_part(graphed(model), model, rand) == ["Filtering.first", "Filtering.second"]


@draws
def test_a_part_that_cannot_replay_gives_way_in_silence(graphed, device, rand):
    step = noisy(nn.Sequential(network(device), Filtering(device)))
    assert replays_in_part(graphed(step), step, rand) == ["Sequential.0", "Sequential.1.first", "Sequential.1.second"]


@draws
@pytest.mark.parametrize("way", ["forward", "list", "slice"])
def test_containers_that_are_not_called_or_do_not_last(graphed, device, rand, way):
    model = nn.Sequential(network(device), network(device))
    layers = nn.ModuleList(model)
    ways = {"forward": model.forward, "list": lambda x: layers[1](layers[0](x)), "slice": lambda x: model[:2](x)}
    step = noisy(ways[way])
    assert replays_in_part(graphed(step), step, rand) == ["Sequential", "Sequential#2"]


@draws
def test_a_part_has_its_own_guards(graphed, device, rand):
    model = network(device)
    fast = graphed(step := noisy(model))
    replays_in_part(fast, step, rand)
    model[1] = nn.ReLU()
    replays_in_part(fast, step, rand)
    model.register_forward_hook(lambda module, args, result: -result)
    assert replays_in_part(fast, step, rand) == ["Sequential"]


@draws
def test_a_hook_that_cannot_replay_runs_once_in_each_call(graphed, device, rand, capsys):
    model = nn.Sequential(network(device), network(device))
    model.register_forward_hook(lambda *given: print("hook"))
    step = noisy(model)
    assert replays_in_part(graphed(step), step, rand) == ["Sequential.0", "Sequential.1"]
    assert capsys.readouterr().out == "hook\n" * 2 * SETTLED


@draws
def test_results_are_fresh_even_if_the_function_borrows_its_own(graphed, device, rand):
    model = network(device)
    step = noisy(lambda x: [model(x), model(-x)])
    replays_in_part(graphed(step, outputs="borrowed"), step, rand)


@draws
@pytest.mark.parametrize("optimize", [False, "fast"])
def test_parts_take_the_functions_options(graphed, backend, device, rand, optimize):
    fast = graphed(noisy(network(device)), optimize=optimize)
    for _ in range(8):
        fast(rand())
    assert [(each.options.optimize, each.stats.backend) for each in part_engines(fast)] == [(optimize, backend)]


def test_strict_still_raises(graphed, device, rand):
    fast = graphed(noisy(network(device)), strict=True)
    fast(rand()), fast(rand())
    for _ in range(SETTLED):
        with pytest.raises(gr.CaptureError):
            fast(rand())
    assert gr.report(fast).parts == {}


@draws
def test_no_parts_with_a_key_or_in_the_phase_off(graphed, device, rand):
    step = noisy(network(device))
    keyed, fast = graphed(step, key=lambda x: 0), graphed(step)
    replays_in_part(fast, step, rand)
    before = gr.report(fast)
    for _ in range(SETTLED):
        keyed(rand())
        with gr.phase("off"):
            fast(rand())
    assert (gr.report(keyed).partial_calls, gr.report(fast).parts) == (0, before.parts)


@draws
@pytest.mark.parametrize("has_hook", [False, True])
def test_a_module_that_the_user_graphed_stays_the_users(graphed, device, rand, has_hook):
    class OwnCall(nn.Sequential):
        def __call__(self, x):
            return super().__call__(x)

    model = OwnCall(network(device))
    if has_hook:
        model.register_forward_hook(lambda module, args, result: -result)
    inner, off = graphed(model), gr.graphed(nn.Sequential(network(device)), backend="off")
    fast = graphed(noisy(lambda x: off(inner(x))))
    for _ in range(SETTLED):
        fast(rand())
    assert gr.report(inner).replays > SETTLED // 2
    assert (gr.report(fast).partial_calls, part_engines(fast)) == (0, [])


@draws
def test_the_function_replays_whole_once_its_obstacle_is_gone(graphed, device, rand):
    model, settings = network(device), SimpleNamespace(jitter=True)

    def step(x):
        return model(x + random.random() if settings.jitter else x)

    fast = graphed(step)
    replays_in_part(fast, step, rand, calls=50)
    settings.jitter = False
    for _ in range(16):
        assert_same(fast(x := rand()), step(x))
    before = gr.report(fast)
    assert_same(fast(x := rand()), step(x))
    assert (gr.report(fast).replays, gr.report(fast).partial_calls) == (before.replays + 1, before.partial_calls)


@pytest.mark.falls_back("iterator")
def test_a_part_whose_shapes_keep_changing_stops_capturing(graphed, device, rand):
    steady, changing = network(device), network(device)
    rows = itertools.cycle(range(1, 21))

    def step(x):
        return changing(steady(x)[: next(rows)])

    fast = graphed(step)
    for _ in range(300):
        fast(rand(20, 4))
    assert list(gr.report(fast).parts) == ["Sequential"] and gr.report(fast).partial_calls > 280
    assert sum(each.observed_calls for each in part_engines(fast)) < 30


class Remembering(nn.Module):
    def __init__(self, device, past):
        super().__init__()
        self.inner, self.past = network(device), past

    def forward(self, x):
        self.past = torch.cat([self.past, x])
        return self.inner(x) + self.past.mean()


@draws
def test_a_parts_pause_runs_on_during_that_of_the_function(graphed, device, rand):
    fast = graphed(noisy(Remembering(device, rand(1, 4))))
    for _ in range(1500):
        fast(rand(1, 4))
    assert list(gr.report(fast).parts) == ["Remembering.inner"]


@draws
def test_a_part_whose_state_keeps_growing_gives_way_only_in_a_long_run(graphed, device, rand):
    steady, model = network(device), Remembering(device, rand(1, 4))
    fast = graphed(step := noisy(lambda x: model(steady(x))))
    for _ in range(1000):
        fast(rand(1, 4))
    assert sum(each.observed_calls for each in part_engines(fast)) <= 12
    assert list(gr.report(fast).parts) == ["Sequential"]
    for _ in range(500):
        fast(rand(1, 4))
    assert list(gr.report(fast).parts) == ["Sequential", "Remembering.inner"]
    x, past, state = rand(1, 4), model.past, random.getstate()
    got, model.past = fast(x), past
    random.setstate(state)
    assert_same(got, step(x))


@pytest.mark.falls_back("changing_state")
def test_a_module_that_is_given_the_growing_argument_is_tried_only_in_a_long_run(graphed, device, rand):
    class Cache:
        def __init__(self):
            self.past = torch.zeros(1, 4, device=device)

    class Attending(nn.Module):
        def __init__(self):
            super().__init__()
            self.inner = network(device)

        def forward(self, x, cache):
            cache.past = torch.cat([cache.past, x])
            return self.inner(x) + cache.past.mean()

    def step(x, cache):
        return model(steady(x), cache=cache)

    def serve(requests):
        for _ in range(requests):
            ours, plain = Cache(), Cache()
            for _ in range(50):
                assert_same(fast(x := rand(1, 4), ours), step(x, plain))

    steady, model, fast = network(device), Attending(), graphed(step)
    serve(20)
    assert [each.observed_calls for each in part_engines(fast) if each.stats.name == "Attending"] == [0]
    assert list(gr.report(fast).parts) == ["Sequential"]
    serve(2)
    assert list(gr.report(fast).parts) == ["Sequential", "Attending.inner"]


@draws
def test_a_part_that_is_no_quicker_is_dropped(graphed, device, rand, monkeypatch):
    """The clock makes each replay of the second model a microsecond slower than its plain call."""
    step = noisy(nn.Sequential(network(device), network(device)).forward)
    fast = graphed(step)

    def now():
        quick, slow = (each.stats for each in part_engines(fast)) if len(part_engines(fast)) == 2 else (None, None)
        return quick.eager_calls + slow.eager_calls + slow.replays * (1 + 1e-6) if slow else 0

    monkeypatch.setattr(capture, "times_parts", lambda backend: True)
    monkeypatch.setattr(speed_check, "time", SimpleNamespace(perf_counter=now))
    assert replays_in_part(fast, step, rand) == ["Sequential"]
    assert [each.stats.captures for each in part_engines(fast)] == [1, 1]


@draws
@pytest.mark.parametrize("calls_a_module", [False, True])
def test_a_function_that_gains_nothing_stops_looking(graphed, device, rand, calls_a_module, monkeypatch):
    class Drawing(nn.Module):
        def forward(self, x):
            return x * random.random()

    fast = graphed(noisy(Drawing() if calls_a_module else torch.sin))
    for _ in range(100):
        fast(rand())
    parts = engine_of(fast).parts
    routed = parts._calls
    for _ in range(100):
        fast(rand())
    assert 0 < routed == parts._calls < (80 if calls_a_module else 8)
