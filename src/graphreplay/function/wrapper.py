"""The decorator, the wrapper that it returns, and the functions that control one."""

import copy
import dataclasses
import functools
import sys
import weakref
from collections.abc import Callable, Hashable
from types import FunctionType, MethodType
from typing import Any, Literal, TypeVar, overload

from graphreplay import frameworks
from graphreplay.errors import InputError
from graphreplay.function import at_exit
from graphreplay.function.engine import Engine
from graphreplay.function.journal import Journal
from graphreplay.function.options import Options
from graphreplay.function.report import Report
from graphreplay.function.serving.buckets import Buckets
from graphreplay.function.serving.frontend import Frontend
from graphreplay.function.shapes import own_dict
from graphreplay.function.shortcut import Entry
from graphreplay.function.state.walk import Transparent
from graphreplay.graph.pool import Pool

F = TypeVar("F", bound=Callable[..., Any])

_NOT_GIVEN: Any = object()


class Graphed(Transparent):
    """Stands in for a callable. Attributes are the original's, so the controls are functions."""

    __slots__ = ("__dict__", "__weakref__", "_engine", "_entry", "_slotted")
    _engine: Engine
    _entry: Entry
    _slotted: dict[int, "Graphed"]

    def __init__(self, function: Callable[..., Any], options: Options, journal: Journal | None = None) -> None:
        name = getattr(function, "__qualname__", type(function).__name__).rpartition("<locals>.")[2]
        engine = Engine(function, options, journal or Journal(name, options.strict))
        at_exit.remember(engine)
        object.__setattr__(self, "_engine", engine)
        object.__setattr__(self, "_entry", (Frontend(engine) if options.buckets or options.dynamic else engine).call)
        object.__setattr__(self, "_slotted", {})
        functools.update_wrapper(self, function, updated=())

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if frameworks.is_being_compiled():
            return self._engine.function(*args, **kwargs)
        return self._entry(args, kwargs)

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        """A method has graphs per instance. They are stored on the instance, so that they go with it."""
        function = self.__wrapped__
        if instance is None or not hasattr(type(function), "__get__") or type(function) is MethodType:
            return self
        options, attributes = self._engine.options, own_dict(instance)
        if attributes is None:
            # With nowhere to store it, the instance is passed as an argument, which graphs do not keep alive.
            if id(instance) not in self._slotted and type(instance).__weakrefoffset__:
                self._slotted[id(instance)] = Graphed(function, options)
                weakref.finalize(instance, self._slotted.pop, id(instance), None)
            return MethodType(self._slotted.get(id(instance), self), instance)
        store = attributes.get(_Methods.NAME)
        if store is None:
            store = attributes.setdefault(_Methods.NAME, _Methods(id(attributes)))
        elif store.owner != id(attributes):
            store = attributes[_Methods.NAME] = _Methods(id(attributes))
        bound = store.bound.get(id(self))
        if bound is None:
            bound = store.bound.setdefault(id(self), Graphed(function.__get__(instance, owner), options))
        return bound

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
    """An instance's graphed methods. A copy of the instance starts without any."""

    NAME = "_graphreplay_methods"

    def __init__(self, owner: int = 0) -> None:
        self.owner = owner
        self.bound: dict[int, Graphed] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return _Methods, ()


@dataclasses.dataclass(frozen=True)
class _ForwardWrapper:
    """Wraps a module's `forward`, and again if that is patched, keeping one record for the module."""

    options: Options
    name: str

    def __call__(self, forward: Callable[..., Any], previous: Graphed | None) -> tuple[Graphed, Entry]:
        journal = previous._engine.journal if previous else Journal(self.name, self.options.strict)
        wrapper = Graphed(forward, self.options, journal)
        return wrapper, wrapper._entry


@overload
def graphed(
    function: F,
    /,
    *,
    warmup: int = ...,
    strict: bool = ...,
    max_graphs: int = ...,
    key: Callable[..., Hashable] | None = ...,
    outputs: Literal["fresh", "borrowed"] = ...,
    optimize: bool = ...,
    backend: str = ...,
    buckets: Buckets | None = ...,
    dynamic: tuple[str, ...] = ...,
    pool: Pool | None = ...,
) -> F: ...


@overload
def graphed(
    *,
    warmup: int = ...,
    strict: bool = ...,
    max_graphs: int = ...,
    key: Callable[..., Hashable] | None = ...,
    outputs: Literal["fresh", "borrowed"] = ...,
    optimize: bool = ...,
    backend: str = ...,
    buckets: Buckets | None = ...,
    dynamic: tuple[str, ...] = ...,
    pool: Pool | None = ...,
) -> Callable[[F], F]: ...


def graphed(
    function: Any = _NOT_GIVEN,
    /,
    *,
    warmup: int = 2,
    strict: bool = False,
    max_graphs: int = 64,
    key: Callable[..., Hashable] | None = None,
    outputs: Literal["fresh", "borrowed"] = "fresh",
    optimize: bool = True,
    backend: str = "auto",
    buckets: Buckets | None = None,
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
        optimize: False launches each graph exactly as it was captured.
        backend: "cuda", "rehearsal" or "off". GRAPHREPLAY_BACKEND sets what "auto" means.
        buckets: Pads varying sizes up to a few, each with one graph.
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


def engine_of(wrapper: Any) -> Engine | None:
    """Also finds the wrapper behind a module's `forward`, a class method, or other decorators."""
    for _ in range(16):
        if isinstance(wrapper, Graphed):
            return wrapper._engine
        if type(wrapper) is MethodType:
            wrapper = wrapper.__func__
        else:
            wrapper = getattr(wrapper, "forward", None) or getattr(wrapper, "__wrapped__", None)
    return None


def required_engine(wrapper: Any) -> Engine:
    engine = engine_of(wrapper)
    if engine is None:
        raise InputError(f"Expected what graphed() returned, not a {type(wrapper).__name__}.")
    return engine


def report(wrapper: Callable[..., Any]) -> Report:
    """How the calls of a graphed function, bound method or module have run so far."""
    return required_engine(wrapper).report()


def release(wrapper: Callable[..., Any]) -> None:
    """Free the wrapper's graphs and their memory. It stays usable, and warms up anew."""
    required_engine(wrapper).release()
