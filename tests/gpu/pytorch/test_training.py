"""What only a GPU shows about training: streams, compiled backward passes, passes, and memory."""

import gc
import warnings

import pytest
import torch
from helpers.loops import STEPS, falls_back, gradients, replays, replays_both_passes, whole_step
from helpers.pytorch import randn, trainable
from torch import nn

import graphreplay as gr
from graphreplay.frameworks.torch.memory import TensorMemory

pytestmark = pytest.mark.gpu


@pytest.mark.rewires
def test_a_step_is_rewired_and_changes_no_bit():
    def loop(wrap):
        layers = nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(72, 4)
        model = nn.Sequential(*layers, nn.LayerNorm(4), nn.GELU()).cuda()
        step = wrap(whole_step(model, gr.capturable(torch.optim.AdamW(model.parameters()))))
        for _ in range(3 * STEPS):
            yield step(randn("cuda", 5, 3, 8, 8)), model.state_dict()

    with torch.backends.cudnn.flags(enabled=True, deterministic=True):
        report = replays(gr.graphed, loop, tolerance=0)
    assert any(note.startswith("rewired") for note in report.graphs[0].passes), report


@pytest.mark.parametrize("whole", [True, False])
def test_accumulators_stay_on_the_callers_stream(whole):
    def loop(wrap):
        model = trainable("cuda")
        step = whole_step(model if whole else wrap(model), torch.optim.SGD(model.parameters(), 0.1))
        step, earlier = wrap(step) if whole else step, model(randn("cuda"))
        for _ in range(STEPS):
            yield step(randn("cuda"))
            model(randn("cuda")).sum().backward()
        del earlier

    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*stream")
        replays(gr.graphed, loop, tolerance=0)


def test_forward_passes_on_two_streams():
    def loop(wrap):
        model, streams = trainable("cuda"), [torch.cuda.Stream(), torch.cuda.Stream()]
        fast = wrap(model)
        for _ in range(STEPS):
            xs, found = [randn("cuda"), randn("cuda")], []
            torch.cuda.synchronize()
            for stream, x in zip(streams, xs, strict=True):
                with torch.cuda.stream(stream):
                    torch.cuda._sleep(2_000_000 * (stream is streams[0]))
                    found.append(fast(x).square().sum())
            found = [torch.autograd.grad(loss, list(model.parameters())) for loss in found]
            torch.cuda.synchronize()
            yield found

    replays_both_passes(gr.graphed, loop)


@pytest.mark.parametrize("whole", [True, False])
def test_a_compiled_model(whole):
    def loop(wrap):
        model = trainable("cuda", nn.LayerNorm(4))
        forward, optimizer = torch.compile(model), gr.capturable(torch.optim.AdamW(model.parameters()))
        step = wrap(whole_step(forward, optimizer)) if whole else whole_step(wrap(forward), optimizer)
        for _ in range(STEPS + 4):
            yield step(randn("cuda")), gradients(model)

    if whole:
        replays(gr.graphed, loop)
    else:
        falls_back(gr.graphed, loop, "gradients", "whole step")


@pytest.mark.parametrize("whole", [True, False])
def test_memory_goes_with_the_wrapper(whole):
    def cycle():
        model = nn.Sequential(*(nn.Linear(512, 512) for _ in range(4))).cuda()
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        fast = gr.graphed(whole_step(model, optimizer) if whole else model)
        for _ in range(6):
            (fast if whole else whole_step(fast, optimizer))(randn("cuda", 256, 512))
        assert gr.report(fast).replays == 4
        del model, optimizer, fast
        gc.collect()
        torch.cuda.empty_cache()
        return torch.cuda.memory_reserved()

    assert cycle() >= max(cycle(), cycle())


def test_the_gathering_kernel_copies_each_piece_and_no_more():
    sources = [torch.randint(1, 255, (size,), dtype=torch.uint8, device="cuda") for size in (1, 16, 4097, 50_000)]
    block, starts = torch.zeros(1 << 17, dtype=torch.uint8, device="cuda"), (0, 256, 512, 8192)
    pieces = [(each.data_ptr(), start, len(each)) for each, start in zip(sources, starts, strict=True)]
    memory = TensorMemory(block.device)
    memory.gatherer(pieces)(block.data_ptr(), 0)
    for each, start, end in zip(sources, starts, (*starts[1:], None), strict=True):
        assert torch.equal(block[start : start + len(each)], each) and not block[start + len(each) + 15 : end].any()
