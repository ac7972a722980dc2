"""Times one architecture with graphreplay and by hand, in turns, and compares its bits."""

import contextlib
import itertools
from unittest import mock

from benchmarks import timing
from benchmarks.devices import DEVICES
from benchmarks.identity.architectures import ARCHITECTURES, DTYPES
from benchmarks.identity.comparison import IDENTICAL, bits_differ, equalled
from benchmarks.measurement import DISTINCT_INPUTS
from benchmarks.peers import start_by_hand, start_eager, start_graphreplay
from graphreplay.runtime.trials import TrialRunner

# Short, because every other worker waits for it.
EFFORT = timing.Effort(rounds=6, seconds_per_sample=0.005, min_calls=4)
LEAST_SPEED_UP = 0.98
# torch.cuda.graph raises on these: one uploads a number, and one reads a value on the host. optimize=False stands in.
NOT_BY_HAND = {*(("transformers/mpnet", dtype) for dtype in DTYPES), ("transformers/bart", "float16")}


def alone_from_first_trial(turn, owner=TrialRunner, method="running_on"):
    """A capture times candidates only in its trials. Before them it records and compiles, which may overlap."""
    trial = getattr(owner, method)

    def in_turn(*args, **kwargs):
        turn.take()
        return trial(*args, **kwargs)

    return mock.patch.object(owner, method, in_turn)


def any_differ(first, second):
    return any(map(bits_differ, first, second))


def doubt_about(results, again):
    """Why optimize=False's results, on the same inputs twice, could not show a fault."""
    if not all(result.isfinite().all() for result in results):
        return "its results are not finite"
    if not all(itertools.starmap(bits_differ, itertools.pairwise(results))):
        return "its results ignore the input"
    return "optimize=False itself varies" if any_differ(results, again) else None


def latencies(runners, inputs, device, effort):
    timers = [timing.Timer(runner.call, inputs, device.synchronize, effort) for runner in runners]
    for number in range(effort.rounds):
        for timer in reversed(timers) if number % 2 else timers:
            timer.run_round()
    return [timer.summary()["latency_us"] for timer in timers]


def measure(name, dtype, device_name, turn):
    device, on_gpu = DEVICES[device_name], device_name == "cuda"
    workload = ARCHITECTURES[name](device_name, dtype=DTYPES[dtype])
    function, inputs = workload.function, [workload.make_input() for _ in range(DISTINCT_INPUTS)]
    # This also loads the model's kernels, so that graphreplay's first call does not pay for that.
    plain = [function(x) for x in inputs]
    is_capturable = (name, dtype) not in NOT_BY_HAND
    by_hand = (start_by_hand if on_gpu else start_eager)(function, inputs, device) if is_capturable else None
    with contextlib.ExitStack() as releases:
        # Strict, or a graph that other processes slowed down could be given up for plain calls.
        unoptimized = start_graphreplay(function, inputs, device, optimize=False, strict=True)
        releases.callback(unoptimized.release)
        captured, again = ([unoptimized.call(x) for x in inputs] for _ in range(2))
        doubt = doubt_about(captured, again)
        with alone_from_first_trial(turn):
            ours = start_graphreplay(function, inputs, device, clock=turn.clock)
        releases.callback(ours.release)

        turn.take()
        by_hand_us, latency_us = latencies(
            [by_hand or unoptimized, ours], inputs, device, EFFORT if on_gpu else timing.SMOKE
        )
        got = [ours.call(x) for x in inputs]
        equals = equalled(any_differ(got, captured), any_differ(got, plain))
        row = ours.describe() | {
            "captured_nodes": unoptimized.describe()["nodes"],
            "by_hand_us": by_hand_us,
            "latency_us": latency_us,
            "speed_up": by_hand_us / latency_us,
            "slowest_call_s": ours.slowest_call_s,
            "equals": equals,
        }
        if fault := ours.find_fault():
            return row | {"failure": fault}
    if doubt:
        return row | {"verdict": f"bits prove nothing: {doubt}"}
    return row | ({"verdict": IDENTICAL} if equals else {"failure": "differs from optimize=False and the plain call"})


def figures_of(row, columns):
    return [format(row[key], spec) if key in row else "" for _, key, spec in columns]
