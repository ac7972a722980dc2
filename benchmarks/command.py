"""The command lines that several benchmarks share."""

import argparse
import importlib.util
import time
from pathlib import Path

from benchmarks import supervisor, table, targets
from benchmarks.devices import DEVICES
from benchmarks.peers import PEERS
from benchmarks.results import Results
from benchmarks.training.workloads import WORKLOADS as STEPS
from benchmarks.workloads import WORKLOADS


def parse_options(program, description, workloads, peers):
    parser = argparse.ArgumentParser(
        prog=program, description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--workloads", nargs="+", choices=[*WORKLOADS, *STEPS], default=workloads)
    parser.add_argument("--peers", nargs="+", choices=[*PEERS, "all"], default=peers, help=f"({' '.join(peers)})")
    parser.add_argument("--profile", action="store_true", help="list the kernels that take a replay the longest")
    parser.add_argument("--json", type=Path, metavar="PATH", help="save the figures there, as they arrive")
    parser.add_argument("--device", choices=DEVICES, default="cuda", help="cpu is a smoke run of the benchmark itself")
    parser.add_argument(
        "--prepare-timeout", type=float, default=180, metavar="S", help="for one build or compilation (%(default)s)"
    )
    parser.add_argument(
        "--step-timeout", type=float, default=30, metavar="S", help="for one step of one peer (%(default)s)"
    )
    options = parser.parse_args()
    options.peers = list(PEERS if "all" in options.peers else dict.fromkeys(options.peers))
    return options


def parse_cases(program, description, cases, noun="case", flags=()):
    """For a benchmark whose options are the names of its cases, the device, and `flags`, each with its help."""
    parser = argparse.ArgumentParser(prog=program, description=description)
    parser.add_argument("cases", nargs="*", metavar=f"{noun}s", help=f"some of {', '.join(cases)}; all by default")
    parser.add_argument("--device", choices=DEVICES, default="cuda", help="cpu is a smoke run of the benchmark itself")
    for flag, text in flags:
        parser.add_argument(flag, action="store_true", help=text)
    options = parser.parse_args()
    if unknown := [name for name in options.cases if name not in cases]:
        parser.error(f"there is no {noun} named {unknown[0]}")
    return options


def reason_to_skip(peer, workload, device):
    if peer is PEERS["graphreplay+compile"] and workload not in targets.COMPILED:
        return "not compiled"
    if peer.graphs_module and workload not in STEPS:
        return "only for training"
    if peer is PEERS["frozen"] and workload in STEPS:
        return "only for inference"
    if peer.cuda_only and device != "cuda":
        return "needs a GPU"
    if peer.requires and importlib.util.find_spec(peer.requires) is None:
        return f"needs {peer.requires}"
    return None


def main(program, description, workloads, peers):
    """`workloads` and `peers` are the defaults."""
    options = parse_options(program, description, workloads, peers)
    start = time.monotonic()
    results = Results(options.workloads, options.peers, options.device, options.json)
    for peer in options.peers:
        for workload in options.workloads:
            if reason := reason_to_skip(PEERS[peer], workload, options.device):
                results.record(workload, peer, skipped=reason)

    supervisor.run(options, results)

    if options.profile:
        print(f"\n{table.kernels(results.workloads)}")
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
