"""Results have the plain call's structure and identities, and stay valid."""

import collections
import dataclasses
import gc
import types

import pytest
import torch
from helpers import CALLS, assert_same, counts, falls_back

Pair = collections.namedtuple("Pair", "low high")


@dataclasses.dataclass(frozen=True)
class Prediction:
    scores: torch.Tensor
    label: str = "cat"


class Box:
    def __init__(self, content):
        self.content = content


RESULTS = {
    "scalar tensor": lambda x: x.sum(),
    "tuple": lambda x: (x + 1, x + 2),
    "list": lambda x: [x + 1, [x + 2, []]],
    "dict": lambda x: {"z": x + 1, ("a", 1): {"b": x + 2}},
    "plain values": lambda x: (x + 1, None, 3, 2.5, "text", b"bytes", True, x.shape, x.dtype, x.device),
    "named tuple": lambda x: Pair(x - 1, x + 1),
    "PyTorch's named tuple": lambda x: x.max(dim=1),
    "dataclass": lambda x: Prediction(x + 1),
    "OrderedDict": lambda x: collections.OrderedDict(b=x + 1, a=x + 2),
    "defaultdict": lambda x: collections.defaultdict(list, a=[x + 1]),
    "deque": lambda x: collections.deque([x + 1], maxlen=2),
    "set": lambda x: (x + 1, {1, 2}),
    "namespace": lambda x: types.SimpleNamespace(y=x + 1),
    "plain object": lambda x: Box(Box(x + 1)),
    "many dtypes": lambda x: (x > 0, x.to(torch.int8), x.half(), x.double(), x.argmax(), torch.complex(x, x)),
    "transposed": lambda x: (x + 1).t(),
    "expanded": lambda x: x.sum(0).expand(5, 4),
    "strided slice": lambda x: (x + 1)[1:, ::2],
    "conjugate": lambda x: torch.complex(x, x + 1).conj(),
    "empty": lambda x: (x + 1, x[:0] * 2),
    "constant": lambda x: (x + 1, torch.ones(3, device=x.device)),
}


@pytest.mark.parametrize("name", RESULTS)
def test_results_are_right_and_stay_so(graphed, rand, name):
    plain = RESULTS[name]
    fast, xs = graphed(plain), [rand() for _ in range(CALLS)]
    assert_same([fast(x) for x in xs], [plain(x) for x in xs])
    assert counts(fast) == (1, CALLS - 2, 2)


def test_results_survive_other_graphs_and_the_wrapper(graphed, rand):
    def plain(x):
        return (x * 2).exp() + x

    fast, xs = graphed(plain), [rand(rows, 4) for _ in range(CALLS) for rows in (3, 9)]
    results = [fast(x) for x in xs]
    assert counts(fast)[0] == 2
    del fast
    gc.collect()
    assert_same(results, [plain(x) for x in xs])


def test_spoiling_a_result_does_not_reach_the_next(pair, device):
    both = pair(lambda x: {"list": [x + 1], "box": Box(torch.tensor([1.0, 2.0], device=device)), "empty": []})
    for _ in range(CALLS):
        result, _ = both.call()
        result["list"].pop().zero_()
        result["box"].content.zero_()
        result["box"].content = None
        result["empty"].append(1)
    assert counts(both.fast) == (1, CALLS - 2, 2)


def test_one_object_returned_twice_is_one_object(pair):
    def twice(x):
        y, shared = x + 1, [x + 2]
        return y, y, shared, shared

    (a, b, c, d), _ = pair(twice).replays()
    assert a is b
    assert c is d


def test_a_result_that_contains_itself(pair):
    def loop(x):
        box = Box(x + 1)
        box.me = box
        return box

    box, _ = pair(loop).replays()
    assert box.me is box


def test_returned_arguments_are_the_callers_objects(pair, rand):
    result, (x, items) = pair(lambda x, items: (x, items, items[0], x + 1)).replays(lambda: (rand(), [rand()]))
    assert result[0] is x
    assert result[1] is items
    assert result[2] is items[0]


def test_returned_state_is_that_very_object(twins, rand):
    def build():
        box = Box(rand())
        return lambda x: (box, box.content.add_(x), box.content[1]), box

    both = twins(build)
    (box, content, row), _ = both.replays()
    assert box is both.state
    assert content is box.content
    assert row.data_ptr() == content[1].data_ptr()


def test_results_that_share_memory_still_do(pair):
    def halves(x):
        y = x + 1
        return y, y[1], y.t()

    (whole, row, transposed), _ = pair(halves).replays()
    whole.fill_(7)
    assert row.eq(7).all()
    assert transposed.eq(7).all()


def test_a_result_can_enter_autograd_later(pair, rand):
    both, weight = pair(lambda x: (x + 1, x * 2)), rand().requires_grad_()
    (first, second), (x,) = both.replays()
    loss = (first * weight).sum()
    second.zero_()
    both.call()
    loss.backward()
    assert_same(weight.grad, x + 1)


def test_a_returned_closure_falls_back(graphed, rand):
    def plain(x):
        y = x + 1
        return lambda: y

    fast, xs = graphed(plain), [rand() for _ in range(CALLS)]
    with falls_back(fast, "result", blamed=False):
        results = [fast(x) for x in xs]
    assert_same([result() for result in results], [x + 1 for x in xs])


def test_a_generator_function_stays_lazy(graphed, rand):
    def plain(x):
        yield x + 1
        yield x + 2

    fast = graphed(plain)
    with pytest.warns(UserWarning, match="runs plainly"):
        for _ in range(CALLS):
            x = rand()
            assert_same(list(fast(x)), list(plain(x)))
    assert counts(fast) == (0, 0, CALLS)


def test_empty_results_share_what_the_plain_ones_share(graphed, device):
    def step(x, empty):
        new = x.new_empty(0)
        return x + 1, empty.view(-1), new, new.view(0, 2)

    fast, seen = graphed(step, strict=True), []
    for _ in range(CALLS):
        empty = torch.empty(0, 3, device=device)
        _, view, new, other = (each.untyped_storage() for each in fast(torch.ones(2, device=device), empty))
        assert view is empty.untyped_storage() and new is other and not any(new is each for each in seen)
        seen.append(new)
    assert counts(fast)[1] == CALLS - 2


def test_a_gradient_of_zeros_that_has_no_memory(pair, device):
    def gradient(x):
        x = x.detach().requires_grad_()
        return torch.autograd.grad(x.sgn().sum(), x)[0]

    pair(gradient).falls_back("unsupported_tensor", blamed=False)
