"""The parts of the adapted backend that need no GPU. The fake driver only supplies addresses."""

import contextlib
import ctypes
import itertools
import random

import numpy as np
import pytest

import graphreplay as gr
from graphreplay.adapters import Adapter, Layout, register
from graphreplay.graph import adapters, arena, layouts
from graphreplay.ir.spans import overlaps
from graphreplay.runtime.external import raw


class Complete(Adapter):
    array_type, packages = type("Array", (), {}), ("no_such_library",)

    def allocate(self, size):
        raise MemoryError

    def view(self, layout, owner):
        raise MemoryError


def changed(**attributes):
    return type("Changed", (Complete,), attributes)()


@pytest.mark.parametrize(
    ("adapter", "culprit"),
    [
        (Complete, "instance"),
        (changed(array_type=None), "array_type"),
        (changed(array_type=object), "array_type"),
        (changed(array_type=np.matrix), "array_type"),
        (changed(packages=()), "packages"),
        (changed(allocate=None), "allocate"),
        (changed(packages="library"), "packages"),
        (changed(internals=["library"]), "internals"),
        (changed(view=Adapter.view), "view"),
    ],
)
def test_a_bad_adapter_is_named_and_not_registered(adapter, culprit):
    before = list(adapters.present())
    with pytest.raises(gr.InputError, match=culprit):
        register(adapter)
    assert adapters.present() == before


def test_an_adapter_replaces_the_one_for_its_type(monkeypatch):
    monkeypatch.setattr(adapters, "active", list(adapters.present()))
    register(Complete())
    register(second := Complete())
    assert [each for each in adapters.present() if isinstance(each, Complete)] == [second]
    assert adapters.adapter_of(Complete.array_type()) is second


@pytest.fixture
def memory(monkeypatch):
    """Segments lie end to end, so a block that crossed from one to the next would go unnoticed by address alone."""
    segments = []

    def allocate(size):
        start = segments[-1][1] if segments else 1 << 30
        segments.append((start, start + size))
        return start

    monkeypatch.setattr(arena.device_memory, "allocate", allocate)
    monkeypatch.setattr(arena.devices, "on_device", contextlib.nullcontext)
    monkeypatch.setattr(arena.streams, "relaxed", contextlib.nullcontext)
    monkeypatch.setattr(arena.Arena, "finalize", lambda self: self._free.clear())
    pool = arena.Arena(0)
    yield pool, segments
    pool.finalize()


@pytest.mark.parametrize("seed", range(5))
def test_blocks_never_overlap_and_freed_memory_comes_together_again(memory, seed):
    (pool, segments), generator, live = memory, random.Random(seed), []
    for _ in range(400):
        if live and generator.random() < 0.45:
            live.pop(generator.randrange(len(live)))
        else:
            live.append(pool.allocate(size := generator.choice([0, 1, 700, 300_000, 3 << 20])))
            assert live[-1].size >= size and live[-1].address % 256 == 0
            assert any(start <= live[-1].address <= end - live[-1].size for start, end in segments)
        assert not overlaps({index: (each.address, each.address + each.size) for index, each in enumerate(live)})
    live.clear()
    before = list(segments)
    live += [pool.allocate(end - start) for start, end in before]
    assert segments == before


def test_a_lease_holds_recent_blocks_back_and_keeps_other_streams_apart(memory, monkeypatch):
    monkeypatch.setattr(arena, "HELD_BYTES", 2 * arena.GRAIN)
    allocator = arena.ArenaAllocator(memory[0], holds_back=True)
    addresses = [allocator.allocate(1).address for _ in range(6)]
    assert len(set(addresses[:3])) == len(set(addresses)) == 3
    apart = allocator.allocate(1, on_other_stream=True).address
    assert apart not in addresses and apart not in [allocator.allocate(2 << 20).address, allocator.allocate(1).address]


VIEWS = [lambda a: a, lambda a: a.T, lambda a: a[::-1, 1::2], lambda a: a[1:, ::-1, ::-2], lambda a: a[..., :0]]


@pytest.mark.parametrize(("view", "dense_source"), list(itertools.product(VIEWS, [True, False])))
def test_a_copy_writes_the_elements_and_not_the_gaps(view, dense_source):
    def layout(array):
        return Layout(array.ctypes.data, array.shape, array.strides, array.dtype, 0)

    target, values = np.zeros((3, 4, 5), np.int16), view(np.arange(1, 61, dtype=np.int16).reshape(3, 4, 5))
    source, want = values.copy() if dense_source else values, target.copy()
    view(want)[...] = source
    for to, to_pitch, origin, origin_pitch, width, rows in layouts._rows(layout(view(target)), layout(source)):
        assert min(to_pitch, origin_pitch) >= width
        for row in range(rows):
            ctypes.memmove(to + row * to_pitch, origin + row * origin_pitch, width)
    assert np.array_equal(target, want)


def test_driver_functions_are_told_apart():
    launches = ["cuLaunchKernel", "cuLaunchKernelEx", "cudaMemsetAsync", "cuMemcpyDtoDAsync", "cuMemsetD8Async"]
    unrecorded = [
        "cuStreamSynchronize",
        "cuCtxSynchronize",
        "cudaMemcpy",
        "cuMemcpyDtoH",
        "cuMemsetD8",
        "cuGraphLaunch",
    ]
    names = [*launches, *unrecorded, "cuDeviceGetAttribute", "cuEventRecord", "cuModuleGetFunction"]
    assert list(filter(raw.launches, names)) == launches
    assert list(filter(raw.is_unrecorded, names)) == unrecorded
