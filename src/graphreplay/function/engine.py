"""All that one graphed function owns: its backend, its graphs, its policy, its counts and its lock."""

import threading
import weakref
from collections.abc import Callable, Iterator
from types import CodeType, MethodType
from typing import Any, Protocol

from graphreplay.backend import Backend, CaptureContext
from graphreplay.function.backends import find_backend
from graphreplay.function.cache.entries import BackwardContext, CacheEntry, EntryPoint
from graphreplay.function.cache.signature_cache import SignatureCache
from graphreplay.function.cache.table import SignatureTable
from graphreplay.function.fallback import PATIENCE_SECONDS, PlainRunner, Skipping
from graphreplay.function.options import Options
from graphreplay.function.policy import Changing, Policy
from graphreplay.function.serving.automatic import AutomaticBuckets
from graphreplay.function.state.observer import this_thread
from graphreplay.function.state.places import reference
from graphreplay.function.values.constants import constant_types
from graphreplay.function.values.signature import Function, Roles
from graphreplay.reasons import Reason, reason_here
from graphreplay.reporting.report import Report
from graphreplay.reporting.stats import CallStats

# The graph that a call replayed, if any, and the tokens of its arguments.
_Route = tuple[CacheEntry | None, Any]


class GraphedParts(Protocol):
    """The modules that replay while the function falls back."""

    changing_class: type | None  # of an argument of the function that keeps changing

    def release(self) -> None: ...

    def holdings(self) -> dict[int, int]: ...

    def replays(self, instance: object) -> dict[str, int]: ...


class Checkpoints:
    """Which graph each call in an activation checkpoint used. Its recomputation must save the same tensors."""

    def __init__(self) -> None:
        self.routes: weakref.WeakKeyDictionary[object, list[_Route]] = weakref.WeakKeyDictionary()
        self.repeating: weakref.WeakKeyDictionary[object, Iterator[_Route]] = weakref.WeakKeyDictionary()
        self.replayed: dict[int, CacheEntry | None] = {}  # set by a replay, for each thread that is in a first call


class CaptureLock:
    """Keeps a function's other callers away while one thread warms up or captures. Hold `mutex` to claim or wait."""

    def __init__(self, mutex: "threading.RLock") -> None:
        self.owner: int | None = None
        self._released = threading.Condition(mutex)

    def claim(self) -> None:
        self.owner = threading.get_ident()

    def release(self) -> None:
        """Does nothing unless this thread is the owner."""
        with self._released:
            if self.owner == threading.get_ident():
                self.owner = None
                self._released.notify_all()

    def wait(self) -> None:
        self._released.wait_for(lambda: not self.owner, PATIENCE_SECONDS)


class Engine:
    # These are set once it is connected, which waits for a call that can use a backend.
    backend: Backend
    context: CaptureContext
    roles: Roles
    policy: Policy

    def __init__(
        self, function: Function, options: Options, stats: CallStats, backward_context: BackwardContext | None = None
    ) -> None:
        """With a `backward_context`, the function is the backward pass of another one's graph."""
        self.function, self.options, self.stats, self.backward_context = function, options, stats, backward_context
        self.backend_name, self.is_connected = options.chosen_backend(), False
        self.absence: Reason | None = None  # why there is no backend
        self._absence_cause: tuple[str, str] | None = None
        self.may_be_in_checkpoint: Callable[[], object] = bool
        self.is_profiling: Callable[[], object] = bool
        self.mutex = threading.RLock()  # serializes lookups and replays
        self.capture_lock = CaptureLock(self.mutex)
        self.checkpoints = Checkpoints()
        self.observed_calls = 0
        self.of_gone_instances = CallStats(stats.name, options.strict)  # for a method
        self.may_be_absent = self.backend_name in ("auto", "off")
        expected = ("raises", "off", "unsupported", "no_gpu_work") if self.may_be_absent else ("raises",)
        self.plain = PlainRunner(function, stats, expected)
        self._instance = reference(function.__self__ if type(function) is MethodType else None)
        # The check of a padding compares arrays only.
        self.follows_host_values = options.buckets is None and backward_context is None
        if options.buckets is not None:
            stats.option = "buckets"
        self.changing: Changing = {}  # The instances of a method share one.
        self.parts: GraphedParts | None = None
        self.release()

    def connect(self, entry_code: CodeType) -> bool:
        """Find the backend, if there is one by now. Compilers are kept away from `entry_code` and all that it calls."""
        with self.mutex:
            if self.is_connected:
                return True
            backend, options = find_backend(self.backend_name), self.options
            if isinstance(backend, tuple):
                if backend != self._absence_cause:
                    self._absence_cause, self.absence = backend, reason_here(*backend)
                return False
            constant_types.update(backend.arrays.constant_types)
            backend.arrays.keep_uncompiled(entry_code)
            self.backend, self.roles, self.stats.backend = backend, Roles(backend.arrays), backend.name
            self.context = backend.capture_context(options.pool)
            self.may_be_in_checkpoint, self.is_profiling = backend.may_be_in_checkpoint, backend.is_profiling
            self._start_policy()
            self.is_connected = True
            return True

    def release(self) -> None:
        """Forget all graphs, and warm up anew."""
        with self.mutex:
            self.changing.clear()
            self.table = SignatureTable(self.options.max_graphs, self._instance, self.follows_host_values)
            self.automatic = AutomaticBuckets(self.function) if self.options.buckets == "auto" else None
            self.fast_path: EntryPoint | None = None
            self.plain.skipping = Skipping(self.mutex)
            if self.is_connected:
                self._start_policy()
            if self.parts is not None:
                self.parts.release()

    def _start_policy(self) -> None:
        self.policy = Policy(self.function, self.options, self.backend, self.table, self.stats, self.changing)

    def retire(self, cache: SignatureCache, graph: CacheEntry, reason: Reason) -> None:
        """Later calls of this signature run plainly, and say why."""
        with self.mutex:
            cache.drop(graph)
            cache.obstacle, self.fast_path = reason, None

    def holdings(self) -> dict[int, int]:
        return self.table.holdings() | (self.parts.holdings() if self.parts else {})

    def report(self) -> Report:
        with self.mutex:
            parts = self.parts.replays(self._instance()) if self.parts else {}
            graphs = sorted((graph for _, graph in self.table.graphs()), key=lambda graph: graph.number)
            passing = filter(None, (each.paths.reason for each in list(self.table.caches.values())))
            buckets = self.automatic.equivalents() if self.automatic else []
            summaries = map(CacheEntry.summary, graphs)
            return self.stats.report(summaries, sum(self.holdings().values()), passing, parts, buckets)

    def needs_label(self) -> bool:
        """For the profiler. A call inside an observed one is only a part of that."""
        return bool(self.is_profiling()) and self not in this_thread.labelled and not this_thread.observer

    def labelled(self, call: Function, *arguments: Any) -> Any:
        this_thread.labelled = (*(outer := this_thread.labelled), self)
        try:
            with self.backend.labelled(self.stats.name):
                return call(*arguments)
        finally:
            this_thread.labelled = outer
