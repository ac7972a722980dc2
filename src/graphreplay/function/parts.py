"""While a function falls back, the largest modules that it calls are graphed, each by an engine of its own.

A part that falls back in turn leaves the router in place, so the modules inside it become parts. In any other plain
run there is no router.
"""

import functools
import weakref
from collections.abc import Callable
from typing import Any

from graphreplay import frameworks
from graphreplay.frameworks import routing
from graphreplay.function import phases
from graphreplay.function.dispatch import dispatch
from graphreplay.function.engine import Engine
from graphreplay.function.held import Held, sweep
from graphreplay.function.options import Options
from graphreplay.function.state.observer import this_thread
from graphreplay.function.state.walk import Transparent
from graphreplay.function.values.signature import Function
from graphreplay.graph.pool import Pool
from graphreplay.reporting.stats import CallStats
from graphreplay.reporting.waste import PAYING_REPLAYS

# Under autograd each graph keeps its activations, and the user has not asked for these.
_MOST_GRAPHS = 8
# Enough to warm up and capture that many graphs. Each further slow call must be paid for by replays.
_SLOW_CALLS = 20
_MOST_IDLE_CALLS, _IDLE_WITHOUT_MODULES = 64, 16
_FIRST_PAUSE, _LONGEST_PAUSE = 256, 16_384
# What keeps changing, such as a growing cache, mostly reaches the inner modules too. Only a long run pays for a try.
_ABOUT_CHANGES = ("changing_state", "changing_signature")
_LONG_RUN = 1024  # calls of the function. Observing one level of modules costs about as much as 40.


class _Pauses:
    """What gains nothing is left alone for a number of calls, which grows each time."""

    def __init__(self) -> None:
        self.left = self._idle = 0
        self._length = _FIRST_PAUSE

    def begins_after(self, idle_calls: int) -> bool:
        """Counts idle calls in a row. With 0, the row ends."""
        self._idle = idle_calls and self._idle + idle_calls
        if self._idle < _MOST_IDLE_CALLS:
            return False
        self.left, self._length, self._idle = self._length, min(4 * self._length, _LONGEST_PAUSE), 0
        return True


def _router_inside(part: weakref.ref[Engine], outer: routing.Router | None) -> routing.Router | None:
    """For a part's own fallback."""
    reason = (engine := part()) and engine.plain.last_reported
    is_early = isinstance(outer, _PartialCall) and outer.is_early
    return None if is_early and reason and reason.kind in _ABOUT_CHANGES else outer


class _Part(Held):
    def __init__(self, module: object, call: Function, options: Options, owner: "Parts") -> None:
        self.engine = Engine(call, options, CallStats(type(module).__name__, strict=False, is_part=True))
        self.engine.plain.open_router = functools.partial(_router_inside, weakref.ref(self.engine))
        self._owner = weakref.ref(owner)
        self._pauses = _Pauses()
        self._waits = False  # for a long run
        self.gains = 0  # its replays, and those of the parts inside it
        self._affordable = float(_SLOW_CALLS)
        super().__init__(module)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        engine, call = self.engine, routing.current.router
        assert isinstance(call, _PartialCall)
        self._waits = call.is_early and (self._waits or call.passes_changes_on(args, kwargs))
        if self._pauses.left > 0 or self._waits:
            self._pauses.left -= self._pauses.left > 0
            try:
                routing.current.router = None
                return engine.function(*args, **kwargs)
            finally:
                routing.current.router = call
        own, replays, new_parts = engine.stats.replays, call.replays, call.new_parts
        try:
            return dispatch(engine, args, kwargs)
        finally:
            call.replays += engine.stats.replays != own
            self._judge(call.replays - replays, call.new_parts != new_parts)

    def _judge(self, gains: int, has_new_parts: bool) -> None:
        engine = self.engine
        self.gains += gains
        self._affordable = min(self._affordable + gains / PAYING_REPLAYS, engine.observed_calls + _SLOW_CALLS)
        is_wasteful = engine.observed_calls > self._affordable
        if self._pauses.begins_after(_MOST_IDLE_CALLS if is_wasteful else int(not (gains or has_new_parts))):
            engine.release()
            self._affordable = engine.observed_calls + _SLOW_CALLS

    def wait(self, calls: int) -> None:
        """Its pause runs on through these calls, which do not reach it."""
        self._pauses.left = max(self._pauses.left - calls, 0)

    def counts(self) -> tuple[int, ...]:
        return (self.engine.observed_calls,)

    def let_go(self) -> None:
        if (owner := self._owner()) is not None:
            owner.forget(self)


class _PartialCall:
    """The router for one plain call of the whole function."""

    def __init__(self, parts: "Parts", modules: routing.ModuleCalls, number: int, is_early: bool) -> None:
        self._parts, self._modules, self.number, self.is_early = parts, modules, number, is_early
        self.replays = self.new_parts = 0
        self.met_modules = False
        self._chosen: _Part | None = None

    def route(self, module: Any) -> Callable[..., Any] | None:
        # PyTorch asks twice for each call, and calls the second answer untested.
        chosen, self._chosen = self._chosen, None
        if chosen is not None and chosen.instance is module:
            return chosen
        if this_thread.observer or phases.current().name or (call := self._modules.call_of(module)) is None:
            return None
        self.met_modules = True
        self._chosen = self._parts.part_for(module, call, self)
        return self._chosen

    def passes_changes_on(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        """Whether a module with these arguments is likely to be given what keeps changing."""
        changing = self._parts.changing_class
        return changing is not None and any(type(x) is changing for x in (*args, *kwargs.values()))

    def close(self) -> None:
        self._parts.count(self)


class Parts:
    """Those of one function. The function's engine owns this, so it does not refer to that."""

    def __init__(self, options: Options, stats: CallStats) -> None:
        self._optimize, self._max_graphs, self._stats = options.optimize, min(options.max_graphs, _MOST_GRAPHS), stats
        self._calls = 0
        self.release()

    def release(self) -> None:
        self._parts: dict[int, _Part] = {}
        self._met: dict[int, tuple[weakref.ref[Any], int]] = {}  # each module, and the call that first met it
        self._modules: routing.ModuleCalls | None = None
        self._pauses, self._pool = _Pauses(), Pool()
        self.changing_class: type | None = None
        self._least_age = 1  # in calls, for a module to become a part

    def open_router(self, outer: routing.Router | None) -> routing.Router | None:
        if self._pauses.left > 0:
            self._pauses.left -= 1
            return None
        if phases.current().name or (modules := self._modules or frameworks.module_calls()) is None:
            return None
        self._modules, self._calls = modules, self._calls + 1
        return _PartialCall(self, modules, self._calls, self._stats.eager_calls < _LONG_RUN)

    def count(self, call: _PartialCall) -> None:
        self._stats.partial_calls += call.replays > 0
        idle_calls = 0 if call.replays or call.new_parts else 1 if call.met_modules else _IDLE_WITHOUT_MODULES
        if self._pauses.begins_after(idle_calls):
            self._modules = None
            for part in list(self._parts.values()):
                part.wait(self._pauses.left)

    def part_for(self, module: Any, own_call: Function, call: _PartialCall) -> _Part | None:
        """A module that lasts only for one call, such as a slice of a Sequential, leaves it to those inside it."""
        key, met = id(module), self._met
        if (part := self._parts.get(key)) is not None:
            return part if part.engine.function == own_call else None
        if key not in met:
            met[key] = weakref.ref(module, lambda _: met.pop(key, None)), call.number
        # A module that the user has graphed keeps the options that it was given.
        if call.number - met[key][1] < self._least_age or issubclass(type(module.forward), Transparent):
            return None
        if self._parts and not call.new_parts:
            sweep()  # The new module may have replaced another.
        call.new_parts += 1
        backend = self._stats.backend
        options = Options(max_graphs=self._max_graphs, optimize=self._optimize, backend=backend, pool=self._pool)
        return self._parts.setdefault(key, _Part(module, own_call, options, self))

    def forget(self, part: _Part) -> None:
        """If modules die before their graphs have paid, new ones must last longer to get any."""
        self._parts.pop(id(part.instance), None)
        has_paid = part.gains >= PAYING_REPLAYS
        self._least_age = 1 if has_paid else min(2 * self._least_age, _FIRST_PAUSE)

    def holdings(self) -> dict[int, int]:
        return {key: size for part in list(self._parts.values()) for key, size in part.engine.holdings().items()}

    def replays(self, instance: object) -> dict[str, int]:
        """By the name of each part that has a graph. `instance` is the object whose method the function is."""
        parts = [part for part in list(self._parts.values()) if part.engine.table.graphs()]
        if not parts or (modules := self._modules or frameworks.module_calls()) is None:
            return {}
        met = [reference() for reference, _ in list(self._met.values())]
        names = modules.names([instance, *met, *(part.instance for part in parts)])
        return {names[id(part.instance)]: part.engine.stats.replays for part in parts}
