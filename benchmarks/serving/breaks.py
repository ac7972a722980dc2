"""What each cut adds to a call of small kernels. The eager functions do nothing."""

import functools

import torch

import graphreplay as gr
from benchmarks import table
from benchmarks.timing import FULL, SMOKE, Timer, run_rounds

CUTS = 8
nothing = gr.eager(lambda *given: None)


@gr.eager
def ready_made(y):
    return _zeros(y.shape, y.device)


@functools.cache
def _zeros(shape, device):
    return torch.zeros(shape, device=device)


KINDS = {
    "no cut": lambda y: y,
    "an eager call with no tensor": lambda y: nothing() or y,
    "an eager call that gets a tensor": lambda y: nothing(y) or y,
    "an eager call that gets and returns one": lambda y: ready_made(y) + y,
    "if tensor:": lambda y: y if y[0, 0] < 2 else -y,
}


def program(cut):
    def step(x):
        for _ in range(CUTS):
            x = cut(x.sin())
        return x.cos()

    return step


def run(name, device):
    inputs, effort = list(torch.randn(16, 16, 64, device=name)), FULL if name == "cuda" else SMOKE
    timers, is_right = {}, True
    for kind, cut in KINDS.items():
        fast = gr.graphed(plain := program(cut), backend=device.graphreplay_backend, strict=True)
        is_right &= all(torch.equal(fast(x), plain(x)) for x in inputs) and gr.report(fast).eager_calls == 2
        timers[kind] = Timer(fast, inputs, device.synchronize, effort)
    run_rounds(timers.values(), effort)

    latencies = {kind: timer.summary()["latency_us"] for kind, timer in timers.items()}
    print(table.line([f"{CUTS} times", "latency us", "for each cut us"]), table.line(["---", "--:", "--:"]), sep="\n")
    for kind, latency in latencies.items():
        print(table.line([kind, f"{latency:.0f}", f"{(latency - latencies['no cut']) / CUTS:.1f}"]))
    return is_right
