"""The memory of CuPy's graphs: pools, borrowed results and plans."""

import gc

import pytest
from helpers import Twins, assert_same, counts
from helpers.cupy_arrays import bump, cp, field, ramp

import graphreplay as gr
from graphreplay.driver import device_memory

pytestmark = pytest.mark.gpu


def test_a_transform_outlives_the_plan_cache():
    twins = Twins.of(lambda x: cp.fft.fft(x), lambda: (field(3, 10007),))
    twins.replays()
    cp.fft.config.clear_plan_cache()
    cp.get_default_memory_pool().free_all_blocks()
    litter = [cp.full(1 << size, 7, cp.float32) for size in range(10, 21)]
    twins.replays()
    assert all((each == 7).all() for each in litter)


@pytest.mark.parametrize("function", [lambda x: x[::-1] + 1, lambda x: (bump(y := x[::-1].copy()), y)[1]])
def test_a_borrowed_result_can_come_back_as_the_argument(function):
    fast, got, want = gr.graphed(function, outputs="borrowed", strict=True), ramp(), ramp()
    for _ in range(8):
        got, want = fast(got), function(want)
        assert_same(got, want)
    assert gr.report(fast).replays == 6


def test_memory_is_private_shared_and_given_back():
    fast = gr.graphed(lambda x: (x * 2 + 1).sum(), strict=True)
    for size in (4 << 20, 2 << 20, 1 << 20):
        for step in range(4):
            assert float(fast(cp.full(size, step, cp.float32))) == size * (2 * step + 1)
    assert 48 << 20 <= gr.report(fast).bytes_held <= 52 << 20
    (arena,) = [
        each
        for each in gc.get_objects()
        if type(each).__name__ == "Arena" and sum(each.holdings().values()) >= 48 << 20
    ]
    start = next(iter(arena._free))[0]
    del arena
    gr.release(fast)
    assert device_memory.allocation_around(start) is None


def test_a_borrowed_result_goes_to_another_function_of_the_pool():
    def combine(a, b, c, d):
        return a + b + c + d

    pool = gr.Pool()
    second = gr.graphed(combine, pool=pool, strict=True)
    first = gr.graphed(lambda x: x * 2, pool=pool, outputs="borrowed", strict=True)
    for _ in range(4):
        second(*(field() for _ in range(4)))
    gc.collect()
    for _ in range(6):
        a, b, c, x = (field() for _ in range(4))
        assert_same(second(a, b, c, first(x)), combine(a, b, c, x * 2))
    assert counts(first)[1] == 4 and counts(second)[1] > 2
