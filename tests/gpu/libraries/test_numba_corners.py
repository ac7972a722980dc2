"""Numba programs that are easy to get wrong. These also run in a process that cannot import PyTorch."""

import warnings
from types import SimpleNamespace

import numpy as np
import pytest
from helpers.twins import Twins, numba_cuda, threads

import graphreplay as gr

cuda = numba_cuda()
pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("ignore:Grid size")]

GAIN = 2.0


@cuda.jit
def accumulate(total, x):
    total[cuda.grid(1)] += x[cuda.grid(1)]


def ours():
    return cuda.external_stream(gr.current_stream())


def ones(**keywords):
    return cuda.to_device(np.ones(32, np.float32), **keywords)


def one(generator):
    return (cuda.to_device(generator.standard_normal(32, np.float32)),)


@pytest.mark.parametrize("how", ["the array's own stream", "default", "ours"])
def test_a_copy_between_device_arrays(how):
    stream = cuda.stream()

    def build():
        total, previous = ones(), ones(stream=stream if how == "the array's own stream" else 0)
        cuda.synchronize()

        def step(x):
            accumulate[1, 32, ours()](total, previous)
            previous.copy_to_device(x, ours() if how == "ours" else 0)

        return step, [total, previous]

    with threads(2):
        twins = Twins(build, one)
        twins.replays() if how == "ours" else twins.stays_right()
    assert not any("torch" in each.fix for each in twins.report.reasons), twins.report


def test_a_global_of_a_kernel_that_is_defined_in_the_function(monkeypatch):
    def step(x):
        @cuda.jit
        def scale(x):
            x[cuda.grid(1)] *= GAIN

        scale[1, 32, ours()](x)

    twins = Twins.of(step, one)
    twins.stays_right(4)
    monkeypatch.setitem(globals(), "GAIN", 3.0)
    twins.stays_right(1)


def test_swapped_buffers_and_forall():
    def build():
        grid = SimpleNamespace(old=ones(), new=ones())

        def step():
            accumulate.forall(grid.old.size, 32, ours())(grid.new, grid.old)
            grid.old, grid.new = grid.new, grid.old

        return step, vars(grid)

    Twins(build, lambda generator: ()).replays(14)


@pytest.mark.parametrize("warmup", [0, 1])
def test_state_arrays_that_are_first_used_in_a_studied_call(warmup):
    def build():
        total = ones()
        return lambda x: accumulate[1, 32, ours()](total, x), total

    Twins(build, one, warmup=warmup).replays()


def test_random_states_as_an_argument():
    from numba.cuda.random import create_xoroshiro128p_states, xoroshiro128p_uniform_float32

    @cuda.jit
    def draw(states, out):
        out[cuda.grid(1)] += xoroshiro128p_uniform_float32(states, cuda.grid(1))

    def step(states, out):
        draw[1, 32, ours()](states, out)

    fast, runs = gr.graphed(step, strict=True), []
    for function in (step, fast):
        states, out = create_xoroshiro128p_states(32, seed=1), ones()
        [function(states, out) for _ in range(6)]
        runs.append(out.copy_to_host().tolist())
    assert runs[0] == runs[1] and gr.report(fast).replays == 4


def test_precapture_leaves_an_array_that_a_kernel_closes_over():
    total = ones()

    @cuda.jit
    def tally(x):
        total[cuda.grid(1)] += x[cuda.grid(1)]

    x = ones()
    tally[1, 32](x)
    before = total.copy_to_host().tolist()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        gr.precapture(gr.graphed(lambda x: tally[1, 32, ours()](x)), [(x,)])
    assert total.copy_to_host().tolist() == before
