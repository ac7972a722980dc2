"""Ten times the model costs about ten times as much."""

import statistics
from time import perf_counter

import graphreplay as gr
from benchmarks.stress.rig import close

_BLOCKS = 30  # of three modules each
_ROUNDS, _REPLAYS = 2, 20
_RATIO_ALLOWED = 15  # anything quadratic would be near 100


def _costs(rig, model, x):
    rig.synchronize()
    start = perf_counter()
    fast = rig.captured(model, x)
    rig.synchronize()
    first, times = perf_counter() - start, []
    for _ in range(_REPLAYS):
        start = perf_counter()
        result = fast(x)
        rig.synchronize()
        times.append(perf_counter() - start)
    rig.require(close(result, model(x)), "a wrong answer")
    rig.require(gr.report(fast).replays > _REPLAYS, "it stopped replaying")
    return 1e3 * first, 1e3 * statistics.median(times)


def ten_times(rig):
    models, x = (rig.model(_BLOCKS), rig.model(10 * _BLOCKS)), rig.randn(4, 32)
    rounds = [[_costs(rig, model, x) for model in models] for _ in range(_ROUNDS)]
    figures = {}
    for index, name in enumerate(("first_replay", "replay")):
        small, large = (min(costs[size][index] for costs in rounds) for size in (0, 1))
        figures[name] = {"small_ms": small, "large_ms": large, "ratio": large / small}
        rig.require(large <= _RATIO_ALLOWED * small, f"{name} costs {large / small:.1f} times as much")
    rig.record(
        "first replay {first_replay[small_ms]:.0f} to {first_replay[large_ms]:.0f} ms ({first_replay[ratio]:.1f}x); "
        "replay {replay[small_ms]:.2f} to {replay[large_ms]:.2f} ms ({replay[ratio]:.1f}x)",
        **figures,
    )
