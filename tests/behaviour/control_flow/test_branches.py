"""`if tensor:` breaks the graph, and a new outcome repeats no effect."""

import itertools
import random
import sys
from types import SimpleNamespace

import pytest
import torch
from helpers import assert_same, counts, expect_fallbacks, falls_back, kinds
from helpers.pytorch import network, trainable
from torch import nn

import graphreplay as gr


@pytest.fixture
def signed(rand):
    """`signed(*signs)`: makes arguments whose elements have these signs, call after call."""

    def maker(*signs):
        order = itertools.cycle(each for each in signs for _ in ("plain", "graphed"))
        return lambda: (rand().abs() * next(order),)

    return maker


def test_each_outcome_gets_a_graph(pair, signed):
    def step(x):
        y = x.sin()
        return y * 2 if x.sum() > 0 else y - x

    both = pair(step)
    both.replays(signed(1))
    assert counts(both.fast) == (1, 6, 2)
    both.replays(signed(-1, 1), calls=12)
    assert counts(both.fast) == (2, 16, 4)
    assert "another path" in both.report.graphs[1].cause
    assert not both.report.reasons


def test_no_python_runs_when_a_replay_changes_paths(graphed, signed):
    ran = torch.zeros(1).numpy()

    def step(x):
        return x * 2 if x.sum() > 0 else x - 1

    fast, make = graphed(step), signed(1, -1)
    for _ in range(24):
        fast(*make())

    def count(frame, event, arg):
        ran[0] += frame.f_code is step.__code__

    replays = counts(fast)[1]
    sys.setprofile(count)
    try:
        results = [(x := make()[0], fast(x)) for _ in range(8)]
    finally:
        sys.setprofile(None)
    assert not ran[0] and counts(fast)[1] == replays + 8
    for x, got in results:
        assert_same(got, step(x))


def test_writes_and_draws_before_the_branch_happen_once(twins, device, signed):
    def build():
        state = SimpleNamespace(total=torch.zeros(3, 4, device=device), last=torch.zeros(3, 4, device=device))

        def step(x):
            before = state.total * 2
            state.total += x + torch.rand_like(x)
            state.last = state.last * 0.5 + x
            is_positive = x.sum() > 0
            x.mul_(3)
            if is_positive:
                state.total -= torch.rand_like(x)
                return before + x
            return before * state.total + state.last + torch.rand_like(x).sum() * torch.rand_like(x)

        return step, state

    both = twins(build)
    both.replays(signed(1))
    both.replays(signed(-1, -1, 1), calls=16)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_several_branches_in_any_order(twins, device, rand, mode):
    def build():
        model = network(device)

        def step(x):
            for column in range(3):
                x = model(x) + x.flip(1) if x[0, column] > 0 else x.roll(1, 0) * 1.5
            return x

        return step, model

    both = twins(build)
    with mode():
        for _ in range(200):
            both.call()
    captures, replays, _ = counts(both.fast)
    assert 4 <= captures <= 8
    assert replays > 160


def test_a_loop_of_a_few_lengths(pair, device):
    def halve(x):
        while x.max() > 1:
            x = x / 2
        return x

    both, sizes = pair(halve), itertools.cycle((3, 3, 5, 5, 9, 9))
    both.replays(lambda: (torch.rand(4, device=device) / 2 + next(sizes),), calls=24)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x + 1 if x.relu().sum() else x - 1,
        lambda x: x + 1 if torch.equal(x, x.abs()) else x - 1,
        lambda x: x * int(x[0, 0].sign().long()),
        lambda x: x[: (x > 0).sum().item() // 12 + 1] + 1,
    ],
)
def test_other_reads_that_repeat(pair, signed, function):
    pair(function).replays(signed(1, 1, -1), calls=16)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x + torch.allclose(x, x.abs()),
        lambda x: x[: x[:, 0].argmax() + 1].sum(),
        lambda x: x * [1, 2, 3, 4][x[0].argmax()],
        lambda x: x * (0 in x[0].round()),
    ],
)
def test_reads_inside_other_operations(pair, function):
    pair(function).replays(calls=48)


def test_values_that_never_repeat_fall_back(pair, device):
    def step(x):
        return x * len(range(int(x[0])))  # blamed

    both, numbers = pair(step), itertools.count()
    with falls_back(both.fast, "host_read"):
        for _ in range(40):
            both.call(lambda: (torch.full((2,), next(numbers) // 2, device=device),))
    assert "keep changing" in both.report.reasons[0].message
    assert both.report.captures <= 2


def test_the_report_explains_misses_only_while_they_prevail(graphed, device):
    fast = graphed(lambda x: x * len(range(int(x[0]))))
    for value in range(6):
        fast(torch.full((2,), value, device=device))
    assert kinds(fast) == ["host_read"]
    for _ in range(12):
        assert fast(torch.full((2,), 3, device=device)).tolist() == [9, 9]
    assert kinds(fast) == []


def test_a_new_path_that_raises(twins, device, signed):
    def build():
        total = torch.zeros(3, 4, device=device)

        def step(x):
            total.add_(x)
            if (x < 0).all():
                raise ValueError("negative")
            return x + total

        def guarded(x):
            try:
                return step(x)
            except ValueError:
                return total * 1

        return guarded, total

    both = twins(build)
    both.replays(signed(1))
    both.replays(signed(-1, 1), calls=12)


def test_an_assertion_fails_as_it_would(graphed, device):
    total = torch.zeros(2, device=device)

    @graphed
    def step(x):
        total.add_(x)
        assert (x > 0).all(), "not positive"
        return x * 2

    for value in (1.0, 2.0, 3.0, 4.0):
        step(torch.full((2,), value, device=device))
    for _ in range(3):
        with pytest.raises(AssertionError, match="not positive") as caught:
            step(torch.full((2,), -1.0, device=device))
        assert caught.value.__context__ is None
    assert step(torch.ones(2, device=device)).tolist() == [2, 2]
    assert total.tolist() == [8, 8]
    assert counts(step)[:2] == (1, 3)


def test_a_path_that_cannot_be_captured_leaves_the_other_alone(pair, signed, capsys):
    def step(x):
        if x.sum() < 0:
            print("negative")  # blamed
        return x * 2

    both = pair(step)
    both.replays(signed(1))
    with falls_back(both.fast, "io"):
        for _ in range(4):
            both.call(signed(-1))
    assert capsys.readouterr().out == "negative\n" * 8
    both.replays(signed(1))


def test_each_path_guards_its_own_state(twins, signed):
    def build():
        state = SimpleNamespace(up=SimpleNamespace(gain=2), down=SimpleNamespace(gain=3))
        up, down = (lambda x: x * state.up.gain), (lambda x: x * state.down.gain)
        return (lambda x: up(x) if x.sum() > 0 else down(x)), state

    both = twins(build)
    both.replays(signed(1, -1), calls=16)
    both.change(lambda state: setattr(state.down, "gain", 5))
    both.replays(signed(1, -1), calls=16)


def test_a_training_step_that_skips_bad_batches(twins, device, signed):
    def build():
        model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout(), nn.Linear(4, 1)).to(device)
        optimizer = gr.capturable(torch.optim.SGD(model.parameters(), 0.01, momentum=0.9))

        def step(x):
            optimizer.zero_grad()
            loss = model(x).square().mean()
            if x.sum() > 0:
                loss = loss * 2
            loss.backward()
            if x.sum() > 0:
                optimizer.step()
            return loss.detach()

        return step, (model, list(model.parameters()))

    both = twins(build)
    both.replays(signed(1), calls=10)
    both.replays(signed(-1, 1, 1), calls=20)


def test_results_that_need_gradients(graphed, device, signed):
    model = trainable(device)

    def forward(x):
        hidden = model(x).tanh()
        return hidden.square() if x.sum() > 0 else model(hidden)

    fast, make = graphed(forward), signed(1, 1, -1)
    for _ in range(24):
        (x,), (y,) = make(), make()
        got, want = (torch.autograd.grad((f(x) * f(-y)).sum(), [*model.parameters()]) for f in (fast, forward))
        assert_same(got, want)
    assert counts(fast)[0] == 2
    assert counts(fast)[1] > 36


def test_autocast_and_literals_before_the_branch(twins, device, signed):
    def build():
        model = network(device)

        def step(x):
            with torch.autocast(device, torch.bfloat16):
                y = model(x) + torch.tensor([1.0, 2, 3, 4], device=device).add_(1)
                top = torch.empty(0, device=device)
                torch.add(x, 1, out=top)
                parts = y.max(1), y.chunk(2, 1)
                return (model(y) + top, parts) if x.sum() > 0 else (top * 2, parts[0][1], parts[1][1] + 1)

        return step, model

    both = twins(build)
    both.replays(signed(1))
    both.replays(signed(-1, 1), calls=12)


def test_no_warm_up(pair, signed):
    pair(lambda x: x * 2 if x.sum() > 0 else x - 1, warmup=0).replays(signed(1, -1))


def test_padded_calls_do_not_use_a_graph_that_branches(pair, rand):
    both = pair(lambda x: x + 1 if x.mean() > 0 else x, buckets=gr.Buckets({"n": (8,)}, {"x": "n _"}, "n _"))
    with falls_back(both.fast, "padding", blamed=False):
        for _ in range(8):
            both.call()
    assert both.report.replays == 0


@pytest.mark.parametrize("seed", range(6))
def test_random_programs(twins, device, rand, seed):
    plan = random.Random(seed).choices(range(9), k=12)

    def build():
        state = SimpleNamespace(memory=torch.zeros(3, 4, device=device), seen=[])
        note = gr.eager(lambda y: state.seen.append(y))
        mirror = gr.eager(lambda y: y.flip(0) if y.sum().item() > 0 else y.t())

        def step(x):
            values = [x.cos()]
            for number, choice in enumerate(plan):
                y = values[-1 - number % min(len(values), 3)]
                if choice == 0:
                    state.memory.mul_(0.5).add_(y)
                elif choice == 1:
                    x.add_(y, alpha=0.1)
                elif choice == 2:
                    values.append(y + torch.rand_like(y))
                elif choice == 3:
                    values.append(y.sin() if x[0, number % 2] > 0 else state.memory - y)
                elif choice == 4:
                    note(y.tanh())
                elif choice == 5:
                    values.append(mirror(x[:, :3] * 1).sum() * 0.1 + y)
                elif choice == 6:
                    values.append(gr.cond(y.sum() > 0, torch.sin, torch.cos, y))
                else:
                    values.append((y + x)[:, :1].expand(3, 4))
            return values[-1] + values[len(values) // 2]

        return step, state

    both = twins(build)
    with expect_fallbacks(maybe=["host_read", "eager_call"]):
        for _ in range(50):
            both.call()
    assert both.report.replays > 10, both.report
    assert set(kinds(both.fast)) <= {"host_read", "eager_call"}


def test_sixteen_paths_settle(graphed, rand):
    def step(x):
        for column in range(4):
            x = x + 0 if x[0, column] > 0 else x * 1
        return x * 2

    fast = graphed(step)
    for _ in range(400):
        x = rand()
        assert_same(fast(x), x * 2)
    assert counts(fast)[0] == 16
    assert counts(fast)[1] > 320


def test_an_argument_with_history_under_autocast(graphed, device, rand, signed):
    first, second = (nn.Linear(4, 4).to(device) for _ in range(2))

    def forward(hidden, x):
        with torch.autocast(device, torch.bfloat16):
            y = first(hidden) * second(hidden)
        return y * 2 if x.sum() > 0 else y

    fast, leaf, make = graphed(forward), rand().requires_grad_(), signed(1, 1, -1)
    for _ in range(18):
        (x,) = make()
        assert_same(*(torch.autograd.grad(f(leaf * x, x).sum(), leaf) for f in (fast, forward)))
    assert counts(fast)[0] == 2
    assert torch.is_autocast_cache_enabled()


def test_ops_that_change_with_unseen_state_raise_once(graphed, rand):
    flags = sys.getdlopenflags()

    def step(x):
        y = x.sin() if sys.getdlopenflags() == flags else x.cos()
        return y * 2 if x.sum() > 0 else y

    fast = graphed(step)
    for _ in range(4):
        fast(rand().abs())
    x = -rand().abs()
    sys.setdlopenflags(flags ^ 3)
    try:
        with pytest.raises(gr.GraphError, match=r"came to aten\.cos"):
            fast(x)
        with falls_back(fast, "opaque_state", blamed=False):
            assert_same(fast(x), x.cos())
    finally:
        sys.setdlopenflags(flags)


def test_an_assertion_before_a_new_branch_is_not_made_again(pair, signed, monkeypatch):
    def step(x):
        torch._assert_async(x.isfinite().all())
        return x * 2 if x.sum() > 0 else x - 1

    twins = pair(step)
    twins.replays(signed(1))
    # Its operand is gone by the break, so a resumed call has only uninitialized memory for it.
    with monkeypatch.context() as patch:
        patch.setattr(torch, "empty", torch.zeros)
        twins.call(signed(-1))
    twins.replays(signed(-1))
