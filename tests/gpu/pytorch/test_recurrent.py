"""cuDNN's recurrent layers: the state of their dropout, and `flatten_parameters()` in `forward`."""

import pytest
import torch
from helpers.loops import STEPS, compare, gradients, replays, replays_both_passes, whole_step
from helpers.pytorch import randn
from torch import nn

import graphreplay as gr

pytestmark = pytest.mark.gpu


class Recurrent(nn.Module):
    def __init__(self, layer=nn.LSTM, flattens=False, **options):
        super().__init__()
        self.rnn, self.flattens = layer(8, 8, 2, **options), flattens

    def forward(self, x):
        if self.flattens:
            self.rnn.flatten_parameters()
        return self.rnn(x)[0]


def sequence():
    return randn("cuda", 5, 4, 8)


def training(model, fast):
    for _ in range(STEPS):
        model.zero_grad()
        y = fast(sequence())
        y.square().sum().backward()
        yield y, gradients(model)


@pytest.mark.parametrize(
    "options",
    [{"dropout": 0.3}, {"layer": nn.GRU, "dropout": 0.3, "flattens": True}, {"flattens": True, "bias": False}],
    ids=["dropout", "both", "flattening"],
)
def test_forward_and_backward(options):
    def loop(wrap):
        model = Recurrent(**options).cuda()
        return training(model, wrap(model))

    replays_both_passes(gr.graphed, loop, 1e-3)


def test_a_whole_step():
    def loop(wrap):
        model = Recurrent(dropout=0.3, flattens=True).cuda()
        step = wrap(whole_step(model, torch.optim.SGD(model.parameters(), 0.1)))
        return ((step(sequence()), gradients(model)) for _ in range(STEPS))

    replays(gr.graphed, loop, 1e-3)


@pytest.mark.parametrize("is_taken_elsewhere", [False, True])
def test_a_new_seed_is_followed(is_taken_elsewhere):
    def loop(wrap):
        model, other = (Recurrent(dropout=0.3).cuda() for _ in range(2))
        fast = wrap(model)
        yield from training(model, fast)
        torch.manual_seed(7)
        if is_taken_elsewhere:
            yield other(sequence()).detach()
        yield from training(model, fast)

    report = compare(gr.graphed, loop, 1e-3, fallbacks=[])
    assert report.captures == 2 and report.replays >= STEPS


def test_a_layer_without_dropout_leaves_the_state_of_another_alone():
    def loop(wrap):
        model, other = Recurrent().cuda(), Recurrent(dropout=0.3).cuda()
        fast = wrap(model)
        for _ in range(STEPS):
            first = fast(sequence())
            yield other(sequence()).detach()
            (first * fast(sequence())).sum().backward()
            yield gradients(model)

    replays(gr.graphed, loop, 1e-3)
