"""A proxy for an `nn.Module` whose forward pass is graphed.

It shares the module's `__dict__`, so parameters, hooks and modes are the same objects seen from either side.
Its class derives from the module's, so inherited methods call the graphed `forward`.
"""

import copy
import operator
import weakref
from types import MethodType
from typing import Any, Protocol

import torch
from torch.compiler import is_dynamo_compiling

from graphreplay.frameworks.torch import private


class WrapForward(Protocol):
    def __call__(self, forward: Any, previous: Any) -> tuple[Any, Any]:
        """A new wrapper, and its entry, which takes a tuple and a dict."""

    def generate(self, method: object) -> Any:
        """A wrapper, or None if this method needs none."""


_LINK = "_graphreplay_link"
_hooks_of = operator.itemgetter(*private.MODULE_HOOKS)
_set_class = vars(object)["__class__"].__set__


def _has_hooks(attributes: dict[str, Any]) -> bool:
    return any(_hooks_of(attributes)) or any(private.GLOBAL_HOOKS)


class _Wrapped:
    """Kept on the proxy's own class, since its dict is the module's. Emptied when the proxy dies."""

    def __init__(self, module: torch.nn.Module, wrap_forward: WrapForward) -> None:
        self.module, self.wrap_forward = module, wrap_forward
        self.plain: Any = None
        self.graphed: Any = None
        self.entry: Any = None
        self.forward()
        self.generate = wrap_forward.generate(getattr(module, "generate", None))

    def attach(self, proxy: object) -> None:
        self._proxy = weakref.ref(proxy, lambda _: vars(self).clear())

    def forward(self) -> Any:
        attributes = self.module.__dict__
        # After `module.compile()`. That code would also run the hooks, which are for the proxy to run.
        plain = attributes.get(private.COMPILED_CALL)
        if plain is None or _has_hooks(attributes):
            plain = self.module.forward
        if plain is not self.plain and not (type(plain) is MethodType and plain == self.plain):
            (self.graphed, self.entry), self.plain = self.wrap_forward(plain, self.graphed), plain
        return self.graphed


class _Forward:
    """Wins over a `forward` in the shared dict. On the class it is the plain method, whose signature libraries read."""

    def __init__(self, base: Any, link: _Wrapped) -> None:
        self._base, self._link = base, link

    def __get__(self, proxy: Any, owner: type | None = None) -> Any:
        return self._base.forward if proxy is None else self._link.forward()

    def __set__(self, proxy: Any, forward: Any) -> None:
        vars(proxy)["forward"] = forward

    def __delete__(self, proxy: Any) -> None:
        del vars(proxy)["forward"]


class _Generate:
    """A `generate` that is assigned to the module wins over this."""

    def __init__(self, base: Any, link: _Wrapped) -> None:
        self._base, self._link = base, link

    def __get__(self, proxy: Any, owner: type | None = None) -> Any:
        if proxy is None:
            return self._base.generate
        link = self._link
        if (plain := link.module.generate) != link.generate.__wrapped__:  # the class was patched
            link.generate = link.wrap_forward.generate(plain) or link.generate
        return link.generate if plain == link.generate.__wrapped__ else plain


def generate_of(proxy: Any) -> Any:
    link = vars(type(proxy)).get(_LINK)
    return link and link.generate


class _Unregistered:
    """As the first base, it keeps the module's `__init_subclass__` from hearing of the proxy's class."""

    __slots__ = ()

    def __init_subclass__(cls) -> None:
        pass


def _class_for(link: _Wrapped) -> type:
    base: Any = type(link.module)
    plain_call, global_hooks = base.__call__, private.GLOBAL_HOOKS

    def new(cls: type, *args: Any, **kwargs: Any) -> Any:
        # PyTorch makes further instances of a module's type, for slices and replicas. Those are plain.
        return base(*args, **kwargs) if args or kwargs else base.__new__(base)

    def call(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling():
            return link.module(*args, **kwargs)
        if base.__call__ is not plain_call:
            # torch.fx patches it while it traces, to record calls of modules.
            return base.__call__(self, *args, **kwargs)
        if any(_hooks_of(self.__dict__)) or any(global_hooks):
            return private.call_with_hooks(self, *args, **kwargs)
        # With no hooks to run, PyTorch's way to `forward` only costs time.
        link.forward()
        return link.entry(args, kwargs)

    def change_class(self: Any, cls: type) -> None:
        # Lazy modules and parametrizations do this.
        link.module.__class__ = cls
        _set_class(self, _class_for(link))

    namespace = {
        _LINK: link,
        "__slots__": (),
        "__module__": base.__module__,
        "__qualname__": base.__qualname__,
        "__doc__": base.__doc__,
        "__new__": new,
        "__class__": property(lambda self: type(link.module), change_class),
        "__reduce_ex__": lambda self, protocol: (wrap, (link.module, link.wrap_forward)),
        "__deepcopy__": lambda self, memo: wrap(copy.deepcopy(link.module, memo), link.wrap_forward),
        "forward": _Forward(base, link),
    }
    if link.generate is not None:
        namespace["generate"] = _Generate(base, link)
    if base.__eq__ is object.__eq__:
        # Hooks are handed the proxy, and often look their module up in a dict.
        namespace["__eq__"] = lambda self, other: other is self or other is link.module or NotImplemented
        namespace["__hash__"] = lambda self: hash(link.module)
    if private.module_call_is_plain(base):
        namespace["__call__"] = call
    return type(base)(base.__name__, (_Unregistered, base), namespace)  # type: ignore[no-any-return]


def calls_forward(module: torch.nn.Module) -> bool:
    """False for a module that does its work in a `__call__` of its own."""
    has_forward = getattr(module.forward, "__func__", None) is not torch.nn.Module.forward
    return has_forward or private.module_call_is_plain(type(module))


def wrap(module: torch.nn.Module, wrap_forward: WrapForward) -> torch.nn.Module:
    earlier = vars(type(module)).get(_LINK)
    link = _Wrapped(earlier.module if earlier else module, wrap_forward)
    proxy: torch.nn.Module = object.__new__(_class_for(link))
    object.__setattr__(proxy, "__dict__", vars(module))
    link.attach(proxy)
    return proxy
