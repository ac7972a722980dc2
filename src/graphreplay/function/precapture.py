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
from graphreplay.function.serving.automatic import AutomaticBuckets, Form
from graphreplay.function.serving.buckets import Buckets, all_buckets
from graphreplay.function.serving.dimensions import Shapes, shapes_of
from graphreplay.function.serving.example import Example
from graphreplay.function.serving.padding import Padding
from graphreplay.function.state.outcome import as_call
from graphreplay.function.values.signature import Arguments, try_flatten
from graphreplay.function.wrapper import required_engine
from graphreplay.reasons import reason_here
from graphreplay.reporting.report import Report

_TRIES, _BAR_WIDTH = 4, 30

Job = tuple[int, Callable[[], Arguments]]  # a size, and a way to make the arguments when their turn comes


def precapture(wrapper: Callable[..., Any], examples: Iterable[Any]) -> Report:
    """Capture graphs for these calls now, the largest first, and leave weights, caches and generators as they were.

    An example is a tuple of arguments or a dict of keywords. With buckets, one example stands for all sizes. With
    "auto", give the smallest call and the largest. Call it in the modes of the real calls, such as `torch.no_grad()`.
    """
    engine = required_engine(wrapper)
    frontend = Frontend(engine)
    calls = [frontend.with_numbers_on_device(*as_call(example)) for example in examples]
    if not frontend.can_substitute():
        return engine.report()
    jobs = sorted(_jobs_for(calls, frontend), key=lambda job: -job[0])
    if len(jobs) > (most := engine.options.max_graphs):
        raise InputError(f"These examples need up to {len(jobs)} graphs, but max_graphs is {most}.")
    is_warm = False
    with _without_full_collections():
        for _, make_arguments in _with_progress(jobs, engine.stats.name):
            graph = _capture(engine, make_arguments(), is_warm)
            # A dry run also tests the indices in arguments that were resized on a guess.
            is_warm = graph is not None and not graph.executable.needs_warm_up and engine.automatic is None
    return engine.report()


def _jobs_for(calls: list[Arguments], frontend: Frontend) -> Iterator[Job]:
    engine = frontend.engine
    if isinstance(buckets := engine.options.buckets, Buckets):
        for call in calls:
            yield from _in_each_bucket(frontend.padding_for(call), buckets)
    elif engine.automatic is None:
        yield from (_as_it_is(call, engine) for call in calls)
    else:
        yield from _between_examples(calls, engine, engine.automatic)


def _between_examples(calls: list[Arguments], engine: Engine, automatic: AutomaticBuckets) -> list[Job]:
    """The examples of one form show which dimensions vary, and how far."""
    forms: dict[Form, list[tuple[Arguments, Shapes]]] = {}
    jobs = []
    with engine.mutex:
        for call in calls:
            form, arrays = automatic.form_of(call, engine.roles)
            forms.setdefault(form, []).append((call, shapes_of(arrays)))
        for form, examples in forms.items():
            # The largest needs the least padding, of which no check has been made yet.
            call, _ = max(examples, key=lambda example: sum(map(math.prod, example[1].values())))
            if (buckets := form.expect([shapes for _, shapes in examples])) is None:
                jobs.append(_as_it_is(call, engine))
            else:
                jobs += _in_each_bucket(Padding(buckets, form.parameters, engine.roles, set(), call), buckets)
    return jobs


def _in_each_bucket(padding: Padding, buckets: Buckets) -> list[Job]:
    sizes = all_buckets(buckets, padding.sizes)
    return [(math.prod(bucket.values()), functools.partial(padding.resized, bucket)) for bucket in sizes]


def _as_it_is(arguments: Arguments, engine: Engine) -> Job:
    flat = try_flatten(arguments, engine.roles)
    return sum(math.prod(array.shape) for array in flat.arrays) if flat else 0, lambda: arguments


def _capture(engine: Engine, arguments: Arguments, is_warm: bool) -> CacheEntry | None:
    """Once one capture has set the libraries up, the others need a dry run only if they fail without."""
    example, engine.plain.last_reported = Example(), None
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
