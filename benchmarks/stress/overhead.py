"""What a call that falls back costs over the plain call."""

import statistics
import types
from time import perf_counter

import torch

import graphreplay as gr
from benchmarks.stress.rig import close, kinds

_ALLOWED_US, _ALLOWED_SHARE = 10, 0.03
_CALLS, _BLOCK = 20_000, 50
_REASONS = {
    "host_read": "host_read",
    "counter": "changing_state",
    "number": "changing_signature",
    "shape": "changing_signature",
}


def _through_text(number):
    """No capture can follow this."""
    return float(str(number))


def _case(kind, x):
    """A function with state of its own, and its arguments for each call's number."""
    state = types.SimpleNamespace(calls=0)

    def counter(x):
        state.calls += 1
        return x.sin() * _through_text(state.calls)

    return {
        "host_read": (lambda x: x * _through_text(x[0].item()), lambda number: (x,)),
        "counter": (counter, lambda number: (x,)),
        "number": (lambda x, t: x.sin() * _through_text(t), lambda number: (x, number / 7)),
        "shape": (lambda x: x.sin() * 2, lambda number: (x[: number + 2],)),
    }[kind]


def _time_block(rig, function, calls):
    start = perf_counter()
    for args in calls:
        result = function(*args)
    rig.synchronize()
    return 1e6 * (perf_counter() - start) / len(calls), result


def fallback(rig, kind):
    x = rig.randn(_CALLS + 2 if kind == "shape" else 256)
    # Loads the kernels, which would be charged to whichever side came first.
    function, arguments = _case(kind, x)
    _time_block(rig, function, [arguments(number) for number in range(_BLOCK)])

    # The wrapper is new, so the mean includes all that it spends on finding out.
    sides = {"eager": _case(kind, x)[0], "graphed": rig.graphed(_case(kind, x)[0])}
    times, results = {name: [] for name in sides}, {}
    for block in range(_CALLS // _BLOCK):
        calls = [arguments(block * _BLOCK + number) for number in range(_BLOCK)]
        for name in sorted(sides, reverse=block % 2):
            microseconds, results[name] = _time_block(rig, sides[name], calls)
            times[name].append(microseconds)
        rig.require(close(results["graphed"], results["eager"]), "a wrong answer")

    extra = [graphed - eager for graphed, eager in zip(times["graphed"], times["eager"], strict=True)]
    eager, fast = statistics.median(times["eager"]), sides["graphed"]
    figures = {"median_us": statistics.median(extra), "mean_us": statistics.fmean(extra)}
    allowed = max(_ALLOWED_US, _ALLOWED_SHARE * eager)
    for name, value in figures.items():
        rig.require(value <= allowed, f"{name} is {value:.1f}, over {allowed:.0f}")
    rig.require(_REASONS[kind] in kinds(fast) and not gr.report(fast).replays, f"no such fallback\n{gr.report(fast)}")
    rig.record(
        "median {median_us:+.1f} us, mean of {calls:,} {mean_us:+.1f} us, over eager's {eager_us:.1f} us",
        calls=_CALLS,
        eager_us=eager,
        **figures,
    )


def losing_graph(rig):
    """Too large to copy for so little work, and too ill-aligned to be bound. Rehearsal is never timed."""

    def corner(x):
        return x[:4] + 1

    big, fast = rig.randn(rig.pick(1 << 28, 1 << 10) + 1)[1:], rig.graphed(corner)
    for _ in range(16):
        big[:4] = rig.randn(4)
        rig.require(torch.equal(fast(big), corner(big)), "a wrong answer")
    report = gr.report(fast)
    rig.require(kinds(fast) == rig.pick(["slower"], []), f"unexpected reasons\n{report}")
    rig.record("{outcome}", outcome=next((each.message for each in report.reasons), "it replays"))
