"""Convolutions in the channels-last layout: the rewriting on both devices, and its trial and its use on a GPU."""

import os
import random

import pytest
import torch
import torch.nn.functional as F
from helpers import Twins
from torch import nn

from fusion.running import Compiled
from graphreplay.frameworks.torch.fusion import channels_last, layout_trial
from graphreplay.ir.program import Op
from graphreplay.passes.fusion.views import is_row_major

SEEDS = range(int(os.environ.get("GRAPHREPLAY_FUSION_SEEDS", "16")))


@pytest.fixture
def rewritten(monkeypatch):
    """`rewritten(function, *tensors)`, as if every wide filter made cuDNN convert, in float32 too."""
    monkeypatch.setattr(channels_last, "_DTYPES", [torch.float32])
    monkeypatch.setattr(channels_last, "_converts", lambda op: op.args[1].shape[2:] != (1, 1))

    def compiled(function, *tensors, keeps_bits=lambda op: True):
        return Compiled(function, *tensors, rewrite=lambda x: channels_last.to_channels_last(x, keeps_bits)[0])

    return compiled


def convolutions(compiled):
    return [each for each in compiled.program.body if each.name == "convolution"]


def a_step(rng, x, y, wide, narrow, bias):
    """On images of one shape, with arithmetic that is exact."""
    return rng.choice([
        *[lambda: F.conv2d(x, wide, padding=1).clamp(-3, 3), lambda: F.conv2d(x, narrow, bias).clamp_(-3, 3)] * 3,
        lambda: F.conv2d(x, wide[:, :2].contiguous(), padding=1, groups=2).sign(),
        lambda: F.conv2d(x, F.conv2d(y, narrow).sign().repeat(2, 1, 1, 1)[..., :3, :3].contiguous(), padding=1).sign(),
        lambda: F.conv_transpose2d(x, wide, padding=1).sign(),
        lambda: (x + y).relu_().clamp(max=3),
        lambda: x.add_(y.clone()).clamp_(-3, 3),
        lambda: (x[:, 1:3].neg_(), x)[1],
        lambda: (x.view(-1)[::3].fill_(1) if x.is_contiguous() else x, x)[1],
        lambda: x.cumsum_(1).clamp_(-3, 3),
        lambda: torch.neg(y, out=x) if x is not y and x.data_ptr() != y.data_ptr() else x,
        lambda: (wide.neg_(), x)[1],
        lambda: torch.cat([x[:, 2:], y[:, :2]], 1),
        lambda: torch.cat([x, y], 1)[:, 2:6].contiguous(),
        lambda: x.transpose(2, 3).contiguous(),
        lambda: x.flatten(1).flip(1).view_as(x),
        lambda: (x - x.sum((2, 3), keepdim=True)).clamp(-3, 3),
        lambda: F.max_pool2d(x, 3, 1, 1),
        lambda: (F.max_pool2d(x, 3, 1, 1, return_indices=True)[1] % 3).to(x.dtype),
        lambda: x.sort(1).values,
        lambda: F.batch_norm(x, bias, torch.ones_like(bias), bias, bias).round_().clamp_(-3, 3),
        lambda: torch._foreach_add([x], [y])[0].sign(),
        lambda: x.double().float(),
    ])()  # fmt: skip


@pytest.mark.parametrize("seed", SEEDS)
def test_a_generated_network_gives_the_plain_results_and_writes(rewritten, device, seed):
    def network(first, *weights):
        rng, values = random.Random(seed), [F.conv2d(first, weights[0], padding=1).sign(), first]
        for _ in range(30):
            values.append(a_step(rng, rng.choice(values[-3:]), rng.choice(values), *weights))
        return [values[0] + values[-1], *rng.sample(values, 3)]

    generator, shapes = torch.Generator().manual_seed(seed), [(2, 4, 6, 6), (4, 4, 3, 3), (4, 4, 1, 1), (4,)]
    tensors = [torch.randint(-2, 3, each, generator=generator).float().to(device) for each in shapes]
    trials = [lambda op: True, lambda op: "pool" not in op.name, lambda op: op.args[2] is None]
    compiled = rewritten(network, *tensors, keeps_bits=trials[seed % 3])
    assert any(not is_row_major(each.results) for each in convolutions(compiled))
    for got, expected in zip(compiled.run(), compiled.expected, strict=True):
        assert torch.equal(got, expected) and got.stride() == expected.stride(), compiled.program


def residual_block(x, wide, narrow):
    inner = F.conv2d(x, wide, padding=1).relu_()
    return [F.conv2d(F.conv2d(inner, narrow).add_(inner).relu_(), wide).relu()]


def operands():
    return torch.ones(1, 4, 6, 6), torch.ones(4, 4, 3, 3), torch.ones(4, 4, 1, 1)


def test_the_layout_changes_only_at_the_ends(rewritten):
    compiled = rewritten(residual_block, *operands())
    copied = [op.args[0].shape for group in compiled.groups for op in group.ops if op.name == "clone"]
    assert not any(is_row_major(each.args[0]) for each in convolutions(compiled))
    assert sorted(set(copied)) == [(1, 4, 6, 6), (4, 4, 3, 3)] and copied.count((1, 4, 6, 6)) == 1


def test_a_batch_norm_keeps_its_layout_but_stores_nothing_in_it(rewritten):
    def function(x, wide, narrow):
        return [F.conv2d(F.batch_norm(F.conv2d(x, wide), narrow[0, :, 0, 0], narrow[1, :, 0, 0]).relu_(), narrow).neg()]

    compiled = rewritten(function, *operands())
    (group,) = (each for each in compiled.groups if "batch_norm" in each.name)
    assert all(is_row_major(op.args[0]) for op in group.ops if "batch_norm" in op.name)
    assert group.makes == (convolutions(compiled)[1].args[0].buffer,) == (group.ops[-1].results.buffer,)
    assert not is_row_major(group.ops[-1].results) and torch.allclose(compiled.run()[0], compiled.expected[0])


def test_a_convolution_that_fails_its_trial_stays_as_it_is(rewritten):
    compiled = rewritten(residual_block, *operands(), keeps_bits=lambda op: op.args[1].shape[2:] != (1, 1))
    assert [is_row_major(each.args[0]) for each in convolutions(compiled)] == [False, True, False]
    assert torch.equal(compiled.run()[0], compiled.expected[0])


def test_an_op_for_lists_gets_the_layout_that_it_was_recorded_with(rewritten):
    compiled = rewritten(lambda x, wide, _: torch._foreach_mul([F.conv2d(x, wide, padding=1)], [x]), *operands())
    (op,) = (op for group in compiled.groups for op in group.ops if op.name == "_foreach_mul")
    assert all(map(is_row_major, op.operands)) and not is_row_major(convolutions(compiled)[0].results)


def test_a_convolution_that_ran_with_other_settings_stays_as_it_is(rewritten):
    def function(*tensors):
        with torch.backends.cudnn.flags(enabled=False):
            return residual_block(*tensors)

    assert all(is_row_major(each.args[0]) for each in convolutions(rewritten(function, *operands())))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("filters", [(2, 8, 1, 1), (2, 3, 3, 3)], ids=str)
@pytest.mark.parametrize("is_reversed", [False, True])
def test_the_trial_sees_the_order_of_a_sum_through_its_rounding(dtype, filters, is_reversed):
    def convolve(x, weight, *_):
        terms = (F.unfold(x.float(), filters[2:])[:, None] * weight.float().flatten(1)[..., None]).unbind(2)
        return sum(terms[:: -1 if is_reversed and not x.is_contiguous() else 1]).to(dtype)

    tensors = torch.ones(1, filters[1], 3, 3, dtype=dtype), torch.ones(filters, dtype=dtype)
    (op,) = Compiled(lambda x, weight: [F.conv2d(x, weight)], *tensors).recorded.body
    imitation = Op(name=op.name, source=op.source, target=convolve, args=op.args)
    assert layout_trial.keeps_bits(imitation, torch.device("cpu")) != is_reversed


def replayed_network():
    layers = [nn.Conv2d(64, 64, 3, padding=1, bias=False), nn.BatchNorm2d(64), nn.ReLU(True), nn.Conv2d(64, 64, 1)]
    model = nn.Sequential(*layers, nn.MaxPool2d(3, 1, 1), *layers, nn.Tanh()).cuda().half().eval().requires_grad_(False)
    both = Twins.of(model, lambda: [torch.randn(1, 64, 28, 28, device="cuda").half()], device="cuda", tolerance=0)
    both.replays()
    return model, both


@pytest.mark.gpu
def test_a_network_replays_channels_last_and_follows_its_weights():
    model, both = replayed_network()
    assert any(note.startswith("channels-last") for note in both.report.graphs[0].passes), both.report.graphs[0].passes
    model[0].weight.data.neg_()
    x, replays = torch.randn(1, 64, 28, 28, device="cuda").half(), both.report.replays
    assert torch.equal(result := both.fast(x), model(x)) and result.is_contiguous()
    assert both.report.replays == replays + 1


@pytest.mark.gpu
def test_a_layout_that_spoils_the_graph_leaves_it_fused(monkeypatch):
    monkeypatch.setattr(channels_last._Rewriter, "_as_recorded", lambda self, view, user: view)
    monkeypatch.setattr(layout_trial, "keeps_bits", lambda op, device: op.name == "convolution")
    notes = replayed_network()[1].report.graphs[0].passes
    assert "not channels-last: its results differed in a trial" in notes
    assert any(note.startswith("fused") for note in notes)
