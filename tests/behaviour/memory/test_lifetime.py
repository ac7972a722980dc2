"""A graph keeps alive the memory that it touches, nothing of its callers', and lets go when it is dropped."""

import gc
import weakref
from types import SimpleNamespace

import pytest
import torch
from helpers import CALLS, assert_same, counts, kinds
from helpers.pytorch import network
from torch.multiprocessing.reductions import StorageWeakRef

import graphreplay as gr


def memory_of(tensor):
    return StorageWeakRef(tensor.untyped_storage())


def is_freed(*memories):
    """Whether all are gone, at once or after a collection."""
    if not all(memory.expired() for memory in memories):
        gc.collect()
    return all(memory.expired() for memory in memories)


def warm(fast, rand, *extra):
    for _ in range(CALLS):
        fast(rand(), *extra)
    assert counts(fast)[1] >= 2


def test_arguments_and_results_are_not_kept(graphed, rand):
    fast, memories = graphed(lambda batch: batch["x"] + 1), []
    for _ in range(CALLS):
        batch = {"x": rand()}
        memories += [memory_of(batch["x"]), memory_of(fast(batch))]
    del batch
    assert counts(fast)[1]
    assert is_freed(*memories)


@pytest.mark.parametrize("how", ["release", "drop", "evict"])
def test_a_graphs_own_buffers_go_with_it(graphed, rand, how):
    fast = graphed(lambda x: x + 1, outputs="borrowed", max_graphs=1)
    warm(fast, rand)
    buffer = memory_of(fast(rand()))
    assert not buffer.expired()
    if how == "release":
        gr.release(fast)
    elif how == "drop":
        del fast
    else:
        warm(fast, lambda: rand(5))
    assert is_freed(buffer)


def test_a_borrowed_result_outlives_its_graph(graphed, rand):
    fast, x = graphed(lambda x: x + 1, outputs="borrowed"), rand()
    warm(fast, rand)
    result = fast(x)
    gr.release(fast)
    warm(fast, rand)
    assert_same(result, x + 1)


def test_a_replaced_tensor_goes_on_release(graphed, rand):
    state = SimpleNamespace(bias=rand())
    fast, old = graphed(lambda x: x + state.bias), memory_of(state.bias)
    warm(fast, rand)
    state.bias = rand()
    warm(fast, rand)
    gr.release(fast)
    assert is_freed(old)


def test_replaced_tensors_do_not_pile_up(graphed, rand):
    state, memories = SimpleNamespace(), []
    fast = graphed(lambda x: x + state.bias)
    for _ in range(12):
        state.bias = rand()
        memories.append(memory_of(state.bias))
        warm(fast, rand)
    gc.collect()
    assert sum(not memory.expired() for memory in memories) <= 5


@pytest.mark.parametrize("wrap", ["module", "forward"])
def test_a_dropped_module_lets_go_of_its_weights(graphed, device, rand, wrap):
    model = network(device)
    weight = memory_of(model[0].weight)
    if wrap == "module":
        model = graphed(model)
    else:
        model.forward = graphed(model.forward)
    warm(model, rand)
    del model
    assert is_freed(weight)


def test_a_wrapper_keeps_its_module_alive(graphed, device, rand):
    fast, x = graphed(network(device)), rand()
    want = fast(x)
    warm(fast, rand)
    gc.collect(1)
    squatters = [torch.full((4, 4), 99.0, device=device) for _ in range(8)]
    assert_same(fast(x), want)
    assert all(squatter.eq(99).all() for squatter in squatters)


@pytest.mark.parametrize("slots", [False, True])
def test_a_graphed_method_does_not_keep_its_instance(graphed, rand, slots):
    class Gain:
        __slots__ = ("__weakref__", "gain") if slots else ("__dict__", "__weakref__")

        @graphed
        def apply(self, x):
            return x * self.gain

    instance = Gain()
    instance.gain = rand()
    gain, reference = memory_of(instance.gain), weakref.ref(instance)
    warm(instance.apply, rand)
    del instance
    assert is_freed(gain)
    assert reference() is None


def test_an_object_argument_takes_its_graphs_with_it(graphed, rand):
    class Cache:
        rows = None

    fast, cache = graphed(lambda x, cache: cache.rows.add_(x).sum()), Cache()
    cache.rows = rand()
    rows = memory_of(cache.rows)
    warm(fast, rand, cache)
    del cache
    assert is_freed(rows)
    assert gr.report(fast).graphs == []


def test_a_failed_capture_keeps_no_argument(graphed, rand):
    fast, memories = graphed(lambda x: x[x > 0]), []
    with pytest.warns(gr.FallbackWarning):
        for _ in range(CALLS):
            x = rand()
            memories += [memory_of(x), memory_of(fast(x))]
    del x
    assert is_freed(*memories)
    assert kinds(fast) == ["dynamic_shape"]


def test_dropping_one_graph_never_harms_another(twins, device):
    copies = [twins(lambda: (network(device), None)) for _ in range(3)]
    for both in copies:
        both.replays()
    survivor = copies.pop(1)
    del both
    copies.clear()
    gc.collect()
    twins(lambda: (network(device), None)).replays()
    survivor.replays(calls=2)
