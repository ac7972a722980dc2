"""Sends each call of one function to the graph that fits it, or to what the policy decides."""

import functools
import time
import weakref
from collections.abc import Callable
from types import MethodType
from typing import Any

from graphreplay import frameworks
from graphreplay.backend import Backend, Backward, CaptureContext
from graphreplay.errors import CaptureError
from graphreplay.function import phases, recursion
from graphreplay.function.backends import find_backend
from graphreplay.function.cache.entries import BackwardContext, CacheEntry, Function, tokens_of
from graphreplay.function.cache.signature_cache import SignatureCache
from graphreplay.function.cache.speed_check import SpeedCheck, could_lose
from graphreplay.function.cache.table import SignatureTable
from graphreplay.function.capture.attempts import Study
from graphreplay.function.capture.failures import Lesson, SubstituteCall
from graphreplay.function.fallback import PlainCalls
from graphreplay.function.gate import CaptureLock
from graphreplay.function.options import Options, hashable_key
from graphreplay.function.policy.decide import Observation, Policy
from graphreplay.function.policy.families import Changing
from graphreplay.function.replay.checkpoints import Checkpoints
from graphreplay.function.replay.fast_path import MISS, EntryPoint, fast_path_for
from graphreplay.function.replay.graph_breaks import Router
from graphreplay.function.skipping import Skipping
from graphreplay.function.state import watches
from graphreplay.function.state.observer import blame, this_thread
from graphreplay.function.state.places import reference
from graphreplay.function.values.explain import facts_of_call, nearest_difference, summary
from graphreplay.function.values.signature import Arguments, FlatArgs, Roles
from graphreplay.reasons import Reason, Refusal, reason_here
from graphreplay.reporting.report import Report
from graphreplay.reporting.stats import CallStats, log
from graphreplay.reporting.summary import GraphSummary


class Engine:
    def __init__(
        self, function: Function, options: Options, stats: CallStats, backward_context: BackwardContext | None = None
    ) -> None:
        self._backward_context, self._checkpoints = backward_context, Checkpoints()
        self._may_be_in_checkpoint: Callable[[], object] = bool
        self._is_profiling: Callable[[], object] = bool
        self.function, self.options, self.stats = function, options, stats
        self._key = options.key
        self.slow_calls = 0
        self.of_gone_instances = CallStats(stats.name, options.strict)  # for a method
        self.backend_name = options.chosen_backend()
        self._backend: Backend | None = None
        self.roles: Roles
        self._context: CaptureContext
        self._absence: tuple[tuple[str, str], Reason] | None = None
        self._gate = CaptureLock()
        self._lock = self._gate.lock
        self._may_be_absent = self.backend_name in ("auto", "off")
        expected = ("raises", "off", "unsupported", "no_gpu_work") if self._may_be_absent else ("raises",)
        self.plain = PlainCalls(function, stats, expected)
        self._instance = reference(function.__self__ if type(function) is MethodType else None)
        self._changing: Changing = {}
        self.release()

    def share_findings(self, sibling: "Engine") -> None:
        """For an instance's wrapper of a method, before its first call."""
        self._changing = sibling._changing
        self._start()

    def release(self) -> None:
        self._changing.clear()
        self._start()

    def _start(self) -> None:
        with self._lock:
            self.table = SignatureTable(self.options.max_graphs, self._instance)
            self._policy = Policy(self.options, self.table, self.stats, self._changing)
            self.fast_path: EntryPoint | None = None
            self._skipping = self.plain.skipping = Skipping()

    def report(self) -> Report:
        with self._lock:
            graphs = sorted((graph for _, graph in self.table.graphs()), key=lambda graph: graph.number)
            passing = filter(None, (each.paths.reason for each in list(self.table.caches.values())))
            return self.stats.report(map(_summary_of, graphs), sum(self._holdings().values()), passing)

    def _holdings(self) -> dict[int, int]:
        held: dict[int, int] = {}
        for _, graph in self.table.graphs():
            held |= graph.executable.holdings() | (graph.backward_engine._holdings() if graph.backward_engine else {})
        return held

    def needs_label(self) -> bool:
        """A call inside a studied one is only a part of that."""
        return bool(self._is_profiling()) and self not in this_thread.labelled and not this_thread.observer

    def labelled(self, call: Callable[..., Any], *arguments: Any) -> Any:
        assert self._backend is not None
        this_thread.labelled = (*(outer := this_thread.labelled), self)
        try:
            with self._backend.labelled(self.stats.name):
                return call(*arguments)
        finally:
            this_thread.labelled = outer

    def call(self, args: tuple[Any, ...], kwargs: dict[str, Any], in_checkpoint: bool = False) -> Any:
        if self._is_profiling() and self.needs_label():
            return self.labelled(self.call, args, kwargs, in_checkpoint)
        fast_path = self.fast_path
        if fast_path is not None and (result := fast_path(args, kwargs)) is not MISS:
            return result
        plain, skipping, phase = self.plain, self._skipping, phases.current().name
        if (self.stats.captures or skipping.skips <= 0) and self._may_be_in_checkpoint() and not in_checkpoint:
            return self._call_in_checkpoint(args, kwargs)
        if phase == "off":
            return plain.run(args, kwargs)
        if skipping.skips > 0 and phase is None and skipping.skip(args, kwargs):
            return plain.run(args, kwargs)
        backend = self._backend
        if backend is None:
            return self.call(args, kwargs) if self._connect() else self._run_without_backend(args, kwargs)
        if this_thread.observer or backend.is_capturing():
            return self._join(args, kwargs)
        call, values = FlatArgs(self.roles), (*args, *kwargs.values()) if kwargs else args
        try:
            call.add(values)
        except Refusal as refusal:
            self.stats.subject = None
            if phase == "replay":
                raise self._no_graph_error(f"{refusal.reason.message}. {refusal.reason.fix}") from None
            return plain.fall_back(args, kwargs, refusal.reason, len(call.tokens))
        key = self._key_of(call, args, kwargs, backend)
        with self._lock:
            cache, graph, bound = self._find(key, call)
            if graph is None or bound is None or cache is None:
                step = self._decide(phase, key, call, args, kwargs)
            elif graph.next_path is not None and phase in (None, "capture"):
                cache.add_warmup(graph.next_path)
                graph.next_path = None
                step = self._decide(phase, key, call, args, kwargs)
            elif phase == "warmup":
                step = None
            elif graph.speed_check is not None and phase is None:
                return self._time(cache, graph, bound, (args, kwargs))
            else:
                if graph.fast_path is MISS and self._key is None and not in_checkpoint:
                    if graph.slots and graph.drops_its_slots:
                        # The gradients of the warm-up are gone by now, and those of a replay do not fit in their place.
                        self._context.trim()
                    weakly = functools.partial(self._router.from_fast_path, weakref.ref(cache), weakref.ref(graph))
                    travel = weakly if graph.path else None
                    graph.fast_path = fast_path_for(
                        graph, self.roles, values, key[1], backend, self._gate, self.stats, travel
                    )
                self.fast_path = None if graph.fast_path is MISS else graph.fast_path
                return self._replay(cache, graph, bound, (args, kwargs))
            self.fast_path = None
        if isinstance(step, Reason):
            can_peek = skipping.is_routine and self._key is None
            peek = self._policy.peek_for(key, step, self.roles) if can_peek else None
            return plain.fall_back(args, kwargs, step, len(call.tokens), peek)
        skipping.fallbacks = 0
        try:
            return plain.run(args, kwargs) if step is None else self._study(step)
        finally:
            # The inner calls of a recursion may have started a run of fallbacks, which is not this call's.
            skipping.fallbacks = skipping.skips = 0

    def _study(self, lesson: Lesson) -> Any:
        try:
            return lesson.run()
        finally:
            with self._lock:
                self._policy.learn(lesson.study.cache)

    def _key_of(
        self, call: FlatArgs, args: tuple[Any, ...], kwargs: dict[str, Any], backend: Backend
    ) -> tuple[Any, ...]:
        user_key = self._key and hashable_key(self._key(*args, **kwargs), "return something")
        return tuple(call.tokens), tuple(kwargs), backend.ambient(), user_key, phases.current().key

    def _find(self, key: Any, call: FlatArgs) -> tuple[SignatureCache | None, CacheEntry | None, FlatArgs | None]:
        if self._gate.owner:
            self._gate.wait()
        cache = self.table.caches.get(key)
        graph, bound = cache.fitting_graph(call) if cache else (None, None)
        return cache, graph, bound

    def free_backend(self) -> Backend | None:
        """The backend, unless calls must now go as they are: off, or inside a capture or a checkpoint."""
        backend = self._backend or self._connect()
        if backend is None or phases.current().name == "off" or this_thread.observer:
            return None
        return None if backend.is_capturing() or self._may_be_in_checkpoint() else backend

    def call_instead(self, args: tuple[Any, ...], kwargs: dict[str, Any], substitute_call: SubstituteCall) -> Any:
        """Graph this call without letting it take effect, other than through the detour."""
        assert self._backend is not None
        call, phase = FlatArgs(self.roles), phases.current().name
        step: Reason | Lesson | None = None
        try:
            call.add((*args, *kwargs.values()))
        except Refusal as refusal:
            step = refusal.reason
        else:
            key = self._key_of(call, args, kwargs, self._backend)
            with self._lock:
                cache, graph, bound = self._find(key, call)
                if graph is None or bound is None or cache is None:
                    step = self._decide(phase, key, call, args, kwargs, substitute_call)
                elif phase != "warmup":
                    return self._use(cache, graph, bound, (args, kwargs), substitute_call)
                self.fast_path = None
        if isinstance(step, Reason):
            self.plain.tell(step)
        return self._study(step) if isinstance(step, Lesson) else substitute_call.plainly()

    def call_plainly(self, args: tuple[Any, ...], kwargs: dict[str, Any], reason: Reason | None) -> Any:
        """For a call that no graph is meant to fit."""
        if reason is not None:
            self.stats.subject = None
            if phases.current().name == "replay":
                raise self._no_graph_error(f"{reason.message}. {reason.fix}")
            self.plain.tell(reason)
        with self._lock:
            self._gate.wait()
        return self.plain.run(args, kwargs)

    def _use(
        self,
        cache: SignatureCache,
        graph: CacheEntry,
        call: FlatArgs,
        given: Arguments,
        substitute_call: SubstituteCall | None,
    ) -> Any:
        replay = functools.partial(self._replay, cache, graph, call, given)
        if substitute_call is None:
            return replay()
        graph.count.last_used = self.stats.replays
        return substitute_call.use(graph, call, replay)

    def _call_in_checkpoint(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        assert self._backend is not None
        graphed, checkpoint = functools.partial(self.call, args, kwargs, True), self._backend.checkpoint()
        if checkpoint is None:
            return graphed()
        values = (*args, *kwargs.values())
        tokens = tokens_of(values, self.roles)
        if checkpoint.recomputation is None:
            return self._checkpoints.first_call(checkpoint, tokens, graphed)
        if (graph := self._checkpoints.graph_to_repeat(checkpoint, tokens)) is not None:
            call = FlatArgs(self.roles)
            call.add(values)
            # It recomputes what the first call did, whatever has changed since.
            if (bound := graph.bind_unguarded(call)) is not None:
                with self._lock:
                    self.stats.replays += 1
                    graph.count.replays += 1
                    return graph.run(bound)
        return self.plain.run(args, kwargs)

    def _join(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self._key is not None and this_thread.observer:
            this_thread.observer.join_keyed(self.stats.name)
        self.stats.eager_calls += 1
        return recursion.call_beyond_own_frames(self.function, args, kwargs)

    def _connect(self) -> Backend | None:
        with self._lock:
            if self._backend is None:
                found = find_backend(self.backend_name)
                if not isinstance(found, tuple):
                    watches.constant_types.update(found.arrays.constant_types)
                    options, self.roles = self.options, Roles(found.arrays)
                    self._context = found.capture_context(options.optimize, options.pool, options.buckets is not None)
                    found.arrays.keep_uncompiled(Engine.call.__code__)
                    self._may_be_in_checkpoint, self._is_profiling = found.may_be_in_checkpoint, found.is_profiling
                    self._router = Router(self.function, self.options, self.stats, found, self.roles)
                    self._backend, self.stats.backend = found, found.name
                elif self._absence is None or self._absence[0] != found:
                    self._absence = found, reason_here(*found)
            return self._backend

    def _run_without_backend(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        assert self._absence is not None
        reason = self._absence[1]
        if not self._may_be_absent or self.stats.eager_calls:
            return self.plain.fall_back(args, kwargs, reason)
        result = self.plain.run(args, kwargs)
        # This very call may have been the first to use the GPU.
        if self._connect() is None:
            self.stats.note(self._absence[1])
        return result

    def _replay(self, cache: SignatureCache, graph: CacheEntry, call: FlatArgs, given: Arguments) -> Any:
        stats = self.stats
        cache.latest, self._skipping.fallbacks = graph, 0
        if stats.pending:
            stats.overcome(cache.family)
        if graph.path:
            graph.is_likeliest = True
            return self._router.travel(cache, graph, given, call.arguments(), call.arrays)
        graph.count.last_used = stats.replays = stats.replays + 1
        graph.count.replays += 1
        self._checkpoints.note(graph)
        return graph.run(call)

    def _time(self, cache: SignatureCache, graph: CacheEntry, call: FlatArgs, given: Arguments) -> Any:
        speed_check = graph.speed_check
        assert speed_check is not None and self._backend is not None
        self.fast_path = None
        replay = functools.partial(self._replay, cache, graph, call, given)
        result = speed_check.time(replay, functools.partial(self.plain.run, *given), self._backend)
        if speed_check.is_cleared:
            graph.speed_check = None
        elif speed_check.verdict is not None:
            self._retire(cache, graph, reason := reason_here("slower", speed_check.verdict))
            self.stats.note(reason)
        return result

    def _decide(
        self,
        phase: str | None,
        key: Any,
        call: FlatArgs,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        substitute_call: SubstituteCall | None = None,
    ) -> Reason | Lesson | None:
        backend, busy = self._backend, self._gate.owner is not None
        assert backend is not None
        if call.states and frameworks.is_symbolic(call.states):
            return None
        cache = self.table.caches.get(key)
        if substitute_call is None and cache is not None:
            cache.forget_dry_refusals()
        if phase is None:
            decision = self._policy.decide(key, call, backend, self._facts, busy)
        elif phase == "replay":
            raise self._no_graph_error(self._policy.why_no_graph(key, self._facts(key)))
        else:
            decision = self._policy.obey(phase, key, call, backend, busy)
        cache = cache or self.table.caches.get(key)
        self.stats.subject = cache and cache.family
        if not isinstance(decision, Observation):
            return decision
        study = Study(self.function, args, kwargs, call, decision.cache, backend, self.options, self._backward_context)
        settled = decision.record is not None
        adopt = functools.partial(self._adopt, key, study, settled, substitute_call) if decision.captures else None
        self.slow_calls += 1
        self._gate.close()
        return Lesson(study, decision.record, self._context, self.plain, self.stats, self._gate, adopt, substitute_call)

    def _no_graph_error(self, cause: str) -> CaptureError:
        return CaptureError(f"No graph of {self.stats.name}() fits this call: {cause}")

    def _adopt(
        self,
        key: Any,
        study: Study,
        settled: bool,
        substitute_call: SubstituteCall | None,
        graph: CacheEntry,
        call: FlatArgs,
    ) -> Any:
        stats, cache = self.stats, study.cache
        graph.facts, graph.fast_path = self._facts(key), MISS
        others = [other.facts for _, other in self.table.graphs()]
        graph.cause = cache.cause if cache.replays or cache.graphs else nearest_difference(graph.facts, others)
        self.table.make_room(cache, self.roles)
        graph.number = stats.captures = stats.captures + 1
        cache.graphs = [graph, *cache.graphs]
        if settled:
            cache.settled()
            cache.failures = 0
        is_forced = self.options.strict or phases.current().name is not None or self._backward_context is not None
        if graph.executable.kernel_seconds is not None and not is_forced:
            guard_seconds = self._guard_seconds(study, graph)
            if could_lose(graph.executable, call.arrays, guard_seconds):
                graph.speed_check = SpeedCheck(guard_seconds)
        if graph.executable.backward is not None:
            self._graph_backward(cache, graph, graph.executable.backward)
        held, cause = len(self.table.graphs()), graph.cause or summary(graph.facts)
        log.info("%s(): graph %d of %d; %s.", stats.name, held, self.options.max_graphs, cause)
        if self.options.dot_path is not None:
            stats.write(self.options.dot_path, graph.executable.to_dot())
        return self._use(cache, graph, call, (study.args, study.kwargs), substitute_call)

    def _graph_backward(self, cache: SignatureCache, graph: CacheEntry, backward: Backward) -> None:
        assert self._backend is not None
        stats = self.stats.for_backward(blame("gradients", "", "", graph.codes))
        # Warm-up was done by the plain calls' backward passes.
        options = Options(0, self.options.strict, optimize=self.options.optimize, backend=self._backend.name)
        engine = graph.backward_engine = Engine(backward.plain, options, stats, graph.backward_context)
        backward.fast = functools.partial(phases.call_outside, engine.call)
        owners = weakref.ref(self), weakref.ref(cache), weakref.ref(graph)
        backward.give_up = functools.partial(_give_up, *owners)
        if backward.runs_python:
            backward.fast = functools.partial(engine._call_as_backward, *owners)

    def _call_as_backward(self, forward: Any, cache: Any, graph: Any, *args: Any) -> Any:
        """Python that runs plainly in a backward pass may keep an activation, which the next replay would overwrite."""
        try:
            return phases.call_outside(self.call, *args)
        finally:
            if self.plain.told is not None:
                _give_up(forward, cache, graph, self.plain.told)

    def _retire(self, cache: SignatureCache, graph: CacheEntry, reason: Reason) -> None:
        with self._lock:
            cache.drop(graph)
            cache.obstacle, self.fast_path = reason, None

    def _guard_seconds(self, study: Study, graph: CacheEntry) -> float:
        """What it costs to find that this graph fits."""
        times = []
        for _ in range(5):
            start, call = time.perf_counter(), FlatArgs(self.roles)
            call.add((*study.args, *study.kwargs.values()))
            # The shortcut does not look at gradients that a step only drops.
            if graph.guards.hold() and not graph.drops_its_slots:
                graph.bind_unguarded(call)
            times.append(time.perf_counter() - start)
        return min(times)

    def _facts(self, key: Any) -> dict[str, str]:
        assert self._backend is not None
        return facts_of_call(self.function, key, self._backend)


def _give_up(forward: Any, cache: Any, graph: Any, reason: Reason) -> None:
    """Later calls run plainly, and say why. It takes weak references, since the graph holds it."""
    if None not in (owners := (forward(), cache(), graph())):
        Engine._retire(*owners, reason)


def _summary_of(graph: CacheEntry) -> GraphSummary:
    executable, backward = graph.executable, graph.backward_engine
    backward_graphs = [each for _, each in backward.table.graphs()] if backward else []
    return GraphSummary(
        graph.number,
        summary(graph.facts),
        graph.cause,
        executable.nodes,
        graph.count.replays,
        executable.passes,
        backward.stats.replays if backward else 0,
        executable.picture(),
        backward_graphs[0].executable.picture() if backward_graphs else (),
    )
