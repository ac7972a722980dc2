"""The ways to run a workload. To add one, add an entry to `PEERS`."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from time import perf_counter
from unittest import mock

import torch

import graphreplay as gr
from benchmarks.workloads import Function
from graphreplay.driver import nvrtc
from graphreplay.frameworks.torch.cuda import fused
from graphreplay.tuning import TUNING

CALLS_TO_FIRST_REPLAY = 3
# A graph that could lose to the plain call is timed against two of them.
MOST_PLAIN_CALLS = CALLS_TO_FIRST_REPLAY + 2
# Its graph is still a chain, and has the same nodes as the default's, so the floor is measured on it.
CHAIN = "chain"


@dataclass(frozen=True)
class Runner:
    """A peer that has reached its first replay."""

    call: Function
    find_fault: Callable[[], str | None] = lambda: None
    """Says, after the calls, why they were not the replays that they claim to be."""
    release: Callable[[], None] = lambda: None
    describe: Callable[[], dict] = dict
    slowest_call_s: float | None = None
    """Of the calls up to the first replay."""


@dataclass(frozen=True)
class Peer:
    start: Callable[..., Runner]
    """`start(function, inputs, device)` wraps the function and makes the calls up to its first replay."""
    compile: Callable[..., Function] | None = None
    """`compile(function, backend=...)` is a slow step before `start`, so such a peer has a worker to itself."""
    library: str | None = None
    """Peers of one library share the memory that it keeps for good, and each is charged for it."""
    measures_memory: bool = True
    """That takes a second start, which is slow where the passes run."""
    cuda_only: bool = False
    requires: str | None = None
    graphs_module: bool = False
    """Only for training: `start` is given the Trainer instead of its step."""


def slowest_call(function, inputs, device, clock=perf_counter):
    seconds = []
    for x in inputs:
        start = clock()
        function(x)
        device.synchronize()
        seconds.append(clock() - start)
    return max(seconds)


def make_first_calls(function, inputs, device, clock=perf_counter):
    """Returns the seconds that the slowest took."""
    return slowest_call(function, inputs[:CALLS_TO_FIRST_REPLAY], device, clock)


def start_eager(function, inputs, device):
    return Runner(function, slowest_call_s=make_first_calls(function, inputs, device))


def start_by_hand(function, inputs, device):
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        function(inputs[0])
        function(inputs[1])
    torch.cuda.current_stream().wait_stream(stream)

    static_input = inputs[2].clone()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=stream):
        static_output = function(static_input)

    def call(x):
        static_input.copy_(x)
        graph.replay()
        return static_output.clone()

    call(inputs[2])
    return Runner(call)


def start_tensordict(function, inputs, device):
    from tensordict.nn import CudaGraphModule
    from tensordict.utils import logger

    # It logs every capture, which would break up the table.
    logger.setLevel(logging.WARNING)
    return start_eager(CudaGraphModule(function), inputs, device)


def start_reduce_overhead(compiled, inputs, device):
    """Its results are not cloned, which favours it: each call overwrites the last one's."""
    make_first_calls(compiled, inputs, device)

    def find_fault():
        from torch._dynamo.utils import counters

        return "torch.compile skipped its CUDA graphs" if counters["inductor"]["cudagraph_skips"] else None

    return Runner(compiled, find_fault)


def compile_frozen(function, backend):
    """The weights become constants, so a later change to one is ignored. Dynamo reads that setting only globally."""
    from torch._inductor import config

    config.freezing = config.coordinate_descent_tuning = True
    return torch.no_grad()(torch.compile(function, backend=backend, mode="reduce-overhead"))


def forget_kernels():
    """So that no peer finds kernels which graphreplay has compiled and checked for another."""
    nvrtc.compile_to_cubin.cache_clear()
    fused._function.cache_clear()
    fused._proved.clear()


def reach_first_replay(fast, inputs, device, clock=perf_counter):
    """Returns the seconds that the slowest call took."""
    slowest = make_first_calls(fast, inputs, device, clock)
    if gr.report(fast).replays:
        return slowest
    # State that has not settled earns one more warm-up call, and the first replay's time must include it.
    return max(slowest, slowest_call(fast, [inputs[CALLS_TO_FIRST_REPLAY]], device, clock))


def start_graphreplay(function, inputs, device, passes=TUNING.passes, clock=perf_counter, **options):
    fast = gr.graphed(function, backend=device.graphreplay_backend, **options)
    with mock.patch.object(TUNING, "passes", frozenset(passes)):
        slowest = reach_first_replay(fast, inputs, device, clock)

    def describe():
        graphs = gr.report(fast).graphs
        return {"nodes": graphs[0].nodes, "passes": list(graphs[0].passes)} if graphs else {}

    def find_fault():
        report = gr.report(fast)
        if report.captures == 1 and report.replays and report.eager_calls <= MOST_PLAIN_CALLS and not report.reasons:
            return None
        counts = f"{report.captures} captures, {report.replays} replays, {report.eager_calls} eager calls"
        return " ".join([f"did not replay one graph throughout ({counts}).", *(r.message for r in report.reasons)])

    return Runner(fast, find_fault, release=partial(gr.release, fast), describe=describe, slowest_call_s=slowest)


def start_graphed_callable(trainer, inputs, device):
    forward = torch.cuda.make_graphed_callables(trainer.model, (inputs[0].clone(),))
    return Runner(start_eager(trainer.stepper(forward), inputs, device).call)


def start_graphed_module(trainer, inputs, device):
    fast = gr.graphed(trainer.model, backend=device.graphreplay_backend)
    runner = start_eager(trainer.stepper(fast), inputs, device)

    def find_fault():
        report = gr.report(fast)
        replayed = report.captures == 1 and report.graphs[0].backward_replays == report.replays > report.eager_calls
        return None if replayed else f"did not replay both passes throughout: {report}"

    return replace(runner, find_fault=find_fault, release=partial(gr.release, fast))


def with_passes(passes):
    """Strict, because without some passes a graph can lose to the plain call and be given up."""
    return Peer(partial(start_graphreplay, passes=passes, strict=True), measures_memory=False)


PEERS = {
    "eager": Peer(start_eager),
    "by-hand": Peer(start_by_hand, cuda_only=True),
    "tensordict": Peer(start_tensordict, cuda_only=True, requires="tensordict"),
    "reduce-overhead": Peer(
        start_reduce_overhead, compile=partial(torch.compile, mode="reduce-overhead"), cuda_only=True
    ),
    "max-autotune": Peer(start_reduce_overhead, compile=partial(torch.compile, mode="max-autotune"), cuda_only=True),
    "frozen": Peer(start_reduce_overhead, compile=compile_frozen, cuda_only=True),
    "graphreplay": Peer(start_graphreplay, library="graphreplay"),
    "fast": Peer(partial(start_graphreplay, optimize="fast"), library="graphreplay"),
    "unoptimized": Peer(partial(start_graphreplay, optimize=False), library="graphreplay"),
    **{f"only-{name}": with_passes({name}) for name in ("folding", "fusion", "masks", "rewiring", "rebinding")},
    "no-fusion": with_passes(TUNING.passes - {"fusion"}),
    CHAIN: with_passes({"folding", "fusion", "layouts", "masks"}),
    "graphreplay+compile": Peer(start_graphreplay, compile=torch.compile, measures_memory=False),
    "graphed-callable": Peer(start_graphed_callable, cuda_only=True, graphs_module=True),
    "graphreplay-module": Peer(start_graphed_module, library="graphreplay", graphs_module=True),
}
