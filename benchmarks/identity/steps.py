"""Compares a training step's optimized graph, and its interpreted one, with the graph as captured."""

import contextlib

import torch

import graphreplay as gr
from benchmarks.identity.comparison import IDENTICAL, equalled, is_recaptured, recapturing
from benchmarks.training.workloads import Trainer


@contextlib.contextmanager
def deterministic():
    """Otherwise the gradients of attention and of convolutions vary from run to run."""
    torch.use_deterministic_algorithms(True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)


def train(workload, device, count, backend, optimize, context=contextlib.nullcontext):
    """Returns the wrapper, and the losses, the weights and the next random numbers. Dropout is on the loss.

    With `optimize=None` the step is not graphed.
    """
    trainer = Trainer(workload, device)
    scale = torch.ones(64, device=device)
    step = trainer.stepper(lambda x: trainer.model(x) * torch.nn.functional.dropout(scale).mean())
    fast = step if optimize is None else gr.graphed(step, backend=backend, strict=True, optimize=optimize)
    with context(), deterministic():
        losses = [fast(trainer.make_input()) for _ in range(count)]
    return fast, [*losses, *trainer.model.state_dict().values(), torch.rand(4, device=device)]


def compare_steps(name, device, count, backend):
    count += 3  # for the warm-up
    # A process's first attention op changes a setting. That costs one more plain call, whose last bits may differ.
    train(name, device, 1, backend, False)
    runs = [train(name, device, count, backend, optimize) for optimize in (False, False, True)]
    runs.append(train(name, device, count, backend, False, recapturing))
    wanted = runs[0][1]
    is_steady, is_optimized_same, is_interpreted_same = (all(map(torch.equal, got, wanted)) for _, got in runs[1:])
    (graph,) = gr.report(runs[2][0]).graphs
    row = {"dtype": "float32", "replayed": graph.replays > 0, "inputs": count, "nodes": graph.nodes}
    _, plain = train(name, device, count, backend, None)
    row["equals"] = equalled(not is_optimized_same, not all(map(torch.equal, runs[2][1], plain)))
    row["passes"] = list(graph.passes)
    if any(gr.report(fast).replays < count - 3 for fast, _ in runs):
        return row | {"failure": "did not replay throughout"}
    if backend == "cuda" and not is_recaptured(runs[3][0]):
        return row | {"failure": "its program could not be captured a second time"}
    if not is_steady:
        return row | {"verdict": "does not count: optimize=False itself varies between runs"}
    if not (row["equals"] and is_interpreted_same):
        return row | {"failure": f"its {'second capture' if row['equals'] else 'optimized graph'} differs"}
    return row | {"verdict": IDENTICAL}
