"""Threads on their own streams share one function, while a DataLoader pins memory."""

import collections
import itertools
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import torch
from torch.utils.data import DataLoader, IterableDataset

import graphreplay as gr
from benchmarks.stress.rig import close, kinds

THREADS = 16
_ROUNDS, _MOST_ROUNDS = 2, 10
_BATCH_SIZES = (1, 4, 16)


class _Endless(IterableDataset):
    def __iter__(self):
        # Many sizes, so that pinning has to allocate.
        return (torch.zeros(64 << number % 9) for number in itertools.count())


def _prolong_capture(x):
    """A thread that is in here is capturing."""
    for _ in range(40):
        x = x.sin()


def _someone_captures():
    for frame in sys._current_frames().values():
        while frame is not None:
            if frame.f_code is _prolong_capture.__code__:
                return True
            frame = frame.f_back
    return False


def _load(rig, batches, stop, tally):
    held = collections.deque(maxlen=2000)
    while not stop.is_set():
        held.append(next(batches))
        rig.require(not rig.on_gpu or held[-1].is_pinned(), "the DataLoader did not pin")
        tally["batches_in_capture"] += _someone_captures()


def _round(rig, pool, tally):
    model, calls = rig.model(), rig.pick(60, 30)

    def shared(x):
        if torch.cuda.is_current_stream_capturing():
            _prolong_capture(x)
        return model(x)

    fast, start = rig.graphed(shared), threading.Barrier(THREADS)
    inputs = [[rig.randn(_BATCH_SIZES[(i + j) % 3], 32) for j in range(calls)] for i in range(THREADS)]
    rig.synchronize()

    def work(own):
        start.wait()
        with rig.own_stream():
            # Made on this stream just before the call, so that a launch out of order reads the wrong values.
            return [fast(-x) for x in own]

    # All threads end first, since nothing may wait for the device during a capture.
    for own, results in zip(inputs, list(pool.map(work, inputs)), strict=True):
        tally["wrong_threads"] += not close(torch.cat(results), model(-torch.cat(own)))
    report = gr.report(fast)
    tally.update(calls=THREADS * calls, replays=report.replays, captures=report.captures)
    rig.require(not report.reasons, f"it fell back: {kinds(fast)}\n{report}")


def shared_function(rig):
    batches = iter(DataLoader(_Endless(), batch_size=None, num_workers=1, pin_memory=rig.on_gpu, timeout=20))
    next(batches)
    stop, tally = threading.Event(), collections.Counter(batches_in_capture=0)
    with ThreadPoolExecutor(THREADS + 1) as pool:
        loader = pool.submit(_load, rig, batches, stop, tally)
        try:
            for done in range(1, _MOST_ROUNDS + 1):
                _round(rig, pool, tally)
                if done >= _ROUNDS and tally["batches_in_capture"]:
                    break
        finally:
            stop.set()
        loader.result()
    rig.require(not tally["wrong_threads"], "a thread got a wrong answer")
    rig.require(tally["replays"] >= 0.75 * tally["calls"], "too few calls replayed")
    rig.require(tally["batches_in_capture"], "no batch arrived during a capture")
    rig.record(
        "{replays:,} of {calls:,} calls replayed, {wrong_threads} threads wrong; "
        "{batches_in_capture} batches during {captures} captures",
        **tally,
    )
