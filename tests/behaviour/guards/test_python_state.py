"""A change to any Python state that the function reads leads to the right answer, and to replays again."""

import abc
import collections
import contextlib
import contextvars
import dataclasses
import enum
import functools
import os
import sys
import threading
import types
import weakref
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from helpers import CALLS, assert_same

import graphreplay as gr


class Plain:
    def __init__(self):
        self.gain = 2.0


class Slotted:
    __slots__ = ("gain",)

    def __init__(self):
        self.gain = 2.0


class WithProperty(Plain):
    @property
    def doubled(self):
        return 2 * self.gain


class Forwarding:
    def __init__(self):
        self.values = {"gain": 2.0}

    def __getattr__(self, name):
        if name not in self.values:
            raise AttributeError(name)
        return self.values[name]


@dataclasses.dataclass
class Settings:
    gain: float = 2.0


def scaled():
    state = Plain()
    return lambda x: x * state.gain, state


def set_gain(holder):
    holder.gain = 5.0


def local_with_gain():
    local = threading.local()
    local.gain = 2.0
    return local


def module_with(source):
    module = types.ModuleType("settings")
    exec(source, vars(module))
    return module


def derived_instance():
    return type("Derived", (type("Base", (), {"gain": 2.0}),), {})()


# How the state is made, how the function reads a number from it, and how it is then changed.
STATE = {
    "attribute": (Plain, lambda s: s.gain, set_gain),
    "slot": (Slotted, lambda s: s.gain, set_gain),
    "dataclass field": (Settings, lambda s: s.gain, set_gain),
    "property": (WithProperty, lambda s: s.doubled, set_gain),
    "__getattr__": (Forwarding, lambda s: s.gain, lambda s: s.values.update(gain=5.0)),
    "computed name": (Plain, lambda s: getattr(s, "niag"[::-1]), set_gain),
    "vars()": (Plain, lambda s: sum(vars(s).values()), set_gain),
    "formatted": (Settings, lambda s: len(f"{s}"), lambda s: setattr(s, "gain", 2.125)),
    "attribute that appears": (SimpleNamespace, lambda s: getattr(s, "gain", 2.0), set_gain),
    "attribute that goes": (Plain, lambda s: 2.0 + hasattr(s, "gain"), lambda s: delattr(s, "gain")),
    "__dict__ replaced": (Plain, lambda s: s.gain, lambda s: setattr(s, "__dict__", {"gain": 5.0})),
    "class replaced": (Plain, lambda s: getattr(s, "doubled", 1), lambda s: setattr(s, "__class__", WithProperty)),
    "inherited class attribute": (derived_instance, lambda s: s.gain, lambda s: set_gain(type(s).__base__)),
    "class attribute overridden": (derived_instance, lambda s: s.gain, lambda s: set_gain(type(s))),
    "class attribute shadowed": (derived_instance, lambda s: s.gain, set_gain),
    "thread-local": (local_with_gain, lambda s: s.gain, set_gain),
    "module attribute": (lambda: module_with("gain = 2.0"), lambda s: s.gain, set_gain),
    "helper's global": (lambda: module_with("gain = 2.0\ndef get(): return gain"), lambda s: s.get(), set_gain),
    "globals()": (lambda: module_with("gain = 2.0\nget = lambda: globals()['gain']"), lambda s: s.get(), set_gain),
    "builtin shadowed": (
        lambda: module_with("get = lambda: abs(-2)"),
        lambda s: s.get(),
        lambda s: setattr(s, "abs", int),
    ),
    "function attribute": (lambda: module_with("def f(): 0\nf.gain = 2.0").f, lambda s: s.gain, set_gain),
    "default argument": (lambda: lambda gain=2.0: gain, lambda s: s(), lambda s: setattr(s, "__defaults__", (5.0,))),
    "keyword default": (lambda: lambda *, gain=2.0: gain, lambda s: s(), lambda s: s.__kwdefaults__.update(gain=5.0)),
    "code reloaded": (lambda: lambda: 2.0, lambda s: s(), lambda s: setattr(s, "__code__", (lambda: 5.0).__code__)),
    "partial's keyword": (lambda: functools.partial(dict, a=2), lambda s: s()["a"], lambda s: s.keywords.update(a=5)),
    "dict item": (lambda: {"gain": 2.0}, lambda s: s["gain"], lambda s: s.update(gain=5.0)),
    "dict key added": (dict, lambda s: s.get("gain", 2.0), lambda s: s.update(gain=5.0)),
    "dict order": (lambda: {"a": 2, "b": 5}, lambda s: next(iter(s.values())), lambda s: s.update(a=s.pop("a"))),
    "OrderedDict order": (
        lambda: collections.OrderedDict(a=2, b=5),
        lambda s: next(iter(s.values())),
        lambda s: s.move_to_end("a"),
    ),
    "list item": (lambda: [1.0, 2.0], lambda s: s[1], lambda s: s.__setitem__(1, 5.0)),
    "list length": (lambda: [1.0], len, lambda s: s.append(1.0)),
    "item of a long list": (lambda: [0] * 5000, sum, lambda s: s.__setitem__(4321, 5)),
    "set member": (lambda: {1, 2}, sum, lambda s: s.symmetric_difference_update({2, 7})),
    "deque": (lambda: collections.deque([2, 5]), lambda s: s[0], lambda s: s.rotate()),
    "bytearray": (lambda: bytearray(b"\x02"), lambda s: s[0], lambda s: s.__setitem__(0, 5)),
    "deep inside": (lambda: {"a": [(Plain(),)]}, lambda s: s["a"][0][0].gain, lambda s: set_gain(s["a"][0][0])),
    "dict key's attribute": (
        lambda: {1: {Plain(): 0}.keys()},
        lambda s: next(iter(s[1])).gain,
        lambda s: set_gain(*s[1]),
    ),
    "sign of zero": (lambda: [0.0], lambda s: str(s[0]).count("-"), lambda s: s.__setitem__(0, -0.0)),
    "type of an equal number": (lambda: [1], lambda s: len(str(s[0])), lambda s: s.__setitem__(0, True)),
    "context variable": (lambda: contextvars.ContextVar("gain", default=2.0), lambda s: s.get(), lambda s: s.set(5.0)),
}


@pytest.mark.parametrize("name", STATE)
def test_state_that_changes_after_capture(twins, name):
    make, read, change = STATE[name]

    def build():
        state = make()
        return lambda x: x * read(state), lambda: state

    twins(build).follows(lambda get: change(get()))


def test_a_closure_cell(twins):
    def build():
        gain = 2.0

        def set_cell(value):
            nonlocal gain
            gain = value

        return lambda x: x * gain, set_cell

    twins(build).follows(lambda set_cell: set_cell(5.0))


OFFSET = 1.0


def test_a_global(pair, monkeypatch):
    pair(lambda x: x + OFFSET).follows(lambda _: monkeypatch.setitem(globals(), "OFFSET", 4.0))


def test_a_module_imported_inside_the_body(pair, monkeypatch):
    module = module_with("gain = 2.0")
    monkeypatch.setitem(sys.modules, "local_settings", module)

    def scale(x):
        from local_settings import gain

        return x * gain

    pair(scale).follows(lambda _: set_gain(module))


def test_an_environment_variable(pair, monkeypatch):
    both = pair(lambda x: x * float(os.environ.get("GRAPHREPLAY_TEST_GAIN", "2")))
    both.follows(lambda _: monkeypatch.setenv("GRAPHREPLAY_TEST_GAIN", "5"))


def test_an_object_behind_a_weak_reference(pair):
    target = Plain()
    reference = weakref.ref(target)
    pair(lambda x: x * reference().gain).follows(lambda _: set_gain(target))


def test_a_patched_library_function(pair, monkeypatch):
    both = pair(lambda x: torch.nn.functional.silu(x))
    both.follows(lambda _: monkeypatch.setattr(torch.nn.functional, "silu", torch.cos))


@pytest.mark.parametrize("holder", [lambda op: op, type], ids=["instance", "class"])
def test_a_patched_method(twins, holder):
    def build():
        class Op:
            def apply(self, x):
                return x + 1

        op = Op()
        return lambda x: op.apply(x), op

    twins(build).follows(lambda op: setattr(holder(op), "apply", lambda *args: args[-1] - 1))


def test_state_read_only_on_a_branch_taken_later(twins):
    def build():
        state = SimpleNamespace(use_extra=False, extra=Plain())
        return lambda x: x * state.extra.gain if state.use_extra else x + 1, state

    both = twins(build)
    both.follows(lambda state: setattr(state, "use_extra", True))
    both.follows(lambda state: set_gain(state.extra))


@pytest.mark.parametrize("calls_before", [1, 2, 3])
def test_a_change_during_warm_up(twins, calls_before):
    both = twins(scaled)
    for _ in range(calls_before):
        both.call()
    both.change(set_gain)
    both.replays()


def test_flipping_between_two_states_reuses_both_graphs(twins):
    both = twins(scaled)
    both.follows(set_gain)
    for gain in ("2", "5") * CALLS:
        both.change(lambda state, gain=gain: setattr(state, "gain", float(gain)))
        both.replays(calls=2)
    assert both.report.captures == 2


@pytest.mark.parametrize("use", [lambda a, b: len(repr(a)), lambda a, b: len(f"{a}"), lambda a, b: a == b])
@pytest.mark.falls_back(maybe=["changing_state"])
def test_a_namespace_that_is_compared_or_shown_has_no_unread_attribute(graphed, rand, use):
    first, second = types.SimpleNamespace(name=""), types.SimpleNamespace(name="x")
    fast = graphed(lambda x: x + use(first, second))
    for count in [*range(2, 12), *[1] * 30]:
        first.name, x = "x" * count, rand()
        assert torch.equal(fast(x), x + use(first, second))
    assert gr.report(fast).replays


def test_an_unread_attribute_that_keeps_changing_does_not_stop_replays(twins):
    both = twins(scaled)
    for step in range(3 * CALLS):
        both.change(lambda state, step=step: setattr(state, "step", step))
        both.call()
    assert both.report.replays >= 2 * CALLS, both.report
    both.follows(set_gain)


class Cache:
    def __init__(self, device):
        self.rows = torch.zeros(4 * CALLS, 4, device=device)
        self.filled = torch.zeros(1, dtype=torch.long, device=device)
        self.gain = 2.0


def remember(x, cache):
    cache.rows.index_copy_(0, cache.filled, x[:1])
    cache.filled += 1
    return cache.rows.sum(0) * cache.gain


def test_an_object_argument_is_guarded_state(graphed, device, rand):
    fast = graphed(remember)
    caches = [(Cache(device), Cache(device)) for _ in range(2)]
    for gain in (2.0, 5.0):
        for _ in range(CALLS):
            replays = gr.report(fast).replays
            for mine, theirs in caches:
                x, mine.gain, theirs.gain = rand(), gain, gain
                assert_same((fast(x, mine), mine), (remember(x, theirs), theirs))
        assert gr.report(fast).replays == replays + 2


def test_a_new_object_at_a_dead_ones_address(graphed, rand):
    fast = graphed(lambda x, state: x * state.gain)
    for gain in (1.0, 2.0, 3.0, 4.0):
        state = Slotted()
        state.gain = gain
        for _ in range(4):
            x = rand()
            assert_same(fast(x, state), x * gain)
        del state
    assert gr.report(fast).replays >= 4


class Quantity(float):
    pass


def with_gain(holder):
    holder.gain = 2.0
    return holder


def enum_member():
    return with_gain(enum.Enum("Speed", "FAST", module=__name__).FAST)


# name: (make the holder, put it in something, take it out)
HIDING_PLACES = {
    "enum member": (enum_member, lambda holder: holder, lambda value: value),
    "float subclass": (lambda: with_gain(Quantity(1)), lambda holder: holder, lambda value: value),
    "ordered dict": (lambda: with_gain(collections.OrderedDict()), lambda holder: holder, lambda value: value),
    "dict key": (Plain, lambda holder: {holder: 1}, lambda value: next(iter(value))),
    "set member": (Plain, lambda holder: {holder}, lambda value: next(iter(value))),
    "object array": (Plain, lambda holder: np.array([holder]), lambda value: value[0]),
    "end of a long list": (Plain, lambda holder: [*range(5000), holder], lambda value: value[-1]),
}


@pytest.mark.parametrize("name", HIDING_PLACES)
@pytest.mark.parametrize("as_argument", [False, True], ids=["closure", "argument"])
def test_an_attribute_changes(graphed, rand, name, as_argument):
    make, hide, find = HIDING_PLACES[name]
    holder = make()
    value = hide(holder)
    if as_argument:
        fast, extra = graphed(lambda x, given: x * find(given).gain, strict=True), (value,)
    else:
        fast, extra = graphed(lambda x: x * find(value).gain, strict=True), ()
    for holder.gain in (2.0, 5.0):
        replays = gr.report(fast).replays
        for _ in range(CALLS):
            x = rand()
            assert torch.equal(fast(x, *extra), x * holder.gain)
        assert gr.report(fast).replays > replays + 1


def test_decorators_and_abstract_classes_are_no_obstacle(pair):
    @contextlib.contextmanager
    def scope():
        yield

    class Base(abc.ABC):  # noqa: B024
        gain = 2.0

    state, name = Base(), "gain"
    pair(scope()(lambda x: x * getattr(state, name))).replays()


@pytest.mark.parametrize("name", ["triton_kernels", "cuda_helpers"])
def test_a_module_whose_name_only_begins_like_a_frameworks(graphed, device, name):
    variables = {"__name__": name}
    exec(compile("GAIN = 1\ndef scale(x):\n    return x * GAIN", __file__, "exec"), variables)
    fast, x = graphed(variables["scale"], strict=True), torch.ones(2, device=device)
    assert [fast(x).sum().item() for _ in range(4)] == [2] * 4 and gr.report(fast).replays == 2
    variables["GAIN"] = 3
    assert fast(x).sum().item() == 6
