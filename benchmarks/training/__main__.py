"""Measure training steps beside their peers, and judge the targets. Exits with 1 if a row failed.

The columns are those of `python -m benchmarks`. The first five peers graph the whole step. The last two graph only the
module, with torch.cuda.make_graphed_callables or with graphreplay, and step the optimizer plainly. The check compares
eight consecutive losses with those of an eager twin that starts from the same weights and moments.
"""

import argparse
import importlib.util
import sys
from pathlib import Path

from benchmarks import table
from benchmarks.devices import DEVICES
from benchmarks.results import Results
from benchmarks.targets import Limit, SpeedUp
from benchmarks.training.measurement import Measurement
from benchmarks.training.peers import OURS, PEERS
from benchmarks.training.workloads import WORKLOADS

ALL = tuple(WORKLOADS)
MODULE = {"peer": "graphreplay-module", "baseline": "graphed-callable"}
MEMORY = "reserved memory at most 1.5x by hand + 64 MiB"
TARGETS = [
    SpeedUp(ALL, 1.25, mean=True),
    SpeedUp(ALL, 1.0),
    SpeedUp(ALL, 1.0, **MODULE),
    Limit(MEMORY, ALL, "reserved_mib", 1.5, 64),
    Limit(MEMORY, ALL, "reserved_mib", 1.5, 64, **MODULE),
]


def can_run(peer, device):
    if device != "cuda":
        return peer == "eager" or peer in OURS
    return peer != "tensordict" or importlib.util.find_spec("tensordict") is not None


def main():
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.training", description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--peers", nargs="+", choices=PEERS, default=list(PEERS))
    parser.add_argument("--json", type=Path, metavar="PATH", help="save the figures there, as they arrive")
    parser.add_argument("--device", choices=DEVICES, default="cuda", help="cpu is a smoke run of the benchmark itself")
    options = parser.parse_args()
    peers = [peer for peer in options.peers if can_run(peer, options.device)]
    results = Results(options.workloads, peers, options.device, options.json)
    results.environment.update(DEVICES[options.device].describe())
    measurement = Measurement(results, options.device)
    print(table.header())
    for workload in options.workloads:
        measurement.run(workload, peers)
        print(table.rows(workload, results.workloads[workload]), flush=True)
    print(f"\n{table.passes(results.workloads)}")
    if options.device == "cuda":
        results.targets = {"Training": [verdict for each in TARGETS for verdict in each.judge(results.workloads)]}
        results.save()
        print(f"\n{table.targets(results.targets['Training'])}")
    print(f"\n{table.environment(results.environment)}")
    for failure in results.failures():
        print(f"FAILED {failure}")
    return 1 if results.failures() else 0


if __name__ == "__main__":
    sys.exit(main())
