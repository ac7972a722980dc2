"""Generated programs behave as they do plainly. GRAPHREPLAY_EXAMPLES sets how many are tried."""

import functools
import os
from collections import Counter

import pytest
from helpers.pytorch import executables, recapturing
from hypothesis import HealthCheck, Phase, given, seed, settings

import graphreplay as gr
from graphreplay.driver import nodes

from .comparison import compare
from .programs import Program
from .scenarios import Run, Scenario, scenarios

EXAMPLES = int(os.environ.get("GRAPHREPLAY_EXAMPLES", "200"))
PARTS = 4  # which can run side by side, since each capture compiles its kernels

pytestmark = pytest.mark.filterwarnings("ignore::graphreplay.FallbackWarning")


def seeded(device, examples):
    return settings(
        max_examples=examples,
        derandomize=True,
        database=None,
        deadline=None,
        report_multiple_bugs=False,
        # Shrinking can take minutes, which a GPU's time is too dear for.
        phases=[Phase.generate, Phase.shrink] if device == "cpu" else [Phase.generate],
        suppress_health_check=list(HealthCheck),
    )


@pytest.mark.parametrize(("part", "optimize"), [*((part, True) for part in range(PARTS)), (PARTS, "fast")])
def test_generated_programs_match_eager(device, graphed, part, optimize):
    tally, reasons = Counter(), Counter()

    @seed(part)
    @seeded(device, EXAMPLES // PARTS)
    @given(scenarios())
    def play(scenario):
        report = gr.report(compare(scenario, device, graphed(warmup=scenario.warmup, optimize=optimize)))
        assert report.replays + report.eager_calls == sum(run.calls for run in scenario.runs)
        tally.update(programs=1, replayed_programs=report.replays > report.captures)
        tally.update(calls=report.replays + report.eager_calls, replays=report.replays)
        reasons.update(reason.kind for reason in report.reasons)

    play()
    # A library that always ran plainly would pass every comparison.
    summary = f"{dict(tally)}, fallbacks: {dict(reasons)}"
    print(summary)
    assert tally["replays"] >= 0.6 * tally["calls"], summary
    assert tally["replayed_programs"] >= 0.8 * tally["programs"], summary


@pytest.mark.parametrize("part", range(PARTS, 2 * PARTS))
def test_the_passes_change_no_bit(device, graphed, part):
    applied = Counter()

    @seed(part)
    @seeded(device, EXAMPLES // 2 // PARTS)
    @given(scenarios())
    def play(scenario):
        optimized, as_captured = (graphed(warmup=scenario.warmup, optimize=each) for each in (True, False))
        report = gr.report(compare(scenario, device, optimized, as_captured, exact=True))
        notes = [note for graph in report.graphs for note in graph.passes]
        assert not any(note.startswith("launched as captured") for note in notes), report
        applied.update(note.partition(":")[0] for note in notes)

    play()
    print(dict(applied))
    assert applied["rewired"] or (device == "cuda" and nodes.edge_data_fault()), applied
    assert applied["fused"], applied
    assert applied["rebound"] or device == "cpu", applied


@pytest.mark.gpu
def test_a_second_capture_changes_no_bit():
    tally = Counter()

    def with_recapture(is_on, wrappers, warmup):
        def wrap(function):
            wrappers.append(fast := gr.graphed(function, warmup=warmup, optimize=False))

            def call(*arguments):
                with recapturing(is_on):
                    return fast(*arguments)

            return call

        return wrap

    @seeded("cuda", EXAMPLES // 2)
    @given(scenarios())
    def play(scenario):
        second, first = [], []
        wraps = with_recapture(True, second, scenario.warmup), with_recapture(False, first, scenario.warmup)
        compare(scenario, "cuda", *wraps, exact=True)
        tally.update(("second", each.is_recaptured) for each in executables(second[0]))
        tally.update(("first", each.is_recaptured) for each in executables(first[0]))

    play()
    assert tally.keys() == {("second", True), ("first", False)} and tally["second", True] >= EXAMPLES // 4, tally


def _caching(function):
    results = []

    def call(x):
        results.append(function(x))
        return [results[0][0].clone(), results[-1][1]]

    return call


FAULTS = {
    "stale result": (_caching, "result 0 .* differs by"),
    "lost write": (lambda function: lambda x: [function(x.clone())[0], x[1:]], "x0 differs by"),
    "lost alias": (lambda function: lambda x: [each.clone() for each in function(x)], "differs in sharing"),
    "ran twice": (lambda function: lambda x: function(x.clone()) and function(x), "generator's state"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_comparison_notices(device, fault):
    wrap, message = FAULTS[fault]
    program = Program("def program(x0):\n    x0.mul_(2)\n    return [x0 + torch.rand_like(x0), x0[1:]]\n", 1)
    play = functools.partial(compare, Scenario(program, 4, "float32", 2, (Run("pass", ("new()",), 2),)), device)
    play(lambda function: function, exact=True)
    with pytest.raises(AssertionError, match=message):
        play(wrap)
