"""Times code as people write it. Exits with 1 if a result is wrong, or if the calls do not replay.

python -m benchmarks.everyday [CASE ...]
"""

import functools
import sys
import warnings

import torch

import graphreplay as gr
from benchmarks import table
from benchmarks.accuracy import relative_error, variation
from benchmarks.command import parse_cases
from benchmarks.devices import DEVICES
from benchmarks.everyday.cases import CASES
from benchmarks.results import installed_versions
from benchmarks.timing import FULL, SMOKE, Timer, run_rounds

# Each level of modules takes a few calls to find that it cannot replay, or to be captured and timed.
SETTLING_CALLS, CHECKED_CALLS = 24, 4
TOLERANCE = 2e-3
PEERS = ("eager", "by hand", "clean step", "graphreplay")


def faults_of(case):
    eager, ours = case.peers["eager"], case.peers["graphreplay"].call
    for name, peer in case.peers.items():
        if peer is eager:
            continue
        for _ in range(SETTLING_CALLS):
            peer.call(case.make_input())
        want, got, before = [], [], getattr(gr.report(ours), case.counter)
        for _ in range(CHECKED_CALLS):
            if peer.model is not None:
                eager.model.load_state_dict(peer.model.state_dict())
            x = case.make_input()
            want.append(eager.result_of(eager.call(x)))
            got.append(peer.result_of(peer.call(x)))
        if max(map(relative_error, got, want)) > TOLERANCE:
            yield f"a result of {name} is wrong"
        if variation(want) < 2 * TOLERANCE:
            yield f"a stale result of {name} could pass"
        if peer.call is ours and getattr(gr.report(ours), case.counter) < before + CHECKED_CALLS:
            yield "its calls do not replay"


def latencies_of(case, device, effort):
    inputs = [case.make_input() for _ in range(8)]
    timers = {name: Timer(peer.call, inputs, device.synchronize, effort) for name, peer in case.peers.items()}
    run_rounds(timers.values(), effort)
    return {name: timer.summary()["latency_us"] for name, timer in timers.items()}


def main():
    options = parse_cases("python -m benchmarks.everyday", __doc__, CASES)
    device, is_gpu, failed = DEVICES[options.device], options.device == "cuda", []
    warnings.simplefilter("ignore", gr.FallbackWarning)
    rows = [["workload", *(f"{each} us" for each in PEERS), "speed-up", "target"], ["---", *["--:"] * 4, "---", "---"]]
    for name in options.cases or CASES:
        torch.manual_seed(0)
        case = CASES[name](options.device, functools.partial(gr.graphed, backend=device.graphreplay_backend))
        failed += [f"{name}: {fault}" for fault in faults_of(case)]
        latencies, (peer, target) = latencies_of(case, device, FULL if is_gpu else SMOKE), case.target
        speed_up = latencies[peer] / latencies["graphreplay"]
        verdict = f"{target:.2f}x: {'met' if speed_up >= target else 'missed'}" if is_gpu else "not judged"
        figures = (f"{latencies[each]:,.0f}" if each in latencies else "" for each in PEERS)
        rows.append([name, *figures, f"{speed_up:.2f}x {peer}", verdict])
        print(gr.report(case.peers["graphreplay"].call), end="\n\n", flush=True)
    print(*map(table.line, rows), sep="\n")
    print(f"\n{table.environment(device.describe() | {'versions': installed_versions()})}")
    return f"FAILED: {'; '.join(failed)}" if failed else 0


if __name__ == "__main__":
    sys.exit(main())
