"""CuPy arrays as arguments and results: views, overlaps and writes in place."""

import pytest
from helpers import Twins, assert_same
from helpers.cupy_arrays import Particles, bump, cp, field, laplacian, one, ramp, two, zeros

import graphreplay as gr

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("write", [bump, lambda x: x.__iadd__(1), lambda x: x.fill(3)])
def test_writes_to_an_argument_reach_the_caller(write):
    Twins.of(lambda x, y: (write(x), x + y)[1], two).replays()


@pytest.mark.parametrize(
    "view",
    [lambda a: a[:, ::2], lambda a: a.T, lambda a: a[::-1, ::-3], lambda a: a[1], lambda a: a[:0], lambda a: a[1, 2]],
)
def test_views_as_arguments(view):
    def step(part):
        part += 1
        return part * 2, cp.ones(1)

    twins, wholes = Twins.of(step, lambda: (wholes.append(field()) or view(wholes[-1]),)), []
    twins.replays()
    assert_same(*wholes[-2:])


def test_arguments_that_come_to_overlap():
    def step(x, y):
        x += 1
        return y * 2

    fast = gr.graphed(step, strict=True)
    for shift in [4] * 5 + [1] * 5 + [0] * 5 + [4]:
        got, want = ramp().ravel(), ramp().ravel()
        assert_same([fast(got[:4], got[shift : shift + 4]), got], [step(want[:4], want[shift : shift + 4]), want])
    assert gr.report(fast).captures == 3


def test_an_argument_that_is_a_view_of_state():
    def build():
        state = ramp()

        def step(row):
            state[...] += 1
            return row * 2

        return step, state

    (step, state), (plain, plain_state) = build(), build()
    fast = gr.graphed(step, strict=True)
    for shared in [False] * 5 + [True] * 5 + [False]:
        rows = [each[0] if shared else cp.ones(8, cp.float32) for each in (state, plain_state)]
        assert_same([fast(rows[0]), state], [plain(rows[1]), plain_state])
    assert gr.report(fast).replays >= 7


def test_results_that_are_views_share_what_the_plain_ones_do():
    state = ramp()
    (same, part, outside, made, of_made), (x,) = Twins.of(
        lambda x: (x, x[1:, ::-1], state[2], y := x + 1, y.T), one
    ).replays()
    assert same is x
    assert cp.shares_memory(part, x) and cp.shares_memory(outside, state) and cp.shares_memory(made, of_made)


def test_buffers_that_the_caller_swaps():
    def step(old, new):
        new[...] = old + 0.1 * laplacian(old)

    fast, got, want = gr.graphed(step, strict=True), [ramp(), ramp()], [ramp(), ramp()]
    for _ in range(9):
        fast(*got), step(*want)
        got.reverse(), want.reverse()
    assert_same(got, want)
    assert (gr.report(fast).captures, gr.report(fast).replays) == (1, 7)


@pytest.mark.parametrize(
    "step", [lambda a, b: a.__iadd__(b), lambda a, b: cp.multiply(b, 2, out=a)], ids=["iadd", "out"]
)
def test_overlapping_arguments_in_one_ufunc(step):
    def make():
        whole = field(1 << 21)
        return whole[1:], whole[:-1]

    Twins.of(step, make).replays(calls=6)


def test_overlapping_arguments_are_known_to_overlap():
    def make():
        whole = field(33)
        return whole[1:], whole[:-1]

    Twins.of(lambda a, b: (a + b, bool(cp.may_share_memory(a, b))), make).replays()


def test_a_dataclass_updated_in_place_and_returned():
    def step(p):
        p.velocity -= 0.1 * p.position
        p.position = p.position + p.velocity
        return p

    fast, (got, want) = gr.graphed(step, strict=True), (Particles(zeros() + 1, zeros()) for _ in range(2))
    for _ in range(8):
        assert fast(got) is got
        assert_same(vars(got), vars(step(want)))
    assert gr.report(fast).replays >= 5
