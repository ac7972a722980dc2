"""Parts leave the model as it is, and live no longer than they should."""

import copy
import gc
import pickle
import random
import weakref
from types import SimpleNamespace

import pytest
import torch
from helpers import assert_replays, assert_same, counts
from helpers.pytorch import network
from helpers.threads import on_a_thread
from torch import nn

import graphreplay as gr
from behaviour.parts.shared import SETTLED, noisy, replays_in_part
from graphreplay.frameworks import routing
from graphreplay.frameworks.torch import module_calls, private
from graphreplay.function.wrapper import engine_of
from graphreplay.reasons import FIXES

pytestmark = pytest.mark.falls_back("host_random")
falls_back_somehow = pytest.mark.falls_back(maybe=FIXES)  # Copying a model is an obstacle too.


@pytest.fixture
def no_other_parts(monkeypatch):
    """Other tests' wrappers may still be alive."""
    monkeypatch.setattr(module_calls._DEFAULT, "users", set())
    monkeypatch.setattr(module_calls._DEFAULT, "removals", 0)
    setattr(nn.Module, private.COMPILED_CALL, None)


@falls_back_somehow
def test_the_model_is_plain_outside_the_call_and_on_other_threads(graphed, device, rand):
    model = network(device)
    attributes = dict(vars(model))

    def step(x):
        y = model(x + random.random())
        copies = copy.deepcopy(model), pickle.loads(pickle.dumps(model))
        on_a_thread(lambda: model(x))
        return y, vars(model) == attributes, getattr(model, private.COMPILED_CALL), [list(vars(c)) for c in copies]

    fast = graphed(step)
    replays_in_part(fast, step, rand)
    assert gr.report(fast).parts == {"Sequential": gr.report(fast).partial_calls}


def test_the_guards_of_other_functions_see_nothing(graphed, device, rand, no_other_parts):
    model = network(device)
    whole = graphed(lambda x: model(x))
    assert_replays(whole, model, rand)
    before = counts(whole)
    fast = graphed(step := noisy(lambda x: whole(model(x))))
    replays_in_part(fast, step, rand)
    gr.release(fast)
    assert vars(nn.Module)[private.COMPILED_CALL] is None
    assert_same(whole(x := rand()), model(x))
    assert counts(whole)[0] == before[0] and counts(whole)[1] > before[1] + SETTLED // 2


@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt])
def test_an_exception_leaves_no_router(graphed, device, rand, error):
    settings = SimpleNamespace(fails=False)

    class Failing(nn.Sequential):
        def forward(self, x):
            if settings.fails:
                raise error
            return super().forward(x)

    fast = graphed(step := noisy(Failing(network(device))))
    replays_in_part(fast, step, rand, calls=34)  # From here on, most calls skip the function's own guards.
    settings.fails = True
    for _ in range(3):
        with pytest.raises(error):
            fast(rand())
        assert routing.current.router is None
    settings.fails = False
    assert replays_in_part(fast, step, rand) == ["Failing"]


@pytest.mark.parametrize("by_release", [False, True])
def test_parts_are_freed_with_no_collection(graphed, device, rand, no_other_parts, by_release):
    fast = graphed(step := noisy(network(device)))
    replays_in_part(fast, step, rand)
    engines = [weakref.ref(part.engine) for part in engine_of(fast).parts._parts.values()]
    assert gr.report(fast).bytes_held == sum(engines[0]().holdings().values()) > 0
    gc.disable()
    try:
        if by_release:
            gr.release(fast)
            assert (gr.report(fast).parts, gr.report(fast).bytes_held) == ({}, 0)
        else:
            del fast
        assert [each() for each in engines] == [None]
    finally:
        gc.enable()
    assert vars(nn.Module)[private.COMPILED_CALL] is None


def test_a_part_does_not_keep_its_model_alive(graphed, device, rand):
    fast, model = graphed(lambda model, x: model(x + random.random())), network(device)
    for _ in range(SETTLED):
        fast(model, rand())
    gc.collect()
    assert gr.report(fast).parts
    gone = weakref.ref(model), weakref.ref(model[0].weight)
    del model
    gc.collect()
    assert [each() for each in gone] == [None, None] and not gr.report(fast).parts


@falls_back_somehow
def test_models_that_last_a_few_calls_stop_getting_graphs(graphed, device, rand):
    original, holder = network(device), SimpleNamespace()

    def step(x):
        x = x + random.random()
        if x.shape[0] == 1:
            holder.model = copy.deepcopy(original)
        return holder.model(x)

    fast = graphed(step)
    for index in range(40):
        if index == 20:
            before = gr.report(fast).partial_calls
        for rows in (1, 3, 3, 3, 3, 3):
            fast(rand(rows, 4))
    assert gr.report(fast).partial_calls == before > 0


def test_the_report_names_the_parts(graphed, device, rand):
    class Model(nn.Module):
        def forward(self, x):
            return getattr(self, "<b>")(x + random.random())

    model = Model()
    model.add_module("<b>", network(device))
    fast = graphed(model)
    replays_in_part(fast, model, rand)
    report = gr.report(fast)
    count = report.partial_calls
    assert (report.to_dict()["partial_calls"], report.to_dict()["parts"]) == (count, {"Model.<b>": count})
    assert f"({count} with parts replayed)" in str(report) and f"part Model.<b>: {count} replays" in str(report)
    for html in (report.to_html(), report._repr_html_()):
        assert "Model.&lt;b&gt;" in html and "Model.<b>" not in html


def test_a_method_sums_its_instances(graphed, device, rand):
    class Agent:
        def __init__(self):
            self.policy = network(device)

        @graphed
        def act(self, x):
            return self.policy(x + random.random())

    agents = [Agent(), Agent()]
    with torch.no_grad():
        for agent in agents * SETTLED:
            agent.act(rand())
    total = sum(gr.report(agent.act).partial_calls for agent in agents)
    assert gr.report(Agent.act).parts == {"Sequential": total} and gr.report(Agent.act).partial_calls == total > SETTLED
