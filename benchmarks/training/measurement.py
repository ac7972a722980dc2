"""Measures every peer on one workload. Each trains a model of its own."""

import copy
from time import perf_counter

import torch

from benchmarks import timing
from benchmarks.accuracy import relative_error
from benchmarks.devices import DEVICES
from benchmarks.training.peers import OURS, PEERS
from benchmarks.training.workloads import Trainer

DISTINCT_INPUTS = 8
TOLERANCE = 5e-3


def losses(step, inputs):
    # make_graphed_callables overwrites each result with the next.
    return torch.stack([step(x).clone() for x in inputs])


def eager_losses(trainer, twin, inputs):
    """What the next steps should give, from the trainer's present weights and moments."""
    twin.model.load_state_dict(trainer.model.state_dict())
    twin.optimizer.load_state_dict(copy.deepcopy(trainer.optimizer.state_dict()))
    return losses(twin.stepper(twin.model), inputs)


class Measurement:
    def __init__(self, results, device_name):
        self.results, self.device_name, self.device = results, device_name, DEVICES[device_name]
        self.kept_mib = 0.0  # graphreplay's cuBLAS workspace, which stays for good and is charged to each of its rows

    def run(self, workload, peers):
        twin = Trainer(workload, self.device_name)
        inputs = [twin.make_input() for _ in range(DISTINCT_INPUTS)]
        losses(twin.stepper(twin.model), inputs[:2])
        # A clean start ruins live graphs, so each peer starts twice: alone for its costs, then beside the others.
        for peer in peers:
            self._measure_costs(workload, peer, inputs)
        self.device.start_clean()
        # A graph written by hand does not keep its model alive.
        trainers, runners, errors = {}, {}, {}
        for peer in peers:
            trainer = trainers[peer] = Trainer(workload, self.device_name)
            runners[peer] = PEERS[peer](trainer, inputs, self.device)
            want = eager_losses(trainer, twin, inputs[::-1])
            if relative_error(eager_losses(trainer, twin, inputs[2:3] * len(inputs)), want) < 2 * TOLERANCE:
                raise ValueError(f"{workload}'s losses barely depend on the input, so a stale graph could pass")
            errors[peer] = relative_error(losses(runners[peer].call, inputs[::-1]), want)
        self._time(workload, runners, inputs)
        for peer, runner in runners.items():
            fault = f"its losses are off eager's by {errors[peer]:.1e}" if errors[peer] > TOLERANCE else None
            fault = fault or runner.find_fault()
            verdict = {"failure": fault} if fault else {"relative_error": errors[peer]}
            self.results.record(workload, peer, **runner.describe(), **verdict)
            runner.release()

    def _measure_costs(self, workload, peer, inputs):
        device = self.device
        device.start_clean()
        empty = device.reserved_mib()
        trainer = Trainer(workload, self.device_name)
        reserved, start = device.reserved_mib() - self.kept_mib * (peer in OURS), perf_counter()
        runner = PEERS[peer](trainer, inputs, device)
        device.synchronize()
        seconds = perf_counter() - start
        # Fresh gradients take their full room only once a replay has followed a replay.
        losses(runner.call, inputs[:2])
        self.results.record(workload, peer, first_replay_s=seconds, reserved_mib=device.reserved_mib() - reserved)
        device.empty_cache()
        self.results.record(workload, peer, held_mib=device.reserved_mib() - reserved)
        runner.release()
        del runner, trainer
        device.start_clean()
        if peer in OURS:
            self.kept_mib += max(0.0, device.reserved_mib() - empty)

    def _time(self, workload, runners, inputs):
        effort = timing.FULL if self.device_name == "cuda" else timing.SMOKE
        timers = [timing.Timer(runner.call, inputs, self.device.synchronize, effort) for runner in runners.values()]
        for number in range(effort.rounds):
            first = number % len(timers)
            for timer in timers[first:] + timers[:first]:
                timer.run_round()
        for peer, timer in zip(runners, timers, strict=True):
            self.results.record(workload, peer, **timer.summary())
