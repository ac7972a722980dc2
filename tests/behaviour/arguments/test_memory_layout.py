"""Strides, aliasing, writes in place and views."""

import pytest
import torch
from helpers import CALLS, assert_same

LAYOUTS = {
    "contiguous": lambda rand: rand(3, 4),
    "transposed": lambda rand: rand(4, 3).t(),
    "every other column": lambda rand: rand(3, 8)[:, ::2],
    "inner block": lambda rand: rand(5, 7)[1:4, 2:6],
    "unaligned": lambda rand: rand(13)[1:].view(3, 4),
    "channels last": lambda rand: rand(2, 3, 4, 5).contiguous(memory_format=torch.channels_last),
    "column of a large matrix": lambda rand: rand(600, 600)[:, 7],
    "no dimensions": lambda rand: rand(3)[1],
}
OVERLAPPING = {
    "expanded": lambda rand: rand(1, 4).expand(3, 4),
    "expanded scalar": lambda rand: rand(1).expand(3, 4),
    "sliding windows": lambda rand: rand(6).unfold(0, 4, 1),
}


def whole_storage(x):
    return x.as_strided((x.untyped_storage().nbytes() // x.itemsize,), (1,), 0)


@pytest.mark.parametrize("name", LAYOUTS | OVERLAPPING)
def test_the_body_sees_the_callers_layout(pair, rand, name):
    make = (LAYOUTS | OVERLAPPING)[name]
    pair(lambda x: (x * 2, x.flatten().cumsum(0), x.stride(), x.is_contiguous()), tolerance=1e-4).replays(
        lambda: (make(rand),)
    )


@pytest.mark.parametrize("name", LAYOUTS)
def test_a_write_in_place_touches_only_the_arguments_elements(pair, rand, name):
    both = pair(lambda x: x.mul_(2).add_(1))
    result, (x,) = both.replays(lambda: (LAYOUTS[name](rand),))
    assert result is x
    want = whole_storage(x).clone()
    both.plain(want.as_strided(x.shape, x.stride(), x.storage_offset()))
    both.fast(x)
    assert_same(whole_storage(x), want)


def test_layouts_of_one_shape_do_not_share_a_graph(pair, rand):
    both = pair(lambda x: x.contiguous().add_(1))
    for name in ("contiguous", "transposed", "every other column"):
        both.replays(lambda name=name: (LAYOUTS[name](rand),))
    assert both.report.captures == 3


def test_rows_at_changing_offsets(pair, rand):
    rows = iter([row for row in range(16) for _ in range(2)])
    both = pair(lambda x: (x * 2, x[1:]))
    both.replays(lambda: (rand(16, 5)[next(rows)],), calls=16)


@pytest.mark.parametrize("dtype", [torch.bool, torch.uint8, torch.int64, torch.float16, torch.float64, torch.complex64])
def test_dtypes(pair, rand, dtype):
    both = pair(lambda x: torch.cat([x, x.flip(0)]))
    both.replays(calls=5)
    both.replays(lambda: ((rand() * 9).relu().to(dtype),), calls=5)


def test_a_lazily_conjugated_argument(pair, rand):
    both = pair(lambda z: (z * 2).imag)
    both.replays(lambda: (torch.complex(rand(), rand()),))
    both.falls_back("changing_signature", lambda: (torch.complex(rand(), rand()).conj(),), calls=30, blamed=False)


@pytest.mark.parametrize("shape", [(0, 4), (0,)])
def test_an_empty_argument(pair, rand, shape):
    pair(lambda x, rest: (torch.cat([x, rest]) + 1, rest.sum(), rest * 2)).replays(lambda: (rand(), rand(*shape)))


@pytest.mark.parametrize(
    "write",
    [
        pytest.param(lambda x, y: x[1].zero_(), id="through a view"),
        pytest.param(lambda x, y: x.data.add_(y), id="through data"),
        pytest.param(lambda x, y: x.detach().add_(y), id="through detach"),
        pytest.param(lambda x, y: x.__setitem__((slice(None), 0), y[:, 1]), id="by assignment"),
        pytest.param(lambda x, y: torch.add(y, 1, out=x), id="with out="),
        pytest.param(lambda x, y: torch.nn.functional.relu(x, inplace=True), id="with inplace="),
        pytest.param(lambda x, y: torch._foreach_mul_([x, y], 2.0), id="with a foreach op"),
        pytest.param(lambda x, y: x.view(torch.int32).bitwise_and_(0x7FFFFFFF), id="as another dtype"),
        pytest.param(lambda x, y: torch.nn.functional.batch_norm(y, x[0], x[1].abs_(), training=True), id="undeclared"),
    ],
)
def test_ways_to_write_to_an_argument(pair, rand, write):
    pair(write).replays(lambda: (rand(), rand()))


def test_autograd_notices_a_replayed_write(pair, rand):
    both, x, weight = pair(lambda x: x.add_(1)), rand(), rand().requires_grad_()
    both.replays()
    loss = (x * weight).sum()
    both.fast(x)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_earlier_arguments_are_left_alone(pair, rand):
    both = pair(lambda x: x.add_(1))
    xs = [rand() for _ in range(CALLS)]
    want = [x + 1 for x in xs]
    for x in xs:
        both.fast(x)
    both.replays(calls=2)
    assert_same(xs, want)


def test_one_tensor_refilled_between_calls(pair, rand):
    x = rand()
    pair(lambda x: x * 2).replays(lambda: (x.copy_(rand()),))


ALIASES = {
    "apart": lambda base: (base[:4].clone(), base[4:].clone()),
    "same object": lambda base: (base[:4],) * 2,
    "same memory": lambda base: (base[:4], base[:4]),
    "overlapping": lambda base: (base[:4], base[2:6]),
    "overlapping backwards": lambda base: (base[2:6], base[:4]),
    "adjacent": lambda base: (base[:4], base[4:]),
    "interleaved": lambda base: (base[::2], base[1::2]),
}


@pytest.mark.parametrize("order", [1, -1], ids=["apart first", "apart last"])
def test_arguments_that_alias_each_other(pair, rand, order):
    def bump(a, b):
        a.add_(1)
        b.mul_(3)
        return a + b, a is b

    both = pair(bump)
    for alias in list(ALIASES.values())[::order] * 2:
        both.replays(lambda alias=alias: alias(rand(8)))


def test_an_argument_that_aliases_state(twins, rand):
    def build():
        total = rand()

        def step(x):
            total.add_(1)
            return x * total

        return step, total

    both = twins(build)
    both.replays()
    for view in (lambda total: total, lambda total: total[:]):
        for _ in range(CALLS):
            replays = both.report.replays
            assert_same(both.fast(view(both.state)), both.plain(view(both.plain_state)))
        assert both.report.replays == replays + 1
    both.replays()


@pytest.mark.parametrize(
    "view",
    [lambda x: x[1], lambda x: x.t(), lambda x: x.view(-1)[2:9:3], lambda x: x.detach(), lambda x: x.split(2)[1]],
    ids=["row", "transpose", "strided", "detach", "split"],
)
def test_a_returned_view_is_of_the_callers_tensor(pair, rand, view):
    (result, _), (x,) = pair(lambda x: (view(x), x + 1)).replays(lambda: (rand(5, 4)[2:],))
    assert result.data_ptr() == view(x).data_ptr()
    x.fill_(7)
    assert result.eq(7).all()


def test_results_fed_back_as_arguments(pair, rand):
    both = pair(lambda a, b: (b, (a + b).sin()))
    got = want = rand(), rand()
    for _ in range(CALLS):
        got, want = both.fast(*got), both.plain(*want)
        assert_same(got, want)
    assert both.report.replays == CALLS - 2


def test_reshaping_an_argument_in_place_falls_back(pair):
    def lift(x):
        x.unsqueeze_(0)  # blamed
        return x + 1

    pair(lift).falls_back("tensor_metadata")


def test_rebinding_an_arguments_data_falls_back(pair):
    def swap(x):
        x.data = x + 1

    pair(swap).falls_back("tensor_metadata", blamed=False)
