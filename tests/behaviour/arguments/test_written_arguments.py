"""An argument gets back only the elements that the call wrote."""

import pytest
import torch

import graphreplay as gr
from graphreplay.frameworks.torch.memory import TensorMemory
from graphreplay.function.serving.padding import Padding
from graphreplay.ir.spans import Region
from graphreplay.rehearsal.memory import HostMemory
from graphreplay.runtime.inputs import StaticInputs

DTYPES = [torch.bool, torch.int16, torch.bfloat16, torch.float32, torch.float64, torch.complex128]
VIEWS = {
    "whole": lambda t: t,
    "offset": lambda t: t[1:],
    "gaps": lambda t: t[::2, 1::3],
    "transposed": lambda t: t.T,
    "expanded": lambda t: t[:, None].expand(-1, 2, -1),
}


@pytest.mark.parametrize("view", VIEWS)
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_a_partial_write_reaches_the_caller(pair, rand, dtype, view):
    def step(x, y):
        x[1][..., :2][(0,) * (x.dim() - 2)].copy_(y)
        return x.clone()

    pair(step, optimize=False).replays(lambda: (VIEWS[view]((rand(7, 301) * 3).to(dtype)), (rand(2) * 3).to(dtype)))


def test_a_write_of_minus_zero_reaches_the_caller(pair, device):
    twins = pair(lambda x: x[:1].neg_().sum(), optimize=False)
    _, (x,) = twins.replays(lambda: (torch.zeros(2, device=device),))
    assert x.signbit().tolist() == [True, False]


def test_a_write_by_someone_else_between_the_copies_stays(device):
    x = torch.zeros(2, 4, device=device)
    inputs = StaticInputs([x], set(), (TensorMemory if x.is_cuda else HostMemory)(x.device))
    inputs.plan({0}, set(), Region(()), Region(()))
    inputs.loader([0])([x], 0)
    inputs.arrays[0][0], x[1] = 1, 2
    inputs.storer([0])([x], 0)
    assert x.tolist() == [[1] * 4, [2] * 4]


@pytest.mark.gpu
def test_a_skipped_overwrite_leaves_another_streams_write():
    def step(slots, x):
        gr.cond(x[0] > 99, lambda x: slots.copy_(x.expand(2, 8))[0] * 1, torch.neg, x)
        torch.cuda._sleep(100_000_000)
        return slots[0] + x

    fast, slots, side = gr.graphed(step, strict=True), torch.zeros(2, 8, device="cuda"), torch.cuda.Stream()
    for turn in range(6):
        x = torch.randn(8, device="cuda")
        y = fast(slots, x)
        with torch.cuda.stream(side):
            torch.cuda._sleep(20_000_000)
            slots[1].fill_(turn)
        torch.cuda.synchronize()
        assert torch.equal(y, x) and slots[1].tolist() == [turn] * 8
    assert gr.report(fast).replays == 4


def test_a_write_through_data_leaves_the_version(graphed, rand):
    fast = graphed(lambda x: x.data.mul_(2) + 1)
    for _ in range(6):
        before = (x := rand()).clone()
        assert torch.equal(fast(x), before * 2 + 1) and torch.equal(x, before * 2) and x._version == 0
    assert gr.report(fast).replays


def test_a_padded_argument_gets_back_only_its_changes(graphed, rand, monkeypatch):
    fast = graphed(lambda x: x[:, 0].mul_(2) + 1, buckets=gr.Buckets({"n": (8,)}, {"x": "n _"}, "n"))
    for _ in range(12):
        fast(rand(5, 2))
    x, finish = rand(5, 2), Padding.finish
    want = torch.stack([x[:, 0] * 2, torch.full_like(x[:, 1], 7)], 1)
    monkeypatch.setattr(Padding, "finish", lambda *args: (x.data[:, 1].fill_(7), finish(*args))[1])
    replays = gr.report(fast).replays
    fast(x)
    assert torch.equal(x, want) and gr.report(fast).replays == replays + 1
