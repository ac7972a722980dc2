"""Arguments as users write them, and which of them share a graph."""

import collections
import dataclasses
import enum
import types

import numpy as np
import pytest
import torch
from helpers import CALLS, assert_replays, assert_same, counts

Point = collections.namedtuple("Point", "a b")


@dataclasses.dataclass
class Batch:
    a: torch.Tensor
    b: torch.Tensor


@dataclasses.dataclass(frozen=True, slots=True)
class FrozenBatch:
    a: torch.Tensor
    b: torch.Tensor


class Mode(enum.Enum):
    ADD = 1
    MULTIPLY = 2


CONTAINERS = {
    "list": (lambda a, b: [a, b], lambda c: c[0] - c[1]),
    "tuple": (lambda a, b: (a, b), lambda c: c[0] - c[1]),
    "dict": (lambda a, b: {"a": a, 7: b}, lambda c: c["a"] - c[7]),
    "named tuple": (Point, lambda c: c.a - c.b),
    "dataclass": (Batch, lambda c: c.a - c.b),
    "frozen dataclass": (FrozenBatch, lambda c: c.a - c.b),
    "OrderedDict": (lambda a, b: collections.OrderedDict(a=a, b=b), lambda c: c["a"] - c["b"]),
    "defaultdict": (lambda a, b: collections.defaultdict(int, a=a, b=b), lambda c: c["a"] - c["b"] + c["c"]),
    "UserDict": (lambda a, b: collections.UserDict(a=a, b=b), lambda c: c["a"] - c["b"]),
    "mapping proxy": (lambda a, b: types.MappingProxyType({"a": a, "b": b}), lambda c: c["a"] - c["b"]),
    "nested": (lambda a, b: {"p": [(a, None), {"q": Point("s", b)}]}, lambda c: c["p"][0][0] - c["p"][1]["q"].b),
}


@pytest.mark.parametrize("name", CONTAINERS)
def test_tensors_in_a_new_container_on_each_call(pair, rand, name):
    pack, use = CONTAINERS[name]
    both = pair(lambda c: (use(c), type(c).__name__))
    both.replays(lambda: (pack(rand(), rand()),))
    assert both.report.captures == 1


def test_positional_and_keyword_spellings(pair, rand):
    both = pair(lambda a, b, scale=2: (a - b) * scale)
    both.replays(lambda: (rand(), rand()))
    both.replays(lambda: {"a": rand(), "b": rand()})
    both.replays(lambda: {"b": rand(), "a": rand()})
    both.replays(lambda: (rand(), rand(), 5))


def test_the_order_of_a_dict_matters(pair, rand):
    both = pair(lambda parts: torch.cat([parts[key] for key in parts]) * ord(next(iter(parts))))
    for keys in ("ab", "ba", "abc"):
        both.replays(lambda keys=keys: ({key: rand() for key in keys},))


def test_lists_of_other_lengths_and_nestings(pair, rand):
    both = pair(lambda left, right: sum(left) - 2 * sum(right))
    for split in (1, 2, 0):
        both.replays(lambda n=split: ([rand() for _ in range(n)], [rand() for _ in range(3 - n)]))


def test_none_in_place_of_a_tensor(pair, rand):
    both = pair(lambda x, mask: x + 1 if mask is None else x * mask)
    both.replays(lambda: (rand(), None))
    both.replays(lambda: (rand(), rand()))
    both.replays(lambda: (rand(), None), calls=2)


@pytest.mark.parametrize(
    ("function", "values"),
    [
        pytest.param(lambda x, n: x.long() * n, [1, 1.0, True], id="equal numbers of three types"),
        pytest.param(lambda x, n: 1 / (x.abs() * n), [0.0, -0.0], id="signed zeros"),
        pytest.param(lambda x, n: x + n, [-1, -2], id="numbers with one hash"),
        pytest.param(lambda x, n: x + n, [np.float32(2), np.float32(3), np.int64(2)], id="NumPy scalars"),
        pytest.param(lambda x, n: (x * n).imag, [1j, 2j], id="complex"),
        pytest.param(lambda x, name: getattr(x, name)(), ["sin", "cos"], id="strings"),
        pytest.param(lambda x, b: x * len(b), [b"a", b"ab"], id="bytes"),
        pytest.param(lambda x, mode: x + 3 if mode is Mode.ADD else x * 3, list(Mode), id="enum"),
        pytest.param(lambda x, dtype: x.to(dtype), [torch.float64, torch.int32], id="dtype"),
        pytest.param(lambda x, size: x.reshape(size) + 1, [torch.Size([12]), torch.Size([2, 6])], id="Size"),
        pytest.param(lambda x, rows: x[rows] + 1, [slice(0, 2), slice(1, 3), ...], id="slices"),
        pytest.param(lambda x, rows: x * sum(rows), [range(3), range(4), frozenset({9})], id="ranges"),
        pytest.param(lambda x, f: f(x), [torch.sin, torch.cos, lambda x: x + 1], id="functions"),
    ],
)
def test_each_plain_value_has_its_own_graph(pair, rand, function, values):
    both = pair(function)
    for value in values:
        both.replays(lambda value=value: (rand(), value), calls=5)
    for value in values:
        both.replays(lambda value=value: (rand(), value), calls=2)
    assert both.report.captures == len(values)


def test_a_new_nan_is_the_same_argument(pair, rand):
    pair(lambda x, fill: x.masked_fill(x > 0, fill)).replays(lambda: (rand(), float("nan")))


def test_no_tensor_among_the_arguments(pair, device):
    pair(lambda n, device: torch.arange(n, device=device) * 2).replays(lambda: (5, torch.device(device)))


def test_no_arguments_at_all(twins, rand):
    def build():
        position, speed = rand(), rand()
        return lambda: position.add_(speed).sum(), [position, speed]

    both = twins(build)
    both.replays(tuple)
    both.change(lambda state: state[1].neg_())
    both.replays(tuple, calls=2)


def test_an_unused_tensor(pair, rand):
    pair(lambda x, unused: x + 1).replays(lambda: (rand(), rand()))


def test_a_parameter_as_an_argument(pair, rand):
    both = pair(lambda x: (x * 2, isinstance(x, torch.nn.Parameter)))
    both.replays()
    parameter = torch.nn.Parameter(rand(), requires_grad=False)
    both.replays(lambda: (parameter.copy_(rand()),))


def test_interleaved_signatures_have_one_graph_each(pair, rand):
    both = pair(lambda x: (x.exp() + 1).log().cumsum(0))
    for _ in range(CALLS):
        for rows in (7, 1, 300):
            both.call(lambda rows=rows: (rand(rows, 4),))
    assert counts(both.fast) == (3, 3 * CALLS - 6, 6)


@pytest.mark.parametrize(
    "edit",
    [
        pytest.param(lambda c: c.update(a=c["a"] + 1), id="entry replaced"),
        pytest.param(lambda c: c.update(new=c["a"] * 2, label="done"), id="entries added"),
        pytest.param(lambda c: c.pop("a") + 1, id="entry removed"),
        pytest.param(lambda c: c["list"].append(c["a"] + 1), id="inner list appended to"),
        pytest.param(lambda c: (c["list"].reverse(), c["a"] + 1), id="inner list reversed"),
        pytest.param(lambda c: setattr(c["batch"], "a", c["batch"].b + 1), id="field assigned"),
    ],
)
def test_edits_to_a_container_reach_the_caller(pair, rand, edit):
    pair(edit).replays(lambda: ({"a": rand(), "list": [rand(), rand()], "batch": Batch(rand(), rand())},))


def test_one_list_passed_twice(pair, rand):
    def grow(first, second):
        first.append(first[0] + 1)
        return sum(second)

    both = pair(grow)
    both.replays(lambda: ([rand()], [rand()]))
    both.replays(lambda: ([rand()],) * 2)


def test_a_tensor_attribute_on_an_argument(pair, rand):
    def tagged(scale):
        x = rand()
        x.scale = scale
        return (x,)

    both = pair(lambda x: x * x.scale)
    both.falls_back("changing_signature", lambda: tagged(2.0), calls=30, blamed=False)
    both.stays_eager(lambda: tagged(3.0), calls=30)


class Holder:
    def __init__(self):
        self.gain = 2.0


class AttributeDict(dict):
    def __init__(self, **items):
        super().__init__(items)
        self.__dict__ = self


def test_a_dict_whose_items_are_its_attributes(pair, rand):
    def extend(batch):
        batch.y = batch["x"] + 1
        return AttributeDict(z=batch["y"] * 2)

    result, _ = pair(extend).replays(lambda: (AttributeDict(x=rand()),))
    assert vars(result) is result


def test_a_new_object_on_each_call_is_data(pair, rand):
    def batch():
        holder = Holder()
        holder.x = rand()
        return (holder,)

    pair(lambda given: given.x * given.gain).replays(batch, calls=12)


@pytest.mark.falls_back("changing_signature")
@pytest.mark.parametrize("shape", [(1,), (3, 4)])
def test_a_dict_keyed_by_new_tensors(graphed, rand, shape):
    fast = graphed(lambda updates: [key - update for key, update in updates.items()])
    for _ in range(40):
        key, update = rand(*shape), rand(*shape)
        assert_same(fast({key: update}), [key - update])
    assert_replays(lambda x: fast({key: x}), lambda x: [key - x], rand, fast)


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
