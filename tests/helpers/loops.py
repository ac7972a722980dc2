"""Running a training loop twice, plainly and graphed, and comparing all that it yields."""

import torch
from torch import nn

import graphreplay as gr
from helpers.comparison import assert_same
from helpers.outcomes import expect_fallbacks
from helpers.pytorch import inputs

STEPS = 10


def gradients(module):
    return [parameter.grad for parameter in module.parameters()]


def _snapshot(value):
    if isinstance(value, torch.Tensor):
        return value.detach().clone().requires_grad_(value.requires_grad)
    if isinstance(value, dict):
        return {key: _snapshot(item) for key, item in value.items()}
    return [_snapshot(item) for item in value] if isinstance(value, list | tuple) else value


def unwrapped(function):
    """The `wrap` of the eager run."""
    return function


def _play(loop, wrap):
    torch.manual_seed(0)
    inputs.manual_seed(1)
    return [_snapshot(value) for value in loop(wrap)]


def compare(graphed, loop, tolerance=None, *, fallbacks, maybe=(), **options):
    """`loop(wrap)` is a generator that wraps one function. Returns that function's report.

    It must warn for the kinds of reason in `fallbacks`, and may for those in `maybe`. With neither, it must replay.
    """
    wrappers = []

    def wrap(function):
        wrappers.append(graphed(function, **options))
        return wrappers[-1]

    want = _play(loop, unwrapped)
    assert want
    with expect_fallbacks(*fallbacks, maybe=maybe):
        assert_same(_play(loop, wrap), want, tolerance=tolerance)
    report = gr.report(wrappers[0])
    assert fallbacks or maybe or report.replays > report.captures, report
    return report


def replays(graphed, loop, tolerance=None, **options):
    report = compare(graphed, loop, tolerance, fallbacks=[], **options)
    assert report.replays > report.eager_calls and not report.reasons, report
    return report


def replays_both_passes(graphed, loop, tolerance=None, **options):
    report = replays(graphed, loop, tolerance, **options)
    assert sum(graph.backward_replays for graph in report.graphs) >= 3, report
    return report


def falls_back(graphed, loop, kind, fix="", **options):
    report = compare(graphed, loop, fallbacks=[kind], **options)
    assert [reason.kind for reason in report.reasons] == [kind] and fix in report.reasons[0].fix, report
    return report


def whole_step(model, optimizer, loss_of=None):
    def step(x):
        optimizer.zero_grad()
        loss = model(x).square().mean() if loss_of is None else loss_of(x)
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        return loss.detach()

    return step
