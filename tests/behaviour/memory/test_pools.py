"""Functions that share a pool, and the memory that graphs hold."""

import gc
import random

import pytest
import torch
from helpers import assert_same

import graphreplay as gr

FUNCTIONS = (lambda x: (x * 2).sin().cumsum(0), lambda x: (x + 1).exp().flip(0).tanh(), lambda x: x.cos() * x.sum())


@pytest.mark.parametrize("outputs", ["fresh", "borrowed"])
def test_any_call_order_is_safe(graphed, rand, outputs):
    pool, choices = gr.Pool(), random.Random(0)
    wrappers = [graphed(each, pool=pool, outputs=outputs) for each in FUNCTIONS]
    for _ in range(30):
        got = want = rand(choices.choice((64, 256)))
        for index in choices.choices(range(3), k=3):
            got, want = wrappers[index](got), FUNCTIONS[index](want)
        assert_same(got, want, tolerance=1e-4)
    assert all(gr.report(each).replays > 10 for each in wrappers)


def test_the_report_shows_the_bytes_held(graphed, rand):
    fast = graphed(FUNCTIONS[0])
    assert gr.report(fast).bytes_held == 0
    report = gr.precapture(fast, [(rand(1 << 18),)])
    assert 2 << 20 <= report.bytes_held <= 32 << 20 and "MiB held" in str(report)
    gr.release(fast)
    assert gr.report(fast).bytes_held == 0


def reserved():
    gc.collect()
    torch.cuda.synchronize()
    torch.cuda.empty_cache()
    return torch.cuda.memory_reserved()


def wide(x):
    """Its temporaries take 64 MiB each."""
    return (x[:, None] * x[None, :]).sin().sum(0)


@pytest.mark.gpu
def test_a_pool_is_shared_and_goes_with_its_last_graph():
    x, pool = torch.randn(4096, device="cuda"), gr.Pool()
    gr.precapture(gr.graphed(wide), [(x,)])
    before, wrappers = reserved(), [gr.graphed(wide, pool=pool) for _ in range(3)]
    held = [(gr.precapture(each, [(x,)]), reserved() - before)[1] for each in wrappers]
    assert held[0] >= 128 << 20 and held[2] < held[0] + (32 << 20)
    gr.release(wrappers[0])
    torch.testing.assert_close(wrappers[1](x + 1), wide(x + 1))
    for each in wrappers:
        gr.release(each)
    assert reserved() <= before + (4 << 20)


@pytest.mark.gpu
def test_functions_on_two_streams_take_turns_in_one_pool():
    pool, streams = gr.Pool(), [torch.cuda.Stream(), torch.cuda.Stream()]
    wrappers = [gr.graphed(wide, pool=pool) for _ in streams]
    for _ in range(8):
        xs, results = torch.randn(2, 4096, device="cuda"), []
        torch.cuda.synchronize()
        for fast, stream, x in zip(wrappers, streams, xs, strict=True):
            with torch.cuda.stream(stream):
                results.append(fast(x))
        torch.cuda.synchronize()
        assert_same(results, [wide(x) for x in xs], tolerance=1e-3)
    assert [gr.report(each).replays for each in wrappers] == [6, 6]


@pytest.mark.gpu
def test_eviction_makes_memory_reusable():
    fast, held = gr.graphed(lambda x: x.sin() * 2, max_graphs=2, warmup=1), []
    for number in range(10):
        for _ in range(3):
            fast(torch.randn((1 << 22) - number, device="cuda"))
        held.append(reserved())
    assert gr.report(fast).captures == 10 and max(held[5:]) <= max(held[:5])
