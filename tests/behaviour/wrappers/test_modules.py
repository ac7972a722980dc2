"""A wrapped module passes for the module, and shares its parameters and hooks."""

import inspect

import pytest
import torch
from helpers import CALLS, assert_replays, assert_same, counts
from helpers.pytorch import network
from torch import nn

import graphreplay as gr


def test_a_wrapped_module_passes_for_the_module(graphed, device):
    model = network(device, nn.BatchNorm1d(4))
    keys, text = list(model.state_dict()), repr(model)
    fast = graphed(model)
    assert isinstance(fast, nn.Sequential)
    assert list(fast.state_dict()) == list(model.state_dict()) == keys
    assert repr(fast) == text
    assert all(a is b for a, b in zip(fast.parameters(), model.parameters(), strict=True))
    assert (len(fast), fast[0]) == (len(model), model[0])
    assert inspect.signature(fast.forward) == inspect.signature(model.forward)
    assert fast.eval() is fast
    assert not model.training
    fast.note = "shared"
    assert model.note == "shared"


def test_the_original_module_stays_plain(graphed, device, rand):
    model = network(device)
    attributes = set(vars(model))
    fast = graphed(model)
    assert_replays(fast, model, rand)
    assert counts(fast) == (1, CALLS - 2, 2)
    assert type(model) is nn.Sequential
    assert set(vars(model)) == attributes
    with pytest.raises(gr.InputError):
        gr.report(model)


def test_a_slice_of_a_wrapped_sequential(graphed, device, rand):
    model = network(device)
    fast, x = graphed(model), rand()
    assert_replays(fast, model, rand)
    assert_same(fast[:2](x), model[:2](x))


def test_other_methods_of_a_module_reach_the_graphed_forward(graphed, device, rand):
    class Encoder(nn.Linear):
        def encode(self, x):
            return self(self.forward(x)).tolist()

    model = Encoder(4, 4).to(device).requires_grad_(False)
    fast = graphed(model)
    for _ in range(CALLS):
        x = rand()
        torch.testing.assert_close(torch.tensor(fast.encode(x)), torch.tensor(model.encode(x)))
    assert counts(fast) == (1, 2 * CALLS - 2, 2)


def test_forward_replaced_by_its_wrapper(graphed, device, rand):
    model = network(device)
    keys, plain = list(model.state_dict()), model.forward
    model.forward = graphed(model.forward)
    assert_replays(model, plain, rand)
    assert list(model.state_dict()) == keys


def test_forward_decorated_in_its_class(graphed, device, rand):
    class Layer(nn.Linear):
        @graphed
        def forward(self, x):
            return super().forward(x).relu()

    for layer in [Layer(4, 4).to(device).requires_grad_(False) for _ in range(2)]:
        assert_replays(layer, lambda x, layer=layer: (x @ layer.weight.T + layer.bias).relu(), rand)
        assert list(layer.state_dict()) == ["weight", "bias"]


def test_a_wrapped_module_as_a_child(graphed, device, rand):
    inner = network(device)
    plain, fast = nn.Sequential(inner, nn.ReLU()), nn.Sequential(graphed(inner), nn.ReLU())
    assert_replays(fast, plain, rand, wrapper=fast[0])
    assert list(fast.state_dict()) == list(plain.state_dict())
    fast.load_state_dict(nn.Sequential(network(device)).state_dict())
    assert_replays(fast, plain, rand, wrapper=fast[0])


def test_hooks_on_a_wrapped_module_fire_once_per_call(graphed, device, rand):
    fast, seen = graphed(network(device)), []
    fast.register_forward_hook(lambda module, args, result: seen.append(result))
    results = [fast(rand()) for _ in range(CALLS)]
    assert_same(seen, results)
    assert counts(fast) == (1, CALLS - 2, 2)


def test_wrapping_a_module_does_not_register_a_subclass(graphed, rand):
    names = []

    class Registered(nn.Tanh):
        def __init_subclass__(cls, *, name):
            names.append(name)

    class Layer(Registered, name="layer"):
        pass

    layer, seen = Layer(), []
    labels = {layer: "mine"}
    layer.register_forward_hook(lambda module, args, result: seen.append(labels[module]))
    fast = graphed(layer)
    for _ in range(4):
        x = rand()
        assert torch.equal(fast(x), x.tanh())
    assert (names, seen, counts(fast)) == (["layer"], ["mine"] * 4, (1, 2, 2))


def test_a_module_that_works_in_its_own_call(pair):
    class Direct(nn.Module):
        def __call__(self, x):
            return x.sin()

    pair(Direct()).replays()
