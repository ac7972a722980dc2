"""Places that hold state, behind one interface: read all of it, read a key, write a key."""

import functools
import gc
import operator
import threading
import weakref
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable
from types import CellType, FunctionType
from typing import Any

from graphreplay.backend import Link, Words
from graphreplay.frameworks import takes_weak_references
from graphreplay.function.state import dict_words, words
from graphreplay.function.values.constants import MISSING
from graphreplay.function.values.containers import own_dict, slots_of
from graphreplay.ir.source import original_of
from graphreplay.memory_words import WORD, word_at


def reference(value: object) -> Callable[[], Any]:
    """A weak reference where the object allows one."""
    return weakref.ref(value) if takes_weak_references(type(value)) else lambda: value


def _at(holder: object, *offsets: int | None) -> Words | None:
    found = [id(holder) + offset for offset in offsets if offset is not None]
    return [found] if len(found) == len(offsets) else None


def _is_ordered(holder: object) -> bool:
    return issubclass(type(holder), OrderedDict)


class Place:
    label = "{}.{}"
    by_name = True  # its keys are attribute or variable names
    ordered = False
    versioned = False  # its words count changes, rather than point at the contents

    def __init__(self, holder: Any) -> None:
        self.holder = holder
        self.identity = (type(self), id(holder))

    def read(self) -> dict[Any, Any]:
        raise NotImplementedError

    def get(self, key: Any) -> Any:
        return self.read().get(key, MISSING)

    def getter(self, key: Any) -> Callable[[], Any]:
        return functools.partial(self.get, key)

    def put(self, key: Any, value: Any) -> None:
        raise NotImplementedError

    def replace(self, contents: dict[Any, Any]) -> None:
        """Only ordered places need this: the others are changed key by key."""
        raise NotImplementedError

    def rewrite(self, old: dict[Any, Any], new: dict[Any, Any]) -> None:
        """Touches only what differs where it can, so that what another thread adds meanwhile stays."""
        if not all(map(operator.is_, (key for key in old if key in new), new)):
            self.replace(new)
            return
        for key in old | new:
            if old.get(key, MISSING) is not (value := new.get(key, MISSING)):
                self.put(key, value)

    def words(self) -> Words | None:
        return None


class Attributes(Place):
    """An instance's dict."""

    def __init__(self, holder: Any) -> None:
        super().__init__(holder)
        self.versioned = words.dict_version() is not None

    def read(self) -> dict[Any, Any]:
        # A copy does not hash the keys again.
        return self.holder.copy() if type(self.holder) is dict else dict(dict.items(self.holder))

    def get(self, key: Any) -> Any:
        return dict.get(self.holder, key, MISSING)

    def put(self, key: Any, value: Any) -> None:
        base: Any = OrderedDict if _is_ordered(self.holder) else dict
        if value is not MISSING:
            base.__setitem__(self.holder, key, value)
        elif dict.__contains__(self.holder, key):
            base.__delitem__(self.holder, key)

    def words(self) -> Words | None:
        return _at(self.holder, words.dict_version()) if self.versioned else dict_words.words_of(self.holder)


class Entries(Attributes):
    label = "{}[{!r}]"
    by_name = False
    ordered = True

    def read(self) -> dict[Any, Any]:
        return dict(OrderedDict.items(self.holder)) if _is_ordered(self.holder) else super().read()

    def replace(self, contents: dict[Any, Any]) -> None:
        (OrderedDict if _is_ordered(self.holder) else dict).clear(self.holder)
        for key, value in contents.items():
            self.put(key, value)

    def words(self) -> Words | None:
        found = super().words()
        if found is None or not _is_ordered(self.holder) or dict.__len__(self.holder) < 2:
            return found
        order = _at(self.holder, words.ordered_dict_state())
        return order and [[*found[0], *order[0]], *found[1:]]


class Names(Attributes):
    """Some of a module's variables, or of an object's attributes. The others may change freely."""

    def __init__(self, holder: dict[str, Any], names: Iterable[str] = ()) -> None:
        super().__init__(holder)
        self.names = set(names)

    def read(self) -> dict[Any, Any]:
        return {name: self.holder[name] for name in self.names if name in self.holder}

    def words(self) -> Words | None:
        if self.versioned:
            return super().words()
        self._keys = list(self.holder)  # so that no other name comes to have the address of one
        return dict_words.words_of(self.holder, self.names)


class ClassAttributes(Attributes):
    def __init__(self, cls: type) -> None:
        (attributes,) = gc.get_referents(vars(type)["__dict__"].__get__(cls))
        super().__init__(attributes)
        self._cls = cls

    def put(self, key: Any, value: Any) -> None:
        if value is not MISSING:
            type.__setattr__(self._cls, key, value)
        elif key in self.holder:
            type.__delattr__(self._cls, key)


class ThreadAttributes(Place):
    """A `threading.local`, whose dict depends on who asks."""

    def read(self) -> dict[Any, Any]:
        return dict(self._attributes())

    def put(self, key: Any, value: Any) -> None:
        Attributes(self._attributes()).put(key, value)

    def _attributes(self) -> Any:
        return threading.local.__getattribute__(self.holder, "__dict__")


class Items(Place):
    """A list or a deque."""

    label = "{}[{}]"
    by_name = False
    ordered = True

    def __init__(self, holder: Any) -> None:
        super().__init__(holder)
        self._base: Any = list if issubclass(type(holder), list) else deque

    def read(self) -> dict[Any, Any]:
        return dict(enumerate(self._base.__iter__(self.holder)))

    def get(self, key: Any) -> Any:
        return self._base.__getitem__(self.holder, key) if key < self._base.__len__(self.holder) else MISSING

    def put(self, key: Any, value: Any) -> None:
        if key < self._base.__len__(self.holder):
            self._base.__setitem__(self.holder, key, value)

    def replace(self, contents: dict[Any, Any]) -> None:
        self._base.clear(self.holder)
        self._base.extend(self.holder, contents.values())

    def rewrite(self, old: dict[Any, Any], new: dict[Any, Any]) -> None:
        if not all(map(operator.is_, old.values(), new.values())) or (self._base is deque and len(new) < len(old)):
            self.replace(new)
        elif len(new) < len(old):
            list.__delitem__(self.holder, slice(len(new), len(old)))
        else:
            self._base.extend(self.holder, list(new.values())[len(old) :])

    def words(self) -> Words | None:
        fields = words.list_fields()
        if fields is None or self._base is not list:
            return None
        length, items = (id(self.holder) + offset for offset in fields)
        first = word_at(items)
        return [[length, items], range(first, first + WORD * word_at(length), WORD)]


class Members(Place):
    label = "{}{{{!r}}}"
    by_name = False
    ordered = True

    def read(self) -> dict[Any, Any]:
        return dict.fromkeys(self.holder if type(self.holder) is set else set.__iter__(self.holder))

    def replace(self, contents: dict[Any, Any]) -> None:
        set.clear(self.holder)
        set.update(self.holder, contents)

    def rewrite(self, old: dict[Any, Any], new: dict[Any, Any]) -> None:
        set.difference_update(self.holder, old.keys() - new.keys())
        set.update(self.holder, [key for key in new if key not in old])

    def words(self) -> Words | None:
        fields = words.set_fields()
        if fields is None:
            return None
        used, mask, table = (id(self.holder) + offset for offset in fields)
        first, entry = word_at(table), 2 * WORD
        return [[used, mask, table], range(first, first + entry * (word_at(mask) + 1), entry) if word_at(used) else []]


class Cell(Place):
    label = "{1}"

    def __init__(self, holder: CellType, name: str) -> None:
        super().__init__(holder)
        self._name = name

    def read(self) -> dict[Any, Any]:
        try:
            return {self._name: self.holder.cell_contents}
        except ValueError:
            return {}

    def put(self, key: Any, value: Any) -> None:
        self.holder.cell_contents = value
        if value is MISSING:
            del self.holder.cell_contents

    def words(self) -> Words | None:
        return _at(self.holder, words.cell_contents())


class ContextValue(Place):
    """A context variable."""

    label = "{0}"
    by_name = False

    def read(self) -> dict[Any, Any]:
        try:
            return {"value": self.holder.get()}
        except LookupError:
            return {}

    def put(self, key: Any, value: Any) -> None:
        # Only the token of the first `set` could unset it.
        if value is not MISSING:
            self.holder.set(value)


class Fields(Place):
    """Attributes that live outside a dict: a function's defaults, an exception's arguments."""

    def __init__(self, holder: Any, names: Iterable[str]) -> None:
        super().__init__(holder)
        self._names = tuple(names)

    def read(self) -> dict[Any, Any]:
        fields = {name: getattr(self.holder, name) for name in self._names}
        if type(self.holder) is FunctionType and "__code__" in fields:
            fields["__code__"] = original_of(fields["__code__"])  # A capture may have redirected its calls.
        return fields

    def put(self, key: Any, value: Any) -> None:
        setattr(self.holder, key, value)

    def words(self) -> Words | None:
        if type(self.holder) is not FunctionType:
            return None
        return _at(self.holder, *map(words.function_field, self._names))


class Linked(Fields):
    """An array's gradient or hooks, or a count of its changes, which cannot be set back."""

    def __init__(self, array: Any, link: Link) -> None:
        super().__init__(array, [link.name])
        self.link = link

    def get(self, key: Any) -> Any:
        return getattr(self.holder, key)

    def getter(self, key: Any) -> Callable[[], Any]:
        return functools.partial(getattr, self.holder, key)

    def put(self, key: Any, value: Any) -> None:
        if self.link.writable:
            setattr(self.holder, key, value)

    def words(self) -> Words | None:
        return self.link.words()


class Exposed(Place):
    """An extension object whose attributes the framework's adapter can read and write."""

    def __init__(self, holder: Any, read: Callable[[], dict[str, Any]], write: Callable[[str, Any], None]) -> None:
        super().__init__(holder)
        self._read, self._write = read, write

    def read(self) -> dict[Any, Any]:
        return self._read()

    def put(self, key: Any, value: Any) -> None:
        self._write(key, value)


class Instance(Place):
    """An object's class, which dict it has, and its slots. With `weak`, it does not keep the object alive."""

    def __init__(self, instance: object, weak: bool, with_dict: bool) -> None:
        super().__init__(reference(instance) if weak else lambda: instance)
        self.identity = (Instance, id(instance))
        self._weak, self._with_dict = weak, with_dict
        self._slots = slots_of(type(instance))

    def read(self) -> dict[Any, Any]:
        instance = self.holder()
        fields = {"__class__": type(instance), "__dict__": own_dict(instance) if self._with_dict else None}
        for name, member in self._slots.items():
            try:
                fields[name] = member.__get__(instance)
            except (AttributeError, TypeError):
                continue
        return fields

    def put(self, key: Any, value: Any) -> None:
        if value is not MISSING:
            object.__setattr__(self.holder(), key, value)
        elif key in self.read():
            object.__delattr__(self.holder(), key)

    def words(self) -> Words | None:
        instance = self.holder()
        slots = words.slot_fields(type(instance)) if self._slots else []
        if self._weak or slots is None:
            return None
        attributes = [words.dict_pointer(instance, own_dict(instance))] if self._with_dict else []
        return _at(instance, words.class_pointer(), *attributes, *slots)
