"""Conjugate gradients on 256 x 256 in a while_loop, beside a graphed body with its test on the host."""

import statistics
from time import perf_counter

import torch

import graphreplay as gr
from benchmarks import table

FIELDS, WARM_UP = 7, 3


def operator(v):
    return 4 * v - 0.999 * v.roll(1, 0) - 0.999 * v.roll(-1, 0) - 0.999 * v.roll(1, 1) - 0.999 * v.roll(-1, 1)


def start(field):
    return torch.zeros_like(field), field, field, (field * field).sum()


def is_far(x, residual, direction, error):
    return error > 1e-6


def improve(x, residual, direction, error):
    image = operator(direction)
    step = error / (direction * image).sum()
    residual = residual - step * image
    new_error = (residual * residual).sum()
    return x + step * direction, residual, residual + new_error / error * direction, new_error


def with_test_on_host(body):
    def solve(field):
        carry = start(field)
        while is_far(*carry):
            carry = body(*carry)
        return carry[0]

    return solve


def by_hand(example):
    """The test's kernel is in the graph too, so that the host only launches and reads."""
    carry, graph = [each.clone() for each in start(example)], torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for static, new in zip(carry, improve(*carry), strict=True):
            static.copy_(new)
        flag = is_far(*carry)

    def solve(field):
        for static, first in zip(carry, start(field), strict=True):
            static.copy_(first)
        again = is_far(*carry)
        while again:
            graph.replay()
            again = flag
        return carry[0].clone()

    return solve


def run(name, device):
    size, backend = 256 if name == "cuda" else 8, device.graphreplay_backend
    fields = torch.randn(WARM_UP + FIELDS, size, size, device=name)
    plain, body = with_test_on_host(improve), gr.graphed(improve, backend=backend)
    loop = gr.graphed(lambda field: gr.while_loop(is_far, improve, start(field))[0], backend=backend)
    peers = {"eager": plain, "while_loop": loop, "graphed body": with_test_on_host(body)}
    plain(fields[0])
    if name == "cuda":
        peers["body by hand"] = by_hand(fields[0])

    times, agrees = {peer: [] for peer in peers}, True
    for field in fields:
        solutions = []
        for peer, solve in peers.items():
            device.synchronize()
            begun = perf_counter()
            solutions.append(solve(field))
            device.synchronize()
            times[peer].append(perf_counter() - begun)
        agrees &= all(torch.allclose(each, solutions[0], rtol=1e-4, atol=1e-5) for each in solutions)

    print(table.line(["peer", "ms"]), table.line(["---", "--:"]), sep="\n")
    for peer, seconds in times.items():
        print(table.line([peer, f"{1e3 * statistics.median(seconds[WARM_UP:]):.1f}"]))
    calls = gr.report(body).replays + gr.report(body).eager_calls
    print(f"\n{gr.report(loop)}\n{calls / len(fields):.0f} iterations on average.")
    print(f"The solutions {'agree' if agrees else 'DIFFER'}.")
    return agrees and gr.report(loop).replays >= FIELDS
