"""Runs the workers: all prepare at once, then each measures while the others sleep."""

import os
import sys
import time
from multiprocessing.connection import wait

from benchmarks import table
from benchmarks.peers import PEERS
from benchmarks.worker import EXIT_SECONDS, Worker


def wait_until_idle(workers, timeout):
    while busy := [worker for worker in workers if worker.busy]:
        ready = wait([worker.connection for worker in busy], timeout=1)
        for worker in busy:
            if worker.connection in ready:
                worker.receive()
            elif time.monotonic() - worker.last_heard > timeout:
                worker.time_out(timeout)


def settle(worker, results):
    """Record a worker's failure, if any. Return the peers that it took down and that deserve another try."""
    if worker.failure is None:
        return []
    unfinished = [peer for peer in worker.peers if results.is_pending(worker.workload, peer)]
    for peer in unfinished if worker.peer is None else [worker.peer]:
        results.record(worker.workload, peer, failure=worker.failure)
    return [peer for peer in unfinished if results.is_pending(worker.workload, peer)]


def split(peers):
    """The peers of each worker. Compilations run side by side, and share kernels through Inductor's disk cache.

    They cannot share more: the mode is part of a compiled graph's key, so one process would trace the model twice.
    """
    compiled = [[peer] for peer in peers if PEERS[peer].compile]
    others = [peer for peer in peers if not PEERS[peer].compile]
    return [others, *compiled] if others else compiled


def run_batch(peers_by_workload, options, results):
    """Print each workload's rows once they are complete. Return what is left to measure."""
    groups = [(name, group) for name, peers in peers_by_workload.items() for group in split(peers)]
    threads = max(1, (os.cpu_count() or 1) // len(groups))
    workers = [Worker(name, group, options, threads, results) for name, group in groups]
    last_workers = {worker.workload: worker for worker in workers}
    remaining = {}
    try:
        wait_until_idle(workers, options.prepare_timeout)
        print(f"\n{table.header()}", flush=True)
        for worker in workers:
            if worker.failure is None:
                worker.wake()
                wait_until_idle([worker], options.step_timeout)
            if peers := settle(worker, results):
                remaining.setdefault(worker.workload, []).extend(peers)
            if worker is last_workers[worker.workload]:
                print(table.rows(worker.workload, results.workloads[worker.workload]), flush=True)
    finally:
        for worker in workers:
            worker.dismiss()
        # One deadline for all, or each worker that is slow to exit would add its own wait.
        deadline = time.monotonic() + EXIT_SECONDS
        for worker in workers:
            worker.join(max(0, deadline - time.monotonic()))
    return remaining


def run(options, results):
    """Measure all that is pending. Each retry leaves out the peer that ended the last try, so this ends."""
    pending = {name: [peer for peer in options.peers if results.is_pending(name, peer)] for name in options.workloads}
    pending = {name: peers for name, peers in pending.items() if peers}
    while pending:
        print(f"\nPreparing {', '.join(pending)} ...", file=sys.stderr, flush=True)
        pending = run_batch(pending, options, results)
