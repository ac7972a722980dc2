"""Every call takes effect once: assignments are re-enacted, and what cannot be runs plainly."""

import contextvars
import datetime
import io
import itertools
import logging
import os
import queue
import random
import time
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from helpers import CALLS, assert_same, counts, falls_back, network
from torch import nn


@pytest.fixture
def stateful(twins):
    """`stateful(step, make)`: twins of `step(state, x)`, each on its own namespace of `make()`."""

    def make_twins(step, make=dict, **options):
        def build():
            state = SimpleNamespace(**make())
            return lambda x: step(state, x), state

        return twins(build, **options)

    return make_twins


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
        both.stays_right(calls=4)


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
    return x * s.steps


def count_only(s, x):
    s.steps += 1  # blamed
    return x + 1


def append(s, x):
    s.log.append(x.sum())  # blamed
    return x + 1


def add_entry(s, x):
    s.table[len(s.table)] = "seen"  # blamed
    return x + 1


@pytest.mark.parametrize(
    ("step", "name"), [(count_and_use, "steps"), (count_only, "steps"), (append, "log"), (add_entry, "table")]
)
def test_state_that_never_repeats_runs_plainly_and_is_named(stateful, step, name):
    reason = stateful(step, lambda: {"steps": 0, "log": [], "table": {}}).falls_back("changing_state")
    assert name in reason.message


def test_a_state_that_grows(stateful, rand):
    def step(s, x):
        s.rows = torch.cat([s.rows, x])
        return s.rows.sum(0)

    stateful(step, lambda: {"rows": rand()}).falls_back("changing_state", calls=3 * CALLS, blamed=False)


def host_state():
    return {
        "python": random.Random(1),
        "numpy": np.random.default_rng(1),
        "text": io.StringIO(),
        "count": itertools.count(),
        "cycle": itertools.cycle([1, 2, 3]),
        "items": iter(list(range(99))),
        "squares": (n * n for n in range(99)),
    }


HOST_EFFECTS = {
    "random.random": ("host_random", lambda s, x: x * random.random()),  # blamed
    "random.choice": ("host_random", lambda s, x: x * random.choice([1, 2, 3])),  # blamed
    "own Random": ("host_random", lambda s, x: x * s.python.gauss()),  # blamed
    "np.random": ("host_random", lambda s, x: x * np.random.rand()),  # blamed
    "own NumPy generator": ("host_random", lambda s, x: x * s.numpy.normal()),  # blamed
    "urandom": ("host_random", lambda s, x: x * len(os.urandom(2))),  # blamed
    "time": ("clock", lambda s, x: x * (time.time() > 0)),  # blamed
    "perf_counter": ("clock", lambda s, x: x * (time.perf_counter() > 0)),  # blamed
    "datetime": ("clock", lambda s, x: x * (datetime.datetime.now().year > 0)),  # blamed
    "print": ("io", lambda s, x: (print("step", file=s.text), x + 1)),  # blamed
    "write": ("io", lambda s, x: x * s.text.write("step")),  # blamed
    "count": ("iterator", lambda s, x: x * next(s.count)),  # blamed
    "cycle": ("iterator", lambda s, x: x * next(s.cycle)),  # blamed
    "list iterator": ("iterator", lambda s, x: x * next(s.items)),  # blamed
    "generator": ("iterator", lambda s, x: x * next(s.squares)),  # blamed
}


@pytest.mark.parametrize("name", HOST_EFFECTS)
def test_effects_on_the_host_run_plainly(stateful, name):
    kind, step = HOST_EFFECTS[name]
    stateful(step, host_state).falls_back(kind)


@pytest.mark.parametrize("name", ["random.random", "np.random", "own NumPy generator", "print", "count", "generator"])
def test_effects_on_the_host_happen_once_without_warmup(stateful, name):
    stateful(HOST_EFFECTS[name][1], host_state, warmup=0).stays_right()


def test_an_effect_that_starts_after_capture(stateful):
    def step(s, x):
        if s.verbose:
            print("step", file=s.text)  # blamed
        return x + 1

    both = stateful(step, lambda: {"verbose": False, "text": io.StringIO()})
    both.replays()
    both.change(lambda s: setattr(s, "verbose", True))
    both.falls_back("io")
    both.change(lambda s: setattr(s, "verbose", False))
    both.replays(calls=2)


def test_a_file_that_is_read(pair, tmp_path):
    path = tmp_path / "gain"

    def step(x):
        return x * float(path.read_text())  # blamed

    both = pair(step)
    with falls_back(both.fast, "io"):
        for gain in range(CALLS):
            path.write_text(str(gain))
            both.call()


def test_a_log_message_is_free_until_it_is_enabled(graphed, rand, caplog):
    logger = logging.getLogger("users.model")

    @graphed
    def step(x):
        logger.debug("step")  # blamed
        return x + 1

    caplog.set_level(logging.INFO, logger.name)
    for _ in range(CALLS):
        step(rand())
    assert counts(step)[1] >= CALLS - 3
    caplog.set_level(logging.DEBUG, logger.name)
    with falls_back(step, "io"):
        for _ in range(CALLS):
            step(rand())
    assert caplog.messages.count("step") == CALLS


@pytest.mark.filterwarnings("ignore::graphreplay.FallbackWarning")
@pytest.mark.parametrize("make", [queue.Queue, queue.SimpleQueue])
def test_results_put_on_a_queue(graphed, rand, make):
    results, xs = make(), [rand() for _ in range(CALLS)]
    fast = graphed(lambda x: results.put(x + 1))
    for x in xs:
        fast(x)
    assert_same([results.get_nowait() for _ in range(results.qsize())], [x + 1 for x in xs])


@pytest.mark.parametrize("size", [4, 100_000])
@pytest.mark.parametrize(
    "read",
    [lambda a, x: x * float(a[3]), lambda a, x: x * torch.from_numpy(a)[:4].to(x.device), lambda a, x: x * a.sum()],
    ids=["item", "from_numpy", "sum"],
)
def test_values_read_from_a_host_array(stateful, read, size):
    both = stateful(lambda s, x: read(s.array, x), lambda: {"array": np.ones(size, np.float32)})
    for _ in range(2):
        both.stays_right()
        both.change(lambda s: s.array.__setitem__(3, s.array[3] + 50))


def test_a_host_array_too_large_to_guard(stateful):
    def step(s, x):
        return x * float(s.array[3])  # blamed

    stateful(step, lambda: {"array": np.ones(100_000)}).falls_back("host_array")


def test_a_host_array_that_is_written(stateful):
    def step(s, x):
        s.array[0] += 1
        return x + 1

    stateful(step, lambda: {"array": np.zeros(2)}).stays_right()


def test_a_host_array_as_an_argument(pair, rand):
    both, array = pair(lambda x, array: x * float(array[0])), np.ones(2)
    for array[0] in (2, 3):
        both.stays_right(lambda: (rand(), array))


@pytest.mark.parametrize("holder", ["cell", "attribute"])
def test_a_host_generator_in_a_module_that_is_held_as_a_value(pair, holder):
    import numpy

    box = type("Box", (), {"xp": numpy})()
    draws = {"cell": lambda x: x * numpy.random.rand(), "attribute": lambda x: x * box.xp.random.rand()}
    pair(draws[holder]).falls_back("host_random", blamed=False)
