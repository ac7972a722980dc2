"""Captures a call: runs it on static inputs, and undoes what its Python changed.

Then its graph joins the cache, or else the call runs plainly and the failure is remembered.
"""

import contextlib
import dataclasses
import functools
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from graphreplay.backend import call_unobserved
from graphreplay.function import phases
from graphreplay.function.cache.entries import BackwardContext, CacheEntry, WarmupRecord
from graphreplay.function.cache.speed_check import SpeedCheck, could_lose, times_parts
from graphreplay.function.effects import CopiedArguments, ExprBuilder, finalizer_in
from graphreplay.function.flow.handlers import CaptureHandler
from graphreplay.function.following import Comparison, Following, PlainRun
from graphreplay.function.state.code import blame, facts_of
from graphreplay.function.state.found import Reach
from graphreplay.function.state.observed_run import CarriedState, ObservedRun, Write
from graphreplay.function.state.ownership import Ownership, signals_postponed
from graphreplay.function.state.places import Linked
from graphreplay.function.values.pytree import copy_containers
from graphreplay.function.values.signature import FlatArgs, nearest_difference, summary, tokens_of
from graphreplay.function.warmup import ObservedCall, at_function, reason_for_error, warm_up
from graphreplay.ir.expr import Epilogue
from graphreplay.ir.host import HostProgram
from graphreplay.reasons import WHOLE_STEP, Reason, Refusal, reason_here, refuse
from graphreplay.reporting.stats import log
from graphreplay.runtime.executable import Executable
from graphreplay.runtime.hints import CaptureHints, CaptureRequest, NeedsWarmup, Retry

_RETRIES = 24

_TRIES_AMONG_THREADS = 3
_UNSTABLE = "its state changes while it is being captured, or shares memory with an argument that it may write"


@dataclass
class Failure:
    """Unless `certain`, the capture raised an error that the body may raise just the same when it runs plainly."""

    reason: Reason
    certain: bool
    conditions: HostProgram | None = None  # on the variables, under which the capture came this far


def capture(call: ObservedCall, record: WarmupRecord | None) -> CacheEntry | Failure | None:
    """It has no effect, however it ends. None if it did not go as the warm-up had, so that another one is needed."""
    cache, hints = call.cache, record.hints if record else CaptureHints()
    cache.budget.spend()
    if record is not None:
        cache.warmups.remove(record)
        call.expected_writes = record.written
    if cache.variables.slots or call.flat.variables:
        call.expected_writes = None  # Other values may lead to other writes.
    comparison = Comparison()
    for _ in range(_RETRIES) if call.engine.plain.others_finish() else ():
        host = (following := Following(call, hints, comparison)).host
        try:
            outcome = _attempt(call, record, hints, following)
        except PlainRun:
            continue
        except Retry:
            comparison.start_again()
            continue
        except NeedsWarmup:
            break
        finally:
            host.close()
        if host.was_given_up:
            break
        if isinstance(outcome, Failure):
            if host.has_stand_ins or not host.met_values:
                return dataclasses.replace(outcome, conditions=host.program.conditions())
            comparison.note_plain_run(None)
            continue
        if len(cache.carried) == len(call.slots):
            return outcome
        # With no warm-up, only the capture shows which state is rebound. That graph would never fit again.
        call.slots = list(cache.carried.values())
        cache.settled()
    return None


def _attempt(
    call: ObservedCall, record: WarmupRecord | None, hints: CaptureHints, following: Following
) -> CacheEntry | Failure:
    try:
        # A signal handler would see the static inputs, or the memory that a trial launch has written.
        with signals_postponed(), contextlib.ExitStack() as until_undone:
            ownership = until_undone.enter_context(Ownership(True, call.expected_writes))
            return _Attempt(call, record, hints, ownership, following).make(until_undone.close)
    except Refusal as refusal:
        return Failure(refusal.reason, certain=True)


class _Attempt:
    def __init__(
        self,
        call: ObservedCall,
        record: WarmupRecord | None,
        hints: CaptureHints,
        ownership: Ownership,
        following: Following,
    ) -> None:
        """Starts a recording, and makes the copies of the arguments and of the carried state that it works on."""
        self._call, self._record, self._following, host = call, record, following, following.host
        engine, flat, walk = call.engine, call.flat, call.start_walk()
        carried = CarriedState([*call.slots, *following.slots])
        data, variables = carried.at_entry[: len(call.slots)], carried.at_entry[len(call.slots) :]
        whole = self._whole = flat.extended(data) if call.slots else flat
        for state in whole.states if call.slots else ():
            walk.add(state, type(state).__name__)
        for partial in (each for each in whole.objects if type(each) is functools.partial):
            # It was taken apart, but the walk must still judge a C function that it calls unobserved.
            walk.add(functools.partial(partial.func), "a partial")
        if record is not None:
            walk.preload(record.ran, record.reach)
        # An argument that is also state is used as it is.
        pinned = self._pinned = {id(value) for value in whole.objects if id(value) in walk.reached}
        pinned_arrays = {index for index, array in enumerate(whole.arrays) if id(array) in pinned}
        optimize, is_bucketed = engine.options.optimize, engine.options.buckets is not None
        request = CaptureRequest(whole.arrays, pinned_arrays, walk.reached_arrays, hints, optimize, is_bucketed, host)
        recording = self._recording = engine.context.record(request)
        host.refusals = recording.refuse

        copies = {id(value): value for value in whole.objects if id(value) in pinned}
        copies.update(zip(map(id, whole.arrays), recording.static_inputs, strict=True))
        (args, kwargs), copy = call.given, functools.partial(copy_containers, roles=flat.roles, copies=copies)
        values = following.arguments(list(map(copy, (*args, *kwargs.values()))), pinned)
        self._args, self._kwargs = values[: len(args)], dict(zip(kwargs, values[len(args) :], strict=True))
        self._carried_copies, self._stand_ins = list(map(copy, data)), following.state(variables)
        self._arguments = CopiedArguments(flat, [copies[id(value)] for value in whole.objects], pinned)
        ownership.note_copies(copies)
        self._run = ObservedRun(walk, recording, engine.backend, ownership, carried, stop=True)
        self._handler = CaptureHandler(recording, self._run, self._arguments, record.returns if record else None, host)

    def make(self, on_undone: Callable[[], None]) -> CacheEntry | Failure:
        """Raises Refusal, Retry, NeedsWarmup or PlainRun."""
        run, following = self._run, self._following
        if run.carried.writes():  # by another thread, since they were read
            raise NeedsWarmup
        try:
            try:
                run.carried.assign([*self._carried_copies, *self._stand_ins])
                with self._handler, following.running(run.walk):
                    result = run.observer.run(self._call_function, (), {})
            finally:
                run.finish()
                at_exit, writes = run.carried.values(), run.carried.writes()
                refusal = run.observer.refusal or run.tracer.refuse.first or run.refusal_of_changes()
                run.undo(keep_caches=False)
        except Exception as error:
            if refusal is None:
                following.blame_stand_ins(error)
                known = self._recording.explain(error)
                kind, message = known or ("capture_failed", "capturing it raised {}")
                return Failure(reason_for_error(error, kind, message), certain=known is not None)
        if refusal is not None:
            raise Refusal(refusal)
        is_unconfirmed = self._call.expected_writes is None and bool(run.changes.own) and not run.ownership.is_sole
        on_undone()
        self._refuse_uncopied_attributes()
        self._require_repeatable(is_unconfirmed)
        writes += run.changes.writes()
        following.compare(self._recording.ops_run, (result, self._args, self._kwargs), writes, run.walk)
        following.finish(run.walk, self._whole, bool(self._handler.eager_breaks))
        return self._entry(result, writes, at_exit[: len(self._call.slots)])

    def _call_function(self) -> Any:
        """A result with a finalizer must die under the observer, so that the finalizer's effects are undone too."""
        result = self._call.engine.function(*self._args, **self._kwargs)
        if (reason := call_unobserved(self._find_finalizer, result)) is not None:
            self._run.observer.refusal = self._run.observer.refusal or reason
            raise Refusal(reason)
        return result

    def _find_finalizer(self, result: Any) -> Reason | None:
        older = self._run.walk.older_objects() | set(map(id, self._arguments.values))
        return at_function(finalizer_in(result, self._whole.roles, older), self._run.walk)

    def _refuse_uncopied_attributes(self) -> None:
        """Refuse code that may read an attribute in which a static input differs from the argument."""
        walk, not_copied = self._run.walk, self._whole.roles.arrays.not_copied
        for array in (each for each in self._whole.arrays if id(each) not in self._pinned):
            for code in walk.codes if walk.reach.values & not_copied(array) else ():
                if lost := (facts_of(code).names - facts_of(code).only_called) & not_copied(array, code):
                    message = f"it may read {min(lost)} of a tensor argument"
                    raise Refusal(blame("tensor_metadata", message, ("", "", min(lost)), walk.codes))

    def _require_repeatable(self, is_unconfirmed: bool) -> None:
        """`is_unconfirmed` if some of its writes may have been another thread's."""
        call, walk, changes = self._call, self._run.walk, self._run.changes
        late_pins = any(id(value) in walk.reached and id(value) not in self._pinned for value in self._whole.objects)
        if interference := changes.interference():
            call.cache.settled()  # The state had come back, so the next warm-up's writes are no drift.
        if late_pins or changes.cached_an_array or is_unconfirmed or interference:
            if changes.own and call.expected_writes is None:
                # With no warm-up to compare with, the writes that a second capture repeats are the call's own.
                call.expected_writes = self._run.ownership.expectation(walk, changes.own)
                raise Retry
            raise NeedsWarmup

    def _entry(self, result: Any, writes: list[Write], at_exit: list[Any]) -> CacheEntry:
        call, run, whole, host = self._call, self._run, self._whole, self._following.host
        walk, flat, builder = run.walk, call.flat, ExprBuilder(self._arguments, run.walk, host)
        try:
            epilogue, executable = self._finish(builder, result, writes)
        except Refusal as late:
            raise Refusal(at_function(late.reason, walk) or late.reason) from None
        if not executable.accepts(whole.arrays):
            raise NeedsWarmup
        graph = CacheEntry(
            walk,
            flat,
            call.cache.ignored,
            call.slots,
            whole,
            executable,
            epilogue,
            self._handler.eager_breaks,
            host.program,
        )
        graph.unguarded_slots, graph.written = run.carried.slots, frozenset(each.slot for each in run.changes.own)
        graph.drops_its_slots = (
            executable.breaks is None
            and builder.used.isdisjoint(id(each) for each in self._carried_copies if each is not None)
            and executable.inputs.unused.issuperset(range(len(flat.arrays), len(whole.arrays)))
            and tokens_of(run.carried.at_entry[: len(at_exit)], flat.roles) == tokens_of(at_exit, flat.roles)
        )
        if (backward := executable.backward) is not None:
            context = graph.backward_context = BackwardContext(backward.own_arrays, list(backward.weights), [], Reach())
            if backward.runs_python:
                if host.origins:
                    host.give_up(host.origins, "Python in the backward pass could use it")
                context.roots += [call.engine.function, *flat.states, *whole.states]
                context.ran, context.reach = list(walk.ran.values()), walk.reach
        if self._record is None:
            call.cache.learn_from_writes(run.changes.own, graph, set(walk.reached))
        return graph

    def _finish(self, builder: ExprBuilder, result: Any, writes: list[Write]) -> tuple[Epilogue, Executable]:
        """The expressions tell which arrays the graph must produce."""
        engine, outputs = self._call.engine, builder.outputs
        is_backward = engine.backward_context is not None
        effects = builder.effects(writes)
        if any(effects) and is_backward:
            raise refuse("gradients", "its Python stores a value", WHOLE_STEP)
        stored = len(outputs)
        epilogue = Epilogue(*effects, builder.expr(result))
        lasting = [index < stored or engine.options.outputs == "fresh" for index in range(len(outputs))]
        self._following.host.read_from_outputs(outputs)
        lasting += [True] * (len(outputs) - len(lasting))
        assigned = {id(each.new) for each in writes if isinstance(each.place, Linked)}
        gradients = {index for index, each in enumerate(outputs) if is_backward or id(each) in assigned}
        executable = self._recording.finish(outputs, lasting, list(self._run.walk.reached.values()), gradients)
        if engine.stats.is_part and executable.backward is not None and executable.backward.forbids_writes:
            raise refuse("gradients", "a write to one of its results would raise")
        return epilogue, executable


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
    if stats.is_part and not is_forced and times_parts(engine.backend):
        graph.speed_check = SpeedCheck(_guard_seconds(call, graph), must_gain=True)
    elif graph.executable.kernel_seconds is not None and not is_forced:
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
        flat = graph.flatten((*call.given[0], *call.given[1].values()), call.flat.roles)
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
    record.conditions = failure.conditions
    call.cache.refuse(record, failure.reason)
    call.engine.plain.report(failure.reason)
    return call.plainly() if failure.certain else result
