"""A CuPy stencil and a function of three libraries, each beside a capture by hand with the same copies.

python -m benchmarks.libraries [stencil] [mixed]. Exits with 1 if a result is wrong, or a call does not replay.
"""

import subprocess
import sys

import graphreplay as gr
from benchmarks import table
from benchmarks.timing import FULL, Timer, run_rounds

INPUTS = 16


def stencil():
    """One reaction-diffusion step of two 256 x 256 fields, without PyTorch."""
    import cupy as cp

    def laplacian(a):
        return cp.roll(a, 1, 0) + cp.roll(a, -1, 0) + cp.roll(a, 1, 1) + cp.roll(a, -1, 1) - 4 * a

    def step(fields):
        u, v = fields[0], fields[1]
        reaction = u * v * v
        du = 0.16 * laplacian(u) - reaction + 0.035 * (1 - u)
        dv = 0.08 * laplacian(v) + reaction - 0.1 * v
        return cp.stack([u + du, v + dv])

    inputs = [cp.random.rand(2, 256, 256, dtype=cp.float32) for _ in range(INPUTS)]
    static, stream, pool = inputs[0].copy(), cp.cuda.Stream(non_blocking=True), cp.cuda.MemoryPool()
    step(static)
    cp.cuda.Device().synchronize()
    with stream, cp.cuda.using_allocator(pool.malloc):
        stream.begin_capture()
        result = step(static)
        graph = stream.end_capture()

    def by_hand(fields, memory=pool):
        cp.copyto(static, fields)
        graph.launch()
        return result.copy()

    return step, by_hand, inputs, cp.cuda.runtime.deviceSynchronize


def mixed():
    """Four rounds of a PyTorch layer, a CuPy stencil on its result, and a Triton gate, on 64 x 256."""
    import cupy as cp
    import torch

    from benchmarks.gate import gate

    layer = torch.nn.Linear(256, 256).cuda().requires_grad_(False)

    def step(x):
        for _ in range(4):
            hidden = cp.asarray(layer(x))
            x = gate(torch.as_tensor(cp.roll(hidden, 1, 1) + cp.roll(hidden, -1, 1) - hidden, device="cuda"), x)
        return x

    inputs = list(torch.randn(INPUTS, 64, 256, device="cuda"))
    static, stream, pool, graph = inputs[0].clone(), torch.cuda.Stream(), cp.cuda.MemoryPool(), torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream), cp.cuda.Stream.from_external(stream), cp.cuda.using_allocator(pool.malloc):
        step(static)
        with torch.cuda.graph(graph, stream=stream, capture_error_mode="relaxed"):
            result = step(static)

    def by_hand(x, memory=pool):
        static.copy_(x)
        graph.replay()
        return result.clone()

    return step, by_hand, inputs, torch.cuda.synchronize


PARTS = {"stencil": stencil, "mixed": mixed}


def run(part):
    step, by_hand, inputs, synchronize = part()
    graphed = {"optimize=False": gr.graphed(step, optimize=False), "graphreplay": gr.graphed(step)}
    peers = {"eager": step, "by hand": by_hand, **graphed}
    is_right = all(bool((call(x) == step(x)).all()) for call in peers.values() for x in inputs)
    timers = {name: Timer(call, inputs, synchronize, FULL) for name, call in peers.items()}
    run_rounds(timers.values(), FULL)

    print(
        part.__doc__, table.line(["peer", "latency us", "back-to-back us"]), table.line(["---", "--:", "--:"]), sep="\n"
    )
    for name, timer in timers.items():
        figures = timer.summary()
        print(table.line([name, f"{figures['latency_us']:,.0f}", f"{figures['back_to_back_us']:,.0f}"]))
    print(f"\n{gr.report(peers['graphreplay'])}\nThe results {'are the same' if is_right else 'DIFFER'}.")
    print(f"PyTorch was {'' if 'torch' in sys.modules else 'not '}imported.\n")
    return is_right and all(gr.report(each).eager_calls == 2 for each in graphed.values())


def main(names):
    if unknown := [name for name in names if name not in PARTS]:
        return f"There is no part named {unknown[0]}. {__doc__}"
    if len(names) == 1:
        return int(not run(PARTS[names[0]]))
    # Each has a process of its own, so that the stencil's has no PyTorch.
    return max(subprocess.call([sys.executable, "-m", "benchmarks.libraries", name]) for name in names or PARTS)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
