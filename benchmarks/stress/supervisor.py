"""Runs each check in a process of its own, so that a crash or a hang fails only its row."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path

from benchmarks.stress.catalogue import CHECKS

# Faults in finalizers and destructors are printed, and leave the exit status at 0.
_COMPLAINTS = ("Exception ignored", "Exception in thread", "terminate called", "could not be freed", "CUDA warning")
_LOG_KEPT = 3000


class Worker:
    """It starts up at once, and runs its check when `finish` is called."""

    def __init__(self, name, device, timeout, folder):
        self._name, self._timeout = name, timeout
        self._result, self._log = Path(folder, f"{name}.json"), Path(folder, f"{name}.log")
        with self._log.open("w") as log:
            self._process = subprocess.Popen(
                [sys.executable, "-m", "benchmarks.stress.worker", name, device, self._result],
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                env=os.environ | {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"},
                start_new_session=True,
            )

    def finish(self):
        start, faults = time.monotonic(), []
        try:
            self._process.communicate(f"{time.time() + self._timeout}\n".encode(), self._timeout)
            if self._process.returncode:
                faults.append(f"exit status {self._process.returncode}")
        except subprocess.TimeoutExpired:
            faults.append(f"timed out after {self._timeout:.0f} s")
            self.stop()
        log = self._log.read_text(errors="replace")
        faults += [line for line in log.splitlines() if any(each in line for each in _COMPLAINTS)][:3]
        try:
            row = json.loads(self._result.read_text())
        except (OSError, ValueError):
            row = {"summary": "", "figures": {}, "faults": [] if faults else ["it left no result"]}
        row["faults"] += faults
        return {"check": self._name, **row, "seconds": time.monotonic() - start, "log": log[-_LOG_KEPT:]}

    def stop(self):
        if self._process.poll() is None:
            # The whole group, for a DataLoader's workers.
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)
            self._process.wait()


def run_checks(names, device, timeout):
    """Yields a row for each check as it ends."""
    jobs = len(names) if device == "cuda" else os.cpu_count()
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(jobs) as pool, contextlib.ExitStack() as stack:
        workers = {}
        for name in dict.fromkeys(names):
            workers[name] = Worker(name, device, timeout, folder)
            stack.callback(workers[name].stop)
        together = [pool.submit(worker.finish) for name, worker in workers.items() if not CHECKS[name].timed]
        yield from (future.result() for future in as_completed(together))
        yield from (worker.finish() for name, worker in workers.items() if CHECKS[name].timed)
