"""Takes containers and plain objects apart, and puts them together without running their code."""

import dataclasses
import functools
import sys
import weakref
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Mapping, Sequence
from types import MappingProxyType, MemberDescriptorType, SimpleNamespace
from typing import Any, NamedTuple, TypeVar

from graphreplay.function.values.constants import MISSING

_BASES = (OrderedDict, defaultdict, dict, list, deque, set, frozenset, tuple, slice, MappingProxyType, SimpleNamespace)
_OBJECT_BASES = (object, SimpleNamespace, functools.partial)
_IMMUTABLE_BASES = (tuple, frozenset, slice, MappingProxyType)
IMMUTABLE_TYPE, _HEAP_TYPE, _MOST_CLASSES = 1 << 8, 1 << 9, 1024
T = TypeVar("T")
_ITS_OWN_DICT = "a dict whose items are its attributes"


def is_lasting(cls: Any) -> bool:
    """Whether its module holds it. Another class may be one model's, as a parametrization's is, and keep that alive."""
    module, name = (vars(type)[each].__get__(cls) for each in ("__module__", "__name__"))
    is_native = not vars(type)["__flags__"].__get__(cls) & _HEAP_TYPE
    return is_native or (type(module) is str and (own_dict(sys.modules.get(module)) or {}).get(name) is cls)


def class_cache(function: Callable[[Any], T]) -> Callable[[Any], T]:
    """Remembers the results for lasting classes."""
    known: dict[Any, T] = {}

    @functools.wraps(function)
    def cached(cls: Any) -> T:
        if (result := known.get(cls, MISSING)) is MISSING:
            result = function(cls)
            if len(known) > _MOST_CLASSES:
                known.clear()
            if is_lasting(cls):
                known[cls] = result
        return result

    return cached


def slots_of(cls: type) -> dict[str, MemberDescriptorType]:
    return {
        name: member
        for base in reversed(cls.__mro__)
        if "__slots__" in vars(base)
        for name, member in vars(base).items()
        if type(member) is MemberDescriptorType
    }


def own_dict(value: object) -> dict[str, Any] | None:
    try:
        attributes = object.__getattribute__(value, "__dict__")
    except (AttributeError, TypeError):
        return None
    return attributes if isinstance(attributes, dict) else None


def referent_of(value: Any) -> Any:
    """None unless it is a live weak reference for which any other to the same object would do."""
    return value() if type(value) is weakref.ref and value.__callback__ is None else None


class ContainerLayout(NamedTuple):
    """All of a container but its children: the values of its items, then those of its attributes."""

    length: int
    # Ahead of the keys, so that a comparison ends here for keys that `==` does not tell apart, such as tensors.
    hash_of_keys: int
    keys: tuple[Any, ...] | None
    key_types: tuple[type, ...] | None  # 1, 1.0 and True are equal keys
    attributes: tuple[str, ...]
    setting: Any  # a deque's maxlen, a defaultdict's factory

    def labels(self) -> list[str]:
        keys = range(self.length) if self.keys is None else self.keys[: self.length]
        return [f"[{key!r}]" for key in keys] + [f".{name}" for name in self.attributes]


class ContainerType:
    """How instances of one class come apart."""

    def __init__(self, cls: type, base: Any) -> None:
        self.cls: Any = cls
        self._base = base
        self._has_dict = cls.__dictoffset__ != 0
        self._slots = slots_of(cls)
        self.mutable = base not in _IMMUTABLE_BASES
        self.is_mapping = issubclass(cls, Mapping)
        # Arguments of other classes are state: they are guarded, not copied.
        self.is_container = base not in _OBJECT_BASES or self.is_mapping or dataclasses.is_dataclass(cls)

    def split(self, value: Any) -> tuple[ContainerLayout, list[Any]]:
        base, keys, setting = self._base, None, None
        if base in (tuple, list, deque):
            children = list(base.__iter__(value))
            setting = value.maxlen if base is deque else None
        elif base in (dict, OrderedDict, defaultdict, MappingProxyType):
            keys, children = tuple(base.keys(value)), list(base.values(value))
            setting = value.default_factory if base is defaultdict else None
        elif base in (set, frozenset):
            keys, children = tuple(base.__iter__(value)), []
        elif base is functools.partial:
            children = [value.func, value.args, value.keywords]
        else:
            children = [value.start, value.stop, value.step] if base is slice else []
        length = len(children)
        if self._has_dict and own_dict(value) is value:
            setting = _ITS_OWN_DICT
        attributes = self._attributes(value) if (self._has_dict or self._slots) and setting is not _ITS_OWN_DICT else {}
        children.extend(attributes.values())
        key_types = keys and tuple(map(type, keys))
        return ContainerLayout(length, hash(keys), keys, key_types, tuple(attributes), setting), children

    def _attributes(self, value: Any) -> dict[str, Any]:
        attributes = dict(own_dict(value) or ())
        for name, member in self._slots.items():
            try:
                attributes[name] = member.__get__(value)
            except AttributeError:
                continue
        return attributes

    def format(self, layout: ContainerLayout, children: Sequence[str]) -> str:
        """An instance as text, given that of its children."""
        items = list(children[: layout.length])
        if layout.keys is not None:
            keys = list(map(repr, layout.keys))
            items = [f"{key}: {item}" for key, item in zip(keys, items, strict=False)] or keys
        attributes = [f"{name}={each}" for name, each in zip(layout.attributes, children[layout.length :], strict=True)]
        return f"{self.cls.__name__}({', '.join(items + attributes)})"

    def blank(self, layout: ContainerLayout) -> Any:
        """An empty instance of a mutable class. It can be referred to before it is filled."""
        value = functools.partial(_unfilled) if self._base is functools.partial else self._base.__new__(self.cls)
        if layout.setting is _ITS_OWN_DICT:
            object.__setattr__(value, "__dict__", value)
        elif self._base in (deque, defaultdict):
            self._base.__init__(value, *([(), layout.setting] if self._base is deque else [layout.setting]))
        return value

    def fill(self, value: Any, layout: ContainerLayout, children: Sequence[Any]) -> None:
        """Replace all that a mutable instance holds."""
        base = self._base
        if base in (list, deque):
            base.clear(value)
            base.extend(value, children[: layout.length])
        elif base is set:
            set.clear(value)
            set.update(value, layout.keys or ())
        elif base is functools.partial:
            value.__setstate__((*children[: layout.length], own_dict(value)))
        elif layout.keys is not None:
            base.clear(value)
            for key, child in zip(layout.keys, children, strict=False):
                base.__setitem__(value, key, child)
        if (self._has_dict or self._slots) and layout.setting is not _ITS_OWN_DICT:
            self._set_attributes(value, dict(zip(layout.attributes, children[layout.length :], strict=True)))

    def _set_attributes(self, value: Any, attributes: dict[str, Any]) -> None:
        for name, member in self._slots.items():
            # Setting first makes the deletion safe whether or not the slot was filled.
            member.__set__(value, attributes.get(name))
            if attributes.pop(name, MISSING) is MISSING:
                member.__delete__(value)
        held = own_dict(value)
        if held is not None:
            held.clear()
            held.update(attributes)

    def make(self, layout: ContainerLayout, children: Sequence[Any]) -> Any:
        base, items = self._base, children[: layout.length]
        if self.mutable:
            value = self.blank(layout)
            self.fill(value, layout, children)
            return value
        if base is slice:
            return slice(*items)
        if base is MappingProxyType:
            return MappingProxyType(dict(zip(layout.keys or (), items, strict=True)))
        if hasattr(self.cls, "n_sequence_fields"):
            return self.cls(items)
        value = base.__new__(self.cls, layout.keys if base is frozenset else items)
        if layout.attributes:
            self._set_attributes(value, dict(zip(layout.attributes, children[layout.length :], strict=True)))
        return value


def _unfilled() -> None:
    """A partial needs a function from the start."""


def _find_container_type(cls: Any) -> ContainerType | None:
    """None for a class whose instances hold more than Python can see, or do something as they die."""
    if cls is functools.partial:
        return ContainerType(cls, cls)
    if hasattr(cls, "__del__"):
        return None
    base: Any = next((base for base in _BASES if issubclass(cls, base)), object)
    if base not in (slice, MappingProxyType) and not hasattr(cls, "n_sequence_fields"):
        try:
            base.__new__(cls)
        except TypeError:
            return None
        # An extension type with fields of its own need not have a `__new__`.
        if any(each.__flags__ & IMMUTABLE_TYPE and each.__basicsize__ > base.__basicsize__ for each in cls.__mro__):
            return None
    return ContainerType(cls, base)


# Tokens compare these by identity, so each is found again for as long as anything holds it.
_container_types: weakref.WeakValueDictionary[int, ContainerType] = weakref.WeakValueDictionary()


@class_cache
def container_type(cls: Any) -> ContainerType | None:
    container = _container_types.get(id(cls)) or _find_container_type(cls)
    return container and _container_types.setdefault(id(cls), container)
