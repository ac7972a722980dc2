"""Compare optimize="fast" with the default on each architecture. Exits with 1 if a row failed.

An error is the distance from the same model's results in float64, as a share of their length. A row fails if ours is
over 1.5 times the eager call's, or if two replays on one input differ.
"""

import argparse
import statistics
import sys
from unittest import mock

import torch

from benchmarks import table, timing
from benchmarks.architectures.measurement import (
    EFFORT,
    LEAST_SPEED_UP,
    alone_from_first_trial,
    any_differ,
    figures_of,
    latencies,
)
from benchmarks.devices import DEVICES
from benchmarks.identity import pool
from benchmarks.identity.architectures import ARCHITECTURES
from benchmarks.measurement import DISTINCT_INPUTS
from benchmarks.peers import start_graphreplay
from benchmarks.results import save_json
from graphreplay.frameworks.torch.cuda.timing import Timer
from graphreplay.tuning import TUNING, UNTIMED

MOST_ERROR = 1.5
COLUMNS = [
    ("error", "error", ".1e"),
    ("over eager's", "error_ratio", ".2f"),
    ("speed-up", "speed_up", ".2f"),
    ("slowest call s", "slowest_call_s", ".1f"),
]


def error_of(results, exact):
    return float((torch.stack(results) - exact).norm() / exact.norm())


def measure(name, is_timed, device_name, turn):
    device, workload = DEVICES[device_name], ARCHITECTURES[name](device_name)
    function, inputs = workload.function, [workload.make_input() for _ in range(DISTINCT_INPUTS)]
    plain, row = [function(x) for x in inputs], {}
    if is_timed:
        # Before the timer is made, or the wait would use up its time.
        with alone_from_first_trial(turn), alone_from_first_trial(turn, Timer, "__init__"):
            ours, default = (
                start_graphreplay(function, inputs, device, clock=turn.clock, optimize=x) for x in ("fast", True)
            )
        turn.take()
        before, after = latencies([default, ours], inputs, device, EFFORT if device_name == "cuda" else timing.SMOKE)
        row = {"speed_up": before / after, "slowest_call_s": ours.slowest_call_s}
        default.release()
    else:
        with mock.patch.multiple(TUNING, **UNTIMED):
            ours = start_graphreplay(function, inputs, device, optimize="fast")
    got, again = ([ours.call(x) for x in inputs] for _ in range(2))
    row, fault = row | ours.describe(), ours.find_fault()
    ours.release()

    workload.model.double()
    exact = torch.stack([function(x.double() if x.is_floating_point() else x) for x in inputs])
    row |= {"error": error_of(got, exact), "error_ratio": error_of(got, exact) / error_of(plain, exact)}
    if not row["error_ratio"] <= MOST_ERROR:
        fault = "its error is too large"
    elif any_differ(got, again):
        fault = "its bits vary"
    return row | {"failure": fault} if fault else row


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.architectures.fast", description=__doc__)
    parser.add_argument("--models", nargs="+", choices=ARCHITECTURES, default=list(ARCHITECTURES), metavar="NAME")
    parser.add_argument("--untimed", action="store_true", help="take the ways that usually win, and check only results")
    pool.add_options(parser, workers=16)
    options, rows = parser.parse_args(), []
    titles = ["model", *(title for title, _, _ in COLUMNS), "what changed"]
    print(table.line(titles), table.line(["---"] * len(titles)), sep="\n", flush=True)
    cases = [(name, not options.untimed) for name in options.models]
    for (name, _), row in pool.run(measure, cases, options.device, options.workers, options.timeout):
        rows.append({"model": name} | row)
        save_json(options.json, {"models": rows})
        figures = figures_of(row, COLUMNS)
        notes = "; ".join(each for each in row.get("passes", ()) if each.startswith(("fast", "not fast")))
        print(table.line([name, *figures, table.failure(row) if "failure" in row else notes]), flush=True)

    if timed := {row["model"]: row["speed_up"] for row in rows if "speed_up" in row}:
        slower = ", ".join(name for name, each in timed.items() if each < LEAST_SPEED_UP) or "none"
        print(f"\n{statistics.geometric_mean(timed.values()):.3f}x in the mean. Below {LEAST_SPEED_UP}x: {slower}.")
    return int(any("failure" in row for row in rows))


if __name__ == "__main__":
    sys.exit(main())
