"""Worker processes that each take one case after another. A crash or a hang costs only the case at hand.

A case may ask for a turn, and then has the machine to itself until it ends. Turns are given once every other case has
asked too or has ended, and no case starts in between. Unlike a lock, a turn cannot be lost with a worker that dies.
"""

import argparse
import contextlib
import faulthandler
import os
import signal
import time
import traceback
from collections import deque
from multiprocessing.connection import wait
from pathlib import Path

import torch

from benchmarks.devices import DEVICES
from benchmarks.measurement import describe_exception
from benchmarks.worker import EXIT_SECONDS, spawn

ASKED, GIVEN = "asked", "given"


class Turn:
    """One case's, in the worker."""

    def __init__(self, connection, device):
        self.connection, self.device = connection, device
        self.is_taken, self.waited = False, 0.0

    def take(self):
        if not self.is_taken:
            self.device.synchronize()
            start = time.perf_counter()
            self.connection.send(ASKED)
            self.connection.recv()
            self.is_taken, self.waited = True, time.perf_counter() - start

    def clock(self):
        """Seconds that leave out the wait."""
        return time.perf_counter() - self.waited


def work(connection, task, device_name):
    faulthandler.register(signal.SIGTERM, chain=True)
    faulthandler.enable()
    torch.set_num_threads(1)
    device, healthy = DEVICES[device_name], True
    with contextlib.suppress(EOFError):
        while healthy:
            case = connection.recv()
            try:
                # Not after a case, where others would wait for it.
                device.start_clean()
                torch.manual_seed(0)
                row = task(*case, device_name, Turn(connection, device))
            except Exception as error:
                traceback.print_exc()
                row = {"failure": describe_exception(error)}
            healthy = device.is_healthy()
            connection.send((row, healthy))


class Worker:
    def __init__(self, task, device):
        self.process, self.connection = spawn(work, task, device)
        self.usable = True

    def assign(self, case):
        self.case, self.turn, self.earlier_seconds = case, None, 0.0
        self._send(case)

    def give_turn(self):
        self.turn = GIVEN
        self._send(GIVEN)

    def _send(self, message):
        self.started = time.monotonic()
        # If it has died, `poll` finds out.
        with contextlib.suppress(OSError):
            self.connection.send(message)

    def poll(self, timeout):
        """The case's row, once there is one."""
        seconds = 0.0 if self.turn == ASKED else time.monotonic() - self.started
        if self.connection.poll():
            try:
                message = self.connection.recv()
            except (EOFError, OSError):
                self.process.join(EXIT_SECONDS)
                message = {"failure": f"the worker died with exit status {self.process.exitcode}"}, False
            if message == ASKED:
                self.turn, self.earlier_seconds = ASKED, seconds
                return None
            row, self.usable = message
        elif seconds > timeout:
            self.process.terminate()
            row, self.usable = {"failure": f"no result after {timeout:g} s"}, False
        else:
            return None
        if not self.usable:
            # Tearing down a CUDA context would disturb the next turn.
            self.process.join(EXIT_SECONDS)
            self.process.kill()
        alone = {"seconds_alone": seconds} if self.turn == GIVEN else {}
        return row | alone | {"seconds": self.earlier_seconds + seconds}


def run(task, cases, device, size, timeout):
    """Yield each case and its row as it ends. A case is a tuple, and its row is `task(*case, device, turn)`."""
    waiting, started, idle, busy = deque(cases), [], [], []
    try:
        while waiting or busy:
            while waiting and len(busy) < size and not any(worker.turn for worker in busy):
                if not idle:
                    started.append(Worker(task, device))
                    idle.append(started[-1])
                busy.append(idle.pop())
                busy[-1].assign(waiting.popleft())
            if all(worker.turn == ASKED for worker in busy):
                busy[0].give_turn()
            wait([worker.connection for worker in busy], timeout=1)
            for worker in list(busy):
                if (row := worker.poll(timeout)) is not None:
                    busy.remove(worker)
                    if worker.usable:
                        idle.append(worker)
                    yield worker.case, row
    finally:
        for worker in started:
            worker.connection.close()
        deadline = time.monotonic() + EXIT_SECONDS
        for worker in started:
            worker.process.join(max(0, deadline - time.monotonic()))
            worker.process.kill()


def add_options(parser, workers):
    parser.add_argument("--json", type=Path, metavar="PATH", help="save the rows there, as they arrive")
    parser.add_argument("--device", choices=DEVICES, default="cuda", help="cpu rehearses, on a few inputs")
    parser.add_argument("--workers", type=worker_count, default=min(workers, os.cpu_count() or 1), metavar="N")
    parser.add_argument("--timeout", type=float, default=60, metavar="S", help="for one model (%(default)s)")


def worker_count(text):
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)
