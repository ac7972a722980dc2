"""The host time of the manual graphs, beside PyTorch's. Rounds alternate between the sides, and results are checked."""

import argparse
import json
import statistics
from pathlib import Path
from time import perf_counter

import torch

import graphreplay as gr
from benchmarks import table
from benchmarks.devices import DEVICES
from benchmarks.results import installed_versions


def medians(sides, rounds, calls=1, wait=False, before=lambda: None):
    """Microseconds for one call of each side. The device is idle at the start of a round."""
    times = {name: [] for name in sides}
    for _ in range(rounds + 1):
        for name, call in sides.items():
            before()
            torch.cuda.synchronize()
            start = perf_counter()
            for _ in range(calls):
                call()
            if wait:
                torch.cuda.synchronize()
            times[name].append(1e6 * (perf_counter() - start) / calls)
    return {name: statistics.median(taken[1:]) for name, taken in times.items()}


def require(counter, expected):
    if counter.tolist() != [expected] * len(counter):
        raise SystemExit(f"FAILED: a counter is at {counter[0].item()}, not {expected}")


def capture_ours(body):
    graph = gr.Graph()
    with gr.capture(graph):
        body()
    return graph


def capture_theirs(body):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        body()
    return graph


CAPTURES = {"graphreplay": capture_ours, "torch": capture_theirs}


def three_kernels(counter):
    return lambda: counter.add_(counter * 0 + 1)


def replay():
    counter, rounds, calls = torch.zeros(8, device="cuda"), 200, 10
    graphs = {name: capture(three_kernels(counter)) for name, capture in CAPTURES.items()}
    figures = medians({name: graph.replay for name, graph in graphs.items()}, rounds, calls)
    require(counter, 2 * (rounds + 1) * calls)
    return figures


def capture(cached_bytes):
    """Before each capture a temporary of this size is made and dropped, as by a warm-up call."""
    counter, graphs = torch.zeros(8, device="cuda"), []
    body = three_kernels(counter)

    def warm_up():
        torch.empty(cached_bytes, dtype=torch.uint8, device="cuda")

    sides = {name: lambda each=each: graphs.append(each(body)) for name, each in CAPTURES.items()}
    figures = medians(sides, 60, before=warm_up)
    for graph in graphs:
        graph.replay()
    require(counter, len(graphs))
    return figures


def step(kernels):
    """Until the step's work has finished. Its scalar is new each time."""
    counter, stream, rounds = torch.zeros(8, device="cuda", dtype=torch.int64), torch.cuda.Stream(), 30
    updating, pool, gains = gr.UpdatingGraph(), gr.Pool(), []

    def body():
        gains.append(len(gains))
        for _ in range(kernels):
            counter.add_(gains[-1])

    def update():
        with updating.capture_guard(stream):
            body()

    def instantiate():
        with gr.Graph() as graph:
            with gr.capture(graph, pool, stream):
                body()
            graph.replay(stream)

    figures = medians({"UpdatingGraph": update, "a new Graph": instantiate, "eager": body}, rounds, wait=True)
    require(counter, kernels * sum(gains))
    if updating.updates != rounds:
        raise SystemExit(f"FAILED: only {updating.updates} of {rounds} steps were updates")
    return figures


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.manual", description=__doc__)
    parser.add_argument("--json", type=Path, metavar="PATH", help="also write the figures here")
    options = parser.parse_args()
    if not gr.is_supported():
        raise SystemExit("This benchmark needs an NVIDIA GPU.")
    figures = {"replay": replay(), "capture of 3 kernels": capture(0), "with 64 MiB cached": capture(64 << 20)}
    figures |= {f"step of {kernels:,} kernels": step(kernels) for kernels in (10, 100, 1000)}
    for title, sides in figures.items():
        print(f"{title}: " + ", ".join(f"{name} {time:,.1f} us" for name, time in sides.items()))
    environment = {"device": "cuda", "versions": installed_versions()} | DEVICES["cuda"].describe()
    print(table.environment(environment))
    if options.json:
        options.json.write_text(json.dumps({"environment": environment, "microseconds": figures}, indent=1) + "\n")


if __name__ == "__main__":
    main()
