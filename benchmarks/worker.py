"""A process for some peers of one workload: what runs in it, and the supervisor's handle on it."""

import contextlib
import faulthandler
import multiprocessing
import os
import signal
import time
import traceback
from pathlib import Path

import torch

from benchmarks.devices import DEVICES
from benchmarks.measurement import Measurement, describe_exception
from benchmarks.training.measurement import TrainingMeasurement
from benchmarks.workloads import WORKLOADS

EXIT_SECONDS = 5


def spawn(target, *args):
    """Returns a process that runs `target(connection, *args)`, and the other end of that connection."""
    # With NVRTC's and the driver's disk cache on, a first call would be timed on an earlier run's work.
    os.environ["CUDA_CACHE_DISABLE"] = "1"
    # A fresh interpreter, because CUDA does not survive a fork.
    context = multiprocessing.get_context("spawn")
    connection, far_end = context.Pipe()
    process = context.Process(target=target, args=(far_end, *args))
    process.start()
    far_end.close()
    return process, connection


class Channel:
    """The worker's end of the pipe. A message is a kind, a peer or `None`, and a payload."""

    def __init__(self, connection):
        self.connection = connection

    def begin_step(self, peer, step):
        self.connection.send(("step", peer, step))

    def record(self, peer, **figures):
        self.connection.send(("figures", peer, figures))

    def record_floor(self, floor):
        self.connection.send(("floor", None, floor))

    def describe_machine(self, facts):
        self.connection.send(("machine", None, facts))

    def give_up(self, reason):
        self.connection.send(("failed", None, reason))

    def sleep_until_told(self):
        self.connection.send(("asleep", None, None))
        self.connection.recv()


def work(connection, workload, peers, options, threads):
    # The supervisor ends a hung worker with SIGTERM; this prints where it hung.
    faulthandler.register(signal.SIGTERM, chain=True)
    faulthandler.enable()
    torch.set_num_threads(threads)
    # More than the fair share, because a worker spends most of a compilation on one thread.
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", str(max(4, 2 * threads)))
    # Inductor's compile pool uses this ptxas. With another, autotuning would compile each kernel again, one by one.
    if (ptxas := Path(torch.__file__).parent / "bin" / "ptxas").exists():
        os.environ.setdefault("TRITON_PTXAS_PATH", str(ptxas))
    channel = Channel(connection)
    try:
        channel.describe_machine(DEVICES[options.device].describe())
        kind = Measurement if workload in WORKLOADS else TrainingMeasurement
        measurement = kind(workload, peers, options.device, channel)
        measurement.prepare()
        channel.sleep_until_told()
        measurement.run(options.profile)
        # Tearing down a CUDA context would disturb the next worker's timings, so all workers exit at the end.
        with contextlib.suppress(EOFError):
            channel.sleep_until_told()
    except Exception as error:
        traceback.print_exc()
        channel.give_up(describe_exception(error))


class Worker:
    """The supervisor's end. `busy` is true until the worker falls asleep or fails."""

    def __init__(self, workload, peers, options, threads, results):
        self.workload, self.peers, self.results = workload, peers, results
        self.peer, self.step = None, "build the workload"
        self.busy, self.failure = True, None
        self.process, self.connection = spawn(work, workload, peers, options, threads)
        self.last_heard = time.monotonic()

    def wake(self):
        self.busy, self.last_heard = True, time.monotonic()
        # If it died in its sleep, `receive` finds out.
        with contextlib.suppress(OSError):
            self.connection.send("measure")

    def receive(self):
        try:
            kind, peer, payload = self.connection.recv()
        except (EOFError, OSError):
            self.process.join(EXIT_SECONDS)
            self.fail(f"the worker died with exit status {self.process.exitcode}")
            return
        self.last_heard = time.monotonic()
        match kind:
            case "step":
                self.peer, self.step = peer, payload
            case "figures":
                self.results.record(self.workload, peer, **payload)
            case "floor":
                self.results.record_floor(self.workload, payload)
            case "machine":
                self.results.environment.update(payload)
            case "failed":
                self.fail(payload)
            case "asleep":
                self.peer, self.step, self.busy = None, "sleep", False

    def time_out(self, seconds):
        self.process.terminate()
        self.fail(f"no progress for {seconds:g} s")

    def fail(self, reason):
        self.busy, self.failure = False, f"{reason} (step: {self.step})"
        self.join()

    def dismiss(self):
        self.connection.close()

    def join(self, seconds=EXIT_SECONDS):
        self.process.join(seconds)
        self.process.kill()
        self.process.join(EXIT_SECONDS)
