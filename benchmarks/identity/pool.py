"""Worker processes that each take one case after another. A crash or a hang costs only the case at hand."""

import contextlib
import faulthandler
import multiprocessing
import signal
import time
import traceback
from collections import deque
from multiprocessing.connection import wait

import torch

from benchmarks.devices import DEVICES
from benchmarks.identity.architectures import ARCHITECTURES
from benchmarks.identity.comparison import compare, force_passes
from benchmarks.identity.steps import STEPS, compare_steps
from benchmarks.measurement import describe_exception
from benchmarks.worker import EXIT_SECONDS
from benchmarks.workloads import WORKLOADS

MODELS = WORKLOADS | ARCHITECTURES
CASES = [*STEPS, *MODELS]


def work(connection, device_name):
    faulthandler.register(signal.SIGTERM, chain=True)
    faulthandler.enable()
    torch.set_num_threads(1)
    force_passes()
    device, healthy = DEVICES[device_name], True
    with contextlib.suppress(EOFError):
        while healthy:
            name, count = connection.recv()
            try:
                torch.manual_seed(0)
                if name in STEPS:
                    row = compare_steps(name, device_name, count, device.graphreplay_backend)
                else:
                    row = compare(MODELS[name](device_name), count, device.graphreplay_backend)
                device.start_clean()
            except Exception as error:
                traceback.print_exc()
                row = {"failure": describe_exception(error)}
            healthy = device.is_healthy()
            connection.send((row, healthy))


class Worker:
    def __init__(self, device):
        # A fresh interpreter, because CUDA does not survive a fork.
        context = multiprocessing.get_context("spawn")
        self.connection, far_end = context.Pipe()
        self.process = context.Process(target=work, args=(far_end, device))
        self.process.start()
        far_end.close()
        self.usable = True

    def assign(self, name, count):
        self.name, self.started = name, time.monotonic()
        # If it has died, `poll` finds out.
        with contextlib.suppress(OSError):
            self.connection.send((name, count))

    def poll(self, timeout):
        """The case's row, once there is one."""
        seconds = time.monotonic() - self.started
        if self.connection.poll():
            try:
                row, self.usable = self.connection.recv()
            except (EOFError, OSError):
                self.process.join(EXIT_SECONDS)
                row, self.usable = {"failure": f"the worker died with exit status {self.process.exitcode}"}, False
        elif seconds > timeout:
            self.process.terminate()
            row, self.usable = {"failure": f"no result after {timeout:g} s"}, False
        else:
            return None
        return row | {"seconds": seconds}


def run(counts, device, size, timeout):
    """Yield each case's name and row as it ends. `counts` has the number of inputs for each."""
    waiting, started, idle, busy = deque(counts.items()), [], [], []
    try:
        while waiting or busy:
            while waiting and len(busy) < size:
                if not idle:
                    started.append(Worker(device))
                    idle.append(started[-1])
                busy.append(idle.pop())
                busy[-1].assign(*waiting.popleft())
            wait([worker.connection for worker in busy], timeout=1)
            for worker in list(busy):
                if (row := worker.poll(timeout)) is not None:
                    busy.remove(worker)
                    if worker.usable:
                        idle.append(worker)
                    yield worker.name, row
    finally:
        for worker in started:
            worker.connection.close()
        deadline = time.monotonic() + EXIT_SECONDS
        for worker in started:
            worker.process.join(max(0, deadline - time.monotonic()))
            worker.process.kill()
