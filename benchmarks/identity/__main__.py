"""Check that the passes, all forced on, leave results bit-identical to optimize=False, and close to eager.

On a GPU, the same goes for a second capture, which the interpreter makes from the program with no pass applied.

A row counts only if optimize=False gives the same bits twice, its results are finite and follow the input, and a
pass applied. Exits with 1 if a row failed, or if too few count.
"""

import argparse
import json
import os
import sys
import time
from pathlib import Path

from benchmarks import table
from benchmarks.devices import DEVICES
from benchmarks.identity import pool
from benchmarks.identity.architectures import ARCHITECTURES
from benchmarks.identity.comparison import IDENTICAL
from benchmarks.identity.steps import STEPS
from benchmarks.results import installed_versions
from benchmarks.workloads import WORKLOADS

WORKLOAD_INPUTS, ARCHITECTURE_INPUTS, SMOKE_INPUTS = 200, 36, 4
ENOUGH_ARCHITECTURES = 28
TITLES = ["model", "dtype", "replayed", "inputs", "nodes", "passes", "off eager", "s", "verdict"]


def parse_options():
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.identity", description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--models", nargs="+", choices=pool.CASES, default=list(pool.CASES), metavar="NAME")
    parser.add_argument("--json", type=Path, metavar="PATH", help="save the rows there, as they arrive")
    parser.add_argument("--device", choices=DEVICES, default="cuda", help="cpu rehearses, on a few inputs")
    parser.add_argument("--workers", type=int, default=min(10, os.cpu_count() or 1), metavar="N")
    parser.add_argument("--timeout", type=float, default=60, metavar="S", help="for one model (%(default)s)")
    options = parser.parse_args()
    if options.workers < 1:
        parser.error("--workers must be at least 1")
    return options


def input_count(name, device):
    if device == "cpu":
        return SMOKE_INPUTS
    return WORKLOAD_INPUTS if name in WORKLOADS else ARCHITECTURE_INPUTS


def brief(note):
    """Keeps why a pass did not apply, and leaves out trial times, which mean nothing here."""
    name = note.partition(":")[0]
    return name if name in ("folded", "rewired") else note


def line(name, row):
    cells = [
        name,
        row.get("dtype", ""),
        {True: "yes", False: "no", None: ""}[row.get("replayed")],
        str(row.get("inputs", "")),
        str(row.get("nodes", "")),
        "; ".join(map(brief, row.get("passes", ()))),
        f"{row['eager_error']:.0e}" if "eager_error" in row else "",
        f"{row['seconds']:.0f}",
        row.get("verdict") or "FAILED: " + " ".join(row["failure"].replace("|", "/").split()),
    ]
    return table.line(cells)


def main():
    options = parse_options()
    start, rows = time.monotonic(), {}
    environment = {"device": options.device, "versions": installed_versions()}
    counts = {name: input_count(name, options.device) for name in options.models}

    def save():
        if options.json is not None:
            options.json.parent.mkdir(parents=True, exist_ok=True)
            options.json.write_text(json.dumps({"environment": environment, "models": rows}, indent=1) + "\n")

    print(table.line(TITLES), table.line(["---"] * len(TITLES)), sep="\n", flush=True)
    for name, row in pool.run(counts, options.device, options.workers, options.timeout):
        rows[name] = row
        save()
        print(line(name, row), flush=True)
    environment |= DEVICES[options.device].describe()
    save()

    passed = not any("failure" in row for row in rows.values())
    print()
    for title, group, enough in [
        ("workloads", WORKLOADS, len(WORKLOADS)),
        ("training steps", STEPS, len(STEPS)),
        ("architectures", ARCHITECTURES, ENOUGH_ARCHITECTURES),
    ]:
        verdicts = [row.get("verdict") for name, row in rows.items() if name in group]
        print(f"{verdicts.count(IDENTICAL)} of {len(verdicts)} {title} are bit-identical to optimize=False")
        passed &= verdicts.count(IDENTICAL) >= min(enough, len(verdicts))
    if options.device == "cpu":
        print("On the rehearsal backend, which reorders and folds ops but rebinds nothing.")
    print(f"{table.environment(environment)}; {time.monotonic() - start:.0f} s in all")
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
