"""Compares one model's optimized graph, and its interpreted one, with the graph as captured, and with eager."""

import contextlib
from collections import deque
from unittest import mock

import torch

import graphreplay as gr
from benchmarks.accuracy import TOLERANCES, make_probes, relative_error, variation
from benchmarks.peers import reach_first_replay
from graphreplay.function.wrapper import engine_of
from graphreplay.tuning import TUNING, UNTIMED

IDENTICAL = "identical"
APPLIED = ("folded", "fused", "unmasked", "rewired", "rebound")
# Inputs and results stay alive for this many calls, so that addresses change and a late overwrite shows.
CALLS_KEPT = 3


def force_passes():
    """Timing decides which passes stay, and it means nothing while processes share the GPU."""
    vars(TUNING).update(UNTIMED)


def bits_differ(first, second):
    return (first.contiguous().view(torch.uint8) != second.contiguous().view(torch.uint8)).any()


def equalled(differs_from_captured, differs_from_plain):
    """The reference that all results equal, if any. Dropping a constant mask gives the plain call's bits."""
    if not differs_from_captured:
        return "optimize=False"
    return None if differs_from_plain else "plain call"


def recapturing():
    """Graphs that are captured in the block come from the interpreter, with no pass applied."""
    return mock.patch.object(TUNING, "always_recapture", True)


def is_recaptured(wrapper):
    return all(entry.executable.is_recaptured for _, entry in engine_of(wrapper).table.graphs())


def count_faults(optimized, captured, interpreted, workload, count):
    """On how many inputs each thing went wrong. Nothing waits for the device until the end."""
    recent, flags = deque(), []
    previous = captured(workload.make_input())

    def retire_oldest():
        _, got, wanted, plain, others = recent.popleft()
        flags.append(torch.stack([bits_differ(got, wanted), bits_differ(got, plain), *others]))

    for _ in range(count):
        x = workload.make_input()
        got, wanted = optimized(x), captured(x)
        others = [bits_differ(captured(x), wanted), ~bits_differ(wanted, previous), ~wanted.isfinite().all()]
        others.append(bits_differ(interpreted(x), wanted))
        recent.append((x, got, wanted, workload.function(x), others))
        previous = wanted
        if len(recent) > CALLS_KEPT:
            retire_oldest()
    while recent:
        retire_oldest()
    return dict(
        zip(
            ("different", "different_from_plain", "unstable", "repeated", "not_finite", "misinterpreted"),
            torch.stack(flags).sum(0).tolist(),
            strict=True,
        )
    )


def against_eager(optimized, workload):
    probes = make_probes(workload)
    results = [workload.function(x) for x in probes]
    return {
        "dtype": str(results[0].dtype).removeprefix("torch."),
        "tolerance": TOLERANCES[results[0].dtype],
        "eager_is_finite": all(result.isfinite().all() for result in results),
        "eager_error": max(relative_error(optimized(x), result) for x, result in zip(probes, results, strict=True)),
        "variation": variation(results),
    }


def judge(row):
    """A row is a failure, or has a verdict. Only `IDENTICAL` counts as evidence."""
    if not row["equals"] and not row["unstable"]:
        counts = (
            f"{row['different']} of {row['inputs']} inputs, and from the plain call on {row['different_from_plain']}"
        )
        return {"failure": f"differs from optimize=False on {counts}"}
    if row["misinterpreted"] and not row["unstable"]:
        return {"failure": f"its second capture differs on {row['misinterpreted']} of {row['inputs']} inputs"}
    if not row["eager_is_finite"]:
        return {"verdict": "does not count: eager's results are not finite"}
    if row["eager_error"] > row["tolerance"]:
        return {"failure": f"off eager's results by {row['eager_error']:.1e}, over {row['tolerance']:.0e}"}
    doubts = {
        "its results are not always finite": row["not_finite"],
        "optimize=False itself varies between replays": row["unstable"],
        "its results barely depend on the input": row["repeated"] or row["variation"] <= row["tolerance"],
        "no pass applied": not any(note.startswith(APPLIED) for note in row["passes"]),
    }
    return {"verdict": next((f"does not count: {doubt}" for doubt, holds in doubts.items() if holds), IDENTICAL)}


def compare(workload, count, device):
    backend = device.graphreplay_backend
    # Strict, or a graph that other processes slowed down could be given up for plain calls.
    wrappers = [
        gr.graphed(workload.function, backend=backend, strict=True, optimize=each) for each in (True, False, False)
    ]
    optimized, _, interpreted = wrappers
    try:
        for wrapper in wrappers:
            with recapturing() if wrapper is interpreted else contextlib.nullcontext():
                reach_first_replay(wrapper, [workload.make_input() for _ in range(4)], device)
        if backend == "cuda" and not is_recaptured(interpreted):
            return {"failure": "its program could not be captured a second time"}
        before = [gr.report(wrapper) for wrapper in wrappers]
        row = count_faults(*wrappers, workload, count) | against_eager(optimized, workload)
        row["equals"] = equalled(row["different"], row["different_from_plain"])
        for earlier, report in zip(before, map(gr.report, wrappers), strict=True):
            if report.captures != 1 or report.eager_calls != earlier.eager_calls:
                return {"replayed": False, "failure": f"did not replay one graph throughout: {report}"}
        (graph,) = gr.report(optimized).graphs
        row |= {"replayed": True, "inputs": count, "nodes": graph.nodes, "passes": list(graph.passes)}
        return row | judge(row)
    except gr.CaptureError as error:
        return {"replayed": False, "failure": f"falls back: {error}"}
    finally:
        for wrapper in wrappers:
            gr.release(wrapper)
