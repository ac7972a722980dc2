"""Garbage that holds graphs is due for collection in the middle of a capture."""

import gc
import weakref

import torch

import graphreplay as gr
from benchmarks.stress.rig import CALLS_TO_CAPTURE, close

_NEVER = 1 << 30


class _Cycle:
    def __init__(self, contents):
        self.contents, self.itself = contents, self


def _make_due():
    gc.set_threshold(1, _NEVER, _NEVER)
    return [_Cycle(None) for _ in range(100)]


def _torch_graph(rig, x):
    if not rig.on_gpu:
        return None
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = x + 1
    graph.replay()
    return graph, result


def _trial(rig, trigger, with_torch_graph):
    """Returns the wrapper, after a capture that ran `trigger` with garbage waiting."""
    model, x = rig.model(), rig.randn(8, 32)

    def body(x):
        y = model(x)
        if torch.cuda.is_current_stream_capturing():
            trigger()
        return model(y)

    thresholds, fast = gc.get_threshold(), rig.graphed(body)
    gc.set_threshold(_NEVER, _NEVER, _NEVER)
    try:
        doomed = [rig.captured(rig.model(), x), rig.captured(lambda x: x * torch.rand_like(x), x)]
        garbage = weakref.ref(_Cycle([*doomed, _torch_graph(rig, x) if with_torch_graph else None]))
        del doomed
        tested = False
        for _ in range(CALLS_TO_CAPTURE):
            x, waiting = rig.randn(8, 32), garbage() is not None
            rig.require(close(fast(x), model(model(x))), "a wrong answer")
            tested |= waiting and garbage() is None
        rig.require(tested, "no call met the garbage, or the collector stayed off")
    finally:
        gc.set_threshold(*thresholds)
    return fast


def collection_during_capture(rig):
    rounds, replayed = rig.pick(4, 2), {"automatic": 0, "forced": 0, "forced_foreign": 0}
    for _ in range(rounds):
        for name, trigger, with_torch_graph in (
            ("automatic", _make_due, True),
            ("forced", gc.collect, False),
            ("forced_foreign", gc.collect, True),
        ):
            fast = _trial(rig, trigger, with_torch_graph)
            replays = gr.report(fast).replays
            replayed[name] += replays > 1
            rig.require(replays > 1, f"{name}: {gr.report(fast)}")
    rig.record(
        "of {rounds} each, replayed: {automatic} with a collection due, {forced} with collect(), "
        "{forced_foreign} with collect() of a CUDAGraph",
        rounds=rounds,
        **replayed,
    )
