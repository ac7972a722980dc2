"""State in places that look like constants, or like nothing at all."""

import abc
import collections
import contextlib
import enum
import threading

import numpy as np
import pytest
import torch
from helpers import CALLS, counts, needs_torchscript
from torch import nn

import graphreplay as gr


class Holder:
    def __init__(self):
        self.gain = 2.0


class Quantity(float):
    pass


class AttributeDict(dict):
    def __init__(self, **items):
        super().__init__(items)
        self.__dict__ = self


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
    "dict key": (Holder, lambda holder: {holder: 1}, lambda value: next(iter(value))),
    "set member": (Holder, lambda holder: {holder}, lambda value: next(iter(value))),
    "object array": (Holder, lambda holder: np.array([holder]), lambda value: value[0]),
    "end of a long list": (Holder, lambda holder: [*range(5000), holder], lambda value: value[-1]),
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


def test_a_dict_whose_items_are_its_attributes(pair, rand):
    def extend(batch):
        batch.y = batch["x"] + 1
        return AttributeDict(z=batch["y"] * 2)

    result, _ = pair(extend).replays(lambda: (AttributeDict(x=rand()),))
    assert vars(result) is result


@needs_torchscript
def test_an_attribute_of_a_scripted_module(twins, device):
    class Scaled(nn.Module):
        def __init__(self):
            super().__init__()
            self.gain = 2.0

        def forward(self, x):
            return x * self.gain

    def build():
        module = torch.jit.script(Scaled())
        return lambda x: module(x), module

    twins(build).follows(lambda module: setattr(module, "gain", 5.0))


def test_a_new_object_on_each_call_is_data(pair, rand):
    def batch():
        holder = Holder()
        holder.x = rand()
        return (holder,)

    pair(lambda given: given.x * given.gain).replays(batch, calls=12)


def test_a_recurrent_state_replays_beside_an_idle_thread(twins, rand):
    def build():
        state = Holder()
        state.h = rand()
        return lambda x: x + state.h, state

    stop = threading.Event()
    thread = threading.Thread(target=stop.wait)
    thread.start()
    try:
        both = twins(build)
        for _ in range(16):
            both.change(lambda state: setattr(state, "h", rand()))
            both.call()
    finally:
        stop.set()
        thread.join()
    assert both.report.replays > 4


def test_decorators_and_abstract_classes_are_no_obstacle(pair):
    @contextlib.contextmanager
    def scope():
        yield

    class Base(abc.ABC):  # noqa: B024
        gain = 2.0

    state, name = Base(), "gain"
    pair(scope()(lambda x: x * getattr(state, name))).replays()


def test_sizes_read_from_a_tensor(twins):
    def build():
        cuts = torch.tensor([1])
        return lambda x: (x + 1).tensor_split(cuts), cuts

    both = twins(build)
    with pytest.warns(gr.FallbackWarning, match="tensor_split"):
        for call in range(CALLS):
            both.change(lambda cuts, call=call: cuts.fill_(call % 3))
            both.call()


def test_a_lock_is_never_left_held(pair):
    lock = threading.Lock()

    def body(x):
        lock.acquire()  # blamed
        y = x * x.sum().item()
        lock.release()
        return y

    pair(body).falls_back("lock")
    assert not lock.locked()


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


@pytest.mark.parametrize("name", ["triton_kernels", "cuda_helpers"])
def test_a_module_whose_name_only_begins_like_a_frameworks(graphed, device, name):
    variables = {"__name__": name}
    exec(compile("GAIN = 1\ndef scale(x):\n    return x * GAIN", __file__, "exec"), variables)
    fast, x = graphed(variables["scale"], strict=True), torch.ones(2, device=device)
    assert [fast(x).sum().item() for _ in range(4)] == [2] * 4 and gr.report(fast).replays == 2
    variables["GAIN"] = 3
    assert fast(x).sum().item() == 6
