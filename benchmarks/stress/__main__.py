"""Runs the stress checks and prints their table. Exits with 1 if any fails."""

import argparse
import json
import sys
import time
from pathlib import Path

from benchmarks.stress.catalogue import CHECKS
from benchmarks.stress.supervisor import run_checks

TIMEOUTS = {"cuda": 150, "cpu": 180}


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.stress", description=__doc__)
    parser.add_argument("--device", choices=TIMEOUTS, default="cuda", help="cpu rehearses, with smaller counts")
    parser.add_argument("--only", nargs="+", choices=CHECKS, default=list(CHECKS), metavar="CHECK", help="%(choices)s")
    parser.add_argument("--json", type=Path, metavar="PATH", help="also write the figures here")
    parser.add_argument("--timeout", type=float, help="seconds for each check, start-up included")
    options = parser.parse_args()

    start, rows = time.monotonic(), {}
    for row in run_checks(options.only, options.device, options.timeout or TIMEOUTS[options.device]):
        rows[row["check"]] = row
        if row["faults"]:
            print(f"--- {row['check']}", *row["faults"], row["log"], sep="\n", flush=True)
        if options.json:
            # After every row, so that a run which is cut short leaves its figures.
            options.json.write_text(json.dumps({"device": options.device, "checks": rows}, indent=1))

    print(f"\n{len(rows)} checks on {options.device} in {time.monotonic() - start:.0f} s\n")
    print("| check | result | measured | s |\n|---|---|---|---|")
    for row in (rows[name] for name in CHECKS if name in rows):
        faults = row["faults"]
        result = f"**FAIL**: {faults[0].splitlines()[0][:100]}" if faults else "pass"
        cells = row["check"], result, row["summary"], f"{row['seconds']:.0f}"
        print("|", " | ".join(cell.replace("|", "/") for cell in cells), "|")
    return int(any(row["faults"] for row in rows.values()))


if __name__ == "__main__":
    sys.exit(main())
