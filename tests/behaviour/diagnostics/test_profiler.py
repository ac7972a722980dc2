"""Graphed functions in PyTorch's profiler."""

import pytest
import torch
from helpers import counts
from helpers.pytorch import network, randn

import graphreplay as gr


@pytest.mark.parametrize("bucketed", [False, True])
def test_each_replay_shows_once_under_its_name_in_the_profiler(graphed, device, bucketed):
    model, buckets = network(device), gr.Buckets({"n": (4,)}, {"input": "n _"}, "n _") if bucketed else None
    fast = graphed(model, buckets=buckets)
    for _ in range(5):
        fast(randn(device))
    replays, x = counts(fast)[1], randn(device)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        results = [fast(x), fast(x * 2)]
    assert [event.name for event in profile.events()].count("Sequential.forward") == 2
    assert counts(fast)[1] == replays + 2
    torch.testing.assert_close(results, [model(x), model(x * 2)])


def test_a_capture_under_the_profiler(graphed, device):
    inner = graphed(lambda x: x.sin())
    inner(randn(device))
    outer = graphed(lambda x: inner(x) + 1, strict=True)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]):
        for x in [randn(device) for _ in range(5)]:
            torch.testing.assert_close(outer(x), x.sin() + 1)
    assert counts(outer) == (1, 3, 2)


@pytest.mark.gpu
def test_the_profiler_shows_the_kernels_under_the_functions_name():
    @gr.graphed
    def wave(x):
        return x.sin().cos()

    x = torch.ones(4, device="cuda")
    [wave(x) for _ in range(4)]
    with torch.profiler.profile() as profile:
        wave(x)
        torch.cuda.synchronize()
    events = profile.events()
    assert any(event.name == "wave" for event in events) and gr.report(wave).replays == 3
    assert any(event.name == "wave" and event.device_type.name == "CUDA" for event in events)
