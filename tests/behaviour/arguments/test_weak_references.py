"""Weak references among the arguments and the results."""

import weakref
from collections import UserDict
from dataclasses import dataclass
from types import SimpleNamespace

import torch
from helpers import counts


class Store(UserDict):
    def __init__(self, parent, **items):
        super().__init__(items)
        self.parent = weakref.ref(parent)


class Batch:
    """Laid out as those of graph libraries are."""

    def __init__(self, x, gain=2):
        self.gain, self.store = gain, Store(self, x=x)


@dataclass
class Request:
    x: torch.Tensor
    owner: weakref.ref


class Owner(SimpleNamespace):
    pass


def scaled(batch):
    return batch.store["x"] * batch.store.parent().gain


def test_a_new_object_whose_part_refers_back_to_it(graphed, rand):
    fast = graphed(scaled)
    for gain in [2] * 20 + [3] * 8:
        batch = Batch(rand(), gain)
        assert torch.equal(fast(batch), batch.store["x"] * gain)
    captures, replays, _ = counts(fast)
    assert captures == 2 and replays >= 16


def test_such_an_object_is_edited_and_returned(graphed, rand):
    def extend(batch):
        batch.store.latest = scaled(batch)
        return Batch(batch.store.latest + 1)

    fast = graphed(extend)
    for _ in range(20):
        batch = Batch(rand())
        result = fast(batch)
        assert torch.equal(batch.store.latest, batch.store["x"] * 2) and batch.store.parent() is batch
        assert torch.equal(result.store["x"], batch.store.latest + 1) and result.store.parent() is result
    assert counts(fast)[1] >= 10


def test_new_references_to_lasting_objects(graphed, rand):
    fast, owners = graphed(lambda request: request.x * request.owner().gain), [Owner(gain=2), Owner(gain=3)]
    for index in range(24):
        owner, x = owners[index % 2], rand()
        owners[0].gain = 2 if index < 12 else 5
        assert torch.equal(fast(Request(x, weakref.ref(owner))), x * owner.gain)
    captures, replays, _ = counts(fast)
    assert captures == 3 and replays >= 16


def test_a_reference_to_another_argument(graphed, rand):
    fast = graphed(lambda x, y, chosen: x + 2 * y + chosen())
    for index in range(12):
        pair = rand(), rand()
        assert torch.equal(fast(*pair, weakref.ref(pair[index % 2])), pair[0] + 2 * pair[1] + pair[index % 2])
    assert counts(fast) == (2, 8, 4)
