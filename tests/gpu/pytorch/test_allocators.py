"""PyTorch's other allocators, each in a process of its own."""

import pytest

pytestmark = pytest.mark.gpu

START = """
import os, warnings
os.environ.update({})
import torch, graphreplay as gr
warnings.simplefilter("ignore", gr.FallbackWarning)

def step(x):
    return (x * 2).sin() + 1

def new():
    return torch.randn(1 << 18, device="cuda")
"""
FALLS_BACK = """
for warmup in (0, 2):
    fast = gr.graphed(step, warmup=warmup)
    assert all(torch.equal(fast(x), step(x)) for x in (new() for _ in range(8)))
    (reason,) = gr.report(fast).reasons
    assert reason.kind == "ambient" and {!r} in reason.fix and not gr.report(fast).replays, reason
"""
UPDATES = """
updating, stream = gr.UpdatingGraph(), torch.cuda.Stream()
with torch.cuda.stream(stream):
    for _ in range(4):
        x = new()
        with updating.capture_guard():
            y = step(x)
        assert torch.equal(y, step(x))
"""
DONE = 'print("done")'


def test_the_asynchronous_allocator(run_python):
    manual = """
x, graph = new(), gr.Graph()
with gr.capture(graph):
    y = step(x)
for _ in range(3):
    x.copy_(new()), graph.replay()
    assert torch.equal(y, step(x))
static = gr.StaticGraph(lambda: [new()], lambda inputs: [step(inputs[0])])
assert all(torch.equal(static.run([x])[0], step(x)) for x in (new(), new()))
"""
    # PyTorch warns whenever a graph's result is freed.
    start = START.format('PYTORCH_ALLOC_CONF="backend:cudaMallocAsync", TORCH_CPP_LOG_LEVEL="ERROR"')
    run_python("-c", start + FALLS_BACK.format("native") + manual + UPDATES + DONE)


@pytest.mark.parametrize("how", ["variable", "call"])
def test_an_allocator_without_its_cache(run_python, how):
    start = START.format('PYTORCH_NO_CUDA_MEMORY_CACHING="1"' * (how == "variable"))
    if how == "call":
        start += "first = gr.graphed(step, warmup=0)\nfirst(new())\ntorch.cuda.caching_allocator_enable(False)\n"
    manual = """
assert updating.uncaptured_steps == 4
x, graph = new(), gr.Graph(mode="relaxed")
try:
    with gr.capture(graph):
        step(x)
except RuntimeError as error:
    assert "captur" in str(error), error
else:
    raise AssertionError("the graph would run on freed memory")
with gr.capture(graph):
    x.add_(1)
x.zero_(), graph.replay()
assert x.eq(1).all()
"""
    run_python("-c", start + FALLS_BACK.format("CACHING") + UPDATES + manual + DONE)


def test_an_address_in_an_expandable_segment_stands_for_the_whole_tensor(run_python):
    check = """
from graphreplay.driver import device_memory

large = torch.empty(48 << 20, dtype=torch.uint8, device="cuda")
for address in (large.data_ptr(), large[-1].data_ptr()):
    start, end = device_memory.allocation_around(address)
    assert start <= large.data_ptr() and large[-1].data_ptr() < end
fast = gr.graphed(step)
assert all(torch.equal(fast(x), step(x)) for x in (new() for _ in range(8))) and gr.report(fast).replays
"""
    run_python("-c", START.format('PYTORCH_ALLOC_CONF="expandable_segments:True"') + check + DONE)
