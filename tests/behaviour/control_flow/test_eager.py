"""`eager(fn)` runs in Python on every call, exactly once, between two pieces of graph."""

import inspect
import itertools
import threading
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from helpers import CALLS, assert_same, counts
from helpers.pytorch import trainable
from helpers.threads import on_a_thread
from torch import nn

import graphreplay as gr


def test_it_logs_on_every_call(twins, capsys):
    def build():
        log = []

        @gr.eager
        def record(value, *, label):
            print(label)
            log.append((value, value.sum().item()))

        def step(x):
            y = x * 2
            record(y, label="first")
            record(y[0] + 1, label="second")
            return y.sin()

        return step, log

    both = twins(build)
    both.replays()
    assert counts(both.fast) == (1, CALLS - 2, 2)
    assert len(both.state) == 2 * CALLS
    assert capsys.readouterr().out == "first\nsecond\n" * 2 * CALLS


def test_its_results_feed_the_next_piece(pair):
    positives = gr.eager(lambda y: {"mean": y[y > -9].mean(), "parts": (y.cpu().cumsum(0).to(y.device), y), "n": 3})

    def step(x):
        found = positives(x.cos())
        return found["parts"][0] * found["mean"] + found["parts"][1] * found["n"], found["mean"]

    pair(step).replays()


def test_its_writes_reach_the_graph_and_the_caller(twins, device):
    def build():
        total = torch.zeros(3, 4, device=device)

        @gr.eager
        def meddle(own, given):
            own.data.add_(given)
            given.mul_(2)
            total.add_(1)

        def step(x):
            x.add_(total)
            y = x.sin()
            meddle(y[1:], x[1:])
            return x + y + total

        return step, total

    twins(build).replays()


def test_its_random_numbers_keep_their_turn(pair):
    noise = gr.eager(lambda y: y + torch.rand_like(y))
    pair(lambda x: noise(x + torch.rand_like(x)) * torch.rand_like(x)).replays()


class Meter:
    def __init__(self, device):
        self.count, self.gain, self.seen, self.table = 0, 1.0, [], np.ones(2)
        self.hidden = torch.zeros(3, 4, device=device)

    @gr.eager
    def look(self):
        self.count += 1
        self.seen.append(self.hidden)

    @gr.eager
    def decay(self):
        self.count += 1
        if self.count % 10 == 0:
            self.gain /= 2
            self.table *= 3
            self.hidden = self.hidden * 0


def test_it_sees_what_the_call_has_assigned_and_keeps_its_own_counts(twins, device):
    def build():
        meter = Meter(device)

        def step(x):
            meter.hidden = meter.hidden * 0.5 + x
            meter.look()
            return meter.hidden + 1

        return step, meter

    twins(build).replays(calls=12)


def test_it_may_change_state_that_the_call_reads(twins, device):
    def build():
        meter = Meter(device)

        def step(x):
            meter.hidden = meter.hidden + x * meter.gain * float(meter.table[0])
            meter.decay()
            return meter.hidden + x * meter.gain * float(meter.table[0])

        return step, meter

    both = twins(build)
    for _ in range(32):
        both.call()
    assert both.report.replays >= 10


def test_it_may_start_to_edit_containers(twins, rand):
    def build():
        calls = itertools.count()

        @gr.eager
        def edit(own, given):
            if next(calls) % 6 == 5:
                own["items"].append(own["items"][0] * 2)
                given.append(7)

        def step(x, extras):
            own = {"items": [x * len(extras)]}
            edit(own, extras)
            return sum(own["items"]) * len(extras)

        return step, None

    both = twins(build)
    for _ in range(14):
        both.call(lambda: (rand(), [1]))
    assert both.report.replays >= 8


def test_each_kind_of_result_gets_a_graph(pair):
    choose = gr.eager(lambda y: (y[: 1 + int(y[0, 0] > 0)] * 2, "up" if y[0, 1] > 0 else "down"))

    def step(x):
        rows, word = choose(x.sin())
        return rows.sum(0) * len(word) + x

    both = pair(step)
    for _ in range(60):
        both.call()
    assert counts(both.fast)[0] == 4
    assert counts(both.fast)[1] >= 48


def test_results_that_never_repeat_fall_back(twins):
    def build():
        log = []
        read = gr.eager(lambda y: log.append(1) or y.sum().item())

        def step(x):
            return x * read(x + 1)  # blamed

        return step, log

    twins(build).falls_back("eager_call", calls=20)


def test_its_exceptions_go_through_the_call(twins, device):
    def build():
        state, calls = SimpleNamespace(total=torch.zeros(3, 4, device=device)), itertools.count()

        @gr.eager
        def verify(y):
            if next(calls) == 6:
                raise KeyError("now")

        def step(x):
            state.total += x
            try:
                verify(x)
            except KeyError:
                return x * 0
            return x + state.total

        return step, state

    twins(build).replays(calls=10)


def test_a_function_made_inside_the_call(twins):
    def build():
        log = []
        keep = lambda value: log.append(value)  # noqa: E731

        def step(x):
            y = x * 2
            gr.eager(lambda z=x + 1: keep((y, z)))()
            return gr.eager(torch.unique)(y.sign().abs()) + y

        return step, log

    twins(build).replays()


def test_a_method_of_a_list(twins):
    def build():
        log = []
        record = gr.eager(log.append)
        return (lambda x: (record(x + 1), x * 2)), log

    twins(build).replays()


def assigns_a_variable(x):
    def bump():
        nonlocal x
        x = x + 1

    gr.eager(bump)()  # blamed
    return x * 2


def writes_afterwards(x):
    y = gr.eager(torch.sin)(x)
    return y.add_(1)  # blamed


def reshapes(x):
    y = x * 2
    gr.eager(lambda z: z.t_())(y)  # blamed
    return y + 1


def returns_a_gradient(x):
    return gr.eager(lambda z: z.clone().requires_grad_())(x) * 2  # blamed


def returns_a_view(x):
    return gr.eager(lambda z: z[0])(x * 2) + 1  # blamed


def hooks_its_argument(x):
    leaf = torch.ones_like(x, requires_grad=True)
    y = leaf * x
    gr.eager(lambda z: bool(z.register_hook(torch.neg)))(y)  # blamed
    return torch.autograd.grad(y.sum(), leaf)


@pytest.mark.parametrize(
    ("function", "kind"),
    [
        (assigns_a_variable, "eager_call"),
        (writes_afterwards, "eager_call"),
        (reshapes, "tensor_metadata"),
        (returns_a_gradient, "gradients"),
        (returns_a_view, "eager_call"),
        (hooks_its_argument, "gradients"),
    ],
)
def test_what_a_graph_break_cannot_hold(pair, function, kind):
    pair(function).falls_back(kind)


def test_a_result_on_memory_that_the_graph_writes(twins, device):
    def build():
        total = torch.zeros(3, 4, device=device)
        first_row = gr.eager(lambda: total[0])

        def step(x):
            row = first_row()  # blamed
            total.add_(x)
            return row + 1

        return step, total

    both = twins(build)
    both.falls_back("eager_call", calls=40)


def test_it_runs_in_the_modes_around_it(twins, device):
    def build():
        seen = []
        modes = torch.is_grad_enabled, torch.is_inference_mode_enabled, lambda: torch.is_autocast_enabled(device)
        note = gr.eager(lambda y: seen.append([mode() for mode in modes]) or y @ y.t())

        def step(x):
            with torch.inference_mode(), torch.autocast(device):
                y = note(x + 1)
            with torch.no_grad():
                return note(x * 2) + y

        return step, seen

    twins(build).replays()
    assert torch.is_grad_enabled()
    assert not torch.is_autocast_enabled(device)


def test_a_training_step_that_logs_and_clips(twins, device):
    def build():
        model, log = trainable(device), []
        optimizer = gr.capturable(torch.optim.AdamW(model.parameters(), 0.01))

        @gr.eager
        def inspect_step(loss):
            log.append((loss.item(), loss.requires_grad, nn.utils.clip_grad_norm_(model.parameters(), 0.1)))

        def step(x):
            optimizer.zero_grad()
            loss = model(x).square().mean()
            loss.backward()
            inspect_step(loss)
            optimizer.step()

        return step, (model, log)

    twins(build).replays(calls=12)


def test_inside_a_call_whose_results_need_gradients(graphed, device, rand):
    model, log = trainable(device), []
    record = gr.eager(lambda y: log.append(y))

    def forward(x):
        hidden = model(x)
        record(hidden)
        return hidden.tanh()

    fast = graphed(forward)
    for _ in range(CALLS):
        x = rand()
        assert_same(*(torch.autograd.grad(f(x).sum(), [*model.parameters()]) for f in (fast, forward)))
        assert_same(log[-2], log[-1])
    assert counts(fast) == (1, CALLS - 2, 2)
    with pytest.raises(RuntimeError, match="handed to an eager function"):
        log[-2].sum().backward()


def test_it_may_use_other_graphed_functions(graphed, rand):
    pool, results = gr.Pool(), []
    other = graphed(lambda x: x.cos() * 3 + x, pool=pool)

    @gr.eager
    def call_other(y):
        on_a_thread(lambda: results.append(other(y)))
        return other(y) + results[-1]

    def step(x):
        kept = x.sin() * 2
        return call_other(x + 1) + kept

    for _ in range(3):
        other(rand())
    fast = graphed(step, pool=pool)
    for _ in range(CALLS):
        x = rand()
        assert_same(fast(x), step(x))
    assert counts(fast) == (1, CALLS - 2, 2)


def test_check_makes_each_call_once(device, graphed, rand):
    log = []
    record = gr.eager(lambda y: log.append(y.sum()))
    report = gr.check(graphed(lambda x: (record(x * 2), x + 1)), [(rand(),), (rand(),)])
    assert len(log) == report.replays + report.eager_calls
    assert report.replays


def test_outside_a_graph_it_is_the_function():
    def scale(x, by=2):
        """Scales."""
        return x * by

    marked = gr.eager(scale)
    assert (marked(3, by=4), marked.__name__, marked.__doc__) == (12, "scale", "Scales.")
    assert inspect.signature(marked) == inspect.signature(scale)
    with pytest.raises(gr.InputError, match="takes a function"):
        gr.eager(3)


def test_a_write_after_a_call_that_only_looks(twins):
    def build():
        log = []
        look = gr.eager(lambda y: log.append(y.min().item()))
        return (lambda x: (look(y := x * 2), y.relu_())), log

    twins(build).replays()


def test_a_write_to_a_tensor_that_it_keeps_falls_back(twins):
    def build():
        log = []
        keep = gr.eager(lambda y: log.append(y[0]))
        return (lambda x: (keep(y := x * 2), y.relu_())), log  # blamed

    twins(build).falls_back("eager_call")


def test_an_argument_that_it_returns_is_that_argument(pair):
    checked, bump = gr.eager(lambda y: y), gr.eager(lambda y: y.add_(1))

    def step(x):
        same = checked(x)
        bump(same)
        if x[0, 0] > 1:
            same.neg_()
        return x * 2

    pair(step).replays(calls=24)


def test_its_unversioned_writes_to_gradients_count(twins, device):
    def build():
        model = trainable(device)
        optimizer = gr.capturable(torch.optim.SGD(model.parameters(), 0.1))

        @gr.eager
        def clip():
            for each in model.parameters():
                each.grad.data.clamp_(-0.01, 0.01)

        def step(x):
            optimizer.zero_grad()
            model(x).square().mean().backward()
            clip()
            optimizer.step()

        return step, model

    twins(build).replays(calls=12)


def test_gradients_stay_on_for_it(graphed, device, rand):
    model, modes = trainable(device), []
    note = gr.eager(lambda: modes.append(torch.is_grad_enabled()))
    fast = graphed(lambda x: note() or model(x))
    for _ in range(CALLS):
        fast(rand()).sum().backward()
    assert (modes, counts(fast)) == ([True] * CALLS, (1, CALLS - 2, 2))


def test_real_calls_replay_after_precapture_has_given_up(pair, rand):
    sine = gr.eager(torch.sin)
    both = pair(lambda x: sine(x) + 1)
    with pytest.warns(gr.FallbackWarning, match="dry run"):
        gr.precapture(both.fast, [(rand(),)])
    both.replays()


def test_a_borrowed_result_can_be_fed_back(graphed, rand):
    nothing = gr.eager(lambda: None)

    def step(x):
        y = x * 2
        nothing()
        return y, x + 1

    fast, x = graphed(step, outputs="borrowed"), rand()
    for _ in range(CALLS):
        want, got = step(x.clone()), fast(x)
        assert_same(got, want)
        x = got[0]
    assert counts(fast) == (1, CALLS - 2, 2)


@pytest.mark.parametrize("make_lock", [threading.Lock, threading.RLock])
def test_a_lock_around_it(pair, make_lock):
    lock, sine = make_lock(), gr.eager(torch.sin)

    def step(x):
        with lock:
            x = x + 1
        return sine(x)

    def locking_step(x):
        with lock:
            return sine(x + 1)  # blamed

    pair(step).replays()
    pair(locking_step).falls_back("lock")


def test_an_argument_that_is_resized_after_the_call(pair):
    @gr.eager
    def total(y):
        return y.sum()

    def step(x):
        y = x.flatten() * 2
        first = total(y)
        y.resize_(4096)[x.numel() :] = 0
        return y + first

    pair(step).replays()


@pytest.mark.gpu
def test_the_graph_reuses_the_memory_of_what_it_has_passed():
    look = gr.eager(lambda y: None)

    def step(x):
        for _ in range(24):
            look(x := x * 1.01)
        return x + 1

    fast = gr.graphed(step, strict=True)
    for x in torch.randn(4, 4 << 20, device="cuda"):
        assert torch.equal(fast(x), step(x))
    assert gr.report(fast).replays == 2 and gr.report(fast).bytes_held < 6 * x.nbytes
