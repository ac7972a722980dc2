"""What follows a capture: its graph joins the cache, or the call runs plainly and its failure is remembered."""

import dataclasses
import threading
import time
from typing import Any

from graphreplay.function import phases
from graphreplay.function.cache.entries import CacheEntry, WarmupRecord
from graphreplay.function.cache.speed_check import SpeedCheck, could_lose
from graphreplay.function.capture.attempts import Failure
from graphreplay.function.capture.call import ObservedCall
from graphreplay.function.capture.warmup import warm_up
from graphreplay.function.values.explain import nearest_difference, summary
from graphreplay.function.values.signature import FlatArgs, flatten
from graphreplay.reasons import reason_here
from graphreplay.reporting.stats import log

_TRIES_AMONG_THREADS = 3
_UNSTABLE = "its state changes while it is being captured, or shares memory with an argument that it may write"


def add_graph(call: ObservedCall, key: Any, record: WarmupRecord | None, graph: CacheEntry, bound: FlatArgs) -> None:
    engine, cache = call.engine, call.cache
    options, stats, table = engine.options, engine.stats, engine.table
    graph.facts, graph.wants_fast_path = engine.policy.facts(key), options.key is None
    others = [other.facts for _, other in table.graphs()]
    graph.cause = cache.cause if cache.replays or cache.graphs else nearest_difference(graph.facts, others)
    table.make_room(cache, engine.roles)
    graph.number = stats.captures = stats.captures + 1
    cache.graphs = [graph, *cache.graphs]
    if record is not None:
        cache.settled()
        cache.failures = 0
    is_forced = options.strict or phases.current().name is not None or engine.backward_context is not None
    if graph.executable.kernel_seconds is not None and not is_forced:
        guard_seconds = _guard_seconds(call, graph)
        if could_lose(graph.executable, bound.arrays, guard_seconds):
            graph.speed_check = SpeedCheck(guard_seconds)
    held, cause = len(table.graphs()), graph.cause or summary(graph.facts)
    log.info("%s(): graph %d of %d; %s.", stats.name, held, options.max_graphs, cause)
    if options.dot_path is not None:
        stats.write(options.dot_path, graph.executable.to_dot())


def _guard_seconds(call: ObservedCall, graph: CacheEntry) -> float:
    """What it costs to find that this graph fits."""
    times = []
    for _ in range(5):
        start = time.perf_counter()
        flat = flatten((*call.given[0], *call.given[1].values()), call.flat.roles)
        # The fast path does not look at gradients that a step only drops.
        if graph.guards.hold() and not graph.drops_its_slots:
            graph.bind_unguarded(flat)
        times.append(time.perf_counter() - start)
    return min(times)


def run_after_failure(call: ObservedCall, record: WarmupRecord | None, failure: Failure | None) -> Any:
    """A lasting failure is kept with the record's guards. After any other, or with None, the call warms up again."""
    cache, plain, substitute = call.cache, call.engine.plain, call.substitute
    reason = cache.last_reason = failure.reason if failure else reason_here("changing_state", _UNSTABLE)
    if failure is not None and not _may_be_transient(failure, record, cache.failures + 1):
        if record is not None:
            return _refuse(call, record, failure)
        if substitute is None:
            plain.report(reason)  # There are no guards yet to say when this refusal applies.
    if phases.current().name == "capture" and not (substitute and substitute.is_example):
        plain.report(reason)
    log.debug("%s(): capture put off; %s.", call.engine.stats.name, reason.message)
    cache.failures += 1
    return warm_up(call)


def _may_be_transient(failure: Failure, record: WarmupRecord | None, tries: int) -> bool:
    """Libraries set themselves up on a thread's first call, and other threads can break a capture."""
    disturbed = failure.certain and threading.active_count() > 1 and tries < _TRIES_AMONG_THREADS
    return failure.reason.kind == "capture_failed" and (record is None or disturbed)


def _refuse(call: ObservedCall, record: WarmupRecord, failure: Failure) -> Any:
    call.engine.capture_lock.release()
    if not failure.certain:
        # Only a plain call that returns shows that the capture was to blame.
        call.cache.last_reason = dataclasses.replace(failure.reason, kind="raises")
        result = call.plainly()
    call.cache.refuse(record, failure.reason)
    call.engine.plain.report(failure.reason)
    return call.plainly() if failure.certain else result
