"""Serving and control flow. Exits with 1 if a result is wrong, or a call that should replay does not.

python -m benchmarks.serving [requests] [encoding] [decoding] [solver] [breaks] [--costs]
"""

import argparse
import sys

from benchmarks import table
from benchmarks.devices import DEVICES
from benchmarks.results import installed_versions
from benchmarks.serving import breaks, decoding, encoding, requests, solver

PARTS = {"requests": requests, "encoding": encoding, "decoding": decoding, "solver": solver, "breaks": breaks}


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.serving", description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"some of {', '.join(PARTS)}; all by default")
    parser.add_argument("--device", choices=DEVICES, default="cuda", help="cpu is a smoke run of the benchmark itself")
    parser.add_argument("--costs", action="store_true", help="show where starts and first passes spend their time")
    options = parser.parse_args()
    if unknown := [part for part in options.parts if part not in PARTS]:
        parser.error(f"there is no part named {unknown[0]}")
    device, failed = DEVICES[options.device], []
    for part in options.parts or PARTS:
        print(f"{PARTS[part].__doc__}\n", flush=True)
        more = {"shows_costs": options.costs} if PARTS[part] in (requests, encoding) else {}
        if not PARTS[part].run(options.device, device, **more):
            failed.append(part)
        print(flush=True)
    print(table.environment(device.describe() | {"versions": installed_versions()}))
    return f"FAILED: {', '.join(failed)}" if failed else 0


if __name__ == "__main__":
    sys.exit(main())
