"""What a check is given: the device, helpers that work on either kind, and a place for its findings."""

import contextlib
import math
import time

import torch
from torch import nn

import graphreplay as gr

CALLS_TO_CAPTURE = 8  # ample for warm-up and for retries


class Rig:
    def __init__(self, device):
        self.device, self.on_gpu = device, device == "cuda"
        self.deadline = math.inf
        self.summary, self.figures, self.faults = "", {}, []

    def require(self, condition, fault):
        """Note a fault and go on, so that one run shows them all."""
        if not condition and fault not in self.faults:
            self.faults.append(fault)

    def record(self, summary, **figures):
        self.summary, self.figures = summary.format(**figures), figures

    def pick(self, gpu, cpu):
        return gpu if self.on_gpu else cpu

    def has_time(self):
        """A long loop that stops early fails, but still reports its figures."""
        return time.time() < self.deadline - 5

    def graphed(self, function):
        return gr.graphed(function, backend=self.pick("cuda", "rehearsal"))

    def captured(self, function, *args):
        """A new wrapper, called until it has a graph."""
        fast = self.graphed(function)
        for _ in range(CALLS_TO_CAPTURE):
            fast(*args)
            if gr.report(fast).replays:
                return fast
        raise AssertionError(f"it was not captured: {gr.report(fast)}")

    def randn(self, *shape):
        return torch.randn(shape, device=self.device)

    def model(self, blocks=2, width=32):
        layers = [
            layer
            for _ in range(blocks)
            for layer in (
                nn.Linear(width, width, device=self.device),
                nn.LayerNorm(width, device=self.device),
                nn.Tanh(),
            )
        ]
        return nn.Sequential(*layers).requires_grad_(False)

    def synchronize(self):
        if self.on_gpu:
            torch.cuda.synchronize()

    @contextlib.contextmanager
    def own_stream(self):
        if not self.on_gpu:
            yield
            return
        stream = torch.cuda.Stream()
        with torch.cuda.stream(stream):
            yield
        # Waiting for the whole device would break another thread's capture.
        stream.synchronize()

    def warm_up(self):
        """Pay for what a process does once: imports, the context, cuBLAS."""
        self.captured(self.model(), self.randn(4, 32))
        self.synchronize()


def close(actual, expected):
    return torch.allclose(actual, expected, rtol=1e-4, atol=1e-4)


def seeded(seed, function, *args):
    torch.manual_seed(seed)
    return function(*args)


def kinds(fast):
    return sorted({reason.kind for reason in gr.report(fast).reasons})
