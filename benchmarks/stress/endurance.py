"""Memory stays flat over many replays, and over many short-lived wrappers."""

import time

import torch

import graphreplay as gr
from benchmarks.stress import memory
from benchmarks.stress.rig import close, seeded

_BATCH = 10_000


def replays(rig):
    wanted, weight = rig.pick(1_000_000, 50_000), rig.randn(256)

    def step(x):
        return torch.addcmul(weight, x, weight)

    inputs = [rig.randn(256) for _ in range(_BATCH // 1000)]
    fast = rig.captured(step, inputs[0])

    def batch():
        inputs[-1].normal_()
        for x in inputs * 1000:
            result = fast(x)
        rig.require(close(result, step(x)), "a replay gave a wrong answer")

    batch()
    before, earlier, calls, start = memory.measure(rig), gr.report(fast).replays, 0, time.perf_counter()
    while calls < wanted and rig.has_time():
        batch()
        calls += _BATCH
    seconds, done = time.perf_counter() - start, gr.report(fast).replays - earlier
    growth = memory.require_flat(rig, before)
    rig.require(done == wanted, f"only {done:,} of {wanted:,} replays, in {calls:,} calls")
    rig.record("{replays:,} in {seconds:.1f} s; " + memory.GROWTH, replays=done, seconds=seconds, **growth)


def cycles(rig):
    wanted, x = rig.pick(1000, 200), rig.randn(64, 32)

    def cycle(number):
        # New weights each time, so that a wrapper which outlives its last name shows as device memory.
        model = rig.model(blocks=1)
        # Random ops are captured another way.
        function = (lambda x: model(x) * torch.rand_like(x)) if number % 4 == 0 else model
        fast = rig.captured(function, x)
        actual = seeded(number, fast, x)
        if number % 5 == 0:
            rig.require(close(actual, seeded(number, function, x)), "a replay gave a wrong answer")

    for number in range(20):
        cycle(number)
    before, done = memory.measure(rig), 0
    while done < wanted and rig.has_time():
        cycle(done)
        done += 1
    growth = memory.require_flat(rig, before)
    rig.require(done == wanted, f"only {done} of {wanted} cycles in the time allowed")
    rig.record("{cycles:,} cycles; " + memory.GROWTH, cycles=done, **growth)
