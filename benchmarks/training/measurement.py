"""Measures some peers on one training step. Each trains a model of its own."""

import copy

import torch

from benchmarks.accuracy import relative_error
from benchmarks.measurement import Measurement
from benchmarks.peers import PEERS
from benchmarks.training.workloads import Trainer
from benchmarks.workloads import Workload


def losses(step, inputs):
    # make_graphed_callables overwrites each result with the next.
    return torch.stack([step(x).clone() for x in inputs])


def eager_losses(trainer, twin, inputs):
    """What the next steps should give, from the trainer's present weights and moments."""
    twin.model.load_state_dict(trainer.model.state_dict())
    twin.optimizer.load_state_dict(copy.deepcopy(trainer.optimizer.state_dict()))
    return losses(twin.stepper(twin.model), inputs)


class TrainingMeasurement(Measurement):
    tolerance = 5e-3

    def _build(self, workload_name, device_name):
        self.new_trainer = lambda: Trainer(workload_name, device_name)
        self.twin = self.new_trainer()
        # A graph written by hand does not keep its model alive.
        self.trainers, self.errors = {}, {}
        workload = Workload(self.twin.stepper(self.twin.model), self.twin.make_input)
        # This loads the kernels, so that the first peer does not pay for that.
        losses(workload.function, [workload.make_input() for _ in range(2)])
        return workload

    def _compiled(self, name):
        """Both passes are compiled. torch.compile leaves a fused optimizer to run plainly in any case."""
        trainer = self.trainers[name] = self.new_trainer()
        return trainer.stepper(PEERS[name].compile(trainer.model, backend=self.device.compiler))

    def _subject(self, name):
        if name in self.compiled:
            return self.compiled[name]
        trainer = self.trainers[name] = self.new_trainer()
        return trainer if PEERS[name].graphs_module else trainer.stepper(trainer.model)

    def _settle_memory(self, name, runner):
        # Fresh gradients take their full room only once a replay has followed a replay.
        losses(runner.call, self.inputs[:2])
        if name not in self.compiled:
            # The subject alone keeps it now, so that it is not counted as memory that the library keeps.
            del self.trainers[name]

    def _start_for_timing(self, name):
        """Checks at once, because the timed steps train the losses down to noise."""
        super()._start_for_timing(name)
        trainer, inputs = self.trainers[name], self.inputs[::-1]
        want = eager_losses(trainer, self.twin, inputs)
        if relative_error(eager_losses(trainer, self.twin, self.inputs[2:3] * len(inputs)), want) < 2 * self.tolerance:
            raise ValueError("the losses barely depend on the input, so a stale graph could pass")
        self.errors[name] = relative_error(losses(self.runners[name].call, inputs), want)

    def _error(self, name):
        return self.errors[name]
