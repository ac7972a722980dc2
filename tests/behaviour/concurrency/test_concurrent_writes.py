"""Writes that other threads, signal handlers and finalizers make during a call happen once, and so do the call's."""

import collections
import contextlib
import faulthandler
import functools
import gc
import heapq
import operator
import queue
import signal
import threading
import weakref
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from helpers import CALLS, assert_same, counts, expect_fallbacks, kinds
from helpers.threads import let_a_thread_run, on_a_thread, threads

import graphreplay as gr
from graphreplay.backend import call_unobserved
from graphreplay.function.state import places
from graphreplay.rehearsal.target import RehearsalTarget
from graphreplay.runtime.hints import Retry

# The warm-up, and the number of the call that is observed or captured.
MOMENTS = pytest.mark.parametrize(("warmup", "moment"), [(2, 1), (2, 2), (0, 0)], ids=["observed", "captured", "cold"])


def in_a_handler(action):
    HANDLED.append(action)
    signal.raise_signal(signal.SIGUSR1)


HANDLED = []
PARTIES = pytest.mark.parametrize("party", [on_a_thread, in_a_handler])


@pytest.fixture(autouse=True)
def _handler():
    before = signal.signal(signal.SIGUSR1, lambda *_: HANDLED.pop()())
    yield
    signal.signal(signal.SIGUSR1, before)


def interruption(party):
    """A function for the body to call, which stands for an unlucky moment, and the actions that then take place."""
    actions = []

    def interrupt():
        while actions:
            party(actions.pop())

    return functools.partial(call_unobserved, interrupt), actions


BUSY = functools.partial(call_unobserved, let_a_thread_run)


class Settings:
    shared = 1.0

    def __init__(self, table):
        self.gain, self.by_name, self.gains, self.tags, self.table = 1.0, {"gain": 1.0}, [1.0], set(), table
        self.stats, self.last = SimpleNamespace(gain=0.0), None


# How the body reads it, and how the other party changes it.
WRITES = {
    "attribute": (lambda s: s.gain, lambda s, new: setattr(s, "gain", 2.0)),
    "entry": (lambda s: s.by_name["gain"], lambda s, new: s.by_name.update(gain=2.0)),
    "new entry": (lambda s: s.by_name.get("extra", 1.0), lambda s, new: s.by_name.update(extra=2.0)),
    "item": (lambda s: s.gains[0], lambda s, new: operator.setitem(s.gains, 0, 2.0)),
    "append": (lambda s: len(s.gains), lambda s, new: s.gains.append(2.0)),
    "member": (lambda s: len(s.tags) + 1, lambda s, new: s.tags.add("twice")),
    "class attribute": (lambda s: s.shared, lambda s, new: setattr(type(s), "shared", 2.0)),
    "tensor": (lambda s: s.table, lambda s, new: setattr(s, "table", new)),
}


@MOMENTS
@PARTIES
@pytest.mark.parametrize("name", WRITES)
def test_anothers_write_stays_and_is_not_repeated(graphed, device, rand, name, party, warmup, moment):
    (read, write), (interrupt, actions) = WRITES[name], interruption(party)
    s, two = type("Own", (Settings,), {})(torch.ones(4, device=device)), torch.full((4,), 2.0, device=device)

    def step(x):
        y = x * read(s)
        interrupt()
        # Its own stores are of the same kinds, and one has the same name.
        y += 0
        y[0] = y[0] * 1
        s.stats.gain = 5.0
        s.by_name["seen"] = True
        return y

    s.by_name["seen"] = False
    fast = graphed(step, warmup=warmup)
    for number in range(moment + 1):
        if number == moment:
            actions.append(lambda: write(s, two))
        fast(rand())
    for _ in range(CALLS):
        x = rand()
        assert_same(fast(x), x * 2)
    replays = counts(fast)[1]
    s.gain, s.by_name["gain"], s.by_name["extra"], s.gains, s.tags, type(s).shared = 3.0, 3.0, 3.0, [3.0] * 3, {1, 2}, 3
    s.table = two + 1
    for _ in range(CALLS):
        x = rand()
        assert_same(fast(x), x * 3)
    assert 0 < replays < counts(fast)[1]


@MOMENTS
@PARTIES
def test_a_request_that_the_body_clears_is_served_once(graphed, device, rand, party, warmup, moment):
    s, (interrupt, actions) = SimpleNamespace(reset=False, resets=torch.zeros(1, device=device)), interruption(party)

    def step(x):
        if s.reset:
            s.resets.add_(1)
            s.reset = False
        interrupt()
        return x + 1

    fast = graphed(step, warmup=warmup)
    for number in range(2 * CALLS):
        if number == moment:
            actions.append(lambda: setattr(s, "reset", True))
        fast(rand())
    assert (s.resets.item(), s.reset) == (1, False)
    assert counts(fast)[1] >= CALLS


@PARTIES
def test_a_flag_that_is_raised_during_every_early_call(graphed, rand, party):
    flags, (interrupt, actions), raised = {"save": False, "on": True}, interruption(party), 0

    def step(x):
        interrupt()
        return x * flags["on"]

    fast = graphed(step)
    for number in range(2 * CALLS):
        if number < 4:
            actions.append(lambda: flags.update(save=True))
        fast(rand())
        raised, flags["save"] = raised + flags["save"], False
    assert raised == 4
    assert counts(fast)[1]


@MOMENTS
def test_a_closure_variable_that_another_thread_sets(graphed, rand, warmup, moment):
    gain, (interrupt, actions) = 1.0, interruption(on_a_thread)

    def double():
        nonlocal gain
        gain = 2.0

    fast = graphed(lambda x: (x * gain, interrupt())[0], warmup=warmup)
    for number in range(CALLS):
        actions += [double] * (number == moment)
        y = fast(x := rand())
    assert_same(y, x * 2)
    assert counts(fast)[1]


def test_a_host_array_that_another_thread_writes(graphed, rand):
    gains, (interrupt, actions) = np.ones(1), interruption(on_a_thread)
    fast = graphed(lambda x: (x * float(gains[0]), interrupt())[0])
    for number in range(CALLS):
        actions += [lambda: gains.fill(2)] * (number == 2)
        y = fast(x := rand())
    assert_same(y, x * 2)
    assert counts(fast)[1]


@pytest.mark.parametrize(("is_written", "moment"), [(False, 2), (False, 3), (True, 1), (True, 2)])
def test_a_carried_tensor_that_another_thread_replaces(graphed, rand, is_written, moment):
    s, (interrupt, actions) = SimpleNamespace(h=rand()), interruption(on_a_thread)

    def step(x):
        y = s.h + x
        if is_written:
            s.h = y
        interrupt()
        return y

    fast, interrupted = graphed(step), 0
    for number in range(4 * CALLS):
        x, theirs, s.h = rand(), rand(), (h := rand())
        actions[:] = [functools.partial(setattr, s, "h", theirs)] * (number == moment)
        y = fast(x)
        if number == moment and not actions:
            # A capture that was interrupted is followed by a plain call.
            assert s.h is theirs or (is_written and torch.equal(s.h, theirs + x))
            interrupted += 1
        else:
            assert_same((y, s.h), (h + x, y if is_written else h))
    assert interrupted == 1
    assert counts(fast)[1] >= 2 * CALLS


@MOMENTS
@pytest.mark.parametrize("kind", [list, dict])
def test_a_container_that_both_add_to(graphed, rand, kind, warmup, moment):
    log, (interrupt, actions) = kind(), interruption(on_a_thread)

    def step(x):
        if kind is list:
            log.append("ours")
        else:
            log["ours"] = 1
        interrupt()
        return x + 1

    fast = graphed(step, warmup=warmup)
    # A list that keeps growing is a variable, whose appends need no guard.
    with expect_fallbacks(*["changing_state"] if moment == 2 and kind is dict else []):
        for number in range(4 * CALLS):
            actions += [lambda: log.append("theirs") if kind is list else log.update(theirs=1)] * (number == moment)
            fast(rand())
            assert sorted(log) == ["ours"] + ["theirs"] * (number == moment)
            log.clear()
    assert counts(fast)[1]


@pytest.mark.parametrize("kind", [list, set, dict])
def test_a_replay_keeps_what_another_thread_adds_meanwhile(graphed, rand, monkeypatch, kind):
    log = kind()
    add = {list: list.append, set: set.add, dict: dict.setdefault}[kind]
    fast = graphed(lambda x: (add(log, "ours"), x + 1)[1])
    for _ in range(CALLS):
        fast(rand())
        log.clear()
    place = {list: places.Items, set: places.Members, dict: places.Entries}[kind]
    rewrite, replays = place.rewrite, counts(fast)[1]
    # After the guards have passed, while the graph is launched.
    monkeypatch.setattr(place, "rewrite", lambda *args: (on_a_thread(lambda: add(log, "theirs")), rewrite(*args)))
    fast(rand())
    assert sorted(log) == ["ours", "theirs"]
    assert counts(fast)[1] == replays + 1


def by_helper(items):
    return items


OWN_WRITES = {
    "bound method": lambda items: items.append,
    "partial": lambda items: functools.partial(items.insert, 0),
    "unbound method": lambda items: functools.partial(list.append, items),
    "map": lambda items: lambda y: list(map(items.append, [y])),
    "heap": lambda items: lambda y: heapq.heappush(items, y),
    "operator": lambda items: lambda y: operator.iadd(items, [y]),
    "slot": lambda items: lambda y: items.__iadd__([y]),
    "slice of a result": lambda items: lambda y: operator.setitem(by_helper(items), slice(0, 0), [y]),
}


@pytest.mark.parametrize("warmup", [0, 2])
@pytest.mark.parametrize("is_busy", [False, True], ids=["idle", "busy"])
@pytest.mark.parametrize("name", OWN_WRITES)
def test_its_own_write_happens_once_beside_a_thread(graphed, rand, name, is_busy, warmup):
    items = []
    add = OWN_WRITES[name](items)

    def step(x, on_result):
        if is_busy:
            BUSY()
        on_result(x.sum())
        return x * 2

    fast = graphed(step, warmup=warmup)
    with threads(2):
        for _ in range(CALLS):
            fast(x := rand(), add)
            assert_same(items, [x.sum()])
            items.clear()
    assert counts(fast)[1] >= CALLS - 3


@pytest.mark.falls_back("changing_state")
def test_a_write_that_cannot_be_attributed_runs_plainly(graphed, rand):
    items, name = [], "append"

    def step(x):
        BUSY()
        list(map(getattr(items, name), [x.sum()]))
        return x * 2

    fast = graphed(step)
    for _ in range(3 * CALLS):
        fast(x := rand())
        assert_same(items, [x.sum()])
        items.clear()
    assert kinds(fast) == ["changing_state"]
    assert "another thread" in gr.report(fast).reasons[0].message


def test_an_argument_that_is_stored_beside_a_busy_thread(graphed, rand):
    s, same = SimpleNamespace(last=None), rand()

    def step(x):
        BUSY()
        s.last = x
        return x + 1

    fast = graphed(step)
    for x in [same] * 4 + [rand() for _ in range(CALLS)]:
        fast(x)
        assert s.last is x
    assert counts(fast)[1]


@pytest.mark.falls_back("changing_state")
@pytest.mark.parametrize("warmup", [0, 2])
def test_a_consumer_gets_each_item_once(graphed, rand, warmup):
    pending, taken = collections.deque(), []
    ready, done = threading.Semaphore(0), threading.Semaphore(0)

    def consume():
        for _ in range(CALLS):
            ready.acquire()
            taken.append(pending.popleft())
            done.release()

    def step(x):
        pending.append(x + 1)

    fast, xs, thread = graphed(step, warmup=warmup), [rand() for _ in range(CALLS)], threading.Thread(target=consume)
    thread.start()
    for x in xs:
        fast(x)
        ready.release()
        done.acquire()
    thread.join()
    assert_same(taken, [x + 1 for x in xs])
    assert "another thread could take" in gr.report(fast).reasons[0].message


@pytest.mark.falls_back("changing_state")
def test_an_item_that_is_taken_during_the_call(graphed, rand):
    pending, taken = collections.deque(), []
    consume = functools.partial(call_unobserved, lambda: on_a_thread(lambda: taken.append(pending.popleft())))
    fast, xs = graphed(lambda x: (pending.append(x + 1), consume())[0]), [rand() for _ in range(CALLS)]
    for x in xs:
        fast(x)
    assert_same(taken, [x + 1 for x in xs])


def test_a_dry_run_leaves_anothers_write(graphed, rand):
    settings, (interrupt, actions) = {"gain": 1.0}, interruption(on_a_thread)

    def step(x):
        y = x * settings["gain"]
        y += 1
        interrupt()
        return y

    fast = graphed(step)
    actions.append(lambda: settings.update(gain=2.0))
    gr.precapture(fast, [(rand(),)])
    assert_same(fast(x := rand()), x * 2 + 1)
    assert counts(fast)[1] == 1


@MOMENTS
def test_a_handler_works_on_real_tensors_once(graphed, device, rand, warmup, moment):
    total, seen, (interrupt, actions) = torch.zeros(1, device=device), [], interruption(in_a_handler)
    fast = graphed(lambda x: (interrupt(), x + total)[1], warmup=warmup)
    for number in range(CALLS):
        actions += [lambda: seen.append(total.add_(1).item())] * (number == moment)
        y = fast(x := rand())
    assert seen == [1]
    assert_same(y, x + 1)
    assert counts(fast)[1] >= CALLS - 3


@MOMENTS
def test_a_handlers_exception_reaches_the_caller(graphed, rand, warmup, moment):
    def time_out():
        raise TimeoutError

    (interrupt, actions), handler = interruption(in_a_handler), signal.getsignal(signal.SIGUSR1)
    fast = graphed(lambda x: (interrupt(), x + 1)[1], warmup=warmup)
    for number in range(CALLS):
        actions += [time_out] * (number == moment)
        with pytest.raises(TimeoutError) if number == moment else contextlib.nullcontext():
            assert_same(fast(x := rand()), x + 1)
        assert signal.getsignal(signal.SIGUSR1) is handler
    assert counts(fast)[1]


def test_a_native_signal_handler_stays(pair, tmp_path):
    with (tmp_path / "dump").open("w") as file:
        faulthandler.register(signal.SIGUSR1, file, chain=True)
        try:
            pair(lambda x: x + 1).replays()
            HANDLED.append(int)
            signal.raise_signal(signal.SIGUSR1)
        finally:
            faulthandler.unregister(signal.SIGUSR1)
    assert "most recent call first" in (tmp_path / "dump").read_text()


class Cycle:
    def __init__(self):
        self.me = self


@MOMENTS
@pytest.mark.parametrize("collects", [False, True], ids=["automatic", "in the body"])
def test_a_finalizer_of_older_garbage_runs_once(graphed, rand, collects, warmup, moment):
    s, closed, thresholds = SimpleNamespace(closed=False, layers=[[n] for n in range(300)]), 0, gc.get_threshold()

    def step(x):
        if collects:
            gc.collect(1)
        return x * len(s.layers)

    fast = graphed(step, warmup=warmup)
    for number in range(CALLS):
        x = rand()
        if number == moment:
            gc.collect(0)
            gc.set_threshold(500)  # reached while the state is being read
            weakref.finalize(Cycle(), setattr, s, "closed", True)
        try:
            fast(x)
        finally:
            gc.set_threshold(*thresholds)
        gc.collect(1)
        closed, s.closed = closed + s.closed, False
    assert closed == 1
    assert counts(fast)[1]


def test_a_backend_can_restart_a_capture_before_the_body_collects(monkeypatch):
    """The CUDA backend does, because freeing another graph would break the capture."""
    stopped = []

    def before_builtin(target, builtin):
        if builtin is gc.collect and not stopped:
            stopped.append(garbage() is not None)
            raise Retry

    def step(x):
        gc.collect(1)
        return x * 2

    monkeypatch.setattr(RehearsalTarget, "before_builtin", before_builtin)
    fast = gr.graphed(step, backend="rehearsal", strict=True)
    gc.disable()
    try:
        for _ in range(CALLS):
            x, garbage = torch.randn(3), weakref.ref(Cycle())
            assert torch.equal(fast(x), x * 2)
    finally:
        gc.enable()
    assert stopped == [True] and counts(fast)[1] >= CALLS - 3


@pytest.mark.falls_back("host_read")
def test_a_refused_capture_with_a_computed_store_leaves_a_workers_write(graphed, rand):
    settings, orders, done = {"gain": 1.0}, queue.SimpleQueue(), queue.SimpleQueue()

    def work():
        while orders.get():
            settings["gain"] += 1
            done.put(None)

    interrupt, actions = interruption(lambda order: (orders.put(order), done.get()))

    @graphed
    def step(x):
        found = {}
        for name in "ab":
            inner = found.setdefault(name, {})
            inner[name] = x * settings["gain"]
        interrupt()
        return complex(x.sum())

    worker = threading.Thread(target=work)
    worker.start()
    try:
        step(rand()), step(rand()), actions.append(True), step(rand())
    finally:
        orders.put(False), worker.join()
    assert settings == {"gain": 2.0}


@pytest.mark.parametrize(
    "write",
    [
        operator.methodcaller("append", 1),
        lambda log: list(map(list.append, [log], [1])),
        lambda log: functools.reduce(operator.iconcat, [[1]], log),
    ],
    ids=["methodcaller", "map", "reduce"],
)
def test_a_write_that_c_code_makes_with_no_warm_up(graphed, rand, write):
    log = []
    fast = graphed(lambda x: (write(log), BUSY(), x * 2)[2], warmup=0)
    fast(rand())
    assert log == [1] and counts(fast) == (1, 1, 0)
