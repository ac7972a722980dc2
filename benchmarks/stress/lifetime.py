"""Wrappers that are dropped, copied, or still at work when the process ends."""

import copy
import gc
import pickle
import random

import torch

import graphreplay as gr
from benchmarks.stress.rig import CALLS_TO_CAPTURE, close, seeded

_alive_at_exit = []
_POISON = 12345.0


def _product(rig, draws):
    # A long inner dimension makes cuBLAS use its workspace, which graphs share.
    weight = rig.randn(4096, 16) / 64
    return (lambda x: (x @ weight) * torch.rand_like(weight[0])) if draws else (lambda x: x @ weight)


def drop_one(rig):
    count, x = rig.pick(12, 6), rig.randn(16, 4096)
    functions = [_product(rig, draws=number % 2) for number in range(count)]
    pairs = [(rig.captured(function, x), function) for function in functions]
    del functions
    random.Random(0).shuffle(pairs)
    compared = 0
    while pairs:
        fast, plain = pairs.pop()
        expected, in_flight = seeded(0, plain, x), seeded(0, fast, x)
        if len(pairs) % 3 == 0:
            gr.release(fast)
        del fast, plain
        gc.collect()
        torch.cuda.empty_cache()
        # Takes over what was freed: a graph that still uses it reads the poison, or overwrites it.
        poison = [torch.full((1 << power,), _POISON, device=rig.device) for power in range(7, 24) for _ in range(2)]
        rig.require(close(in_flight, expected), "a result was harmed by dropping its graph")
        x = rig.randn(16, 4096)
        for seed, (fast, plain) in enumerate(pairs):
            earlier = gr.report(fast).replays
            rig.require(close(seeded(seed, fast, x), seeded(seed, plain, x)), "another graph gives a wrong answer")
            rig.require(gr.report(fast).replays > earlier, "another graph stopped replaying")
            compared += 1
        rig.require(torch.stack([(each == _POISON).all() for each in poison]).all(), "a graph wrote to freed memory")
        del poison
    rig.record("{dropped} dropped in turn, {compared} replays of the rest compared", dropped=count, compared=compared)


def _double(x):
    return 2 * x


def copies(rig):
    x, sizes = rig.randn(4, 32), {}
    for name, plain in (("module", rig.model()), ("function", _double)):
        fast = rig.captured(plain, x)
        pickled = pickle.dumps(fast)
        sizes[name] = len(pickled) - len(pickle.dumps(plain))
        for twin in (copy.deepcopy(fast), pickle.loads(pickled)):
            rig.require(not gr.report(twin).graphs, f"a {name}'s copy came with graphs")
            for _ in range(CALLS_TO_CAPTURE):
                x = rig.randn(4, 32)
                rig.require(close(twin(x), plain(x)) and close(fast(x), plain(x)), f"a {name} gives a wrong answer")
            rig.require(gr.report(twin).replays, f"a {name}'s copy does not replay")
    rig.record("wrapping adds {module} B to a module's pickle, {function} B to a function's", **sizes)


def exit_in_flight(rig):
    """The supervisor judges the exit, by its status, its time and what it prints."""
    size, launches = rig.pick(4096, 64), 60
    x = rig.randn(size, size)
    wrappers = [rig.captured(lambda x: x @ x @ x @ x, x), rig.captured(lambda x: x @ torch.rand_like(x) @ x @ x, x)]
    with rig.own_stream():
        rig.captured(torch.sin, x)
    _alive_at_exit.extend([wrappers, _alive_at_exit])
    earlier = sum(gr.report(fast).replays for fast in wrappers)
    for fast in wrappers * (launches // 2):
        fast(x)
    busy = rig.on_gpu and not torch.cuda.current_stream().query()
    queued = sum(gr.report(fast).replays for fast in wrappers) - earlier
    rig.require(queued == launches and busy == rig.on_gpu, "no launch was in flight")
    rig.record("{queued} launches queued, device busy at exit: {busy}", queued=queued, busy=busy)
