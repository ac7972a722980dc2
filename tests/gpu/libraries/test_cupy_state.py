"""CuPy arrays and Python values that a function holds between calls."""

import functools
from types import SimpleNamespace

import numpy as np
import pytest
from helpers import Twins, assert_same, counts
from helpers.cupy_arrays import cp, laplacian, one, ramp

import graphreplay as gr

pytestmark = pytest.mark.gpu
GAIN = 1.0


def test_a_step_with_no_arguments():
    def build():
        state = {"u": ramp()}

        def step():
            state["u"] += 0.1 * laplacian(state["u"])

        return step, state

    Twins(build, tuple).replays()


@pytest.mark.parametrize("swap", [True, False], ids=["swapped", "rebound"])
def test_buffers_that_change_places_on_each_step(swap):
    def build():
        grid = SimpleNamespace(old=ramp(), new=ramp())

        def step():
            if swap:
                cp.add(grid.old, 0.1 * laplacian(grid.old), out=grid.new)
                grid.old, grid.new = grid.new, grid.old
            else:
                grid.old, grid.new = grid.old + 0.1 * laplacian(grid.new), grid.old

        return step, vars(grid)

    Twins(build, tuple).replays(calls=14)


@pytest.mark.parametrize(
    "change",
    [
        lambda state: state.update(gain=3.0),
        lambda state: state.update(bias=ramp() * 2),
        lambda state: state["bias"].fill(5),
        lambda state: setattr(state["bias"], "shape", (1, 4, 8)),
        lambda state: state["ops"].append(cp.cos),
        lambda state: state["host"].fill(2),
    ],
)
def test_changes_to_state_are_followed(change):
    def build():
        state = {"gain": 2.0, "bias": ramp(), "ops": [cp.sin], "host": np.ones(1, np.float32)}

        def step(x):
            for op in state["ops"]:
                x = op(x)
            return x * state["gain"] * state["host"][0] + state["bias"]

        return step, state

    twins = Twins(build, one)
    twins.replays()
    twins.change(change)
    twins.replays()


def test_state_that_a_callback_of_cupys_reads(monkeypatch):
    twins = Twins.of(lambda x: cp.apply_along_axis(lambda row: row * GAIN, 1, x), one)
    twins.replays()
    monkeypatch.setitem(globals(), "GAIN", 2.0)
    twins.replays()


def test_a_global_that_a_vectorized_function_reads(monkeypatch):
    def step(x):
        def scale(value):
            return value * GAIN

        return cp.vectorize(scale)(x)

    twins = Twins.of(step, one)
    twins.falls_back("foreign_code", calls=5, blamed=False, saying=["defines a kernel"])
    monkeypatch.setitem(globals(), "GAIN", 2.0)
    twins.stays_eager(calls=2)


def test_a_class_with_a_graphed_method_and_several_instances():
    class Wave:
        def __init__(self, gain):
            self.u, self.v, self.gain = cp.ones((4, 8), cp.float32), cp.zeros((4, 8), cp.float32), gain

        def plain(self):
            self.v[1:-1] += self.gain * (self.u[2:] + self.u[:-2] - self.u[1:-1])
            self.u = self.u + self.v

        fast = gr.graphed(plain, strict=True)

    pairs = [(Wave(gain), Wave(gain)) for gain in (0.1, 0.2)]
    for _ in range(10):
        for got, want in pairs:
            got.fast(), want.plain()
            assert_same([got.u, got.v], [want.u, want.v])
    assert all(counts(got.fast)[1] >= 4 for got, _ in pairs)


def test_views_of_state_held_beside_it():
    def build():
        grid = SimpleNamespace(u=cp.ones((4, 8), cp.float32))
        grid.inner = grid.u[1:-1]

        def step():
            grid.inner += 0.1 * grid.u[2:]
            grid.u[0] = grid.u[-2]

        return step, vars(grid)

    Twins(build, tuple).replays()


def test_a_raw_module_and_its_constant():
    text = '__constant__ float gain; extern "C" __global__ void scale(float* x) { x[threadIdx.x] *= gain; }'
    module = cp.RawModule(code=text)
    gain = cp.ndarray((), cp.float32, module.get_global("gain"))
    twins = Twins.of(lambda x: module.get_function("scale")((1,), (32,), (x,)), one)
    for value in (2, 3):
        gain.fill(value)
        twins.replays()


def test_a_cached_table():
    hidden, seen = (cache(lambda: cp.full(8, 2, cp.float32)) for cache in (cp.memoize(), functools.cache))
    Twins.of(lambda x: x * hidden(), one).falls_back("unreachable_tensor", blamed=False)
    Twins.of(lambda x: x * seen(), one).replays()


def test_a_wrapper_class_with_the_array_interface():
    class Field:
        def __init__(self):
            self.values = cp.ones((4, 8), cp.float32)

        @property
        def __cuda_array_interface__(self):
            return self.values.__cuda_array_interface__

    held = Field()
    Twins.of(lambda x: x + held.values, one).replays()
