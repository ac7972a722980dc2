"""Decides, for each call, between a replay, a capture, a watched call and a plain one."""

import dataclasses
import functools
import threading
import time
from collections.abc import Callable, Hashable
from typing import Any

from graphreplay.backend import Backend, Workspace
from graphreplay.errors import InputError
from graphreplay.function.backends import find_backend
from graphreplay.function.budget import Budget
from graphreplay.function.explain import Novelty, facts_of_call, nearest_difference, summary
from graphreplay.function.history import History
from graphreplay.function.newcomers import Newcomers
from graphreplay.function.options import Options
from graphreplay.function.probation import Probation
from graphreplay.function.report import GraphSummary, Journal, Report, log
from graphreplay.function.shortcut import MISS, Entry, Gate, shortcut_for
from graphreplay.function.signature import Call, Roles
from graphreplay.function.state import watches
from graphreplay.function.state.observer import can_observe, this_thread
from graphreplay.function.study import Failure, Study, Unsettled
from graphreplay.function.table import Table
from graphreplay.function.variants import Function, Replay, Sighting
from graphreplay.reasons import Reason, Refusal, reason_here

# Threads wait for each other only this long, because the body itself may be waiting for them.
_PATIENCE_SECONDS = 5.0
_TRIES_AMONG_THREADS = 3
# After this many fallbacks in a row, more and more calls run plainly without a look at their arguments.
_FALLBACKS_BEFORE_SKIPPING, _MOST_SKIPPED = 32, 63


class Engine:
    def __init__(self, function: Function, options: Options, journal: Journal) -> None:
        self.function, self.options, self.journal = function, options, journal
        self._key = options.key
        self._backend_name = options.chosen_backend()
        self._backend: Backend | None = None
        self._roles: Roles
        self._workspace: Workspace
        self._absence: tuple[tuple[str, str], Reason] | None = None
        self._gate = Gate()
        self._lock = self._gate.lock
        self._idle = threading.Condition(self._lock)
        self._plain_threads: list[int] = []
        self.release()

    def release(self) -> None:
        with self._lock:
            self.table = Table(self.options.max_graphs)
            self._budget = Budget(2 * self.options.max_graphs + 16)
            self._novelty, self._newcomers = Novelty(), Newcomers()
            self.shortcut: Entry | None = None
            self._fallbacks = self._skips = 0

    def report(self) -> Report:
        journal = self.journal
        with self._lock:
            graphs = sorted((graph for _, graph in self.table.graphs()), key=lambda graph: graph.number)
            return Report(
                journal.name,
                self._backend.name if self._backend else "no backend",
                journal.captures,
                journal.replays,
                journal.eager_calls,
                list(journal.reasons.values()),
                [
                    GraphSummary(
                        g.number, summary(g.facts), g.cause, g.program.nodes, g.tally.replays, g.program.passes
                    )
                    for g in graphs
                ],
            )

    def call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """The general path. Wrappers try `shortcut` first."""
        if self._skips > 0:
            self._skips -= 1
            return self._run_plainly(args, kwargs, None)
        backend = self._backend or self._connect()
        if backend is None:
            return self._run_without_backend(args, kwargs)
        if this_thread.observer or backend.is_capturing():
            return self._join(args, kwargs)
        call, values = Call(self._roles), (*args, *kwargs.values()) if kwargs else args
        try:
            call.add(values)
        except Refusal as refusal:
            return self._fall_back(args, kwargs, refusal.reason)
        key = tuple(call.tokens), tuple(kwargs), backend.ambient(), self._key and self._user_key(args, kwargs)
        with self._lock:
            if self._gate.student:
                self._idle.wait_for(lambda: not self._gate.student, _PATIENCE_SECONDS)
            history = self.table.histories.get(key)
            graph, bound = history.fitting_graph(call) if history else (None, None)
            if graph is None or bound is None or history is None:
                step = self._decide(key, call, args, kwargs)
            elif graph.probation is not None:
                step = functools.partial(self._try_plainly, history, graph, args, kwargs)
            else:
                if graph.shortcut is MISS and self._key is None:
                    graph.shortcut = shortcut_for(graph, call, values, key[1], backend, self._gate, self.journal)
                self.shortcut = None if graph.shortcut is MISS else graph.shortcut
                return self._replay(history, graph, bound)
            self.shortcut = None
        if isinstance(step, Reason):
            return self._fall_back(args, kwargs, step)
        self._fallbacks = 0
        return self._run_plainly(args, kwargs, None) if step is None else step()

    def _join(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self._key is not None and this_thread.observer:
            this_thread.observer.join_keyed(self.journal.name)
        self.journal.eager_calls += 1
        return self.function(*args, **kwargs)

    def _user_key(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Hashable:
        assert self._key is not None
        key = self._key(*args, **kwargs)
        try:
            hash(key)
        except TypeError:
            raise InputError(f"key must return something hashable, such as a tuple, not {key!r}.") from None
        return key

    def _connect(self) -> Backend | None:
        with self._lock:
            if self._backend is None:
                found = find_backend(self._backend_name)
                if not isinstance(found, tuple):
                    watches.constant_types.update(found.arrays.constant_types)
                    self._roles, self._workspace = Roles(found.arrays), found.workspace(self.options.optimize)
                    found.arrays.keep_uncompiled(Engine.call.__code__)
                    self._backend = found
                elif self._absence is None or self._absence[0] != found:
                    self._absence = found, reason_here(*found)
            return self._backend

    def _run_without_backend(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        assert self._absence is not None
        reason = self._absence[1]
        if self._backend_name not in ("auto", "off") or self.journal.eager_calls:
            return self._fall_back(args, kwargs, reason)
        result = self._run_plainly(args, kwargs, None)
        # This very call may have been the first to use the GPU.
        if self._connect() is None:
            self.journal.note(self._absence[1])
        return result

    def _fall_back(self, args: tuple[Any, ...], kwargs: dict[str, Any], reason: Reason) -> Any:
        self._tell(reason)
        if not self.options.strict or self._backend is None:
            self._skips = min(self._fallbacks // 4, _MOST_SKIPPED) * (self._fallbacks >= _FALLBACKS_BEFORE_SKIPPING)
        self._fallbacks += 1 + self._skips
        return self._run_plainly(args, kwargs, None)

    def _run_plainly(self, args: tuple[Any, ...], kwargs: dict[str, Any], reason: Reason | None) -> Any:
        if reason is not None:
            self._tell(reason)
        self.journal.eager_calls += 1
        thread = threading.get_ident()
        self._plain_threads.append(thread)
        try:
            return self.function(*args, **kwargs)
        finally:
            self._plain_threads.remove(thread)

    def _tell(self, reason: Reason) -> None:
        expected = ("off", "unsupported", "no_gpu_work") if self._backend_name in ("auto", "off") else ()
        if reason.kind == "raises" or reason.kind in expected:
            self.journal.note(reason)
        else:
            self.journal.announce(reason)

    def _replay(self, history: History, graph: Replay, call: Call) -> Any:
        journal = self.journal
        graph.tally.last_used = journal.replays = journal.replays + 1
        graph.tally.replays += 1
        history.latest, self._fallbacks = graph, 0
        return graph.run(call)

    def _try_plainly(self, history: History, graph: Replay, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        probation = graph.probation
        if probation is None or self._backend is None:
            return self._run_plainly(args, kwargs, None)
        result = probation.time(lambda: self._run_plainly(args, kwargs, None), self._backend)
        with self._lock:
            if probation.is_cleared:
                graph.probation = None
            elif probation.verdict is not None:
                history.drop(graph)
                history.obstacle = reason_here("slower", probation.verdict)
                self.journal.note(history.obstacle)
        return result

    def _decide(
        self, key: Any, call: Call, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Reason | Callable[[], Any] | None:
        """What to do with a call that no graph fits: run it plainly, with or without a reason, or study it."""
        backend, warmup, journal = self._backend, self.options.warmup, self.journal
        assert backend is not None
        count = self.table.count_call(key, call)
        if count == 1 and call.states:
            self._newcomers.note(call)
        if count == 1 and self._novelty.note(key, journal.replays):
            reason = self._novelty.reason(self._facts)
            if self._novelty.is_certain:
                return reason
            journal.note(reason)
            return None
        if count > 1:
            self._novelty.reset()
            self._newcomers.reset()
        if count < warmup or self._gate.student:
            return None

        history = self.table.history(key, self._roles)
        if not history.graphs and not history.sightings:
            history.obstacle = history.obstacle or backend.obstacle()
        if history.obstacle is not None:
            return history.obstacle
        sighting = history.matching_sighting()
        if sighting is None:
            if not history.budget.allows(history.replays, journal.eager_calls):
                return history.trouble
            if not self._budget.allows(journal.replays, journal.eager_calls):
                return self._novelty.crowding(self.table.is_full(), self._facts, key)
            if history.learn_from_miss():
                sighting = history.matching_sighting()
        if sighting is not None and sighting.refusal is not None:
            return sighting.refusal
        if not can_observe():
            journal.note(reason_here("profiler", "a profiler that cannot be paused is tracing Python calls"))
            return None

        self._budget.spend()
        self._novelty.studied = key
        study = Study(self.function, args, kwargs, call, history, backend, self.options)
        self._gate.student = threading.get_ident()
        return functools.partial(self._study, study, key, sighting)

    def _study(self, study: Study, key: Any, sighting: Sighting | None) -> Any:
        try:
            if sighting is None and (self.options.warmup > 0 or study.history.failures):
                return self._watch(study)
            return self._capture(study, key, sighting)
        finally:
            self._end_study()
            study.close()

    def _end_study(self) -> None:
        with self._lock:
            if self._gate.student == threading.get_ident():
                self._gate.student = None
                self._idle.notify_all()

    def _watch(self, study: Study) -> Any:
        self.journal.eager_calls += 1
        try:
            return study.watch()
        except Exception:
            if study.history.trouble is not None and study.history.trouble.kind == "raises":
                self.journal.note(study.history.trouble)
            raise

    def _others_finish(self) -> bool:
        """A plain call on another thread would see the capture's stand-ins, and PyTorch's captured generator."""
        me, deadline = threading.get_ident(), time.monotonic() + _PATIENCE_SECONDS
        while any(thread != me for thread in self._plain_threads.copy()):
            if time.monotonic() > deadline:
                return False
            time.sleep(0.001)
        return True

    def _capture(self, study: Study, key: Any, sighting: Sighting | None) -> Any:
        history = study.history
        history.budget.spend()
        if sighting is not None:
            history.sightings.remove(sighting)
        outcome: Replay | Failure | None = None
        try:
            if not self._others_finish():
                raise Unsettled
            outcome = study.capture(self._workspace, sighting.lead if sighting else None)
        except Refusal as refusal:
            outcome = Failure(refusal.reason, certain=True)
        except Unsettled:
            history.trouble = reason_here("changing_state", "its state keeps changing while it is being captured")
        if isinstance(outcome, Replay):
            with self._lock:
                bound = outcome.bind(study.call)
                if bound is not None:
                    self._keep(key, study, outcome, settled=sighting is not None)
                    return self._replay(history, outcome, bound)
        elif outcome is not None and not self._may_pass(outcome, history, sighting):
            return self._give_up(study, sighting, outcome)
        history.failures += 1
        return self._watch(study)

    def _may_pass(self, failure: Failure, history: History, sighting: Sighting | None) -> bool:
        """Libraries set themselves up on a thread's first call, and other threads can break a capture."""
        if failure.reason.kind != "capture_failed":
            return False
        history.trouble = failure.reason
        disturbed = failure.certain and threading.active_count() > 1 and history.failures + 1 < _TRIES_AMONG_THREADS
        return sighting is None or disturbed

    def _give_up(self, study: Study, sighting: Sighting | None, failure: Failure) -> Any:
        history = study.history
        if sighting is None:
            # There are no guards yet to say when this refusal applies.
            history.trouble = failure.reason
            self._tell(failure.reason)
            history.failures += 1
            return self._watch(study)
        self._end_study()
        if failure.certain:
            history.refuse(sighting, failure.reason)
            return self._run_plainly(study.args, study.kwargs, failure.reason)
        history.trouble = dataclasses.replace(failure.reason, kind="raises")
        result = self._run_plainly(study.args, study.kwargs, None)
        history.refuse(sighting, failure.reason)
        self._tell(failure.reason)
        return result

    def _keep(self, key: Any, study: Study, graph: Replay, settled: bool) -> None:
        journal, history = self.journal, study.history
        graph.facts, graph.shortcut = self._facts(key), MISS
        others = [other.facts for _, other in self.table.graphs()]
        graph.cause = history.cause if history.replays else nearest_difference(graph.facts, others)
        self.table.make_room(history, self._roles)
        graph.number = journal.captures = journal.captures + 1
        history.graphs = [graph, *history.graphs]
        if settled:
            history.settled()
        if graph.program.seconds and not self.options.strict:
            graph.probation = Probation.for_program(graph.program, self._python_seconds(study, graph))
        held, cause = len(self.table.graphs()), graph.cause or summary(graph.facts)
        log.info("%s(): graph %d of %d; %s.", journal.name, held, self.options.max_graphs, cause)

    def _python_seconds(self, study: Study, graph: Replay) -> float:
        """What it costs to find that this graph fits."""
        times = []
        for _ in range(3):
            start, call = time.perf_counter(), Call(self._roles)
            call.add((*study.args, *study.kwargs.values()))
            graph.bind(call)
            times.append(time.perf_counter() - start)
        return min(times)

    def _facts(self, key: Any) -> dict[str, str]:
        assert self._backend is not None
        return facts_of_call(self.function, key, self._backend)
