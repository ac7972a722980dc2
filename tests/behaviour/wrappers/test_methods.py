"""What works on a plain function, method or module raises nothing on a graphed one."""

import gc
import inspect
import json
import sys
import weakref

import pytest
import torch
from helpers import CALLS, assert_same, counts, kinds, network
from torch import nn

import graphreplay as gr

CONVERTERS = {"fx": torch.fx.symbolic_trace} | ({"script": torch.jit.script} if hasattr(torch.jit, "script") else {})


def replays(fast, plain, rand, wrapper=None):
    for _ in range(CALLS):
        assert_same(fast(x := rand()), plain(x))
    assert counts(wrapper or fast)[1] >= 2


@pytest.fixture
def scaler_class(graphed):
    class Scaler:
        def __init__(self, gain=2):
            self.gain = gain

        @graphed
        def apply(self, x):
            return x * self.gain

    return Scaler


def test_an_instance_keeps_only_its_own_attributes(scaler_class, rand):
    used, unused = scaler_class(), scaler_class()
    replays(used.apply, lambda x: x * 2, rand)
    assert json.dumps(vars(used)) == '{"gain": 2}'
    assert vars(used) == vars(unused)
    assert inspect.ismethod(used.apply)


def test_a_weak_method(scaler_class, rand):
    scaler = scaler_class()
    weak = weakref.WeakMethod(scaler.apply)
    replays(lambda x: weak()(x), lambda x: x * 2, rand, scaler.apply)
    del scaler
    gc.collect()
    assert weak() is None


def test_a_weak_method_of_a_wrapped_bound_method(graphed, device, rand):
    model, x = network(device), rand()
    assert_same(weakref.WeakMethod(graphed(model.forward))()(x), model(x))


@pytest.mark.parametrize("slots", [False, True])
def test_the_report_of_a_classs_method_sums_its_instances(graphed, rand, slots):
    class Doubler:
        __slots__ = ("__weakref__",) if slots else ("__dict__",)

        @graphed
        def apply(self, x):
            return x * 2

    instances = [Doubler() for _ in range(3)]
    for index in range(3):
        replays(instances[index].apply, lambda x: x * 2, rand)
    assert [graph.number for graph in gr.report(Doubler.apply).graphs] == [1, 2, 3]
    instances.pop()
    gc.collect()
    assert counts(Doubler.apply) == (3, 3 * (CALLS - 2), 6)
    assert len(gr.report(Doubler.apply).graphs) == 2
    gr.release(Doubler.apply)
    assert gr.report(instances[0].apply).graphs == []


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.parametrize("convert", CONVERTERS.values(), ids=CONVERTERS)
@pytest.mark.parametrize("nested", [False, True], ids=["root", "child"])
@pytest.mark.parametrize("how", ["module", "forward", "class"])
def test_scripting_and_symbolic_tracing(graphed, device, rand, convert, nested, how):
    class Layer(nn.Linear):
        @graphed
        def forward(self, x):
            return torch.addmm(self.bias, x, self.weight.t())

    layer = (Layer if how == "class" else nn.Linear)(4, 4).to(device).requires_grad_(False)
    if how == "module":
        layer = graphed(layer)
    elif how == "forward":
        layer.forward = graphed(layer.forward)
    model = nn.Sequential(layer, nn.Tanh()) if nested else layer
    replays(model, convert(model), rand, layer)
    converted = [convert(model) for _ in range(CALLS)][-1]
    layer.weight.neg_()
    replays(model, converted, rand, layer)
    assert kinds(layer) == []


def test_fx_sees_a_graphed_child_as_it_sees_the_plain_one(graphed):
    codes = [torch.fx.symbolic_trace(nn.Sequential(wrap(nn.Linear(4, 4)))).code for wrap in (graphed, lambda m: m)]
    assert codes[0] == codes[1]


@pytest.mark.filterwarnings("ignore::graphreplay.FallbackWarning")
@pytest.mark.parametrize("shape", [(1,), (3, 4)])
def test_a_dict_keyed_by_new_tensors(graphed, rand, shape):
    fast = graphed(lambda updates: [key - update for key, update in updates.items()])
    for _ in range(40):
        key, update = rand(*shape), rand(*shape)
        assert_same(fast({key: update}), [key - update])
    replays(lambda x: fast({key: x}), lambda x: [key - x], rand, fast)


@pytest.mark.filterwarnings("ignore::graphreplay.FallbackWarning")
def test_recursion_goes_as_deep_as_plain_code(graphed, rand):
    @graphed
    def descend(x, depth):
        return descend(x + 1, depth - 1) if depth else x

    limit = sys.getrecursionlimit()
    # Python 3.12 also limits calls through C.
    depth = min(limit - len(inspect.stack(0)) - 150, 400 if sys.version_info[:2] == (3, 12) else 800)
    for _ in range(4):
        assert_same(descend(x := rand().round(), depth), x + depth)
        with pytest.raises(RecursionError):
            descend(rand(), -1)
    assert sys.getrecursionlimit() == limit


@pytest.mark.filterwarnings("ignore::graphreplay.FallbackWarning")
def test_a_recursive_function_replays_from_its_third_call(graphed, rand):
    @graphed
    def descend(x, depth):
        return descend(x + 1, depth - 1) if depth else x

    for _ in range(4):
        assert_same(descend(x := rand().round(), 100), x + 100)
    assert counts(descend)[:2] == (1, 2)


def test_a_recursion_limit_that_the_body_sets_stays(graphed, rand):
    limit = sys.getrecursionlimit()
    fast = graphed(lambda x: (sys.setrecursionlimit(limit + 7), x + 1)[1], warmup=1)
    try:
        fast(rand())
        assert sys.getrecursionlimit() == limit + 7
    finally:
        sys.setrecursionlimit(limit)


@pytest.mark.filterwarnings("ignore::graphreplay.FallbackWarning")
def test_deep_tuples_from_a_deep_stack(graphed, rand):
    def from_depth(depth, call):
        return from_depth(depth - 1, call) if depth else call()

    fast, nested = graphed(lambda x, extra: x + 1), ()
    for _ in range(95):
        nested = (nested,)
    fast(x := rand(), ())
    depth = sys.getrecursionlimit() - len(inspect.stack(0)) - 150
    for _ in range(CALLS):
        assert_same(from_depth(depth, lambda: fast(x, nested)), x + 1)
    assert kinds(fast) == ["limit"]


def test_batches_with_slots_that_die_between_calls_become_data_at_once(graphed, rand):
    class Batch:
        __slots__ = ("x",)

    fast = graphed(lambda batch: batch.x + 1)
    for _ in range(7):
        batch = Batch()
        batch.x = rand()
        assert_same(fast(batch), batch.x + 1)
    assert counts(fast)[1] == 2


def test_caches_with_slots_that_take_turns_stay_state(graphed, rand):
    class Cache:
        __slots__ = ("rows",)

    fast, caches = graphed(lambda x, cache: x + cache.rows), [Cache() for _ in range(4)]
    for index in range(4):
        caches[index].rows = rand()
    for n in range(16):
        assert_same(fast(x := rand(), caches[n % 4]), x + caches[n % 4].rows)
    assert counts(fast) == (4, 8, 8)
