"""Capturing before the first real call."""

import contextlib
import functools
import gc
import math
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from graphreplay.errors import InputError
from graphreplay.function.cache.entries import CacheEntry
from graphreplay.function.dispatch import look_up
from graphreplay.function.engine import Engine
from graphreplay.function.frontend import Frontend
from graphreplay.function.phases import phase
from graphreplay.function.serving.buckets import all_buckets
from graphreplay.function.state.outcome import as_call
from graphreplay.function.values.signature import Arguments, FlatArgs, try_flatten
from graphreplay.function.wrapper import required_engine
from graphreplay.reasons import reason_here
from graphreplay.reporting.report import Report

_TRIES, _BAR_WIDTH = 4, 30

Job = tuple[int, Callable[[], Arguments]]  # a size, and a way to make the arguments when their turn comes


class _Example:
    """A call that nobody is making."""

    is_example = True

    def __init__(self) -> None:
        self.graph: CacheEntry | None = None

    def plainly(self) -> None:
        pass

    def use(self, graph: CacheEntry, flat: FlatArgs, replay: Callable[[], Any]) -> None:
        self.graph = graph


def precapture(wrapper: Callable[..., Any], examples: Iterable[Any]) -> Report:
    """Capture graphs for these calls now, the largest first, and leave weights, caches and generators as they were.

    An example is a tuple of arguments or a dict of keywords. With buckets, one example stands for all sizes. Call it
    in the modes of the real calls, such as `torch.no_grad()`.
    """
    engine = required_engine(wrapper)
    frontend = Frontend(engine)
    calls = [frontend.with_numbers_on_device(*as_call(example)) for example in examples]
    if not frontend.can_substitute():
        return engine.report()
    jobs = sorted((job for call in calls for job in _jobs_for(call, frontend)), key=lambda job: -job[0])
    if len(jobs) > (most := engine.options.max_graphs):
        raise InputError(f"These examples need up to {len(jobs)} graphs, but max_graphs is {most}.")
    is_warm = False
    with _without_full_collections():
        for _, make_arguments in _with_progress(jobs, engine.stats.name):
            graph = _capture(engine, make_arguments(), is_warm)
            is_warm = graph is not None and not graph.executable.needs_warm_up
    return engine.report()


def _jobs_for(arguments: Arguments, frontend: Frontend) -> list[Job]:
    engine = frontend.engine
    if (buckets := engine.options.buckets) is not None:
        padding = frontend.padding_for(arguments)
        sizes = all_buckets(buckets, padding.sizes)
        return [(math.prod(bucket.values()), functools.partial(padding.resized, bucket)) for bucket in sizes]
    flat = try_flatten(arguments, engine.roles)
    return [(sum(math.prod(array.shape) for array in flat.arrays) if flat else 0, lambda: arguments)]


def _capture(engine: Engine, arguments: Arguments, is_warm: bool) -> CacheEntry | None:
    """Once one capture has set the libraries up, the others need a dry run only if they fail without."""
    example, engine.plain.last_reported = _Example(), None
    # A first run can change a setting, as attention does on some cards. If it has not, the second is skipped.
    for name in ["warmup", "warmup"] * (not is_warm) + ["capture"] * _TRIES:
        with phase(name):
            look_up(engine, arguments, example)
        if example.graph is not None or engine.plain.last_reported is not None:
            return example.graph
    engine.plain.report(reason_here("changing_state", "its state does not settle in runs that are undone"))
    return None


@contextlib.contextmanager
def _without_full_collections() -> Iterator[None]:
    """Captures make enough lasting objects to set off several, and each takes as long as a capture."""
    thresholds = gc.get_threshold()
    gc.set_threshold(*thresholds[:2], 1 << 30)
    try:
        yield
    finally:
        gc.set_threshold(*thresholds)


def _with_progress(jobs: Sequence[Job], name: str) -> Iterator[Job]:
    if not (jobs and sys.stderr is not None and sys.stderr.isatty()):
        yield from jobs
        return
    try:
        for done in range(len(jobs) + 1):
            bar = "#" * (_BAR_WIDTH * done // len(jobs))
            print(f"\rCapturing {name}() [{bar:{_BAR_WIDTH}}] {done}/{len(jobs)}", end="", file=sys.stderr, flush=True)
            yield from jobs[done : done + 1]
    finally:
        print(file=sys.stderr)
