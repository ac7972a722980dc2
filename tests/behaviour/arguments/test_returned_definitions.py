"""Classes, functions and other definitions that a call makes, and then returns or stores."""

import abc
import collections
import dataclasses
import enum
import functools
import operator
import types

import pytest
from helpers import CALLS, assert_same, counts, falls_back, kinds


class Box:
    def __init__(self, content):
        self.content = content

    def get(self):
        return self.content


def with_a_method(y):
    class Output:
        def get(self):
            return y

    return Output()


def with_a_property(y):
    return type("Output", (), {"value": property(lambda self: y)})()


def with_a_default(y):
    class Output:
        def get(self, value=y):
            return value

    return Output()


def with_a_base(y):
    return type("Output", (type("Base", (), {"value": y}),), {})()


def with_a_field_default(y):
    return collections.namedtuple("Output", "value", defaults=[y])(None)


def generator(y):
    yield y


value_of, get, call = operator.attrgetter("value"), operator.methodcaller("get"), operator.call
# What is made of a tensor, and how to get the tensor back.
HOLDERS = {
    "class attribute": (lambda y: type("Output", (), {"value": y})(), value_of),
    "class": (lambda y: type("Output", (), {"value": y}), value_of),
    "class as a key": (lambda y: {type("Output", (), {"value": y}): 1}, lambda made: next(iter(made)).value),
    "list on a class": (lambda y: type("Output", (), {"values": [y]})(), lambda made: made.values[0]),
    "method": (with_a_method, get),
    "property": (with_a_property, value_of),
    "default": (with_a_default, get),
    "base": (with_a_base, value_of),
    "field default": (with_a_field_default, lambda made: type(made)().value),
    "enum": (lambda y: enum.Enum("Output", {"ONLY": Box(y)}).ONLY, lambda made: made.value.content),
    "factory": (lambda y: collections.defaultdict(lambda: y), lambda made: made["any"]),
    "closure": (lambda y: lambda: y, call),
    "partial": (lambda y: functools.partial(lambda: y), call),
    "bound builtin": (lambda y: y.clone, call),
    "bound closure": (lambda y: types.MethodType(lambda self: y, Box(None)), call),
    "generator": (generator, next),
    "iterator": (lambda y: iter([y]), next),
    "module": (lambda y: (module := types.ModuleType("made"), setattr(module, "value", y))[0], value_of),
}


@pytest.mark.parametrize("name", HOLDERS)
def test_a_definition_that_holds_a_value_of_the_call(graphed, rand, name):
    make, take = HOLDERS[name]
    fast, xs = graphed(lambda x: make(x + 1)), [rand() for _ in range(CALLS)]
    with falls_back(fast, "result", blamed=False):
        results = [fast(x) for x in xs]
    assert_same(list(map(take, results)), [x + 1 for x in xs])


@pytest.mark.falls_back("result")
@pytest.mark.parametrize("name", HOLDERS)
def test_such_a_definition_is_stored(graphed, rand, name):
    (make, take), stored = HOLDERS[name], []
    fast, xs, results = graphed(lambda x: stored.append(make(x + 1))), [rand() for _ in range(CALLS)], []
    for x in xs:
        fast(x)
        results.append(stored.pop())
    assert_same(list(map(take, results)), [x + 1 for x in xs])
    assert kinds(fast) == ["result"]


def test_a_class_that_closes_over_an_argument(graphed, rand):
    fast, xs = graphed(lambda x: (x + 1, with_a_method(x))), [rand() for _ in range(CALLS)]
    with falls_back(fast, "result", blamed=False):
        assert all(fast(x)[1].get() is x for x in xs)


def test_a_class_with_a_list_of_its_own(graphed, rand):
    fast = graphed(lambda x: (x + 1, type("Output", (), {"notes": []})()))
    with falls_back(fast, "result", blamed=False):
        for _ in range(CALLS):
            notes = fast(rand())[1].notes
            assert notes == []
            notes.append("read")


def local_dataclass(y):
    @dataclasses.dataclass
    class Output:
        value: object
        label: str = "cat"

    return Output(y)


def local_class(y):
    class Output(Box, abc.ABC):
        @property
        def value(self):
            return super().get()

    return Output(y)


SHARED = {
    "named tuple": (lambda y: collections.namedtuple("Output", "value")(y), value_of),
    "dataclass": (local_dataclass, value_of),
    "class": (local_class, value_of),
    "factory": (lambda y: collections.defaultdict(lambda: 0, value=y), operator.itemgetter("value")),
    "bound method": (lambda y: Box(y).get, call),
    "older class": (lambda y: (Box, y), operator.itemgetter(1)),
}


@pytest.mark.parametrize("name", SHARED)
def test_a_definition_that_holds_no_state_replays(graphed, rand, name):
    make, take = SHARED[name]
    fast, xs = graphed(lambda x: make(x + 1)), [rand() for _ in range(CALLS)]
    assert_same([take(result) for result in [fast(x) for x in xs]], [x + 1 for x in xs])
    assert counts(fast)[1] >= CALLS - 3


def test_a_new_token_is_new_on_each_replay(graphed, rand):
    older = object()
    fast = graphed(lambda x: (x + 1, object(), older))
    results = [fast(rand()) for _ in range(CALLS)]
    assert len({id(result[1]) for result in results}) == CALLS
    assert all(result[2] is older for result in results)
    assert counts(fast)[1] == CALLS - 2
