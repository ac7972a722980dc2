"""Functions that cannot replay, around modules that can."""

import random

from helpers import assert_same
from helpers.pytorch import network
from torch import nn

import graphreplay as gr

SETTLED = 20  # calls, for a few levels of modules to give way


def noisy(model):
    return lambda x: model(x + random.random())


class Filtering(nn.Module):
    """Its own shapes depend on data, and those of its two networks do not."""

    def __init__(self, device):
        super().__init__()
        self.first, self.second = network(device), network(device)

    def forward(self, x):
        y = self.first(x)
        return self.second(y) + y[y > 0].sum()


def replays_in_part(fast, plain, make, calls=SETTLED):
    """Both agree on each new `make()`, and parts replay in the last two calls. Returns the parts' names."""
    for index in range(calls):
        if index == calls - 2:
            before = gr.report(fast)
        x, state = make(), random.getstate()
        want = plain(x)
        random.setstate(state)
        assert_same(fast(x), want)
    after = gr.report(fast)
    assert (after.partial_calls, after.eager_calls) == (before.partial_calls + 2, before.eager_calls + 2), after
    return sorted(name for name, replays in after.parts.items() if replays > before.parts.get(name, 0))


def twins_replay_in_part(twins, calls=SETTLED):
    for _ in range(calls - 2):
        twins.call()
    before = twins.report.partial_calls
    twins.call(), twins.call()
    assert twins.report.partial_calls == before + 2, twins.report
    return sorted(twins.report.parts)
