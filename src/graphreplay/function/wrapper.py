"""The decorator, the wrapper that it returns, and the functions that control one."""

import copy
import dataclasses
import functools
import sys
import weakref
from collections.abc import Callable, Hashable
from types import FunctionType, MethodType
from typing import Any, Literal, TypedDict, TypeVar, Unpack, overload

from graphreplay import frameworks
from graphreplay.errors import InputError
from graphreplay.frameworks import transformers
from graphreplay.function import methods
from graphreplay.function.cache.entries import EntryPoint
from graphreplay.function.dispatch import dispatch
from graphreplay.function.engine import Engine
from graphreplay.function.frontend import Frontend
from graphreplay.function.generation import GenerateEngine
from graphreplay.function.options import Options
from graphreplay.function.parts import Parts
from graphreplay.function.serving.buckets import Buckets
from graphreplay.function.state.walk import Transparent
from graphreplay.function.values.containers import own_dict
from graphreplay.graph.pool import Pool
from graphreplay.reasons import reason_here
from graphreplay.reporting import at_exit
from graphreplay.reporting.report import Report, combined
from graphreplay.reporting.stats import CallStats

F = TypeVar("F", bound=Callable[..., Any])

_NOT_GIVEN: Any = object()


def _serves_generate(function: object, options: Options) -> bool:
    """A key is a function of the arguments of whole calls."""
    return options.key is None and transformers.is_generate(function)


def _engine_for(function: Callable[..., Any], options: Options, stats: CallStats) -> tuple[Engine, EntryPoint]:
    if _serves_generate(function, options):
        generating = GenerateEngine(function, options, stats)
        return generating, generating.generate
    engine = Engine(function, options, stats)
    # A key stands for state that no guard sees, which a module may read. Padding is checked against plain calls.
    if not (options.strict or options.key or options.buckets):
        engine.parts = parts = Parts(options, engine.stats)
        engine.plain.open_router = parts.open_router
    return engine, Frontend(engine).call if options.buckets or options.dynamic else MethodType(dispatch, engine)


class Graphed(Transparent):
    """Stands in for a callable. Attributes are the original's, so the controls are functions."""

    __slots__ = ("__dict__", "__weakref__", "_engine", "_entry", "_slotted")
    _engine: Engine
    _entry: EntryPoint
    _slotted: dict[int, "Graphed"]

    def __new__(cls, /, *args: Any, **kwargs: Any) -> Any:
        if cls is not Graphed or len(args) != 2 or type(args[1]) is Options:
            return object.__new__(cls)
        # `weakref.WeakMethod` remakes a method by calling its type with its function and its instance.
        method = MethodType(*args)
        known = [each for each in methods.wrappers_of(args[1]).values() if each.__wrapped__ == method]
        return known[0] if known else method

    def __init__(self, function: Callable[..., Any], options: Options, stats: CallStats | None = None) -> None:
        if type(options) is not Options:
            return  # `__new__` found the wrapper
        name = getattr(function, "__qualname__", type(function).__name__).rpartition("<locals>.")[2]
        engine, entry = _engine_for(function, options, stats or CallStats(name, options.strict))
        at_exit.remember(engine.stats, engine.report)
        object.__setattr__(self, "_engine", engine)
        object.__setattr__(self, "_entry", entry)
        object.__setattr__(self, "_slotted", {})
        functools.update_wrapper(self, function, updated=())

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if frameworks.is_being_compiled():
            return self._engine.function(*args, **kwargs)
        return self._entry(args, kwargs)

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        """A method has graphs per instance."""
        engine = self._engine
        bound = methods.wrappers_of(instance).get(engine)
        if bound is not None:
            return bound
        function = self.__wrapped__
        if instance is None or not hasattr(type(function), "__get__") or type(function) is MethodType:
            return self
        attributes = own_dict(instance)
        if attributes is None:
            # The instance is passed as an argument, which graphs do not keep alive.
            if id(instance) not in self._slotted and type(instance).__weakrefoffset__:
                self._slotted[id(instance)] = Graphed(function, engine.options)
                weakref.finalize(instance, self._forget_slotted, id(instance))
            return MethodType(self._slotted.get(id(instance), self), instance)
        attributes.pop(_Methods.NAME, None)
        bound = Graphed(function.__get__(instance, owner), engine.options)
        bound._engine.changing = engine.changing
        return methods.add(instance, engine, bound)

    def _forget_slotted(self, identity: int) -> None:
        self._engine.of_gone_instances.absorb(self._slotted.pop(identity)._engine.stats)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """`inspect`, TorchScript and torch.fx ask `isinstance` before they read a function's code."""
        cls = type(self.__wrapped__)
        return cls if cls in (FunctionType, MethodType) else type(self)

    def __getattr__(self, name: str) -> Any:
        if name in ("__wrapped__", "_engine", "_entry"):
            raise AttributeError(name)
        return getattr(self.__wrapped__, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name.startswith("__") or type(self.__wrapped__) is MethodType:
            object.__setattr__(self, name, value)
        else:
            setattr(self.__wrapped__, name, value)

    def __repr__(self) -> str:
        return f"graphed({self.__wrapped__!r})"

    def __reduce__(self) -> str | tuple[Any, ...]:
        function, options = self.__wrapped__, self._engine.options
        if type(function) is FunctionType:
            # Used as a decorator, the wrapper has taken the name by which pickle would find the function.
            found: Any = sys.modules.get(function.__module__)
            for name in function.__qualname__.split("."):
                found = getattr(found, name, None)
            if found is self:
                return function.__qualname__
        if type(function) is MethodType:
            method = getattr(type(function.__self__), function.__name__, None)
            if isinstance(method, Graphed) and method.__wrapped__ is function.__func__:
                return getattr, (function.__self__, function.__name__)
        return Graphed, (function, options)

    def __deepcopy__(self, memo: dict[int, Any]) -> "Graphed":
        return Graphed(copy.deepcopy(self.__wrapped__, memo), self._engine.options)


class _Methods:
    """Stored pickles of instances with graphed methods have an empty one among their attributes."""

    NAME = "_graphreplay_methods"


@dataclasses.dataclass(frozen=True)
class _ForwardWrapper:
    """Wraps a module's `forward`, and again if that is patched, keeping one record for the module."""

    options: Options
    name: str

    def __call__(self, forward: Callable[..., Any], previous: Graphed | None) -> tuple[Graphed, EntryPoint]:
        stats = previous._engine.stats if previous else CallStats(self.name, self.options.strict)
        wrapper = Graphed(forward, self.options, stats)
        return wrapper, wrapper._entry

    def generate(self, method: object) -> Graphed | None:
        """None unless the module's `generate` needs more than a graphed `forward`."""
        if not (callable(method) and _serves_generate(method, self.options)):
            return None
        return Graphed(method, self.options, CallStats(self.name.replace(".forward", ".generate"), self.options.strict))


class _Keywords(TypedDict, total=False):
    """The options of `graphed`, for type checkers."""

    warmup: int
    strict: bool
    max_graphs: int
    key: Callable[..., Hashable] | None
    outputs: Literal["fresh", "borrowed"]
    optimize: bool | Literal["fast"]
    backend: str
    buckets: Buckets | Literal["auto"] | None
    dynamic: tuple[str, ...]
    pool: Pool | None


@overload
def graphed(function: F, /, **options: Unpack[_Keywords]) -> F: ...
@overload
def graphed(**options: Unpack[_Keywords]) -> Callable[[F], F]: ...


def graphed(
    function: Any = _NOT_GIVEN,
    /,
    *,
    warmup: int = 2,
    strict: bool = False,
    max_graphs: int = 64,
    key: Callable[..., Hashable] | None = None,
    outputs: Literal["fresh", "borrowed"] = "fresh",
    optimize: bool | Literal["fast"] = True,
    backend: str = "auto",
    buckets: Buckets | Literal["auto"] | None = None,
    dynamic: tuple[str, ...] = (),
    pool: Pool | None = None,
) -> Any:
    """Replay a function, a method or an `nn.Module` as CUDA graphs, or run it plainly and say why.

    Args:
        warmup: Calls of a signature that run plainly before it is captured.
        strict: Raise CaptureError where the default is to run plainly with one FallbackWarning.
        max_graphs: Graphs kept. The least recently used goes first.
        key: A function of the call's arguments. Its result joins the signature, for state that no guard sees.
        outputs: "borrowed" returns the graph's own buffers, which are valid until the next call.
        optimize: False launches each graph exactly as it was captured. "fast" may also change how results are rounded.
        backend: "cuda", "rehearsal" or "off". GRAPHREPLAY_BACKEND sets what "auto" means.
        buckets: Pads varying sizes up to a few, each with one graph. "auto" learns them from the calls.
        dynamic: Names of number arguments that arrive as 0-d device arrays, so that a new value needs no new graph.
        pool: Memory to share with other graphed functions.
    """
    options = Options(warmup, strict, max_graphs, key, outputs, optimize, backend, None, buckets, dynamic, pool)
    return functools.partial(wrap, options=options) if function is _NOT_GIVEN else wrap(function, options)


def wrap(target: Any, options: Options) -> Any:
    if isinstance(target, staticmethod | classmethod):
        return type(target)(wrap(target.__func__, options))
    if not callable(target):
        raise InputError(f"graphed takes a function, a method or a module, not {target!r}. Options are keywords.")
    if isinstance(target, Graphed):
        target = target.__wrapped__
    module = frameworks.wrap_module(target, _ForwardWrapper(options, f"{type(target).__name__}.forward"))
    return Graphed(target, options) if module is None else module


def _graphed_behind(wrapper: Any) -> Graphed | None:
    """Also finds the wrapper behind a module's `forward`, a class method, or other decorators."""
    for _ in range(16):
        if isinstance(wrapper, Graphed):
            return wrapper
        if type(wrapper) is MethodType:
            wrapper = wrapper.__func__
        else:
            wrapper = getattr(wrapper, "forward", None) or getattr(wrapper, "__wrapped__", None)
    return None


def engine_of(wrapper: Any) -> Engine | None:
    found = _graphed_behind(wrapper)
    return None if found is None else found._engine


def _required(wrapper: Any) -> Graphed:
    if (found := _graphed_behind(wrapper)) is None:
        raise InputError(f"Expected what graphed() returned, not a {type(wrapper).__name__}.")
    return found


def required_engine(wrapper: Any) -> Engine:
    return _required(wrapper)._engine


def _engines_of(wrapper: Any) -> list[Engine]:
    """Its own, for a class's method those of the instances, and for a model that of its `generate`."""
    found = _required(wrapper)
    wrappers = [found, *methods.bound_wrappers(found._engine), *list(found._slotted.values())]
    if (generate := frameworks.generate_of(wrapper)) is not None and generate._engine.is_connected:
        wrappers.insert(0, generate)
    return [each._engine for each in wrappers]


def report(wrapper: Callable[..., Any]) -> Report:
    """How the calls of a graphed function, method or module have run so far. `Class.method` sums its instances."""
    engines = _engines_of(wrapper)
    reports, gone = [engine.report() for engine in engines], engines[0].of_gone_instances
    if gone.replays or gone.eager_calls:
        reports.append(gone.report())
    found = reports[0] if len(reports) == 1 else combined(reports)
    if found.captures or found.replays or found.eager_calls or found.reasons:
        return found
    message = f"{found.name}() has not been called through its wrapper"
    return dataclasses.replace(found, reasons=[reason_here("not_called", message)])


def release(wrapper: Callable[..., Any]) -> None:
    """Free the wrapper's graphs and their memory. It stays usable, and warms up anew."""
    for engine in _engines_of(wrapper):
        engine.release()
