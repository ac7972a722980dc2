"""One function shared by threads, and captures beside other work in the process."""

import gc
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch
from helpers import CALLS, assert_same, counts
from helpers.pytorch import network
from helpers.threads import threads

import graphreplay as gr

THREADS = 4


def in_threads(work):
    """The results of `work(number)` on threads that start together."""
    barrier = threading.Barrier(THREADS, timeout=60)

    def run(number):
        barrier.wait()
        return work(number)

    with ThreadPoolExecutor(THREADS) as pool:
        return list(pool.map(run, range(THREADS)))


@pytest.fixture(autouse=True)
def _switch_threads_often():
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    yield
    sys.setswitchinterval(interval)


@pytest.mark.parametrize("shapes", [1, THREADS], ids=["one signature", "a signature each"])
def test_threads_share_a_module_from_its_first_call(graphed, device, rand, shapes):
    model = network(device)
    fast = graphed(model)
    xs = [[rand(2 + number % shapes, 4) for _ in range(40)] for number in range(THREADS)]
    assert_same(in_threads(lambda number: [fast(x) for x in xs[number]]), [[model(x) for x in row] for row in xs])
    captures, replays, eager_calls = counts(fast)
    assert captures == shapes
    assert replays + eager_calls == 40 * THREADS
    assert replays > eager_calls


def test_threads_capture_different_functions_at_once(graphed, device, rand):
    models, xs = [network(device) for _ in range(THREADS)], [rand() for _ in range(2 * CALLS)]
    wrappers = [graphed(model) for model in models]
    assert_same(in_threads(lambda n: [wrappers[n](x) for x in xs]), [[model(x) for x in xs] for model in models])
    assert all(counts(wrapper)[1] >= CALLS for wrapper in wrappers)


def test_each_threads_call_takes_effect_once(graphed, device):
    total, one = torch.zeros(1, device=device), torch.ones(1, device=device)
    fast = graphed(lambda x: total.add_(x))
    for _ in range(CALLS):
        fast(one)
    in_threads(lambda _: [fast(one) for _ in range(50)])
    assert total.item() == CALLS + 50 * THREADS
    assert counts(fast) == (1, CALLS - 2 + 50 * THREADS, 2)


def test_each_thread_has_its_own_modes(graphed, device, rand):
    model, x = network(device), rand()
    fast = graphed(model)

    def run(function):
        def work(number):
            with torch.autocast(device, torch.bfloat16, enabled=number % 2 == 1):
                return [function(x) for _ in range(2 * CALLS)]

        return in_threads(work)

    assert_same(run(fast), run(model))
    assert counts(fast)[0] == 2


@pytest.mark.falls_back(maybe=["changing_state"])  # depends on the order in which the threads call
def test_each_thread_has_its_own_thread_locals(graphed, rand):
    local, x = threading.local(), rand()
    fast, local.gain = graphed(lambda x: x * local.gain), 9
    for _ in range(CALLS):
        fast(x)
    assert counts(fast)[1]

    def work(number):
        local.gain = number
        return [fast(x) for _ in range(CALLS)]

    assert_same(in_threads(work), [[x * number for _ in range(CALLS)] for number in range(THREADS)])


def test_another_threads_writes_are_neither_undone_nor_repeated(graphed, rand):
    state, stop, written = SimpleNamespace(gain=2.0, ticks=0), threading.Event(), []

    def tick():
        ticks = 0
        while not stop.wait(0.0002):
            state.ticks += 1
            ticks += 1
        written.append(ticks)

    fast, thread = graphed(lambda x: x * state.gain), threading.Thread(target=tick)
    thread.start()
    try:
        for _ in range(5 * CALLS):
            x = rand()
            assert_same(fast(x), x * 2)
    finally:
        stop.set()
        thread.join()
    assert written == [state.ticks]
    assert counts(fast)[1] >= 3 * CALLS, gr.report(fast)


def test_release_while_other_threads_call(graphed, rand):
    fast, xs = graphed(lambda x: x.sin() + 1), [rand() for _ in range(60)]

    def work(number):
        results = []
        for index, x in enumerate(xs):
            results.append(fast(x))
            if index == 10 * (number + 1):
                gr.release(fast)
        return results

    assert_same(in_threads(work), [[x.sin() + 1 for x in xs]] * THREADS)
    assert counts(fast)[0] > 1


def test_a_body_that_hands_its_work_to_a_thread(pair):
    with ThreadPoolExecutor(1) as pool:
        both = pair(lambda x: pool.submit(torch.sin, x + 1).result() * 2)
        both.falls_back("opaque_state", blamed=False)


def test_garbage_collection_inside_the_body(graphed, pair, rand):
    def step(x):
        gc.collect(0)
        return x + 1

    both = pair(step, warmup=0)
    gc.disable()
    try:
        garbage = [graphed(lambda x: x * 2, warmup=0)]
        garbage[0](rand())
        garbage.append(garbage)
        del garbage
        both.fast(rand())
        assert not gc.isenabled()
    finally:
        gc.enable()
    both.replays()


def test_the_collector_and_the_users_profiler_come_back(pair):
    calls = []

    def profiler(frame, event, argument):
        calls.append(event)

    both, earlier = pair(lambda x: x + 1), sys.getprofile()
    sys.setprofile(profiler)
    try:
        both.replays(calls=5)
        assert sys.getprofile() is profiler
    finally:
        sys.setprofile(earlier)
    assert gc.isenabled()


def test_a_graphed_backward_pass_registers_no_thread(graphed, device, rand):
    before, weight = threading.enumerate(), rand().requires_grad_()
    fast = graphed(lambda x: (x * weight).sin())
    for _ in range(6):
        fast(rand()).sum().backward()
    assert gr.report(fast).graphs[0].backward_replays and set(threading.enumerate()) <= set(before)


def test_a_recurrent_state_replays_beside_an_idle_thread(twins, rand):
    def build():
        state = SimpleNamespace(h=rand())
        return lambda x: x + state.h, state

    with threads(2):
        both = twins(build)
        for _ in range(16):
            both.change(lambda state: setattr(state, "h", rand()))
            both.call()
    assert both.report.replays > 4


def test_a_lock_is_never_left_held(pair):
    lock = threading.Lock()

    def body(x):
        lock.acquire()  # blamed
        y = x * x.sum().item()
        lock.release()
        return y

    pair(body).falls_back("lock")
    assert not lock.locked()
