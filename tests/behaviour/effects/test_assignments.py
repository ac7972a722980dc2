"""Every call takes effect once: a replay repeats its assignments, and state that never repeats falls back."""

import contextvars
from types import SimpleNamespace

import pytest
import torch
from helpers import CALLS, assert_same
from helpers.obstacles import through_text
from helpers.pytorch import network
from torch import nn


@pytest.mark.parametrize("warmup", [0, 1, 2])
def test_a_write_to_a_tensor_happens_once_per_call(stateful, rand, warmup):
    stateful(lambda s, x: s.total.add_(x).sum(), lambda: {"total": rand()}, warmup=warmup).replays()


def test_running_statistics(twins, device):
    both = twins(lambda: (model := network(device, nn.BatchNorm1d(4)), model))
    both.replays()
    assert both.state[1].num_batches_tracked == CALLS


@pytest.mark.parametrize("warmup", [0, 2])
def test_a_recurrent_state_replays_and_can_be_reset(stateful, rand, warmup):
    def step(s, x):
        s.h = (s.h + x).tanh()
        return s.h

    both = stateful(step, lambda: {"h": rand()}, warmup=warmup)
    result, _ = both.replays()
    assert result is both.state.h
    both.change(lambda s: setattr(s, "h", rand()))
    both.replays(calls=2)
    both.change(lambda s: s.h.zero_())
    both.replays(calls=2)
    both.change(lambda s: setattr(s, "h", rand(2, 3, 4)))
    both.replays()


@pytest.mark.parametrize("outputs", ["fresh", "borrowed"])
def test_earlier_states_keep_their_values(stateful, rand, outputs):
    def step(s, x):
        s.h = s.h * 0.5 + x

    both, got, want = stateful(step, lambda: {"h": rand()}, outputs=outputs), [], []
    for _ in range(2 * CALLS):
        both.call()
        got.append(both.state.h)
        want.append(both.plain_state.h)
    assert_same(got, want)
    assert both.report.replays >= CALLS


def test_a_state_that_starts_as_none(twins, device):
    def build():
        cell, state = nn.LSTMCell(4, 4).to(device).requires_grad_(False), SimpleNamespace(hidden=None)

        def step(x):
            state.hidden = cell(x, state.hidden)
            return state.hidden[0]

        return step, state

    both = twins(build, tolerance=1e-4)
    for _ in range(3):
        both.replays()
        both.change(lambda state: setattr(state, "hidden", None))


def test_a_rebound_buffer(twins, device):
    class Average(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("mean", torch.zeros(4, device=device))

        def forward(self, x):
            self.mean = 0.9 * self.mean + 0.1 * x.mean(0)
            return x - self.mean

    twins(lambda: (model := Average(), model)).replays()


def test_a_rebound_closure_cell(twins, rand):
    def build():
        total = rand()

        def add(x):
            nonlocal total
            total = total + x
            return total * 2

        return add, None

    twins(build).replays()


def test_a_rebound_global(twins, rand):
    def build():
        scope = {"total": rand()}
        exec("def add(x):\n global total\n total = total + x\n return total * 2", scope)
        return scope["add"], None

    twins(build).replays()


def store_result(s, x):
    s.last = x + 1


def store_argument(s, x):
    difference, s.a = x - s.a, x
    return difference


def store_entries(s, x):
    s.table["sum"], s.items[0] = x.sum(), x * 2


def store_structure(s, x):
    s.last = {"parts": [x + 1, x + 2], "label": "latest"}


def store_view(s, x):
    s.a = x + s.a
    s.row = s.a[0]


def swap_buffers(s, x):
    torch.add(s.a, x, out=s.b)
    s.a, s.b = s.b, s.a


def shift_history(s, x):
    s.a, s.b = x + s.b, s.a


def toggle(s, x):
    s.flag = not s.flag
    return x + s.flag


def set_and_restore(s, x):
    s.flag = True
    try:
        return x + s.flag
    finally:
        s.flag = False


def use_a_stack(s, x):
    s.items.append(x + 1)
    return s.items.pop() * 2


@pytest.mark.parametrize(
    "step",
    [
        *(store_result, store_argument, store_entries, store_structure, store_view),
        *(swap_buffers, shift_history, toggle, set_and_restore, use_a_stack),
    ],
)
def test_assignments_are_re_enacted(stateful, rand, step):
    both = stateful(step, lambda: {"a": rand(), "b": rand(), "flag": False, "table": {}, "items": [None]})
    both.replays(calls=2 * CALLS)


def test_an_assignment_is_repeated_after_the_caller_undoes_it(stateful):
    def step(s, x):
        s.ready = True
        del s.request
        return x + 1

    both = stateful(step)
    for _ in range(CALLS):
        both.change(lambda s: vars(s).update(ready=False, request="go"))
        both.call()
    assert both.report.replays >= 3, both.report


def test_an_assignment_of_the_value_that_was_already_there(stateful):
    def step(s, x):
        s.status = "done"
        return x + 1

    both = stateful(step, lambda: {"status": "done"})
    both.replays()
    for status in ("new", "queued", "late", "lost", "new", "again", "more"):
        both.change(lambda s, status=status: setattr(s, "status", status))
        both.replays(calls=4)


def test_a_context_variable_set_and_reset(pair):
    variable = contextvars.ContextVar("gain", default=1.0)

    def step(x):
        token = variable.set(3.0)
        try:
            return x * variable.get()
        finally:
            variable.reset(token)

    pair(step).replays()


def count_and_use(s, x):
    s.steps += 1  # blamed
    return x * through_text(s.steps)


def append(s, x):
    s.log.append(x.sum())  # blamed
    return x + s.log[0]


def add_entry(s, x):
    s.table[len(s.table)] = "seen"  # blamed
    return x + 1


@pytest.mark.parametrize(("step", "name"), [(count_and_use, "steps"), (append, "log"), (add_entry, "table")])
def test_state_that_never_repeats_runs_plainly_and_is_named(stateful, step, name):
    reason = stateful(step, lambda: {"steps": 0, "log": [], "table": {}}).falls_back("changing_state")
    assert name in reason.message


def test_a_state_that_grows(stateful, rand):
    def step(s, x):
        s.rows = torch.cat([s.rows, x])
        return s.rows.sum(0)

    stateful(step, lambda: {"rows": rand()}).falls_back("changing_state", calls=3 * CALLS, blamed=False)
