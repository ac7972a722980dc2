"""Wrappers deep-copy and pickle, without their graphs."""

import copy
import io
import pickle

import pytest
import torch
from helpers import CALLS, assert_replays, counts
from helpers.pytorch import network

import graphreplay as gr


def through_torch_save(value):
    file = io.BytesIO()
    torch.save(value, file)
    file.seek(0)
    return torch.load(file, weights_only=False)


def through_pickle(value):
    return pickle.loads(pickle.dumps(value))


@pytest.fixture(params=[copy.deepcopy, through_pickle, through_torch_save])
def duplicate(request):
    return request.param


def cube(x):
    return x**3


@gr.graphed
def decorated(x):
    return x + 1


class Gain:
    def __init__(self, gain):
        self.gain = gain

    def plain(self, x):
        return x * self.gain

    apply = gr.graphed(plain)


def test_a_function_keeps_its_options_and_loses_its_graphs(graphed, rand, duplicate):
    fast = graphed(cube, warmup=4)
    assert_replays(fast, cube, rand)
    twin = duplicate(fast)
    assert counts(twin) == (0, 0, 0)
    assert_replays(twin, cube, rand)
    assert counts(twin) == counts(fast) == (1, CALLS - 4, 4)


def test_a_decorated_function_pickles_by_name():
    assert through_pickle(decorated) is decorated


@pytest.mark.parametrize("wrap", ["module", "forward"])
def test_a_copied_module_has_its_own_weights_and_graphs(graphed, device, rand, duplicate, wrap):
    fast = network(device)
    plain, changed = copy.deepcopy(fast), copy.deepcopy(fast)
    if wrap == "module":
        fast = graphed(fast)
    else:
        fast.forward = graphed(fast.forward)
    assert_replays(fast, plain, rand)
    twin = duplicate(fast)
    assert list(twin.state_dict()) == list(plain.state_dict())
    for model in (twin, changed):
        model[0].weight.neg_()
    assert_replays(twin, changed, rand)
    assert_replays(fast, plain, rand)
    assert counts(twin) == (1, CALLS - 2, 2)
    assert counts(fast) == (1, 2 * CALLS - 2, 2)


def test_the_original_of_a_wrapped_module_copies_as_a_plain_one(graphed, device, rand, duplicate):
    model = network(device)
    assert_replays(graphed(model), model, rand)
    with pytest.raises(gr.InputError):
        gr.report(duplicate(model))


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy, through_pickle])
@pytest.mark.usefixtures("backend_in_environment")
def test_an_instance_with_a_graphed_method(rand, duplicate):
    first = Gain(rand())
    assert_replays(first.apply, first.plain, rand)
    second = duplicate(first)
    second.gain = rand()
    assert_replays(second.apply, second.plain, rand)
    assert counts(first.apply) == counts(second.apply) == (1, CALLS - 2, 2)
