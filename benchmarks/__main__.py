"""Measure graphreplay and its peers, and judge the targets. Exits with 1 if a row failed, not for a missed target.

latency        median of one call plus a synchronize, with a different input tensor on each call
back-to-back   time per call of many calls and one synchronize
host           median time until a call returns, with the device idle before it
first replay   the calls up to the first replay, library start-up aside. For a compiled peer it includes the
               compilation, which shares the machine with the other compilations and uses PyTorch's disk cache
reserved       memory that those calls add to PyTorch's allocator, from a clean start
held           what is left of that after torch.cuda.empty_cache()
check          largest difference from eager, as a share of eager's largest value
floor          kernel time of the critical path, profiled on the only-folding peer's graph

`unoptimized` is optimize=False, each `only-` peer has one pass, and graphreplay+compile is graphed(torch.compile(m)).
"""

import argparse
import importlib.util
import sys
import time
from pathlib import Path

from benchmarks import supervisor, table, targets
from benchmarks.devices import DEVICES
from benchmarks.peers import PEERS
from benchmarks.results import Results
from benchmarks.workloads import WORKLOADS


def parse_options():
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks", description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--peers", nargs="+", choices=PEERS, default=list(PEERS))
    parser.add_argument("--json", type=Path, metavar="PATH", help="save the figures there, as they arrive")
    parser.add_argument("--device", choices=DEVICES, default="cuda", help="cpu is a smoke run of the benchmark itself")
    parser.add_argument(
        "--prepare-timeout", type=float, default=150, metavar="S", help="for one build or compilation (%(default)s)"
    )
    parser.add_argument(
        "--step-timeout", type=float, default=30, metavar="S", help="for one step of one peer (%(default)s)"
    )
    options = parser.parse_args()
    options.peers = list(dict.fromkeys(options.peers))
    return options


def reason_to_skip(peer, workload, device):
    if peer.compile and workload not in targets.COMPILED:
        return "not compiled"
    if peer.cuda_only and device != "cuda":
        return "needs a GPU"
    if peer.requires and importlib.util.find_spec(peer.requires) is None:
        return f"needs {peer.requires}"
    return None


def main():
    options = parse_options()
    start = time.monotonic()
    results = Results(options.workloads, options.peers, options.device, options.json)
    for peer in options.peers:
        for workload in options.workloads:
            if reason := reason_to_skip(PEERS[peer], workload, options.device):
                results.record(workload, peer, skipped=reason)

    supervisor.run(options, results)

    print(f"\n{table.passes(results.workloads)}")
    if results.floors:
        print(f"\n{table.floors(results.floors, results.workloads)}")
    if options.device == "cuda":
        results.targets = targets.judge_all(results.workloads)
        results.save()
        for title, verdicts in results.targets.items():
            print(f"\n{title}:\n{table.targets(verdicts)}")
    else:
        print("\nA smoke run on the rehearsal backend: these times say nothing about a GPU, so no target is judged.")
    print(f"\n{table.environment(results.environment)}; {time.monotonic() - start:.0f} s in all")
    failures = results.failures()
    for failure in failures:
        print(f"FAILED {failure}")
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
