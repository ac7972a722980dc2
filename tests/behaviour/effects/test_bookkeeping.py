"""State as trainers keep it: copied by each call, reset between epochs, and changed by the loop around the call."""

import copy
import dataclasses
import functools
import itertools
import operator
import random
from types import SimpleNamespace

import pytest
import torch
from helpers import CALLS, assert_same, counts, kinds

import graphreplay as gr


def scaled(x, gain):
    return x * gain


@dataclasses.dataclass
class Settings:
    apply: functools.partial
    extra: SimpleNamespace


def test_a_returned_partial_is_made_anew(graphed, rand):
    fast, xs = graphed(lambda x: functools.partial(operator.mul, x + 1)), [rand() for _ in range(CALLS)]
    results = [fast(x) for x in xs]
    assert_same([each(2) for each in results], [(x + 1) * 2 for x in xs])
    assert counts(fast)[1] >= CALLS - 2


def test_a_new_partial_for_each_call_is_data(pair, rand):
    twins = pair(lambda x, apply: apply(x))
    for function in (scaled, lambda x, gain: x + gain):
        twins.replays(lambda function=function: (rand(), functools.partial(function, gain=rand())), calls=2 * CALLS)


@pytest.mark.falls_back("host_random")
def test_such_a_partial_hides_no_random_number(graphed, rand):
    fast, generator = graphed(lambda x, draw: x * draw()), random.Random(0)
    for value in itertools.islice(iter(random.Random(0).random, None), 2 * CALLS):
        assert_same(fast(x := rand(), functools.partial(generator.random)), x * value)


@pytest.mark.falls_back("io")
def test_such_a_partial_hides_no_output(graphed, rand, capsys):
    fast = graphed(lambda x, say: (say(), x + 1))
    for _ in range(2 * CALLS):
        fast(rand(), functools.partial(print, "step"))
    assert capsys.readouterr().out.count("step") == 2 * CALLS


def test_objects_inside_state_that_each_call_copies(stateful):
    def step(state, x):
        state.settings = copy.deepcopy(state.settings)
        return state.settings.apply(x) + state.settings.extra.shift

    twins = stateful(step, lambda: {"settings": Settings(functools.partial(scaled, gain=2), SimpleNamespace(shift=1))})
    twins.follows(lambda state: state.settings.apply.keywords.update(gain=3))
    twins.follows(lambda state: setattr(state.settings.extra, "shift", 5))


@pytest.mark.falls_back("changing_state")
def test_a_write_that_the_caller_takes_back_is_not_blamed(graphed, rand):
    state = SimpleNamespace(size=None, box=[lambda: 1])

    @graphed
    def step(x):
        state.size, state.box = len(x), [lambda: 1]
        return x + 1

    for _ in range(2 * CALLS):
        state.size = None
        step(rand())
    assert "state.box" in gr.report(step).reasons[0].message


def test_the_last_batch_of_an_epoch_comes_to_replay(stateful, rand, device):
    def step(state, x):
        state.count += 1
        return x * state.count + state.offset

    def start_epoch(state):
        state.count, state.offset = 0, torch.randn((), device=device)

    twins = stateful(step)
    for _ in range(8):
        twins.change(start_epoch)
        for _ in range(CALLS):
            twins.call()
        before = counts(twins.fast)
        twins.call(lambda: (rand(2, 4),))
    assert counts(twins.fast) == (before[0], before[1] + 1, before[2])


def test_a_new_shape_knows_what_the_loop_changes(stateful, rand):
    twins = stateful(lambda state, x: x * state.step + state.batch.sum(), lambda: {"step": 0})

    def advance(state):
        state.step, state.batch = state.step + 1, torch.randn_like(like)

    like = rand()
    for rows, calls in ((3, CALLS), (5, 3)):
        for _ in range(calls):
            twins.change(advance)
            replays = twins.report.replays
            twins.call(lambda rows=rows: (rand(rows, 4),))
        assert twins.report.replays == replays + 1


def test_no_graph_is_captured_anew_once_an_unread_attribute_is_ignored(stateful):
    twins = stateful(lambda state, x: x * state.gain, lambda: {"gain": 2, "note": ""})
    captures = []
    for note in "abcd":
        twins.replays()
        twins.change(lambda state, note=note: setattr(state, "note", note))
        twins.replays()
        captures.append(twins.report.captures)
    assert captures == [2, 3, 3, 3]


def test_a_list_that_is_replaced_by_an_equal_one(stateful):
    twins = stateful(lambda state, x: x * state.gains[0], lambda: {"gains": [2]})
    for _ in range(4):
        twins.replays()
        twins.change(lambda state: setattr(state, "gains", [2]))
    assert twins.report.captures == 2
    twins.follows(lambda state: setattr(state, "gains", [3]))
    assert kinds(twins.fast) == []


def test_settings_that_another_signature_has_copied_stay_constants(stateful, rand):
    """Lightning does this to the records of `self.log`, with several validation loaders."""
    names = [f"record{n}" for n in range(12)]

    def step(state, x):
        for name in names if len(x) == 5 else ():
            setattr(state, name, dict(getattr(state, name).items()))
        return x * state.record0["gain"]

    twins = stateful(step, lambda: {name: {"gain": 2} for name in names})
    for _ in range(4):
        for rows in (3, 3, 3, 3, 3, 5):
            twins.call(lambda rows=rows: (rand(rows, 4),))
    before = counts(twins.fast)[1]
    for _ in range(CALLS):
        twins.call(lambda: (rand(5, 4),))
    assert counts(twins.fast)[1] >= before + CALLS - 2
