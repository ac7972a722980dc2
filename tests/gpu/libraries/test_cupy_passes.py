"""The passes on CuPy's graphs."""

import sys

import numpy as np
import pytest
from helpers import CALLS, Twins
from helpers.cupy_arrays import cp, laplacian, one, ramp, two

from graphreplay.driver import nodes

pytestmark = pytest.mark.gpu


def test_independent_kernels_overlap_and_carry_their_lines():
    twins = Twins.of(lambda x, y: (laplacian(x), laplacian(y) * x), two)
    twins.replays(calls=40)
    (graph,) = twins.report.graphs
    if nodes.edge_data_fault():
        assert graph.passes == [f"not rewired: {nodes.edge_data_fault()}"]
    else:
        assert graph.passes[0].startswith("rewired"), graph
        assert sum(not node.after for node in graph._picture) > 1
    assert len(graph._picture) == graph.nodes and graph._picture[-1].kernel.startswith("cupy_multiply")
    if hasattr(sys, "monitoring"):
        lines = [node.source.line for node in graph._picture]
        assert set(lines[:-1]) == {laplacian.__code__.co_firstlineno + 1}
        assert graph._picture[-1].source.file == __file__
    assert "cupy_multiply" in twins.report.to_html(None)


@pytest.mark.parametrize("seed", range(12))
def test_generated_programs_with_writes_in_place(seed):
    def build():
        state = [ramp(), ramp() + 1]

        def program(x, y):
            values = [x, y, *state]
            for kind, first, second in steps:
                a, b = values[first % len(values)], values[second % len(values)]
                if kind == 0:
                    cp.tanh(b, out=a)
                elif kind == 1:
                    a[1:3] = b[:2] * 0.5
                elif kind == 2:
                    values.append(a[::-1])
                else:
                    values.append([cp.sin(a) + b, a - b.mean(), cp.roll(a, 1, 1)][kind - 3])
            return values[-3:]

        return program, state

    steps = np.random.default_rng(seed).integers(0, [6, 99, 99], (24, 3)).tolist()
    Twins(build, two).replays(calls=12)


def test_trials_do_not_repeat_writes_through_a_memory_pointer():
    def build():
        chunk = cp.cuda.Memory(4096)  # as when the pool splits one cached block
        start, pointer = cp.cuda.MemoryPointer(chunk, 0), cp.cuda.MemoryPointer(chunk, 2048)
        start.memset(0, 4096)
        bias = cp.ndarray((8,), cp.float32, start)

        def step(x):
            counts = cp.ndarray((32,), cp.float32, pointer)
            counts += 1
            return x + bias, x * 2

        # An array on that memory would be one that the guards cannot reach.
        return step, lambda: cp.ndarray((32,), cp.float32, pointer).tolist()

    twins = Twins(build, one)
    twins.replays()
    assert twins.state() == twins.plain_state() == [CALLS] * 32
