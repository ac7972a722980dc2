"""`cond`, `switch` and `while_loop` are decided on the device, by one graph."""

import itertools
from types import SimpleNamespace

import pytest
import torch
from helpers import counts
from helpers.pytorch import network, trainable

import graphreplay as gr

CALLS = 16


def one_graph(both, make=None):
    both.replays(make, calls=CALLS)
    assert counts(both.fast) == (1, CALLS - 2, 2)
    assert not any("cut" in each for each in both.report.graphs[0].passes)


def test_cond(twins, device):
    def build():
        model = network(device)

        def step(x):
            up = lambda y, gain: {"a": model(y) * gain, "b": (y, y), "c": None}  # noqa: E731
            down = lambda y, gain: {"a": y - gain, "b": (x.exp(), y + 1), "c": None}  # noqa: E731
            found = gr.cond(x.sum() > 0, up, down, x.sin(), 3)
            return found["a"] + 1, found["b"][0] * found["b"][1]

        return step, model

    one_graph(twins(build))


def test_a_branch_may_write_in_place_or_do_nothing(twins, device):
    def build():
        total = torch.zeros(3, 4, device=device)

        def add(x):
            total.add_(x)
            x.neg_()

        return (lambda x: gr.cond(x[0, 0].relu(), add, lambda x: None, x)), total

    one_graph(twins(build))


@pytest.mark.parametrize("dtype", [torch.int64, torch.int8])
def test_switch_clamps_its_index(pair, device, rand, dtype):
    indices = itertools.cycle(index for index in (0, 1, 2, -1, 7) for _ in range(2))
    both = pair(lambda index, x: gr.switch(index, [torch.sin, torch.cos, lambda y: y @ y.t() @ y], x))
    one_graph(both, lambda: (torch.tensor([next(indices)], device=device, dtype=dtype), rand()))


@pytest.mark.parametrize("limit", [None, 0, 3])
def test_while_loop(pair, limit):
    def step(x):
        def body(count, a, b, label):
            return count + 1, b * torch.tensor(1.5, device=x.device), a, label

        start = x.new_zeros(()), x.abs(), x.abs() / 2, "kept"
        return gr.while_loop(lambda count, a, b, label: a[0, 0] < 1, body, start, limit)

    one_graph(pair(step))


def test_a_carry_that_is_updated_in_place(pair):
    one_graph(pair(lambda x: gr.while_loop(lambda y: y.sum() < 40, lambda y: y.add_(x.abs()), (x * 0,))[0]))


def test_nested(twins, device):
    def build():
        model = network(device)

        def inner(y):
            return gr.while_loop(lambda z: z.abs().max() > 0.5, lambda z: (z * 0.7,), (y,), 4)[0]

        def body(count, y):
            branches = inner, model, lambda z: gr.cond(z.sum() > 0, inner, torch.cos, z)
            return count + 1, gr.switch(count % 3, branches, y)

        def step(x):
            rounds = (x[0] > 0).sum() + 1
            return gr.while_loop(lambda count, y: count < rounds, body, (rounds * 0, x))

        return step, model

    one_graph(twins(build))


def test_random_ops_around_a_node(pair):
    def step(x):
        y = gr.cond(x.sum() > 0, lambda z: (z + 1) * 2, lambda z: z.sin().cos(), x + torch.rand_like(x))
        return y * torch.rand_like(x)

    one_graph(pair(step))


def test_casts_are_not_shared_between_branches(twins, device):
    def build():
        model = trainable(device)

        @torch.no_grad()
        def step(x):
            with torch.autocast(device):
                return model(gr.cond(x.sum() > 0, model, lambda y: model(y * 2), x))

        return step, model

    one_graph(twins(build))


def test_state_that_only_one_branch_reads_is_guarded(twins):
    def build():
        state = SimpleNamespace(gain=2)
        return (lambda x: gr.cond(x.abs().sum() > 0, lambda: x * state.gain, lambda: x + 1)), state

    twins(build).follows(lambda state: setattr(state, "gain", 3))


def test_python_choices_are_plain_python(pair):
    def step(x):
        x = gr.switch(1, [torch.sin, torch.cos], gr.cond(False, torch.neg, torch.abs, x))
        return gr.while_loop(lambda count, y: count < 3, lambda count, y: (count + 1, y * 2), (0, x))

    one_graph(pair(step))


def writes_through_a_result(x):
    y = gr.cond(x.sum() > 0, lambda: x, lambda: x * 2)
    return y.add_(1)


def reads_the_other_name(x):
    y = x * 2
    z = gr.cond(x.sum() > 0, lambda: y, lambda: y * 2)
    y.add_(1)
    return z + 1


def writes_the_first_carry(x):
    return gr.while_loop(lambda y: y.sum() < 30, lambda y: y.add_(1), (x,))


def branches_on_a_result(x):
    y = gr.cond(x.sum() > 0, lambda: x, lambda: x.t().contiguous().t())
    if x[0, 0] > 0:
        y.contiguous().add_(1)
    return y + x


@pytest.mark.parametrize(
    "function", [writes_through_a_result, reads_the_other_name, writes_the_first_carry, branches_on_a_result]
)
def test_results_are_new_tensors_in_and_out_of_a_graph(pair, function):
    pair(function).replays(calls=24)


def test_padded_calls_do_not_use_a_node(pair, rand):
    def grow(x):
        return gr.while_loop(lambda y: y.abs().min() < 1, lambda y: y * 2, (x,))[0]

    both = pair(grow, buckets=gr.Buckets({"n": (4,)}, {"x": "n _"}, "n _"))
    both.falls_back("host_read", blamed=False)
    both.replays(lambda: (rand(4, 4),))
    with pytest.warns(gr.FallbackWarning, match="could change the path"):
        both.call()


def draws(x):
    return gr.cond(x.sum() > 0, lambda: x + torch.rand_like(x), lambda: x * 2)  # blamed


def counts_in_python(x):
    return gr.while_loop(lambda n, y: y.sum() < 30, lambda n, y: (n + 1, y.abs() + 1), (0, x))  # blamed


def assigns_a_variable(x):
    y = x

    def bump():
        nonlocal y
        y = y + 1

    gr.cond(x.sum() > 0, bump, lambda: None)  # blamed
    return y * 2


def appends(x):
    parts = [x]
    gr.cond(x.sum() > 0, lambda: parts.append(x * 2), lambda: None)  # blamed
    return sum(parts)


def writes_a_carry_that_has_two_names(x):
    def body(a, b):
        a.add_(1)
        both = a + b
        return both, both

    return gr.while_loop(lambda a, b: a.sum() < 90, body, (x.abs(), x.abs()))  # blamed


def reads_in_a_body(x):
    return gr.cond(x.sum() > 0, lambda: x if x.max() > 1 else -x, lambda: x * 2)  # blamed


def needs_gradients(x):
    weight = torch.ones_like(x, requires_grad=True)
    y = gr.cond(x.sum() > 0, lambda: weight * x, lambda: weight * 2)  # blamed
    return torch.autograd.grad(y.sum(), weight)


@pytest.mark.parametrize(
    ("function", "kind"),
    [
        (draws, "conditional"),
        (counts_in_python, "conditional"),
        (assigns_a_variable, "conditional"),
        (appends, "conditional"),
        (writes_a_carry_that_has_two_names, "conditional"),
        (reads_in_a_body, "host_read"),
        (needs_gradients, "gradients"),
    ],
)
def test_what_a_node_cannot_hold(pair, function, kind):
    pair(function).falls_back(kind)
    one_graph(pair(lambda x: gr.cond(x.sum() > 0, torch.sin, torch.cos, x + torch.rand_like(x))))


@pytest.mark.parametrize(
    ("function", "text"),
    [
        (lambda x: gr.cond(x.sum() > 0, lambda: x, lambda: x[0]), r"shape \(4,\).* false_fn.*shape \(3, 4\).* true_fn"),
        (lambda x: gr.switch(x.argmax(), [lambda: (x, x), lambda: (x, x.int())]), r"result\[1\].*int32 from branches"),
        (lambda x: gr.cond(x.sum() > 0, lambda: (x, x), lambda: x), "an array from false_fn, but a tuple of 2"),
        (lambda x: gr.while_loop(lambda y: y.sum() > 99, lambda y: y[1:], (x,)), r"carry\[0\].*shape \(2, 4\)"),
    ],
)
def test_results_that_disagree_are_an_error(graphed, rand, function, text):
    fast = graphed(function)
    fast(rand()), fast(rand())
    for _ in range(3):
        with pytest.raises(gr.InputError, match=text):
            fast(rand())


@pytest.mark.parametrize(
    ("call", "text"),
    [
        (lambda: gr.cond(torch.ones(2), int, int), r"pred must have one element, but its shape is \(2,\)"),
        (lambda: gr.cond(True, int, 3), "false_fn must be a function"),
        (lambda: gr.switch(torch.ones(()), [int]), "index must be a whole number"),
        (lambda: gr.switch(0, []), "at least one function"),
        (lambda: gr.while_loop(bool, abs, torch.ones(1)), "carry must be a tuple"),
        (lambda: gr.while_loop(bool, abs, (1,), -1), "max_iterations"),
        (lambda: gr.while_loop(max, max, (1, 2)), "must return a tuple of 2"),
    ],
)
def test_bad_arguments(call, text):
    with pytest.raises(gr.InputError, match=text):
        call()
