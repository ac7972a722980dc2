"""Check that the passes, all forced on, leave results bit-identical to a reference, and close to eager.

All of a model's results must equal those of optimize=False, or all must equal the plain call's. On a GPU, a second
capture, which the interpreter makes from the program with no pass applied, must equal optimize=False too.

A row counts only if optimize=False gives the same bits twice, its results are finite and follow the input, and a
pass applied. Exits with 1 if a row failed, or if too few count.
"""

import argparse
import sys
import time

from benchmarks import table
from benchmarks.devices import DEVICES
from benchmarks.identity import pool
from benchmarks.identity.architectures import ARCHITECTURES, DTYPES
from benchmarks.identity.cases import CASES, STEPS, compare_case
from benchmarks.identity.comparison import IDENTICAL
from benchmarks.results import installed_versions, save_json
from benchmarks.workloads import WORKLOADS

ENOUGH_ARCHITECTURES = 28
TITLES = ["model", "dtype", "replayed", "inputs", "nodes", "passes", "equals", "off eager", "s", "verdict"]


def parse_options():
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.identity", description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--models", nargs="+", choices=CASES, default=CASES, metavar="NAME")
    parser.add_argument("--dtypes", nargs="+", choices=DTYPES, default=[None], help="for the architectures (their own)")
    pool.add_options(parser, workers=10)
    return parser.parse_args()


def brief(note):
    """Keeps why a pass did not apply, and leaves out trial times, which mean nothing here."""
    name = note.partition(":")[0]
    return name if name in ("folded", "fused", "rewired") else note


def line(row):
    cells = [
        row["model"],
        row["dtype"],
        {True: "yes", False: "no", None: ""}[row.get("replayed")],
        str(row.get("inputs", "")),
        str(row.get("nodes", "")),
        "; ".join(map(brief, row.get("passes", ()))),
        row.get("equals") or "",
        f"{row['eager_error']:.0e}" if "eager_error" in row else "",
        f"{row['seconds']:.0f}",
        row.get("verdict") or table.failure(row),
    ]
    return table.line(cells)


def main():
    options = parse_options()
    start, rows = time.monotonic(), []
    environment = {"device": options.device, "versions": installed_versions()}
    cases = [
        (name, dtype) for name in options.models for dtype in (options.dtypes if name in ARCHITECTURES else [None])
    ]

    def save():
        save_json(options.json, {"environment": environment, "models": rows})

    print(table.line(TITLES), table.line(["---"] * len(TITLES)), sep="\n", flush=True)
    for (name, dtype), row in pool.run(compare_case, cases, options.device, options.workers, options.timeout):
        rows.append({"model": name, "dtype": dtype or ""} | row)
        save()
        print(line(rows[-1]), flush=True)
    environment |= DEVICES[options.device].describe()
    save()

    passed = not any("failure" in row for row in rows)
    print()
    for title, group, enough in [
        ("workloads", WORKLOADS, len(WORKLOADS)),
        ("training steps", STEPS, len(STEPS)),
        ("architectures", ARCHITECTURES, ENOUGH_ARCHITECTURES * len(options.dtypes)),
    ]:
        verdicts = [row.get("verdict") for row in rows if row["model"] in group]
        print(f"{verdicts.count(IDENTICAL)} of {len(verdicts)} {title} are bit-identical")
        passed &= verdicts.count(IDENTICAL) >= min(enough, len(verdicts))
    if options.device == "cpu":
        print("On the rehearsal backend, which reorders and folds ops but rebinds nothing.")
    print(f"{table.environment(environment)}; {time.monotonic() - start:.0f} s in all")
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
