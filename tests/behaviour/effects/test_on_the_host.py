"""Effects that a replay cannot repeat, such as I/O, clocks and host random numbers, fall back."""

import contextlib
import datetime
import io
import itertools
import logging
import os
import queue
import random
import sqlite3
import time

import numpy as np
import pytest
from helpers import CALLS, assert_same, counts, expect_fallbacks, falls_back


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
    kind, step = HOST_EFFECTS[name]
    stateful(step, host_state, warmup=0).falls_back(kind)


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


@pytest.mark.parametrize(("make", "kind"), [(queue.Queue, "changing_state"), (queue.SimpleQueue, "opaque_state")])
def test_results_put_on_a_queue(graphed, rand, make, kind):
    results, xs = make(), [rand() for _ in range(CALLS)]
    fast = graphed(lambda x: results.put(x + 1))
    with expect_fallbacks(kind):
        for x in xs:
            fast(x)
    assert_same([results.get_nowait() for _ in range(results.qsize())], [x + 1 for x in xs])


@pytest.mark.parametrize("holder", ["cell", "attribute"])
def test_a_host_generator_in_a_module_that_is_held_as_a_value(pair, holder):
    import numpy

    box = type("Box", (), {"xp": numpy})()
    draws = {"cell": lambda x: x * numpy.random.rand(), "attribute": lambda x: x * box.xp.random.rand()}
    pair(draws[holder]).falls_back("host_random", blamed=False)


def test_a_database_connection_is_not_taken_for_a_function(pair):
    with contextlib.closing(sqlite3.connect(":memory:")) as database:
        pair(lambda x: x + database.total_changes).falls_back("opaque_state", blamed=False)
