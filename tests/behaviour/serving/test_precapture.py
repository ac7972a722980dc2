"""Capturing ahead of time leaves no trace, and the first real call replays."""

import copy
import io
import logging
import sys
from types import SimpleNamespace

import pytest
import torch
from helpers import assert_same, counts, falls_back
from helpers.generators import assert_generators_at, generator_states
from helpers.loops import STEPS, gradients, replays, whole_step
from helpers.obstacles import refused_read
from helpers.pytorch import network, trainable
from torch import nn

import graphreplay as gr


def test_it_leaves_weights_caches_and_generators_alone(twins, device, rand):
    def build():
        model = network(device, nn.BatchNorm1d(4), nn.Dropout())
        state = SimpleNamespace(model=model, cache=torch.zeros(4, device=device), h=torch.zeros(4, device=device))

        def step(x, box):
            state.cache.add_(x.mul_(2)[0])
            state.h = state.h.cos()
            box["seen"] = x.sum()
            return model(x) + state.cache + state.h

        return step, state

    both, examples = twins(build), [(rand(), {}), {"x": rand(5, 4), "box": {}}]
    before, generators = copy.deepcopy(examples), generator_states(device)
    report = gr.precapture(both.fast, examples)
    assert (report.captures, report.replays, report.eager_calls) == (2, 0, 0)
    assert_same([examples, both.state], [before, both.plain_state])
    assert_generators_at(generators, device)
    for _ in range(3):
        both.call(lambda: (rand(), {}))
        both.call(lambda: {"x": rand(5, 4), "box": {}})
    assert counts(both.fast) == (2, 6, 0)


def test_one_example_stands_for_all_buckets_largest_first(pair, rand, caplog):
    buckets = gr.Buckets({"batch": (2, 4), "seq": (3, 9)}, {"x": "batch seq"}, "batch seq")
    both = pair(lambda x, t: x.sin() * t, buckets=buckets, dynamic=("t",))
    with caplog.at_level(logging.INFO, "graphreplay"):
        report = gr.precapture(both.fast, [(rand(3, 5), 0.5)])
    assert [graph.signature[11:17] for graph in report.graphs] == ["(4, 9)", "(2, 9)", "(4, 3)", "(2, 3)"]
    for rows, length in ((1, 1), (4, 9), (3, 2), (2, 7)):
        both.call(lambda rows=rows, length=length: (rand(rows, length), rows / 3))
    assert counts(both.fast) == (4, 4, 0)
    assert gr.precapture(both.fast, [(rand(1, 1), 0.1)]).captures == 4


def test_a_training_step_is_not_taken(graphed, device, rand):
    def loop(wrap):
        model, example = trainable(device, nn.BatchNorm1d(4)), rand()
        optimizer = gr.capturable(torch.optim.AdamW(model.parameters()))
        plain = whole_step(model, optimizer)
        step = wrap(plain)
        for number in range(STEPS):
            if step is not plain and number < 2:
                gr.precapture(step, [(example,)])
            yield model.state_dict(), optimizer.state_dict(), gradients(model), step(rand())

    assert replays(graphed, loop, tolerance=0).eager_calls == 0


def test_what_cannot_be_captured_is_told_and_not_done(graphed, rand, capsys):
    fast = graphed(lambda x: print("call") or x + 1)
    with falls_back(fast, "io", blamed=False):
        gr.precapture(fast, [(rand(),)])
    with pytest.raises(gr.CaptureError, match="reads a device value"):
        gr.precapture(graphed(lambda x: x * refused_read(x), strict=True), [(rand(),)])
    assert not capsys.readouterr().out


def test_an_exception_reaches_the_caller_with_nothing_changed(graphed, device, rand):
    total = torch.zeros(4, device=device)
    fast = graphed(lambda x, key: (total.add_(x[0]), {1: x + 1}[key]))
    with pytest.raises(KeyError):
        gr.precapture(fast, [(rand(), 2)])
    assert not total.any() and gr.precapture(fast, [(rand(), 1)]).captures == 1


def test_bad_examples(graphed, rand):
    fast = graphed(lambda x: x + 1, max_graphs=1)
    with pytest.raises(gr.InputError, match="tuple of arguments"):
        gr.precapture(fast, [rand()])
    with pytest.raises(gr.InputError, match="2 graphs, but max_graphs is 1"):
        gr.precapture(fast, [(rand(),), (rand(2),)])
    assert gr.precapture(gr.graphed(torch.sin, backend="off"), [(rand(),)]).captures == 0


@pytest.mark.parametrize("is_terminal", [True, False])
def test_progress_shows_only_on_a_terminal(graphed, rand, monkeypatch, is_terminal):
    stream = type("Stream", (io.StringIO,), {"isatty": lambda self: is_terminal})()
    monkeypatch.setattr(sys, "stderr", stream)
    gr.precapture(graphed(lambda x: x + 1), [(rand(),), (rand(2),)])
    assert stream.getvalue().endswith("#] 2/2\n") if is_terminal else not stream.getvalue()


@pytest.mark.falls_back("gradients", "tensor_metadata")
def test_versions_gradients_and_shapes_stay_as_they_were(graphed, device, rand):
    scale, x, y = rand(4), rand().requires_grad_(), rand()
    pending = (x * scale).sum()

    def step(x):
        (x * 2).sum().backward()
        scale.mul_(2)

    gr.precapture(graphed(step), [(x,)])
    gr.precapture(graphed(lambda y: y.unsqueeze_(0) + 1), [(y,)])
    assert (x.grad, y.shape) == (None, (3, 4))
    pending.backward()
    assert torch.equal(x.grad, scale.expand(3, 4))
