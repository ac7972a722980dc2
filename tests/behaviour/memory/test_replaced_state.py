"""What the program has let go does not pile up, and what it alternates between keeps its graphs."""

import gc
import weakref
from types import SimpleNamespace

import pytest
import torch
from helpers import CALLS, assert_same, counts
from helpers.obstacles import refused_read
from helpers.pytorch import executables, network
from torch import nn

import graphreplay as gr

ROUNDS, FEW = 12, 4


def alive(references):
    gc.collect()
    return sum(each() is not None for each in references)


@pytest.mark.parametrize(
    "variation",
    [
        "plain",
        "cycle",
        "new shape",
        "in a list",
        pytest.param("refused", marks=pytest.mark.falls_back("host_read")),
        "two functions",
        "own class",
    ],
)
def test_replaced_models(graphed, device, rand, variation):
    app, weights = SimpleNamespace(models=[None]), []

    def run(x):
        y = (app.models[0] if variation == "in a list" else app.model)(x)
        return y * refused_read(y) if variation == "refused" else y

    wrappers = [graphed(run) for _ in range(2 if variation == "two functions" else 1)]
    for number in range(ROUNDS):
        app.model = app.models[0] = network(device)
        if variation == "cycle":
            app.model[0].owner = [app.model]
        if variation == "own class":
            nn.utils.parametrizations.weight_norm(app.model[0]).requires_grad_(False)
        weights.append(weakref.ref(app.model[0].bias))
        for fast in wrappers:
            for _ in range(CALLS if number < 4 else 70):
                x = rand(number + 1 if variation == "new shape" else 3, 4)
                assert_same(fast(x), run(x))
    assert counts(fast)[0] == (0 if variation == "refused" else ROUNDS)
    assert alive(weights) <= FEW


def test_a_sweep_over_models_and_optimizers(graphed, device, rand):
    run, weights = SimpleNamespace(), []

    @graphed
    def step(x):
        run.optimizer.zero_grad()
        run.model(x).square().mean().backward()
        run.optimizer.step()

    for _ in range(8):
        run.model = nn.Linear(4, 4).to(device)
        run.optimizer = torch.optim.SGD(run.model.parameters(), 0.1)
        weights.append(weakref.ref(run.model.weight))
        before = counts(step)[1]
        for _ in range(100):
            step(rand())
        assert counts(step)[1] >= before + 84
    assert alive(weights) <= FEW


@pytest.mark.parametrize("where", ["attribute", "argument with a cycle", "argument with slots"])
def test_the_state_of_past_episodes(graphed, rand, where):
    class Episode:
        __slots__ = ("h",) if where == "argument with slots" else ("__dict__", "__weakref__")

    agent, states = SimpleNamespace(), []

    @graphed
    def act(x, given):
        return (given or agent.episode).h.add_(x).sum()

    for _ in range(ROUNDS):
        agent.episode = episode = Episode()
        episode.h = rand()
        if where == "argument with a cycle":
            episode.members = [episode]
        states.append(weakref.ref(episode.h))
        for _ in range(70):
            x = rand()
            want = (episode.h + x).sum()
            assert_same(act(x, None if where == "attribute" else episode), want)
    assert counts(act)[0] == ROUNDS
    assert alive(states) <= FEW


@pytest.mark.parametrize("calls_each", [1, CALLS])
def test_models_that_take_turns_keep_their_graphs(graphed, device, rand, calls_each):
    app, models = SimpleNamespace(), [network(device) for _ in range(4 if calls_each == 1 else 7)]
    fast = graphed(lambda x: app.model(x))
    for _ in range(5):
        before = counts(fast)
        for app.model in models:
            for _ in range(calls_each):
                assert_same(fast(x := rand()), app.model(x))
    assert counts(fast) == (len(models), before[1] + len(models) * calls_each, before[2])


def test_models_that_are_trained_in_turns_keep_their_graphs(twins, device):
    def build():
        models = [nn.Linear(4, 4).to(device) for _ in range(3)]
        runs = [(model, torch.optim.SGD(model.parameters(), 0.1)) for model in models]
        now = {}

        def step(x):
            model, optimizer = now["run"]
            optimizer.zero_grad()
            model(x).square().mean().backward()
            optimizer.step()

        return step, (models, lambda index: now.update(run=runs[index]))

    both = twins(build)
    for index in [0, 1, 2] * 2:
        both.change(lambda state, index=index: state[1](index))
        both.replays()
    assert both.report.captures == 3


@pytest.mark.parametrize("held_by", ["nothing", "its part", "its method"])
def test_an_instance_with_a_cycle_and_a_graphed_method(graphed, rand, held_by):
    class Agent:
        def __init__(self):
            self.part = SimpleNamespace(agent=self, gain=rand())

        @graphed
        def act(self, x):
            return x * self.part.gain

    agent = Agent()
    for _ in range(CALLS):
        agent.act(rand())
    assert counts(agent.act) == (1, CALLS - 2, 2)
    reference, held = weakref.ref(agent), {"nothing": None, "its part": agent.part, "its method": agent.act}[held_by]
    del agent
    assert alive([reference]) == (held is not None)
    assert held is None or counts(reference().act) == (1, CALLS - 2, 2)


def test_instances_go_without_a_full_collection(graphed, rand):
    class Request:
        @graphed
        def serve(self, x):
            return x + 1

    references = []
    gc.collect()
    gc.disable()
    try:
        for _ in range(100):
            request = Request()
            request.serve(rand())
            references.append(weakref.ref(request))
        gc.collect(0)
        assert sum(each() is not None for each in references) < 50
        assert counts(Request.serve) == (0, 0, 100)
    finally:
        gc.enable()


def test_release_needs_no_collection_after_captures_that_were_tried_again(graphed, rand):
    def step(x):
        y = gr.cond(x.sum() > 0, torch.sin, torch.cos, x)
        return y * 2 if x[0, 0] > 0 else y

    fast = graphed(step, strict=True)
    gc.disable()
    try:
        for _ in range(30):
            fast(rand())
        references = [weakref.ref(each) for each in executables(fast)]
        gr.release(fast)
        assert [each() for each in references] == [None, None]
    finally:
        gc.enable()
