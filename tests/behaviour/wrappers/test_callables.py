"""Functions, methods and modules can be wrapped, and the wrapper passes for the original."""

import functools
import inspect

import pytest
import torch
from helpers import CALLS, assert_same, counts, network
from torch import nn

import graphreplay as gr


def affine(x: torch.Tensor, scale: float = 2.0, *, shift: float = 1.0) -> torch.Tensor:
    """Scale and shift."""
    return x * scale + shift


def assert_replays(fast, plain, rand, wrapper=None):
    wrapper = fast if wrapper is None else wrapper
    for _ in range(CALLS):
        x, replays = rand(), gr.report(wrapper).replays
        assert_same(fast(x), plain(x))
    assert gr.report(wrapper).replays == replays + 1, gr.report(wrapper)


def test_two_plain_calls_then_one_capture_then_replays(pair):
    both = pair(affine)
    for expected in [(0, 0, 1), (0, 0, 2), (1, 1, 2), (1, 2, 2), (1, 3, 2)]:
        both.call()
        assert counts(both.fast) == expected


def test_decorator_with_options(graphed, rand):
    @graphed(warmup=1)
    def fast(x):
        return affine(x)

    assert_replays(fast, affine, rand)
    assert counts(fast) == (1, CALLS - 1, 1)


def test_bare_decorator(graphed, rand, monkeypatch):
    monkeypatch.setenv("GRAPHREPLAY_BACKEND", graphed.keywords["backend"])

    @gr.graphed
    def fast(x):
        return affine(x)

    assert_replays(fast, affine, rand)


def test_function_keeps_its_name_signature_and_attributes(graphed):
    def tagged(x, y=1):
        """Text."""

    tagged.tag = "old"
    fast = graphed(tagged)
    for name in ("__name__", "__qualname__", "__doc__", "__module__", "tag"):
        assert getattr(fast, name) == getattr(tagged, name)
    assert inspect.signature(graphed(affine)) == inspect.signature(affine)
    assert inspect.unwrap(fast) is tagged
    fast.tag = "new"
    assert tagged.tag == "new"
    assert not hasattr(fast, "missing")


class Scaler:
    def __init__(self, scale):
        self.scale = scale

    def __call__(self, x):
        return x * self.scale


@pytest.mark.parametrize(
    "function",
    [torch.tanh, torch.Tensor.exp, functools.partial(affine, scale=3.0), Scaler(3.0), Scaler(4.0).__call__],
    ids=["builtin", "method descriptor", "partial", "callable object", "bound method"],
)
def test_any_callable(pair, function):
    pair(function).replays()


def test_keywords_named_like_the_wrappers_own_parameters(pair, rand):
    both = pair(lambda self, function, args, kwargs: self + function * args - kwargs)
    both.replays(lambda: {"self": rand(), "function": rand(), "args": rand(), "kwargs": rand()})


def test_a_wrong_call_raises_as_the_plain_one_does(pair, rand):
    both = pair(affine)
    both.replays()
    for _ in range(CALLS):
        with pytest.raises(TypeError, match="unexpected keyword argument 'bias'"):
            both.fast(rand(), bias=1)


def test_a_method_has_graphs_per_instance(graphed, rand):
    class Gain(Scaler):
        @graphed
        def apply(self, x):
            return x * self.scale

    small, large = Gain(rand()), Gain(rand())
    assert_replays(small.apply, small, rand)
    assert counts(large.apply) == (0, 0, 0)
    assert_replays(large.apply, large, rand)
    assert_replays(small.apply, small, rand)
    assert counts(small.apply)[0] == counts(large.apply)[0] == 1
    assert list(inspect.signature(small.apply).parameters) == ["x"]
    x = rand()
    assert_same(Gain.apply(large, x), large(x))


def test_a_method_of_a_class_with_slots(graphed, rand):
    class Gain:
        __slots__ = ("scale",)

        @graphed
        def apply(self, x):
            return x * self.scale

    for scale in (2.0, 3.0, 4.0):
        gain = Gain()
        gain.scale = scale
        assert_replays(gain.apply, Scaler(scale), rand)
        del gain


def test_methods_of_instances_that_compare_equal(graphed, rand):
    class Gain(Scaler):
        def __eq__(self, other):
            return True

        @graphed
        def apply(self, x):
            return x * self.scale

    for gain in [Gain(2.0), Gain(3.0)]:
        assert_replays(gain.apply, gain, rand)


def test_an_override_that_calls_a_graphed_method(graphed, rand):
    class Base:
        @graphed
        def apply(self, x):
            return x * 2

    class Derived(Base):
        @graphed
        def apply(self, x):
            return super().apply(x) + 1

    assert_replays(Derived().apply, affine, rand)


@pytest.mark.parametrize("outermost", [True, False])
def test_static_and_class_methods(graphed, rand, outermost):
    def decorate(kind, function):
        return graphed(kind(function)) if outermost else kind(graphed(function))

    class Base:
        scale = 2.0
        static = decorate(staticmethod, lambda x: x * 5.0)
        of_class = decorate(classmethod, lambda cls, x: x * cls.scale)

    class Derived(Base):
        scale = 3.0

    assert_replays(Base().static, Scaler(5.0), rand)
    assert_replays(Base.of_class, Scaler(2.0), rand)
    assert_replays(Derived().of_class, Scaler(3.0), rand)


def test_wrapping_twice_is_wrapping_once(graphed, device, rand):
    for plain in (affine, network(device)):
        assert_replays(graphed(graphed(plain)), plain, rand)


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
