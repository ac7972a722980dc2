"""Graphed methods have graphs for each instance, and otherwise behave as methods do."""

import gc
import inspect
import json
import weakref

import pytest
from helpers import CALLS, assert_replays, assert_same, counts
from helpers.pytorch import network

import graphreplay as gr

from .shared import Scaler, affine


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
    assert_replays(used.apply, lambda x: x * 2, rand)
    assert json.dumps(vars(used)) == '{"gain": 2}'
    assert vars(used) == vars(unused)
    assert inspect.ismethod(used.apply)


def test_a_weak_method(scaler_class, rand):
    scaler = scaler_class()
    weak = weakref.WeakMethod(scaler.apply)
    assert_replays(lambda x: weak()(x), lambda x: x * 2, rand, scaler.apply)
    del scaler
    gc.collect()
    assert weak() is None


def test_a_weak_method_of_a_wrapped_bound_method(graphed, device, rand):
    model = network(device)
    fast = graphed(model.forward)
    weak = weakref.WeakMethod(fast)
    assert_same(weak()(x := rand()), model(x))
    assert counts(fast) == (0, 0, 0)  # It leads to the bound method itself.


@pytest.mark.parametrize("slots", [False, True])
def test_the_report_of_a_classs_method_sums_its_instances(graphed, rand, slots):
    class Doubler:
        __slots__ = ("__weakref__",) if slots else ("__dict__",)

        @graphed
        def apply(self, x):
            return x * 2

    instances = [Doubler() for _ in range(3)]
    for index in range(3):
        assert_replays(instances[index].apply, lambda x: x * 2, rand)
    assert [graph.number for graph in gr.report(Doubler.apply).graphs] == [1, 2, 3]
    instances.pop()
    gc.collect()
    assert counts(Doubler.apply) == (3, 3 * (CALLS - 2), 6)
    assert len(gr.report(Doubler.apply).graphs) == 2
    gr.release(Doubler.apply)
    assert gr.report(instances[0].apply).graphs == []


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
