"""Serving and control flow. Exits with 1 if a result is wrong, or a call that should replay does not.

python -m benchmarks.serving [requests] [encoding] [decoding] [solver] [breaks] [--costs]
"""

import sys

from benchmarks import table
from benchmarks.command import parse_cases
from benchmarks.devices import DEVICES
from benchmarks.results import installed_versions
from benchmarks.serving import breaks, decoding, encoding, requests, solver

PARTS = {"requests": requests, "encoding": encoding, "decoding": decoding, "solver": solver, "breaks": breaks}


def main():
    costs = "--costs", "show where starts and first passes spend their time"
    options = parse_cases("python -m benchmarks.serving", __doc__, PARTS, "part", [costs])
    device, failed = DEVICES[options.device], []
    for part in options.cases or PARTS:
        print(f"{PARTS[part].__doc__}\n", flush=True)
        more = {"shows_costs": options.costs} if PARTS[part] in (requests, encoding) else {}
        if not PARTS[part].run(options.device, device, **more):
            failed.append(part)
        print(flush=True)
    print(table.environment(device.describe() | {"versions": installed_versions()}))
    return f"FAILED: {', '.join(failed)}" if failed else 0


if __name__ == "__main__":
    sys.exit(main())
