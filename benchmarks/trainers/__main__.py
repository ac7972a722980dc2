"""Times other libraries' loops, plainly and with one line added. Exits with 1 if a result is wrong or little replays.

python -m benchmarks.trainers [CASE ...]
"""

import dataclasses
import itertools
import statistics
import sys
import traceback
import warnings
from time import perf_counter

import torch

import graphreplay as gr
from benchmarks import table
from benchmarks.accuracy import relative_error
from benchmarks.command import parse_cases
from benchmarks.devices import DEVICES
from benchmarks.results import installed_version, installed_versions
from benchmarks.timing import FULL, SMOKE
from benchmarks.trainers.cases import CASES, Run

# What a loop resets between epochs takes up to three epochs to be learnt.
SETTLING_ROUNDS = 4
# A round is an epoch or an image, and so is long.
EFFORT = dataclasses.replace(FULL, rounds=5)
LEAST_SHARE = 0.9
LIBRARIES = ("accelerate", "lightning", "torchmetrics", "diffusers", "stable-baselines3")
COLUMNS = ("library", "wrapped", "timed", "plain ms", "graphed ms", "speed-up", "replayed", "error", "reasons")


class Measurement:
    """One run of a case. A trainer owns its loop, so the peers cannot take turns, and it says when a round ends."""

    def __init__(self, case, line, device_name, effort):
        self._device, self._wrappers = DEVICES[device_name], []
        self._ends, self._counts = [], []
        torch.manual_seed(0)
        try:
            run = Run(device_name, line, self._graphed, SETTLING_ROUNDS + effort.rounds, self._end_round)
            self.result = case.run(run)
            self.reports = list(map(gr.report, self._wrappers))
        finally:
            for wrapper in self._wrappers:
                gr.release(wrapper)

    def _graphed(self, target):
        self._wrappers.append(gr.graphed(target, backend=self._device.graphreplay_backend))
        return self._wrappers[-1]

    def _end_round(self):
        self._device.synchronize()
        end, reports = perf_counter(), list(map(gr.report, self._wrappers))
        self._counts.append((sum(each.replays for each in reports), sum(each.eager_calls for each in reports)))
        self._ends.append((end, perf_counter()))

    @property
    def milliseconds(self):
        timed = itertools.pairwise(self._ends[SETTLING_ROUNDS - 1 :])
        return 1e3 * statistics.median(end - start for (_, start), (end, _) in timed)

    @property
    def share_replayed(self):
        """Of the calls in the timed rounds."""
        first, last = self._counts[SETTLING_ROUNDS - 1], self._counts[-1]
        replays, eager_calls = last[0] - first[0], last[1] - first[1]
        return replays / max(replays + eager_calls, 1)


def compare(name, line, plain, ours):
    """A row of the table, and what is wrong with it."""
    case, error = CASES[name], relative_error(ours.result, plain.result)
    reasons = sorted({reason.kind for report in ours.reports for reason in report.reasons})
    times = f"{plain.milliseconds:,.1f}", f"{ours.milliseconds:,.1f}", f"{plain.milliseconds / ours.milliseconds:.2f}x"
    row = [name, line, case.round, *times, f"{ours.share_replayed:.0%}", f"{error:.1e}", ", ".join(reasons)]
    if error > case.tolerance:
        return row, "its results are wrong"
    return row, "its calls do not replay" if ours.share_replayed < LEAST_SHARE else None


def rows_of(name, device_name):
    """Yields each with its fault, if any. An error is a fault, and spares the other rows."""
    case, effort, plain = CASES[name], EFFORT if device_name == "cuda" else SMOKE, None
    for line in case.lines:
        try:
            plain = plain or Measurement(case, None, device_name, effort)
            ours = Measurement(case, line, device_name, effort)
        except Exception as error:
            traceback.print_exc()
            yield [name, line, *[""] * (len(COLUMNS) - 3), "failed"], f"it raises {type(error).__name__}"
        else:
            print(*ours.reports, sep="\n", end="\n\n", flush=True)
            yield compare(name, line, plain, ours)


def main():
    options = parse_cases("python -m benchmarks.trainers", __doc__, CASES)
    warnings.simplefilter("ignore")
    start, facts = perf_counter(), DEVICES[options.device].describe()
    rows = [each for name in options.cases or CASES for each in rows_of(name, options.device)]
    header = [COLUMNS, [*["---"] * 3, *["--:"] * 5, "---"]]
    print(*map(table.line, [*header, *(row for row, _ in rows)]), sep="\n")
    versions = installed_versions() | {name: installed_version(name) for name in LIBRARIES}
    print(f"\n{table.environment(facts | {'versions': versions})}; {perf_counter() - start:.0f} s in all")
    failed = [f"{row[0]}, {row[1]}: {fault}" for row, fault in rows if fault]
    return f"FAILED: {'; '.join(failed)}" if failed else 0


if __name__ == "__main__":
    sys.exit(main())
