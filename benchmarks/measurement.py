"""Measures some peers on one workload, in one process."""

import traceback
from collections import Counter
from time import perf_counter

import torch

from benchmarks import floor, timing
from benchmarks.accuracy import Reference
from benchmarks.devices import DEVICES
from benchmarks.peers import CHAIN, PEERS, make_first_calls
from benchmarks.workloads import WORKLOADS

DISTINCT_INPUTS = 8


def describe_exception(error):
    return f"{type(error).__name__}: {error}"


class Measurement:
    """`prepare` may share the machine with other processes; `run` needs it alone.

    Figures go to `channel` as soon as they are known. Each step is announced there first, so that a crash or a
    hang can be laid at one peer's door.
    """

    def __init__(self, workload_name, peer_names, device_name, channel):
        torch.manual_seed(0)
        self.channel = channel
        self.device = DEVICES[device_name]
        self.effort = timing.FULL if device_name == "cuda" else timing.SMOKE
        workload = WORKLOADS[workload_name](device_name)
        self.inputs = [workload.make_input() for _ in range(DISTINCT_INPUTS)]
        self.trivial_inputs = [torch.randn(8, device=device_name) for _ in range(DISTINCT_INPUTS)]
        # Running the model here also loads its kernels, so that the first peer does not pay for that.
        self.reference = Reference(workload)

        self.peer_names = list(peer_names)
        self.functions = dict.fromkeys(peer_names, workload.function)
        self.costs = {name: Counter() for name in peer_names}
        self.kept_by_library = Counter()
        self.started = set()
        self.runners = {}
        self.timers = {}

    def prepare(self):
        self._for_each_peer(self._start_library)
        self._for_each_peer(self._compile)

    def run(self):
        # A clean start ruins live graphs, so each peer starts twice: alone for its costs, then beside the others.
        self._for_each_peer(self._measure_costs)
        # Left to the garbage collector, a dropped graph could be freed in the middle of a later capture.
        self.device.start_clean()
        self._for_each_peer(self._start_for_timing)
        for round_number in range(self.effort.rounds):
            self._for_each_peer(self._time_one_round, rotate=round_number)
        self._for_each_peer(self._report_times)
        self._for_each_peer(self._check)
        # Last, because the profiler slows every later launch in this process.
        if CHAIN in self.peer_names:
            self._measure_floor()

    def _for_each_peer(self, step, rotate=0):
        names = self.peer_names
        for name in [names[(index + rotate) % len(names)] for index in range(len(names))]:
            self.channel.begin_step(name, step.__name__.strip("_").replace("_", " "))
            try:
                step(name)
                self.device.synchronize()
            except Exception as error:
                if not self.device.is_healthy():
                    raise
                traceback.print_exc()
                self.channel.record(name, failure=describe_exception(error))
                self.peer_names.remove(name)

    def _start_library(self, name):
        PEERS[name].start(lambda x: x + 1, self.trivial_inputs, self.device).release()

    def _compile(self, name):
        if PEERS[name].compile is None:
            return
        self.device.start_clean()
        reserved, start = self.device.reserved_mib(), perf_counter()
        self.functions[name] = PEERS[name].compile(self.functions[name], backend=self.device.compiler)
        make_first_calls(self.functions[name], self.inputs)
        self.device.synchronize()
        seconds = perf_counter() - start
        # Safe under reduce-overhead's graphs, which keep their workspaces in their own pool.
        self.device.start_clean()
        kept = self.device.reserved_mib() - reserved
        self.costs[name].update(first_replay_s=seconds, reserved_mib=kept, held_mib=kept)

    def _measure_costs(self, name):
        peer, costs = PEERS[name], self.costs[name]
        if not peer.measures_memory:
            return
        self.device.start_clean()
        reserved = self.device.reserved_mib() - self.kept_by_library[peer.library]
        runner = self._start(name)
        costs.update(reserved_mib=self.device.reserved_mib() - reserved)
        self.device.empty_cache()
        costs.update(held_mib=self.device.reserved_mib() - reserved)
        self.channel.record(name, **costs)
        runner.release()
        if peer.library is not None:
            del runner
            self.device.start_clean()
            self.kept_by_library[peer.library] = max(0.0, self.device.reserved_mib() - reserved)

    def _start(self, name):
        start = perf_counter()
        runner = PEERS[name].start(self.functions[name], self.inputs, self.device)
        self.device.synchronize()
        if name not in self.started:
            self.started.add(name)
            self.costs[name].update(first_replay_s=perf_counter() - start)
            self.channel.record(name, first_replay_s=self.costs[name]["first_replay_s"])
        return runner

    def _start_for_timing(self, name):
        self.runners[name] = self._start(name)
        self.channel.record(name, **self.runners[name].describe())
        self.timers[name] = timing.Timer(self.runners[name].call, self.inputs, self.device.synchronize, self.effort)

    def _time_one_round(self, name):
        self.timers[name].run_round()

    def _report_times(self, name):
        self.channel.record(name, **self.timers[name].summary())

    def _check(self, name):
        """Comes last, so that it also catches a graph that went bad while it was being timed."""
        runner, tolerance = self.runners[name], self.reference.tolerance
        error = self.reference.worst_error(runner.call)
        if error > tolerance:
            self.channel.record(name, failure=f"wrong results: off eager's by {error:.1e}, over {tolerance:.0e}")
        elif fault := runner.find_fault():
            self.channel.record(name, failure=fault)
        else:
            self.channel.record(name, relative_error=error)

    def _measure_floor(self):
        self.channel.begin_step(None, "measure the floor")
        # Stands if the profiler takes the process down.
        self.channel.record_floor({"unmeasured": "the worker crashed or hung under the profiler"})
        try:
            self.channel.record_floor(floor.measure(self.runners[CHAIN].call, self.device))
        except Exception as error:
            traceback.print_exc()
            self.channel.record_floor({"unmeasured": describe_exception(error)})
