"""The ways to run a training step. Each is a function of a Trainer, its inputs and the device."""

import dataclasses
from functools import partial

import torch

import graphreplay as gr
from benchmarks import peers


def whole_step(start, trainer, inputs, device):
    return start(trainer.stepper(trainer.model), inputs, device)


def graphed_callable(trainer, inputs, device):
    forward = torch.cuda.make_graphed_callables(trainer.model, (inputs[0].clone(),))
    return peers.start_eager(trainer.stepper(forward), inputs, device)


def graphed_module(trainer, inputs, device):
    fast = gr.graphed(trainer.model, backend=device.graphreplay_backend)
    runner = peers.start_eager(trainer.stepper(fast), inputs, device)

    def find_fault():
        report = gr.report(fast)
        replayed = report.captures == 1 and report.graphs[0].backward_replays == report.replays > report.eager_calls
        return None if replayed else f"did not replay both passes throughout: {report}"

    return dataclasses.replace(runner, find_fault=find_fault, release=partial(gr.release, fast))


PEERS = {
    "eager": partial(whole_step, peers.start_eager),
    "by-hand": partial(whole_step, peers.start_by_hand),
    "tensordict": partial(whole_step, peers.start_tensordict),
    "graphreplay": partial(whole_step, peers.start_graphreplay),
    "unoptimized": partial(whole_step, partial(peers.start_graphreplay, optimize=False)),
    "graphed-callable": graphed_callable,
    "graphreplay-module": graphed_module,
}
OURS = ("graphreplay", "unoptimized", "graphreplay-module")
