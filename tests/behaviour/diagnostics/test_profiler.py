"""Seeing graphed functions from outside: in the profiler, and at exit."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from helpers import counts, network, randn

import graphreplay as gr
from graphreplay.function.policy import decide

PROGRAM = """
import gc, multiprocessing, torch, graphreplay as gr

def run(function):
    fast = gr.graphed(function, backend="rehearsal")
    for _ in range(5):
        fast(torch.randn(3))
    return fast

def kept(x):
    return x + 1

def dropped(x):
    return x * 2

def left_to_a_worker(x):
    return x

first, idle = run(kept), gr.graphed(left_to_a_worker, backend="rehearsal")
run(dropped), run(dropped), gc.collect()

def in_a_worker():
    idle(torch.ones(1))

worker = multiprocessing.get_context("fork").Process(target=in_a_worker)
worker.start(), worker.join()
"""


@pytest.mark.parametrize("value", ["1", "0"])
def test_reports_are_printed_at_exit_if_asked_for(value):
    environment = {**os.environ, "GRAPHREPLAY_REPORT": value, "PYTHONPATH": str(Path(gr.__file__).parents[1])}
    done = subprocess.run([sys.executable, "-c", PROGRAM], env=environment, capture_output=True, text=True, check=True)
    headings = [line.partition(";")[0] for line in done.stderr.splitlines() if " on rehearsal" in line]
    expected = [
        "left_to_a_worker() on rehearsal: 0 captured, 0 replayed, 1 run plainly",
        "kept() on rehearsal: 1 captured, 3 replayed, 2 run plainly",
        "dropped() on rehearsal: 2 captured, 6 replayed, 4 run plainly",
    ]
    assert headings == expected * (value == "1") and not done.stdout


@pytest.mark.parametrize("bucketed", [False, True])
def test_each_replay_shows_once_under_its_name_in_the_profiler(graphed, device, bucketed):
    model, buckets = network(device), gr.Buckets({"n": (4,)}, {"input": "n _"}, "n _") if bucketed else None
    fast = graphed(model, buckets=buckets)
    for _ in range(5):
        fast(randn(device))
    replays, x = counts(fast)[1], randn(device)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        results = [fast(x), fast(x * 2)]
    assert [event.name for event in profile.events()].count("Sequential.forward") == 2
    assert counts(fast)[1] == replays + 2
    torch.testing.assert_close(results, [model(x), model(x * 2)])


def test_a_capture_under_the_profiler(graphed, device):
    inner = graphed(lambda x: x.sin())
    inner(randn(device))
    outer = graphed(lambda x: inner(x) + 1, strict=True)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]):
        for x in [randn(device) for _ in range(5)]:
            torch.testing.assert_close(outer(x), x.sin() + 1)
    assert counts(outer) == (1, 3, 2)


def test_a_profiler_that_keeps_a_capture_from_happening_is_warned_of(graphed, device, monkeypatch):
    monkeypatch.setattr(decide, "can_observe", lambda: False)
    fast = graphed(lambda x: x + 1, strict=True)
    with pytest.warns(gr.FallbackWarning, match="profiler") as caught:
        results = [fast(torch.ones(1, device=device)).item() for _ in range(5)]
    assert (results, len(caught), counts(fast)) == ([2] * 5, 1, (0, 0, 5))
