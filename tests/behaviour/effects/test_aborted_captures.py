"""An aborted capture unwinds the body. What its handlers and finalizers do meanwhile has no effect."""

import contextlib
import io
import logging
import sys
import threading
from types import SimpleNamespace

import pytest
import torch
from helpers import CALLS, assert_same, expect_fallbacks, kinds
from helpers.obstacles import refused_read
from helpers.threads import let_a_thread_run

from graphreplay.backend import call_unobserved

pytestmark = [
    pytest.mark.filterwarnings("error::pytest.PytestUnraisableExceptionWarning"),
]

SINK, QUIET = io.StringIO(), logging.Logger("quiet")
QUIET.addHandler(logging.NullHandler())
# Each aborts the capture in another way: at an op, in a stand-in, at a C function, or as a Python function starts.
REFUSED = {
    "op": lambda x: complex(x.sum()),
    "stand-in": refused_read,
    "method": lambda x: SINK.write(""),
    "builtin": lambda x: print(end="", file=SINK),
    "function": lambda x: QUIET.error("text"),
}


def count(s):
    s.nested.failures += 1


def log(s):
    s.log.error("failed")


def write(s):
    print("failed", file=s.text)


def mark(s):
    s.tensor.add_(1)


@pytest.mark.parametrize("warmup", [0, 2])
@pytest.mark.parametrize(
    ("on_failure", "meanwhile"), [(each, int) for each in (count, log, write, mark)] + [(count, let_a_thread_run)]
)
@pytest.mark.parametrize("refused", REFUSED)
def test_error_handlers_have_no_effect(graphed, device, rand, refused, on_failure, meanwhile, warmup):
    messages, text, cause = [], io.StringIO(), REFUSED[refused]
    s = SimpleNamespace(nested=SimpleNamespace(failures=0), log=logging.Logger("app"), text=text)
    s.tensor = torch.zeros(1, device=device)
    s.log.addHandler(handler := logging.Handler())
    handler.emit = messages.append

    class Monitored:
        def __enter__(self):
            pass

        def __exit__(self, kind, *_):
            if kind is not None:
                on_failure(s)

    @contextlib.contextmanager
    def rolled_back():
        try:
            yield
        except BaseException:
            on_failure(s)
            raise

    def step(x):
        call_unobserved(meanwhile)
        has_failed = True
        try:
            with Monitored(), rolled_back(), torch.no_grad():
                cause(x)
            has_failed = False
        finally:
            if has_failed:
                on_failure(s)
        return x + 1

    fast, kind = graphed(step, warmup=warmup), "host_read" if refused in ("op", "stand-in") else "io"
    with expect_fallbacks(kind):
        for _ in range(CALLS):
            assert_same(fast(x := rand()), x + 1)
    assert (s.nested.failures, messages, text.getvalue(), s.tensor.item()) == (0, [], "", 0)
    assert kinds(fast) == [kind]
    assert torch.is_grad_enabled()


@pytest.mark.falls_back("host_read")
def test_a_handler_wakes_no_thread_and_locks_are_released(graphed, rand):
    failed, condition, woken = threading.Event(), threading.Condition(threading.Lock()), []
    thread = threading.Thread(target=lambda: woken.append(failed.wait() and is_over))

    def step(x):
        with condition:
            try:
                return refused_read(x)
            except BaseException:
                failed.set()
                raise

    fast, is_over = graphed(step), False
    thread.start()
    for _ in range(CALLS):
        fast(rand())
        thread.join(0.01)
    is_over = True
    failed.set()
    thread.join()
    assert woken == [True]


@pytest.mark.falls_back("host_read")
def test_the_users_trace_function_stays(graphed, rand):
    lines, earlier = [], sys.gettrace()

    def trace(frame, event, argument):
        if frame.f_code is step.__code__:
            lines.append(event)
            return trace
        return None

    def step(x):
        return refused_read(x)

    fast, x = graphed(step), rand()
    sys.settrace(trace)
    try:
        for _ in range(CALLS):
            fast(x)
        assert sys.gettrace() is trace
    finally:
        sys.settrace(earlier)
    assert "exception" in lines


@pytest.mark.parametrize("warmup", [0, 2])
@pytest.mark.parametrize("is_returned", [False, True], ids=["local", "returned"])
def test_each_object_that_counts_is_finalized_once(graphed, rand, is_returned, warmup):
    s = SimpleNamespace(open=0)

    class Handle:
        def __init__(self):
            s.open += 1

        def __del__(self):
            s.open -= 1

    def step(x):
        handle = Handle()
        return [x + 1, handle] if is_returned else refused_read(x)

    fast, kind = graphed(step, warmup=warmup), "result" if is_returned else "host_read"
    with expect_fallbacks(kind):
        for _ in range(CALLS):
            fast(rand())
            assert s.open == 0
    assert kinds(fast) == [kind]


@pytest.mark.falls_back("result")
def test_a_started_generator_is_closed_once(graphed, rand):
    text = io.StringIO()

    def stream(y):
        try:
            yield
            yield y
        finally:
            print(end="x", file=text)

    def step(x):
        next(items := stream(x + 1))
        return items

    fast = graphed(step)
    for _ in range(CALLS):
        assert_same(list(fast(x := rand())), [x + 1])
    assert text.getvalue() == "x" * CALLS


@pytest.mark.parametrize("warmup", [0, 2])
def test_a_failed_attempt_leaves_no_effect_behind(twins, rand, warmup):
    def build():
        state = SimpleNamespace(total=rand(), h=rand(), flag=False, table={})

        def step(x, notes):
            x.mul_(2)
            notes.append("seen")
            state.total.add_(x)
            state.h, state.table["last"] = state.h + x, x + 1
            return x * float(str(x.max().item()))  # blamed

        return step, state

    twins(build, warmup=warmup).falls_back("host_read", lambda: (rand(), []))
