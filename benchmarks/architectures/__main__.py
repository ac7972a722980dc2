"""Time each architecture beside a graph by hand, and judge the targets. Exits with 1 if a row failed.

Latency is one call plus a synchronize, on changing inputs, with all guards on and the default tuning. The bits are
identical if all results equal those of optimize=False, or all equal the plain call's. Nodes are the graph's kernels and
copies, as captured and as replayed.

Workers build, record and compile side by side. Each has the machine to itself from its capture's first trial to the
end of its row. So the slowest call leaves out that wait, but shares the CPU; with `--workers 1` it does not.
"""

import argparse
import statistics
import sys
import time

from benchmarks import table
from benchmarks.architectures.measurement import LEAST_SPEED_UP, figures_of, measure
from benchmarks.devices import DEVICES
from benchmarks.identity import pool
from benchmarks.identity.architectures import ARCHITECTURES, DTYPES
from benchmarks.identity.comparison import IDENTICAL
from benchmarks.results import installed_versions, save_json

LEAST_MEAN = 1.5
COLUMNS = [
    ("by hand us", "by_hand_us", ",.0f"),
    ("graphreplay us", "latency_us", ",.0f"),
    ("speed-up", "speed_up", ".2f"),
    ("nodes before", "captured_nodes", "d"),
    ("nodes", "nodes", "d"),
    ("slowest call s", "slowest_call_s", ".1f"),
]
TITLES = ["model", "dtype", *(title for title, _, _ in COLUMNS), "fusion", "bits"]


def parse_options():
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.architectures",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--models", nargs="+", choices=ARCHITECTURES, default=list(ARCHITECTURES), metavar="NAME")
    parser.add_argument("--dtypes", nargs="+", choices=DTYPES, default=list(DTYPES))
    pool.add_options(parser, workers=16)
    return parser.parse_args()


def line(row):
    figures = figures_of(row, COLUMNS)
    fusion = "; ".join(
        note
        for note in row.get("passes", ())
        if note.startswith(("fused", "not fused", "not channels-last", "channels-last"))
    )
    return table.line([row["model"], row["dtype"], *figures, fusion, row.get("verdict") or table.failure(row)])


def mean_of(rows):
    """Of the rows that were timed and did not fail."""
    found = [row["speed_up"] for row in rows if "failure" not in row]
    return {"rows": len(found), "speed_up": statistics.geometric_mean(found) if found else None}


def judge(rows):
    """A row that failed counts against every target."""

    def verdict(is_good):
        missed = [f"{row['model']} {row['dtype']}" for row in rows if "failure" in row or not is_good(row)]
        return f"missed by {len(missed)} of {len(rows)}: {', '.join(missed)}" if missed else f"met by all {len(rows)}"

    mean = mean_of(rows)
    if mean["rows"] < len(rows):
        on_mean = "not measured, because rows failed"
    else:
        on_mean = f"{'met' if mean['speed_up'] >= LEAST_MEAN else 'missed'}, {mean['speed_up']:.3f}x over {len(rows)}"
    return {
        f"a geometric mean of {LEAST_MEAN}x": on_mean,
        "all bit-identical": verdict(lambda row: row["verdict"] == IDENTICAL),
        f"none below {LEAST_SPEED_UP}x": verdict(lambda row: row["speed_up"] >= LEAST_SPEED_UP),
    }


def main():
    options = parse_options()
    start, rows = time.monotonic(), []
    environment = {"device": options.device, "versions": installed_versions()}
    document = {"environment": environment, "models": rows}
    # Workers wait for the slowest of those that started with them, so a model's dtypes go together.
    cases = [(name, dtype) for name in options.models for dtype in options.dtypes]
    print(table.line(TITLES), table.line(["---"] * len(TITLES)), sep="\n", flush=True)
    for (name, dtype), row in pool.run(measure, cases, options.device, options.workers, options.timeout):
        rows.append({"model": name, "dtype": dtype} | row)
        save_json(options.json, document)
        print(line(rows[-1]), flush=True)

    means = {dtype: mean_of(row for row in rows if row["dtype"] == dtype) for dtype in options.dtypes}
    document["means"] = means | {"overall": mean_of(rows)}
    print()
    for title, mean in document["means"].items():
        if mean["rows"]:
            print(f"{title}: {mean['speed_up']:.3f}x in the geometric mean of {mean['rows']}")
    if options.device == "cuda":
        document["targets"] = judge(rows)
        print("", *(f"- {target}: {verdict}" for target, verdict in document["targets"].items()), sep="\n")
    else:
        print("\nA smoke run, in which the plain call stands in for the graph by hand, so no target is judged.")
    environment |= DEVICES[options.device].describe()
    save_json(options.json, document)
    alone = sum(row.get("seconds_alone", 0) for row in rows)
    print(f"\n{table.environment(environment)}; {time.monotonic() - start:.0f} s in all, {alone:.0f} s one at a time")
    return 1 if any("failure" in row for row in rows) else 0


if __name__ == "__main__":
    sys.exit(main())
