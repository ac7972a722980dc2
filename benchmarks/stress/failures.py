"""Failed captures leave the process as it was."""

import contextlib
import gc
import itertools
import sys

import torch

import graphreplay as gr
from benchmarks.stress import memory
from benchmarks.stress.rig import CALLS_TO_CAPTURE, close, kinds, seeded
from graphreplay.driver import streams


def _exception(y):
    raise ValueError("only while capturing")


def _interrupt(y):
    raise KeyboardInterrupt


def _out_of_memory(y):
    if not y.is_cuda:
        raise torch.OutOfMemoryError("out of memory")
    # More than any device has, so it takes nothing from the other checks.
    torch.empty(1 << 42, dtype=torch.uint8, device=y.device)


def _host_read(y):
    str(y.sum().item())


def _dynamic_shape(y):
    y.nonzero()


def _hidden_host_read(y):
    # The op calls item() on its value inside C++, where no Python hook sees it.
    y.index_fill(0, y.new_zeros(1, dtype=torch.long), y[0, 0])


def _raw_synchronize(y):
    # Through the package's own layer, which no hook stops. The status is dropped, so nothing raises until the end.
    with contextlib.suppress(gr.GraphError):
        streams.synchronize(torch.cuda.current_stream().cuda_stream)


def _driver_error(y):
    raise RuntimeError("CUDA error: operation not permitted when stream is capturing")


# Each with the reason that it should give.
FAILURES = (
    (_exception, "capture_failed"),
    (_interrupt, None),
    (_out_of_memory, "out_of_memory"),
    (_host_read, "host_read"),
    (_dynamic_shape, "dynamic_shape"),
)
# These invalidate the capture itself. Rehearsal has none, so it gets only their error.
INVALIDATING = {"cuda": (_hidden_host_read, _raw_synchronize), "cpu": (_driver_error,)}


def _fail_once(rig, model, failure, kind, draws):
    """Whether a capture failed. The body fails only under capture, so a reason proves that one was tried."""
    name, calls = failure.__name__[1:] + " after a random op" * draws, torch.zeros((), device=rig.device)

    def plain(x):
        return model(x) * torch.rand_like(x) if draws else model(x)

    def body(x):
        calls.add_(1)
        y = plain(x)
        if torch.cuda.is_current_stream_capturing():
            failure(y)
        return y

    fast, answers, interrupted = rig.graphed(body), [], False
    for seed in range(CALLS_TO_CAPTURE):
        x = rig.randn(8, 32)
        try:
            answers.append((seeded(seed, fast, x), seeded(seed, plain, x)))
        except KeyboardInterrupt:
            if failure is not _interrupt:
                raise
            interrupted = True
        if interrupted or kinds(fast):
            break
    rig.require(close(*map(torch.stack, zip(*answers, strict=True))), f"{name}: a wrong answer")
    # An interrupted call may or may not have got as far as its write.
    rig.require(0 <= calls.item() - len(answers) <= interrupted, f"{name}: an effect did not happen exactly once")
    rig.require(kind in kinds(fast) if kind else interrupted, f"{name}: expected {kind}, got {gr.report(fast)}")
    rig.require(gc.isenabled() and sys.getprofile() is None, f"{name}: the collector or the profiler was left changed")
    rig.require(not (rig.on_gpu and torch.cuda.is_current_stream_capturing()), f"{name}: still capturing")
    rig.require(not rig.on_gpu or torch.cuda.current_stream() == torch.cuda.default_stream(), f"{name}: stream changed")
    return not gr.report(fast).captures and bool(interrupted or kinds(fast))


def failed_captures(rig):
    wanted, model, x = 200, rig.model(), rig.randn(8, 32)
    failures = [*FAILURES, *((failure, "capture_failed") for failure in INVALIDATING[rig.device])]
    cases = [(*failure, draws) for draws in (False, True) for failure in failures]

    def noisy(x):
        return model(x) + torch.randn_like(x)

    def fail(count):
        failed = 0
        for case in itertools.islice(itertools.cycle(cases), count):
            try:
                failed += rig.has_time() and _fail_once(rig, model, *case)
            except Exception as error:
                error.add_note(f"The failure being tried was {case}.")
                raise
        return failed

    def require_health():
        rig.require(not torch.equal(rig.randn(64), rig.randn(64)), "random numbers repeat")
        rig.require(torch.equal(seeded(1, noisy, x), first_draw), "a seed gives other numbers than before")
        rig.require(torch.ones(1 << 22, device=rig.device).sum().item() == 1 << 22, "a new allocation is wrong")
        for label, fast, plain in (
            ("an older graph", survivor, noisy),
            ("a new graph with random ops", rig.captured(noisy, x), noisy),
            ("a new graph", rig.captured(model, x), model),
        ):
            for seed in (2, 3):
                rig.require(close(seeded(seed, fast, x), seeded(seed, plain, x)), f"{label} gives a wrong answer")

    first_draw, survivor = seeded(1, noisy, x), rig.captured(noisy, x)
    fail(len(cases))
    require_health()
    before = memory.measure(rig)
    failed = fail(wanted)
    require_health()
    growth = memory.require_flat(rig, before)
    rig.require(failed == wanted, f"only {failed} of {wanted} captures failed")
    rig.record("{failed} of {kinds} kinds; " + memory.GROWTH, failed=failed, kinds=len(cases), **growth)
