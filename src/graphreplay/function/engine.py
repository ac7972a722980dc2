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
from graphreplay.function.options import Options
from graphreplay.function.report import GraphSummary, Journal, Report, log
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


class Engine:
    def __init__(self, function: Function, options: Options, journal: Journal) -> None:
        self.function, self.options, self.journal = function, options, journal
        self._key = options.key
        self._backend_name = options.chosen_backend()
        self._backend: Backend | None = None
        self._roles: Roles
        self._workspace: Workspace
        self._absence: tuple[tuple[str, str], Reason] | None = None
        self._lock = threading.RLock()
        self._idle = threading.Condition(self._lock)
        self._student: int | None = None  # the thread whose call is being watched or captured
        self._plain_threads: list[int] = []
        self.release()

    def release(self) -> None:
        with self._lock:
            self._table = Table(self.options.max_graphs)
            self._budget = Budget(2 * self.options.max_graphs + 16)
            self._novelty = Novelty()

    def report(self) -> Report:
        journal = self.journal
        with self._lock:
            graphs = sorted((graph for _, graph in self._table.graphs()), key=lambda graph: graph.number)
            return Report(
                journal.name,
                self._backend.name if self._backend else "no backend",
                journal.captures,
                journal.replays,
                journal.eager_calls,
                list(journal.reasons.values()),
                [GraphSummary(g.number, summary(g.facts), g.cause, g.program.nodes, g.replays) for g in graphs],
            )

    def __call__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        backend = self._backend or self._connect()
        if backend is None:
            return self._run_without_backend(args, kwargs)
        if this_thread.observing or backend.is_capturing():
            self.journal.eager_calls += 1
            return self.function(*args, **kwargs)
        call = Call(self._roles)
        try:
            call.add((*args, *kwargs.values()) if kwargs else args)
        except Refusal as refusal:
            step: Any = refusal.reason
        else:
            key = tuple(call.tokens), tuple(kwargs), backend.ambient(), self._key and self._user_key(args, kwargs)
            with self._lock:
                if self._student is not None:
                    self._idle.wait_for(lambda: self._student is None, _PATIENCE_SECONDS)
                history = self._table.histories.get(key)
                if history is not None:
                    for graph in history.graphs:
                        bound = graph.bind(call)
                        if bound is not None:
                            return self._replay(history, graph, bound)
                step = self._decide(key, call, args, kwargs)
        if step is None or type(step) is Reason:
            return self._run_plainly(args, kwargs, step)
        try:
            return step()
        finally:
            self._end_study()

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
            if self._backend is None and not (self._absence and self._absence[0][0] == "off"):
                found = find_backend(self._backend_name)
                if not isinstance(found, tuple):
                    watches.constant_types.update(found.arrays.constant_types)
                    self._roles, self._workspace = Roles(found.arrays), found.workspace()
                    self._backend = found
                elif self._absence is None or self._absence[0] != found:
                    self._absence = found, reason_here(*found)
            return self._backend

    def _run_without_backend(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        assert self._absence is not None
        reason = self._absence[1]
        if self._backend_name not in ("auto", "off"):
            return self._run_plainly(args, kwargs, reason)
        result = self._run_plainly(args, kwargs, None)
        # This very call may have been the first to use the GPU.
        if self.journal.eager_calls > 1 or self._connect() is None:
            self.journal.note(reason)
        return result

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
        if reason.kind == "raises" or (reason.kind == "no_gpu_work" and self._backend_name == "auto"):
            self.journal.note(reason)
        else:
            self.journal.announce(reason)

    def _replay(self, history: History, graph: Replay, call: Call) -> Any:
        journal = self.journal
        graph.last_used = journal.replays = journal.replays + 1
        graph.replays += 1
        history.replays += 1
        history.latest = graph
        return graph.run(call)

    def _decide(
        self, key: Any, call: Call, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Reason | Callable[[], Any] | None:
        """What to do with a call that no graph fits: run it plainly, with or without a reason, or study it."""
        backend, warmup, journal = self._backend, self.options.warmup, self.journal
        assert backend is not None
        count = self._table.count_call(key, call)
        if count == 1 and self._novelty.note(key, journal.replays):
            reason = self._novelty.reason(self._facts)
            if self._novelty.is_certain:
                return reason
            journal.note(reason)
            return None
        if count > 1:
            self._novelty.reset()
        if count < warmup or self._student is not None:
            return None

        history = self._table.history(key, self._roles)
        sighting = history.matching_sighting()
        if sighting is not None and sighting.refusal is not None:
            return sighting.refusal
        if history.obstacle is None and not history.graphs and not history.sightings:
            history.obstacle = backend.obstacle()
        if history.obstacle is not None:
            return history.obstacle
        if sighting is None:
            if not history.budget.allows(history.replays):
                return history.trouble
            if not self._budget.allows(journal.replays):
                return self._novelty.crowding(self._table.is_full(), self._facts, key)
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
        self._student = threading.get_ident()
        if sighting is None and (warmup > 0 or history.failures):
            return functools.partial(self._watch, study, history)
        return functools.partial(self._capture, study, key, history, sighting, call, args, kwargs)

    def _end_study(self) -> None:
        with self._lock:
            if self._student == threading.get_ident():
                self._student = None
                self._idle.notify_all()

    def _watch(self, study: Study, history: History) -> Any:
        self.journal.eager_calls += 1
        try:
            return study.watch()
        except Exception:
            if history.trouble is not None and history.trouble.kind == "raises":
                self.journal.note(history.trouble)
            raise

    def _others_finish(self) -> bool:
        """A plain call on another thread would see the capture's stand-ins, and PyTorch's captured generator."""
        me, deadline = threading.get_ident(), time.monotonic() + _PATIENCE_SECONDS
        while any(thread != me for thread in self._plain_threads.copy()):
            if time.monotonic() > deadline:
                return False
            time.sleep(0.001)
        return True

    def _capture(
        self,
        study: Study,
        key: Any,
        history: History,
        sighting: Sighting | None,
        call: Call,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
    ) -> Any:
        history.budget.spend()
        if sighting is not None:
            history.sightings.remove(sighting)
        try:
            if not self._others_finish():
                raise Unsettled
            outcome = study.capture(self._workspace, sighting.lead if sighting else None)
        except Refusal as refusal:
            outcome = Failure(refusal.reason, certain=True)
        except Unsettled:
            history.trouble = reason_here("changing_state", "its state keeps changing while it is being captured")
            outcome = None
        if isinstance(outcome, Replay):
            with self._lock:
                bound = outcome.bind(call)
                if bound is not None:
                    self._keep(key, history, outcome, settled=sighting is not None)
                    return self._replay(history, outcome, bound)
            outcome = None
        if outcome is None or self._may_pass(outcome, history, sighting):
            history.failures += 1
            return self._watch(study, history)
        return self._give_up(study, history, sighting, outcome, args, kwargs)

    def _may_pass(self, failure: Failure, history: History, sighting: Sighting | None) -> bool:
        """Libraries set themselves up on a thread's first call, and other threads can break a capture."""
        if failure.reason.kind != "capture_failed":
            return False
        history.trouble = failure.reason
        return sighting is None or (
            threading.active_count() > 1 and history.failures < _TRIES_AMONG_THREADS - 1 and failure.certain
        )

    def _give_up(
        self,
        study: Study,
        history: History,
        sighting: Sighting | None,
        failure: Failure,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
    ) -> Any:
        if sighting is None:
            # There are no guards yet to say when this refusal applies.
            history.failures += 1
            self._tell(failure.reason)
            return self._watch(study, history)
        if failure.certain:
            history.refuse(sighting, failure.reason)
            self._end_study()
            return self._run_plainly(args, kwargs, failure.reason)
        self._end_study()
        history.trouble = dataclasses.replace(failure.reason, kind="raises")
        result = self._run_plainly(args, kwargs, None)
        history.refuse(sighting, failure.reason)
        self._tell(failure.reason)
        return result

    def _keep(self, key: Any, history: History, graph: Replay, settled: bool) -> None:
        journal = self.journal
        graph.facts = self._facts(key)
        others = [other.facts for _, other in self._table.graphs()]
        graph.cause = history.cause if history.replays else nearest_difference(graph.facts, others)
        self._table.make_room(history, self._roles)
        graph.number = journal.captures = journal.captures + 1
        history.graphs = [graph, *history.graphs]
        if settled:
            history.settled()
        held, cause = len(self._table.graphs()), graph.cause or summary(graph.facts)
        log.info("%s(): graph %d of %d; %s.", journal.name, held, self.options.max_graphs, cause)

    def _facts(self, key: Any) -> dict[str, str]:
        assert self._backend is not None
        return facts_of_call(self.function, key, self._backend)
