"""Generated programs with changing numbers, reads, appends and host data behave as they do plainly.

GRAPHREPLAY_HOST_EXAMPLES sets how many are tried for each subject.
"""

import math
import os
import random
from collections import Counter, deque
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from helpers import assert_same

import graphreplay as gr

from .host_programs import CHANGES, SUBJECTS, host_program

EXAMPLES = int(os.environ.get("GRAPHREPLAY_HOST_EXAMPLES", "12"))
CALLS = 30

pytestmark = pytest.mark.filterwarnings("ignore::graphreplay.FallbackWarning")


class World:
    """One copy of a program, with its state and all that its calls were given and have returned."""

    def __init__(self, source, names, device, wrap):
        self._names, self._device, self._values = names, device, np.random.default_rng(0)
        self.state = SimpleNamespace(total=self._tensor().to(device), mean=self._tensor(), array=self._array())
        vars(self.state).update(steps=0, wins=0, rate=0.75, sums={"loss": 0.5}, last=None)
        self.state.history, self.state.recent, self.calls = [], deque(maxlen=3), []
        scope = {"__name__": "generated_program", "math": math, "np": np, "torch": torch, "state": self.state}
        exec(compile(source, "<generated program>", "exec"), scope)
        self.function = wrap(scope["program"])

    def call(self, change):
        exec(change, {"state": self.state})
        given = {"x": self._tensor().to(self._device), "batch": self._tensor(), "array": self._array()}
        given |= {"share": self._values.random(), "index": len(self.calls) + 2}
        arguments = [given[name] for name in self._names]
        torch.manual_seed(len(self.calls))
        result = self.function(*arguments)
        self.calls.append({"result": result, "arguments": arguments, "next draw": torch.rand(1, device=self._device)})

    def _array(self):
        return self._values.uniform(-1, 1, (3, 4)).astype(np.float32)

    def _tensor(self):
        return torch.tensor(self._array())


def loosely(value):
    """Floats and arrays become tensors, which may differ by a rounding error. Their types must still be the same."""
    if type(value) in (float, np.ndarray):
        return type(value), torch.tensor(np.array(value))
    if type(value) is dict:
        return {key: loosely(each) for key, each in value.items()}
    return (type(value), *map(loosely, value)) if type(value) in (list, tuple, deque) else value


def compare(source, names, changes, device, wrap):
    """Makes one call after each change. Returns what `wrap` made."""
    worlds = World(source, names, device, wrap), World(source, names, device, lambda function: function)
    try:
        for number, change in enumerate(changes):
            for world in worlds:
                world.call(change)
            seen = (loosely({"state": vars(each.state), **each.calls[-1]}) for each in worlds)
            assert_same(*seen, f"call {number}", 1e-4)
        assert_same(*(loosely(each.calls) for each in worlds), "earlier calls", 1e-4)
    except Exception as error:
        raise AssertionError(f"{error}\n{source}after {dict(enumerate(changes))}") from error
    return worlds[0].function


def play(seed, subject, device, graphed):
    choices = random.Random(f"{subject} {seed}")
    source, names = host_program(choices, subject)
    usual = choices.choice(["", "", choices.choice(CHANGES)])
    changes = [choices.choice(CHANGES) if number % 9 == 8 else usual for number in range(CALLS)]
    return gr.report(compare(source, names, changes, device, graphed(warmup=choices.choice([2, 2, 1, 0]))))


@pytest.mark.parametrize("subject", SUBJECTS)
def test_generated_programs_match_eager(device, graphed, subject):
    reports = [play(seed, subject, device, graphed) for seed in range(EXAMPLES)]
    assert all(each.replays + each.eager_calls == CALLS for each in reports)
    # A library that always ran plainly would pass every comparison.
    replays = [each.replays for each in reports]
    summary = f"replays: {replays}, fallbacks: {Counter(reason.kind for each in reports for reason in each.reasons)}"
    print(summary)
    assert sum(replays) >= 0.6 * CALLS * EXAMPLES, summary


def test_an_array_that_was_read_before_a_branch_outlives_later_calls(device, graphed):
    source = "def program(x):\n    return [(x * 2).cpu().numpy(), x + 1 if x.sum().item() > -99 else x]\n"
    assert gr.report(compare(source, ["x"], [""] * 8, device, graphed)).replays


FAULTS = {
    "frozen number": (lambda function: lambda x, share: function(x, 0.5), r"\['last'\]"),
    "number of another type": (lambda function: lambda x, share: function(x, np.float64(share)), "float64"),
    "ran twice": (lambda function: lambda *given: function(*given) and function(*given), r"\['history'\]"),
    "stale read": (lambda function: lambda x, share: function(x * 0, share), r"\['result'\]"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_comparison_notices(device, fault):
    wrap, message = FAULTS[fault]
    source = "def program(x, share):\n    state.last = share\n    state.history.append(1)\n    return [x.tolist()]\n"
    compare(source, ["x", "share"], [""], device, lambda function: function)
    with pytest.raises(AssertionError, match=message):
        compare(source, ["x", "share"], [""], device, wrap)
