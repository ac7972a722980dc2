"""`check`, `precapture`, `dynamic`, `buckets` and nesting, with CuPy."""

from types import SimpleNamespace

import numpy as np
import pytest
from helpers import Twins, assert_same, counts
from helpers.cupy_arrays import Particles, cp, field, one, ramp
from helpers.generators import host_inputs

import graphreplay as gr

pytestmark = pytest.mark.gpu


def test_check_precapture_dynamic_and_buckets():
    total = cp.zeros(8, cp.float32)

    def step(x, dt):
        total[...] += dt * x.sum(axis=0)
        return x * dt

    fast = gr.graphed(step, dynamic=("dt",), buckets=gr.Buckets({"n": (4, 8)}, {"x": "n _"}, "n _"), strict=True)
    assert gr.precapture(fast, [(ramp(), 0.5)]).captures == 2
    assert not total.any()
    expected = cp.zeros_like(total)
    for rows, dt in zip([3, 4, 7, 8, 1, 6], [0.5, 0.25, 2.0, 1.0, 4.0, 8.0], strict=True):
        x = cp.arange(8 * rows, dtype=cp.float32).reshape(rows, 8)
        assert_same(fast(x, dt), x * dt)
        expected += dt * x.sum(axis=0)
    assert_same(total, expected)
    assert (gr.report(fast).captures, gr.report(fast).replays) == (2, 6)
    assert gr.check(lambda x: step(x, 2), [(ramp(),), (ramp() + 1,)]).replays


def test_check_can_fail():
    unguarded = np.zeros(1 << 16, np.float32)
    fast = gr.graphed(lambda x: x + unguarded[0], key=lambda x: 0)
    assert gr.check(fast, [(ramp(),)]).replays
    unguarded[0] = 1
    with pytest.raises(AssertionError, match="32 of 32 elements differ"):
        gr.check(fast, [(ramp(),)])


def test_inside_another_graphed_function_or_capture():
    inner = gr.graphed(lambda x: x + 1)
    Twins.of(inner, one).replays()
    Twins.of(lambda x: inner(x) * 2, one).replays()
    x, graph = ramp(), gr.Graph()
    with gr.capture(graph):
        y = inner(x)
    x += 1
    graph.replay()
    assert_same(y, ramp() + 2)


def test_dynamic_beside_a_dataclass_of_doubles():
    def step(p, dt):
        return p.position + p.velocity * dt

    fast = gr.graphed(step, dynamic=("dt",))
    for _ in range(6):
        p, dt = Particles(field(dtype=np.float64), field(dtype=np.float64)), host_inputs.random()
        assert_same(fast(p, dt), step(p, dt))
    assert gr.report(fast).replays


def test_dynamic_beside_doubles_two_attributes_away():
    class Simulation:
        def __init__(self):
            self.grid = SimpleNamespace(u=cp.ones((4, 8)))

        def step(self, dt):
            return self.grid.u * dt

    simulation = Simulation()
    fast = gr.graphed(simulation.step, dynamic=("dt",))
    for number in range(6):
        assert_same(fast(0.1 + number), simulation.step(0.1 + number))
    assert counts(fast)[1]
