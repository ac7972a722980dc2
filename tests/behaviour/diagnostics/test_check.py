"""`check`, for users' own tests: it passes what is right, and it can fail."""

from types import SimpleNamespace

import pytest
import torch
from helpers import assert_same
from helpers.pytorch import network
from torch import nn

import graphreplay as gr


def drift():
    """Differs between a plain call and a capture, as code that asks whether it is being captured can."""
    return float(torch.cuda.is_current_stream_capturing())


def test_tuples_and_dicts_are_examples(graphed, rand):
    examples = [(rand(),), (rand(5), 3), {"x": rand(), "scale": 4}]
    report = gr.check(graphed(lambda x, scale=2: {"y": [x * scale]}), examples)
    assert (report.captures, report.reasons) == (3, [])
    assert all(graph.replays > 1 for graph in report.graphs)


def test_a_module_that_is_not_yet_graphed(graphed, backend, device, rand):
    report = gr.check(network(device, nn.Dropout(), nn.BatchNorm1d(4)), iter([(rand(),), (rand(),)]))
    assert (report.backend, report.captures) == (backend, 1)


def test_the_examples_are_left_as_they_were(graphed, rand):
    x = rand()
    before = x.clone()
    assert gr.check(graphed(lambda x: x.add_(1)), [(x,)]).replays
    assert_same(x, before)


def test_only_the_graphed_calls_take_effect(graphed, device, rand):
    state = SimpleNamespace(calls=torch.zeros(1, device=device), h=rand())

    def step(x):
        state.calls.add_(1)
        state.h = (state.h + x).tanh()

    report = gr.check(graphed(step), [(rand(),), (rand(),)])
    assert report.replays
    assert state.calls.item() == report.replays + report.eager_calls


def test_a_fallback_is_no_difference_but_is_reported(graphed, rand):
    with pytest.warns(gr.FallbackWarning):
        report = gr.check(graphed(lambda x: x[x > 0]), [(rand(),)])
    assert (report.replays, [reason.kind for reason in report.reasons]) == (0, ["dynamic_shape"])


def test_strict_makes_a_fallback_fail(graphed, rand):
    with pytest.raises(gr.CaptureError):
        gr.check(graphed(lambda x: x[x > 0], strict=True), [(rand(),)])


DIFFERENCES = {
    "values": lambda s, x: x + drift(),
    "NaN": lambda s, x: x.abs().neg().mul(drift()).sqrt(),
    "shape": lambda s, x: x[int(drift()) :] + 1,
    "dtype": lambda s, x: x.double() if drift() else x.clone(),
    "structure": lambda s, x: [x + 1] if drift() else (x + 1,),
    "plain value": lambda s, x: (x + 1, drift()),
    "argument written": lambda s, x: (x.add_(drift()), None)[1],
    "state written": lambda s, x: (s.total.add_(x + drift()), None)[1],
    "state assigned": lambda s, x: setattr(s, "last", x + drift()),
    "argument written only when graphed": lambda s, x: (x * 0, drift() and x.add_(1))[0],
    "state assigned only when graphed": lambda s, x: (x + 1, drift() and setattr(s, "last", "captured"))[0],
}


@pytest.mark.parametrize("name", DIFFERENCES)
def test_a_difference_raises(graphed, rand, name, monkeypatch):
    # Beside a thread that an earlier test left, a write that only the capture makes would keep it from replaying.
    monkeypatch.setattr("threading.active_count", lambda: 1)
    state, step = SimpleNamespace(total=rand(), last=None), DIFFERENCES[name]
    with pytest.raises(gr.GraphError, match="example 0"):
        gr.check(graphed(lambda x: step(state, x)), [(rand(),)])


def test_the_error_says_which_example_and_where(graphed, rand):
    fast = graphed(lambda x, n: {"good": x + 1, "bad": x + n * drift()})
    with pytest.raises(AssertionError, match=r"example 1.*bad"):
        gr.check(fast, [(rand(), 0), (rand(), 1)])


@pytest.mark.parametrize("tolerances", [{"rtol": 0.1, "atol": 0}, {"rtol": 0, "atol": 0.1}, {"atol": 0.1}])
def test_tolerances(graphed, device, tolerances):
    fast, examples = graphed(lambda x: x + 0.01 * drift()), [(torch.ones(3, device=device),)]
    assert gr.check(fast, examples, **tolerances).replays
    with pytest.raises(gr.GraphError):
        gr.check(fast, examples)


@pytest.mark.parametrize(
    ("examples", "options", "culprit"),
    [([], {}, "examples"), ([torch.ones(3)], {}, "Tensor"), ([()], {"rtol": -1}, "rtol"), ([()], {"atol": ""}, "atol")],
)
def test_bad_input_is_named(examples, options, culprit):
    with pytest.raises(gr.InputError, match=culprit):
        gr.check(torch.neg, examples, **options)
