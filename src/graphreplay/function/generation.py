"""Serves a language model's `generate`: its own loop runs, and each decoding step in that loop replays.

The prompt runs plainly, on the library's cache. For the steps, that cache is copied into a static one. Each static
cache has an engine of its own, and serves one request at a time.
"""

import contextlib
import dataclasses
import functools
import threading
from collections.abc import Callable, Hashable
from types import MethodType
from typing import TYPE_CHECKING, Any

from graphreplay import frameworks
from graphreplay.frameworks import routing, transformers
from graphreplay.function import phases
from graphreplay.function.cache.entries import CacheEntry
from graphreplay.function.cache.speed_check import SpeedCheck, times_parts
from graphreplay.function.dispatch import connect, dispatch
from graphreplay.function.engine import Engine
from graphreplay.function.options import Options
from graphreplay.function.state.observer import this_thread
from graphreplay.reasons import Origin, Reason, origin_of_module, reason_at_caller
from graphreplay.reporting.report import Report
from graphreplay.reporting.stats import CallStats

if TYPE_CHECKING:
    from graphreplay.frameworks.transformers.steps import Layout, StaticInputs, Step

_MOST_CACHES = 8
# Once there are that many, one is replaced only for this many replays.
_REPLAYS_PER_REPLACEMENT = 1024
# Steps that do not replay are quicker on the library's cache. They are tried again after a pause, in steps.
_MOST_IDLE_STEPS, _PAUSE = 16, 8192
# A replay reads all of its cache, so with a large one it may lose.
_TIMED_BYTES = 256 << 20
_TOO_MANY = "Use fewer batch sizes, or serve fewer requests at once."
_USED_IN_STEP = "Use the cache in a logits processor, and not in a hook."


class _Decoder:
    """A static cache, and the graphs of the steps on it."""

    def __init__(self, inputs: "StaticInputs", owner: "GenerateEngine") -> None:
        self.inputs, self.is_busy, self.idle_steps = inputs, True, 0
        self.engine = owner.engine_for(inputs.function)
        self.graphed = MethodType(dispatch, self.engine)
        is_timed = inputs.nbytes > _TIMED_BYTES and times_parts(owner.backend)
        self.speed_check = SpeedCheck(0.0) if is_timed else None


class GenerateEngine(Engine):
    """It has no graph of its own. Its counts are those of the model's calls: one for each prompt and for each step."""

    def __init__(self, function: Any, options: Options, stats: CallStats) -> None:
        self._lock = threading.Lock()
        self._has_own_loop = origin_of_module(function.__module__) is Origin.USER  # such as a diffusion model's
        super().__init__(function, options, stats)

    def release(self) -> None:
        super().release()
        with self._lock:
            self._decoders: list[_Decoder] = []  # the least recently used first
            self._paused: dict[Hashable, tuple[int, Reason]] = {}
            self._replaced_at = self.stats.replays
            self._whole_calls: dict[int, Engine] = {}
            self._modules: routing.ModuleCalls | None = None

    def _engines(self) -> list[Engine]:
        return [*(each.engine for each in list(self._decoders)), *list(self._whole_calls.values())]

    def holdings(self) -> dict[int, int]:
        caches = {id(each.inputs): each.inputs.nbytes for each in list(self._decoders)}
        return caches | {key: size for engine in self._engines() for key, size in engine.holdings().items()}

    def report(self) -> Report:
        graphs = [graph for engine in self._engines() for _, graph in engine.table.graphs()]
        graphs.sort(key=lambda graph: graph.number)
        return self.stats.report(map(CacheEntry.summary, graphs), sum(self.holdings().values()))

    def engine_for(self, function: Callable[..., Any]) -> Engine:
        # The loop may keep a step's results, and padding or placing numbers is for the user's own calls.
        options = dataclasses.replace(self.options, outputs="fresh", buckets=None, dynamic=())
        return Engine(function, options, self.stats)

    def generate(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not connect(self) or this_thread.observer or phases.current().name == "off" or self.backend.is_capturing():
            return dispatch(self, args, kwargs)
        assert isinstance(self.function, MethodType)
        request = transformers.Request(self.function.__self__, args, kwargs)
        obstacle = transformers.obstacle_for(request, self.backend.name)
        modules = self._modules = self._modules or frameworks.module_calls()
        assert modules is not None
        has_own_loop = self._has_own_loop or request.has_custom_loop()
        if obstacle is None:
            router: _Router = _Decoding(self, modules, request.models, has_own_loop)
        elif request.has_static_cache() or has_own_loop:
            router = _Router(self, modules, request.models)
        else:
            return self.plain.fall_back((args, kwargs), obstacle)
        args, kwargs = request.without_compilation()
        outer, routing.current.router = routing.current.router, router
        try:
            result = self.function(*args, **kwargs)
        finally:
            routing.current.router = outer
            router.close()
        if not router.is_used:
            self.stats.eager_calls += 1
            fix = "Call the model itself in that loop, and not its forward()." if has_own_loop else None
            self.stats.warn(reason_at_caller("generation", "it never calls the model in the usual way", fix))
        return result

    def call_as_it_is(self, model: Any, call: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        if (engine := self._whole_calls.get(id(model))) is None:
            engine = self._whole_calls.setdefault(id(model), self.engine_for(call))
        return dispatch(engine, args, kwargs)

    def take(self, step: "Step", layout: "Layout", call: Callable[..., Any]) -> _Decoder | Reason:
        """A decoder for this request alone, until it is no longer busy."""
        with self._lock:
            steps_left, reason = self._paused.pop(layout.kind, (0, None))
            if steps_left and reason:
                self._paused[layout.kind] = steps_left - 1, reason
                return reason
            free = [each for each in self._decoders if not each.is_busy]
            if fitting := [each for each in reversed(free) if each.inputs.suits(step, layout)]:
                self._decoders.remove(decoder := min(fitting, key=lambda each: each.inputs.length))
            else:
                if len(self._decoders) >= min(_MOST_CACHES, self.options.max_graphs):
                    if not free or self.stats.replays < self._replaced_at + _REPLAYS_PER_REPLACEMENT:
                        message = f"it has {len(self._decoders)} static caches, and none is free for such a batch"
                        return reason_at_caller("too_many_graphs", message, _TOO_MANY)
                    self._decoders.remove(free.pop(0))
                    self._replaced_at = self.stats.replays
                if (inputs := step.static_inputs(layout, call)) is None:
                    reason = reason_at_caller("out_of_memory", "there is no memory for a static cache")
                    self._paused[layout.kind] = _PAUSE, reason
                    return reason
                decoder = _Decoder(inputs, self)
            decoder.is_busy = True
            self._decoders.append(decoder)
            return decoder

    def give_up(self, decoder: _Decoder, reason: Reason) -> None:
        with self._lock:
            self._paused[decoder.inputs.kind] = _PAUSE, reason
            self._decoders = [each for each in self._decoders if each is not decoder]


class _Router:
    """For one request. It graphs each call of a model as it is, which suits a static cache of the user's."""

    def __init__(self, owner: GenerateEngine, modules: routing.ModuleCalls, models: list[Any]) -> None:
        self._owner, self._modules, self._models = owner, modules, {id(each): each for each in models}
        self.is_used = False

    def route(self, module: Any) -> Callable[..., Any] | None:
        if id(module) not in self._models or (call := self._modules.call_of(module)) is None:
            return None
        return functools.partial(self._call_unrouted, module, call)

    def _call_unrouted(self, model: Any, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        self.is_used, routing.current.router = True, None
        try:
            return self._call(model, call, args, kwargs)
        finally:
            routing.current.router = self

    def _call(self, model: Any, call: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return self._owner.call_as_it_is(model, call, args, kwargs)

    def close(self) -> None:
        pass


class _Decoding(_Router):
    """Takes a request's steps on static caches. It holds one at a time."""

    def __init__(
        self, owner: GenerateEngine, modules: routing.ModuleCalls, models: list[Any], has_own_loop: bool
    ) -> None:
        from graphreplay.frameworks.transformers import models as recognized
        from graphreplay.frameworks.transformers import steps

        self._encoders, self._for_a_prompt = recognized.text_encoders_of(models), recognized.for_a_prompt
        super().__init__(owner, modules, [*models, *self._encoders])
        self._steps, self._has_own_loop = steps, has_own_loop
        self._decoder: _Decoder | None = None
        self._stop_expecting: Callable[[], None] | None = None

    def _call(self, model: Any, call: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self._encoders and any(model is each for each in self._encoders):
            with self._for_a_prompt(model):
                return call(*args, **kwargs)
        if self._has_own_loop and self._steps.cache_among(kwargs) is None:
            self.close()
            return super()._call(model, call, args, kwargs)
        step, decoder = self._steps.step_of(model, args, kwargs), self._decoder
        if step is None or isinstance(step, Reason):
            self.close()
            with self._for_a_prompt(model) if step is None else contextlib.nullcontext():
                return self._call_plainly(call, args, kwargs, step)
        if decoder is None or decoder.speed_check is not None or not decoder.inputs.continues(step):
            self.close()
            if (layout := step.layout()) is None or isinstance(layout, Reason):
                return self._call_plainly(call, args, kwargs, layout)
            if isinstance(taken := self._owner.take(step, layout, call), Reason):
                return self._call_plainly(call, args, kwargs, taken)
            decoder = self._decoder = taken
            decoder.inputs.load(step, layout)
            if decoder.speed_check is not None and decoder.engine.table.graphs():
                return self._timed(decoder, step, functools.partial(self._call_plainly, call, args, kwargs, None))
        stats = self._owner.stats
        replays, output = stats.replays, decoder.inputs.run(step, decoder.graphed)
        decoder.idle_steps = decoder.idle_steps + 1 if stats.replays == replays else 0
        if not decoder.inputs.is_loaded:
            message = "something used its cache in the middle of a step, and found it one token short"
            self._owner.give_up(decoder, reason_at_caller("generation", message, _USED_IN_STEP))
            self.close()
        elif decoder.idle_steps >= _MOST_IDLE_STEPS and (reason := decoder.engine.plain.last_reported) is not None:
            self._owner.give_up(decoder, reason)
            self.close()
        return output

    def _call_plainly(self, call: Callable[..., Any], args: Any, kwargs: dict[str, Any], reason: Reason | None) -> Any:
        if reason is not None:
            self._owner.plain.report(reason)
        self._owner.stats.eager_calls += 1
        output = call(*args, **kwargs)
        if reason is None:
            self._stop_expecting = self._steps.expect_steps(kwargs)
        return output

    def _timed(self, decoder: _Decoder, step: "Step", plain_call: Callable[[], Any]) -> Any:
        check, inputs = decoder.speed_check, decoder.inputs
        assert check is not None

        def plainly() -> Any:
            inputs.unload()
            return plain_call()

        output = check.time(functools.partial(inputs.run, step, decoder.graphed), plainly, self._owner.backend)
        if check.is_cleared:
            decoder.speed_check = None
        elif (verdict := check.verdict) is not None:
            self._owner.give_up(
                decoder, reason_at_caller("slower", verdict, "Nothing needs fixing: the GPU is kept busy.")
            )
        return output

    def close(self) -> None:
        """Leaves the library's cache as plain calls would have."""
        decoder, self._decoder = self._decoder, None
        if self._stop_expecting is not None:
            self._stop_expecting()
            self._stop_expecting = None
        if decoder is not None:
            try:
                decoder.inputs.unload()
            finally:
                decoder.is_busy = False
