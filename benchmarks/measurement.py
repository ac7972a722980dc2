"""Measures some peers on one workload, in one process."""

import traceback
from collections import Counter
from time import perf_counter

import torch

from benchmarks import floor, profiling, timing
from benchmarks.accuracy import reference_for
from benchmarks.devices import DEVICES
from benchmarks.peers import CHAIN, PEERS, forget_kernels, make_first_calls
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
        self.workload = self._build(workload_name, device_name)
        self.inputs = [self.workload.make_input() for _ in range(DISTINCT_INPUTS)]
        self.trivial_inputs = [torch.randn(8, device=device_name) for _ in range(DISTINCT_INPUTS)]

        self.peer_names = list(peer_names)
        self.compiled = {}
        self.costs = {name: Counter() for name in peer_names}
        self.kept_by_library = Counter()
        self.started = set()
        self.runners = {}
        self.timers = {}

    def _build(self, workload_name, device_name):
        workload = WORKLOADS[workload_name](device_name)
        # Running the model here also loads its kernels, so that the first peer does not pay for that.
        self.reference = reference_for(workload)
        self.tolerance = self.reference.tolerance
        return workload

    def _compiled(self, name):
        return PEERS[name].compile(self.workload.function, backend=self.device.compiler)

    def _subject(self, name):
        """What the peer's `start` is given."""
        return self.compiled.get(name, self.workload.function)

    def _error(self, name):
        return self.reference.worst_error(self.runners[name].call)

    def prepare(self):
        self._for_each_peer(self._start_library)
        self._for_each_peer(self._compile)

    def run(self, profile):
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
        if profile and "graphreplay" in self.peer_names:
            self._profile("graphreplay")
        if CHAIN in self.peer_names:
            self._measure_floor()

    def _for_each_peer(self, step, rotate=0):
        names = self.peer_names
        for name in [names[(index + rotate) % len(names)] for index in range(len(names))]:
            self.channel.begin_step(name, step.__name__.strip("_").replace("_", " "))
            try:
                # So all peers start from one state, and no step fills a cache.
                self.workload.reset()
                self.device.synchronize()
                step(name)
                self.device.synchronize()
            except Exception as error:
                if not self.device.is_healthy():
                    raise
                traceback.print_exc()
                self.channel.record(name, failure=describe_exception(error))
                self.peer_names.remove(name)

    def _start_library(self, name):
        if not PEERS[name].graphs_module:
            PEERS[name].start(lambda x: x + 1, self.trivial_inputs, self.device).release()

    def _compile(self, name):
        if PEERS[name].compile is None:
            return
        self.compiled[name] = self._compiled(name)
        self.device.start_clean()
        reserved, start = self.device.reserved_mib(), perf_counter()
        self.channel.record(name, slowest_call_s=make_first_calls(self.compiled[name], self.inputs, self.device))
        seconds = perf_counter() - start
        # Safe under reduce-overhead's graphs, which keep their workspaces in their own pool.
        self.device.start_clean()
        kept = self.device.reserved_mib() - reserved
        self.costs[name].update(first_replay_s=seconds, reserved_mib=kept, held_mib=kept)

    def _measure_costs(self, name):
        peer, costs = PEERS[name], self.costs[name]
        if not peer.measures_memory:
            return
        forget_kernels()
        self.device.start_clean()
        empty = self.device.reserved_mib() - self.kept_by_library[peer.library]
        subject = self._subject(name)
        reserved = self.device.reserved_mib() - self.kept_by_library[peer.library]
        runner = self._start(name, subject)
        self._settle_memory(name, runner)
        costs.update(reserved_mib=self.device.reserved_mib() - reserved)
        self.device.empty_cache()
        costs.update(held_mib=self.device.reserved_mib() - reserved)
        self.channel.record(name, **costs)
        runner.release()
        if peer.library is not None:
            del runner, subject
            self.device.start_clean()
            self.kept_by_library[peer.library] = max(0.0, self.device.reserved_mib() - empty)

    def _settle_memory(self, name, runner):
        """Inference has all its memory by the first replay."""

    def _start(self, name, subject):
        start = perf_counter()
        runner = PEERS[name].start(subject, self.inputs, self.device)
        self.device.synchronize()
        if name not in self.started:
            self.started.add(name)
            self.costs[name].update(first_replay_s=perf_counter() - start)
            self.channel.record(name, first_replay_s=self.costs[name]["first_replay_s"])
            if runner.slowest_call_s is not None and name not in self.compiled:
                self.channel.record(name, slowest_call_s=runner.slowest_call_s)
        return runner

    def _start_for_timing(self, name):
        runner = self.runners[name] = self._start(name, self._subject(name))
        self.channel.record(name, **runner.describe())
        self.timers[name] = timing.Timer(
            runner.call, self.inputs, self.device.synchronize, self.effort, self.workload.most_calls
        )

    def _time_one_round(self, name):
        self.timers[name].run_round()

    def _report_times(self, name):
        self.channel.record(name, **self.timers[name].summary())

    def _check(self, name):
        """For inference it comes last, so that it also catches a graph that went bad while it was being timed."""
        runner, tolerance, error = self.runners[name], self.tolerance, self._error(name)
        if error > tolerance:
            self.channel.record(name, failure=f"wrong results: off eager's by {error:.1e}, over {tolerance:.0e}")
        elif fault := runner.find_fault():
            self.channel.record(name, failure=fault)
        else:
            self.channel.record(name, relative_error=error)

    def _profile(self, name):
        # Announced for no peer, so that the row stands if the profiler takes the process down.
        self.channel.begin_step(None, "profile")
        self.workload.reset()
        call = self.runners[name].call
        try:
            self.channel.record(name, kernels=profiling.kernels(lambda: call(self.inputs[0]), self.device))
        except Exception:
            traceback.print_exc()

    def _measure_floor(self):
        self.channel.begin_step(None, "measure the floor")
        self.workload.reset()
        # Stands if the profiler takes the process down.
        self.channel.record_floor({"unmeasured": "the worker crashed or hung under the profiler"})
        try:
            self.channel.record_floor(floor.measure(self.runners[CHAIN].call, self.device))
        except Exception as error:
            traceback.print_exc()
            self.channel.record_floor({"unmeasured": describe_exception(error)})
