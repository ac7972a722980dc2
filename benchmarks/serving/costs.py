"""Where the time of a start or a first pass goes, by timing graphreplay's own steps."""

import contextlib
import functools
import pkgutil
from collections import Counter
from time import perf_counter
from unittest import mock

_TORCH = "graphreplay.frameworks.torch"
# A profiler would not do: captures use the profile hook themselves.
STEPS = {
    "dry runs": "graphreplay.function.warmup:_dry_run",
    "captures: the model's Python and the guards": "graphreplay.function.capture:_attempt",
    "captures: the ops, with the libraries' plans": f"{_TORCH}.cuda.builder:GraphBuilder.run",
    "captures: rewriting and the rest of finishing": f"{_TORCH}.finish:Finisher.finish",
    "captures: NVRTC": "graphreplay.driver.nvrtc:compile_ahead",
    "captures: trials of fused kernels": f"{_TORCH}.cuda.fused:faults_of",
    "captures: the second capture": f"{_TORCH}.cuda.recapture:Recapture.capture",
    "captures: trials of graphs": "graphreplay.runtime.graph_passes:GraphPasses.apply",
    "captures: rewiring": "graphreplay.runtime.rewiring:Rewiring.best",
    "captures: rebinding": f"{_TORCH}.cuda.captured:rebind",
    "checks: replays and copies": "graphreplay.function.padded.call:PaddedCall._compare_results",
    "checks: dry runs": "graphreplay.function.padded.call:PaddedCall._compare_dry_runs",
    "checks: comparing": "graphreplay.function.padded.call:PaddedCall._verdict",
    "eager calls, those of checks included": "graphreplay.function.fallback:PlainRunner.run",
}


@contextlib.contextmanager
def broken_down(title, is_wanted):
    """Prints each step's seconds, without those of the steps inside it."""
    if not is_wanted:
        yield
        return
    seconds, counts, inner = Counter(), Counter(), [0.0]

    def timed(name, function):
        @functools.wraps(function)
        def call(*args, **kwargs):
            start = perf_counter()
            inner.append(0.0)
            try:
                return function(*args, **kwargs)
            finally:
                taken = perf_counter() - start
                seconds[name] += taken - inner.pop()
                counts[name] += 1
                inner[-1] += taken

        return call

    with contextlib.ExitStack() as patches:
        for name, target in STEPS.items():
            patches.enter_context(mock.patch(target.replace(":", "."), timed(name, pkgutil.resolve_name(target))))
        start = perf_counter()
        yield
        total = perf_counter() - start
    print(f"{title}: {total:.2f} s")
    for name, taken in seconds.most_common():
        print(f"  {taken:6.2f} s  {counts[name]:4} x  {name}")
    print(f"  {total - inner[0]:6.2f} s          all else, such as replays\n", flush=True)
