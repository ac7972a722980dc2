"""Input past the library's limits gets a quick, named fallback."""

import statistics
from time import process_time  # other checks share the cores, and this work is all on the host

import graphreplay as gr
from benchmarks.stress.rig import close, kinds

_CALLS = 12


class _Item:
    def __init__(self, value):
        self.value = value


def _time_fallback(rig, name, function, extra, slowest_allowed, usual_allowed):
    """The slowest and the median call, in milliseconds."""
    fast, times = rig.graphed(function), []
    for _ in range(_CALLS):
        x, start = rig.randn(8), process_time()
        result = fast(x, *extra)
        times.append(1e3 * (process_time() - start))
        rig.require(close(result, function(x, *extra)), f"{name}: a wrong answer")
    slowest, usual = max(times), statistics.median(times)
    rig.require(kinds(fast) == ["limit"] and not gr.report(fast).replays, f"{name}: not refused\n{gr.report(fast)}")
    rig.require(slowest <= slowest_allowed, f"{name}: a call took {slowest:.0f} ms, over {slowest_allowed}")
    rig.require(usual <= usual_allowed, f"{name}: the median call took {usual:.0f} ms, over {usual_allowed}")
    return {"slowest_ms": slowest, "median_ms": usual}


def _nested(depth):
    value = [1]
    for _ in range(depth):
        value = [value]
    return value


def arguments(rig):
    cyclic_list, cyclic_dict = [], {}
    cyclic_list.append(cyclic_list)
    cyclic_dict.update(left=cyclic_dict, right=cyclic_dict)
    cases = {
        "cyclic_list": cyclic_list,
        "cyclic_dict": cyclic_dict,
        "deep": _nested(10_000),
        "huge": list(range(2_000_000)),
        "huge_nested": [[row] * 500 for row in range(500)],
    }
    figures = {
        name: _time_fallback(rig, name, lambda x, extra: x * len(extra), [value], 1000, 250)
        for name, value in cases.items()
    }
    rig.record("slowest call, ms: " + ", ".join(f"{name} {{{name}[slowest_ms]:.1f}}" for name in cases), **figures)


def state(rig):
    items = [_Item(number) for number in range(1_100_000)]
    # No one container's length gives this one away.
    rows = [items[start : start + 1000] for start in range(0, len(items), 1000)]
    cases = {"flat": lambda x: x * items[3].value, "nested": lambda x: x * rows[3][3].value}
    figures = {name: _time_fallback(rig, name, function, [], 10_000, 10) for name, function in cases.items()}
    rig.record(
        "{objects:,} objects, slowest and median call, ms: "
        + ", ".join(f"{name} {{{name}[slowest_ms]:.0f}} and {{{name}[median_ms]:.2f}}" for name in cases),
        objects=len(items),
        **figures,
    )
