"""A stand-in for an `nn.Module` whose forward pass is graphed.

It shares the module's `__dict__`, so parameters, hooks and modes are the same objects seen from either side.
Its class derives from the module's, so inherited methods such as `generate` call the graphed `forward`.
"""

import copy
import operator
import weakref
from collections.abc import Callable
from types import MethodType
from typing import Any

import torch

from graphreplay.frameworks.torch import private

WrapForward = Callable[[Any, Any], Any]

_classes: weakref.WeakValueDictionary[type, type] = weakref.WeakValueDictionary()
_LINK = "_graphreplay_link"


class _Link:
    def __init__(self, module: torch.nn.Module, wrap_forward: WrapForward) -> None:
        self.module, self.wrap_forward = module, wrap_forward
        self.plain: Any = module.forward
        self.graphed: Any = wrap_forward(self.plain, None)

    def forward(self) -> Any:
        plain = self.module.forward
        if plain is not self.plain and not (type(plain) is MethodType and plain == self.plain):
            self.graphed, self.plain = self.wrap_forward(plain, self.graphed), plain
        return self.graphed


def _class_for(base: Any) -> type:
    slot: Any
    hooks_of = operator.itemgetter(*private.MODULE_HOOKS)

    def link_of(module: Any) -> _Link | None:
        # PyTorch makes further instances of a module's class, for slices and replicas. Those are plain.
        try:
            link: _Link = slot.__get__(module)
        except AttributeError:
            return None
        return link

    def get_forward(self: Any) -> Any:
        link = link_of(self)
        return link.forward() if link else vars(self).get("forward") or super(cls, self).forward

    def call(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return (link.module if (link := getattr(self, _LINK, None)) else super(cls, self).__call__)(*args, **kwargs)
        # With no hooks to run, PyTorch's way to `forward` only costs time.
        link, attributes = getattr(self, _LINK, None), self.__dict__
        if (
            link is None
            or any(hooks_of(attributes))
            or any(private.GLOBAL_HOOKS)
            or private.COMPILED_CALL in attributes
        ):
            return base.__call__(self, *args, **kwargs)
        return link.forward()(*args, **kwargs)

    def reduce(self: Any, protocol: int) -> Any:
        link = link_of(self)
        if link is None:
            return object.__new__, (base,), self.__getstate__()
        return wrap, (link.module, link.wrap_forward)

    def deep_copy(self: Any, memo: dict[int, Any]) -> Any:
        link = link_of(self)
        return (
            wrap(copy.deepcopy(link.module, memo), link.wrap_forward) if link else copy.deepcopy(copy.copy(self), memo)
        )

    namespace = {
        "__slots__": (_LINK,),
        "__module__": base.__module__,
        "__qualname__": base.__qualname__,
        "__doc__": base.__doc__,
        "__reduce_ex__": reduce,
        "__deepcopy__": deep_copy,
        "forward": _Forward(base, get_forward),
    }
    if private.module_call_is_plain(base):
        namespace["__call__"] = call
    cls: Any = type(base)(base.__name__, (base,), namespace)
    slot = vars(cls)[_LINK]
    return cls  # type: ignore[no-any-return]


class _Forward:
    """Wins over a `forward` in the shared dict. On the class it is the plain method, whose signature libraries read."""

    def __init__(self, base: type, get: Callable[[Any], Any]) -> None:
        self._base: Any = base
        self._get = get

    def __get__(self, module: Any, owner: type | None = None) -> Any:
        return self._base.forward if module is None else self._get(module)

    def __set__(self, module: Any, forward: Any) -> None:
        vars(module)["forward"] = forward

    def __delete__(self, module: Any) -> None:
        del vars(module)["forward"]


def wrap(module: torch.nn.Module, wrap_forward: WrapForward) -> torch.nn.Module:
    if _LINK in vars(type(module)):
        link = getattr(module, _LINK, None)
        module = link.module if link else module
    base = type(module)
    cls = _classes.get(base) or _classes.setdefault(base, _class_for(base))
    stand_in: torch.nn.Module = object.__new__(cls)
    object.__setattr__(stand_in, "__dict__", vars(module))
    object.__setattr__(stand_in, _LINK, _Link(module, wrap_forward))
    return stand_in
