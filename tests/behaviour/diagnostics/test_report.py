"""`report`, `release`, and what is logged."""

import json
import logging
import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from helpers import CALLS, assert_replays, assert_same, counts, kinds
from helpers.pytorch import network

import graphreplay as gr


def double(x):
    return x * 2


def test_a_report_before_any_call(graphed):
    report = gr.report(graphed(double))
    assert (report.captures, report.replays, report.eager_calls, report.graphs) == (0, 0, 0, [])
    assert [reason.kind for reason in report.reasons] == ["not_called"]
    assert "double" in str(report)


def test_a_report_lists_graphs_and_reasons(graphed, backend, pair, rand):
    def step(x):
        return x * 2 if x.dim() == 2 else x[x > 0]  # blamed

    both = pair(step)
    both.replays()
    reason = both.falls_back("dynamic_shape", lambda: (rand(9),))
    report = both.report
    assert report.backend == backend
    assert counts(both.fast) == (1, CALLS - 2, CALLS + 2)
    (graph,) = report.graphs
    assert graph.replays == CALLS - 2
    assert graph.nodes > 0
    for part in ("step()", "(3, 4)", f"{reason.file}:{reason.line}: {reason.message}", "x[x > 0]  #", reason.fix):
        assert part in str(report)
    data = json.loads(json.dumps(report.to_dict()))
    assert (data["replays"], data["reasons"][0]["line"], len(data["graphs"])) == (CALLS - 2, reason.line, 1)


def test_the_page_draws_each_op_with_its_line(pair, tmp_path, unfused):
    def step(x):
        waves = x.sin()
        return waves.exp() + x.cos()

    both = pair(step)
    both.replays()
    both.report.to_html(tmp_path / "step.html")
    page = (tmp_path / "step.html").read_text(encoding="utf-8")
    place = f"test_report.py:{step.__code__.co_firstlineno + 1}"
    assert f"class=critical><b>sin</b><span>{place}</span><code>waves = x.sin()</code>" in page
    assert "<b>cos</b>" in page


def test_the_page_draws_the_backward_pass(graphed, rand):
    fast = graphed(lambda x: x.tanh())
    for _ in range(2 * CALLS):
        fast(rand().requires_grad_()).sum().backward()
    forward, backward = gr.report(fast).to_html().split("Backward pass")
    assert "<b>tanh</b>" in forward and "<b>tanh_backward</b>" in backward


def test_a_report_is_a_snapshot(pair):
    both = pair(double)
    both.replays()
    earlier = both.report
    text = str(earlier)
    both.call()
    assert str(earlier) == text != str(both.report)


@pytest.mark.parametrize("control", [gr.report, gr.release])
@pytest.mark.parametrize("target", [double, None, torch.nn.ReLU()], ids=["function", "None", "module"])
def test_the_controls_refuse_what_is_not_graphed(control, target):
    with pytest.raises(gr.InputError, match="graphed"):
        control(target)


def test_a_recapture_is_explained_against_the_nearest_graph(pair, rand):
    both = pair(lambda batch, scale: batch["ids"] * scale)
    both.replays(lambda: ({"ids": rand(4, 128)}, 2))
    both.replays(lambda: ({"ids": rand(7).double()}, 3))
    both.replays(lambda: ({"ids": rand(4, 131)}, 2))
    cause = both.report.graphs[-1].cause
    for part in ("batch", "ids", "(4, 128)", "(4, 131)"):
        assert part in cause
    assert "scale" not in cause
    assert cause in str(both.report)


def test_a_recapture_names_the_state_that_changed(twins):
    def build():
        config = SimpleNamespace(temperature=0.25)
        return lambda x: x / config.temperature, config

    both = twins(build)
    both.follows(lambda config: setattr(config, "temperature", 0.75))
    for part in ("config.temperature", "0.25", "0.75"):
        assert part in both.report.graphs[-1].cause


def test_a_recapture_names_the_mode_that_changed(pair):
    both = pair(double)
    both.replays()
    with torch.no_grad():
        both.replays()
    assert "grad mode" in both.report.graphs[-1].cause


def test_captures_and_fallbacks_are_logged_not_printed(pair, rand, caplog, capsys):
    def step(x):
        return x * 2 if x.dim() == 2 else x[x > 0]  # blamed

    caplog.set_level(logging.INFO, "graphreplay")
    both = pair(step)
    both.replays()
    both.replays(lambda: (rand(5, 4),))
    reason = both.falls_back("dynamic_shape", lambda: (rand(9),))
    first, second, third = [record.getMessage() for record in caplog.records if record.name == "graphreplay"]
    assert "step()" in first
    assert both.report.graphs[1].cause in second
    assert third == str(reason)
    assert capsys.readouterr() == ("", "")


@pytest.mark.parametrize("module", [False, True], ids=["function", "module"])
def test_release_drops_the_graphs_and_leaves_the_wrapper_usable(twins, device, module):
    both = twins(lambda: (network(device) if module else double, None))
    result, (x,) = both.replays()
    gr.release(both.fast)
    gr.release(both.fast)
    assert both.report.graphs == []
    both.replays()
    assert counts(both.fast) == (2, 2 * (CALLS - 2), 4)
    assert_same(result, both.plain(x))


def test_releasing_one_function_leaves_another_alone(twins, device):
    first, second = (twins(lambda: (network(device), None)) for _ in range(2))
    first.replays()
    second.replays()
    gr.release(first.fast)
    second.replays(calls=2)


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


def test_a_wrapper_that_was_never_reached_says_so(graphed, device, rand):
    class Outer(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.inner = torch.nn.Linear(4, 4).to(device)

        def forward(self, x):
            return self.inner(x)

        def generate(self, x):
            return self.inner(x).argmax(-1)

    model = graphed(Outer().requires_grad_(False))
    model.generate(rand())
    assert kinds(model) == ["not_called"]
    model(rand())
    assert kinds(model) == []
    # Both fixes that it gives
    method = graphed(model.generate)
    assert_replays(method, model.generate, rand)
    model.inner = graphed(inner := model.inner)
    assert_replays(model.generate, lambda x: inner(x).argmax(-1), rand, model.inner)
