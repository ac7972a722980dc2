"""What an observed call may have written: the stores in its bytecode, and the objects that they led to when it ran."""

import builtins
import functools
import gc
import inspect
import operator
from collections import defaultdict, deque
from types import BuiltinFunctionType, CodeType, FrameType, MemberDescriptorType, MethodWrapperType, ModuleType
from typing import Any, NamedTuple

from graphreplay.function.state.bytecode import BytecodeOp, Constant, Operand, Route, instructions_of, is_key
from graphreplay.function.state.places import Cell, Items, Linked
from graphreplay.function.state.walk import Walk
from graphreplay.function.state.watches import WHOLE, Contents
from graphreplay.function.values.constants import MISSING, is_exact
from graphreplay.function.values.containers import own_dict

ANY: Any = object()

_CONTAINERS = (dict, list, deque, set)

Scopes = tuple[Any, Any]  # a frame's local and global variables


class Store(NamedTuple):
    """The `target` is None where it is no Route. The `key` may be a Route. Key and value are constants, or ANY."""

    target: Route | None
    kind: str  # "attribute", "item", "global" or "cell"
    key: Any
    value: Any = ANY


class Stores(NamedTuple):
    stores: frozenset[Store]
    unsteady: frozenset[str]  # variables that may hold several values in one call


_MUTATORS = frozenset({
    *("append", "appendleft", "extend", "extendleft", "insert", "pop", "popleft", "popitem", "remove", "clear"),
    *("update", "setdefault", "add", "discard", "sort", "reverse", "rotate", "move_to_end", "set", "reset"),
    *("difference_update", "intersection_update", "symmetric_difference_update"),
})  # fmt: skip
# No profile event shows a call of these.
_ITEM_SLOTS = frozenset({"__setitem__", "__delitem__", "__iadd__", "__imul__", "__ior__", "__iand__", "__isub__"})
_ATTRIBUTE_SLOTS = frozenset({"__setattr__", "__delattr__", "__set__", "__delete__"})
_WRITING_METHODS = _MUTATORS | _ITEM_SLOTS | _ATTRIBUTE_SLOTS
# C functions that write to an argument, which no profile event shows.
_WRITING_FUNCTIONS = {
    **dict.fromkeys(("setattr", "delattr"), "attribute"),
    **dict.fromkeys(("setitem", "delitem", "iadd", "iconcat", "imul", "ior", "iand", "ixor", "isub"), "item"),
    **dict.fromkeys(("heappush", "heappop", "heapify", "heapreplace", "heappushpop"), "item"),
    **dict.fromkeys(("insort_left", "insort_right", "_count_elements"), "item"),
}


# After any other operation, such as a call, a route that was loaded before it may lead elsewhere.
_HARMLESS = {"LOAD_CONST", "LOAD_ATTR", "BINARY_SUBSCR", "BINARY_OP", "COPY", "SWAP", "KW_NAMES"}


@functools.lru_cache(maxsize=8192)
def stores_of(code: CodeType) -> Stores:
    instructions = instructions_of(code)
    loops = [range(each.argument, each.offset) for each in instructions if "JUMP_BACKWARD" in each.operation]
    parameters = code.co_argcount + code.co_kwonlyargcount + (code.co_flags & 0b1100).bit_count()
    assigned, unsteady = set(code.co_varnames[:parameters]), set()
    stores: set[Store] = set()
    trusted_from = 0
    for index, instruction in enumerate(instructions):
        verb, scope = instruction.access
        if verb == "LOAD":
            continue
        operands = [each.operand if each.producer >= trusted_from else None for each in instruction.top(3)]
        if verb:
            variable, value = instruction.argument, _constant(operands[-1]) if verb == "STORE" else ANY
            if variable in assigned or scope != "FAST" or any(instruction.offset in loop for loop in loops):
                unsteady.add(variable)
            assigned.add(variable)
            if scope in ("GLOBAL", "NAME") or variable in code.co_freevars:
                stores.add(Store(None, "cell" if scope == "DEREF" else "global", variable, value))
            continue
        if (store := _store_at(instruction, operands, code)) is not None:
            stores.add(store)
        if instruction.operation not in _HARMLESS:
            trusted_from = index + 1
    return Stores(frozenset(stores), frozenset(unsteady))


def _store_at(instruction: BytecodeOp, operands: list[Operand], code: CodeType) -> Store | None:
    name, argument = instruction.operation, instruction.argument
    third, second, top = (each if type(each) is Route else None for each in operands)
    if name in ("STORE_ATTR", "DELETE_ATTR"):
        return Store(top, "attribute", argument, _constant(operands[-2]) if name == "STORE_ATTR" else ANY)
    if name in ("STORE_SUBSCR", "DELETE_SUBSCR"):
        key = top or (_constant(operands[-1]) if is_key(operands[-1]) else ANY)
        return Store(second, "item", key, _constant(operands[-3]) if name == "STORE_SUBSCR" else ANY)
    if name == "STORE_SLICE":
        return Store(third, "item", ANY)
    if name == "BINARY_OP" and argument[0].endswith("="):
        return Store(second, "item", ANY)
    if name in ("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR") and (
        argument in _ITEM_SLOTS or argument in _ATTRIBUTE_SLOTS
    ):
        # An override hands its own object on. Elsewhere the object may be an argument.
        owner = Route(code.co_varnames[0]) if code.co_name == argument and code.co_argcount else None
        return Store(owner, "item" if argument in _ITEM_SLOTS else "attribute", ANY)
    if name == "LOAD_ATTR" and argument in _MUTATORS:
        return Store(top, "item", ANY)  # C code may call it, as map() does.
    if name == "LOAD_ATTR" and argument in _WRITING_FUNCTIONS:
        return Store(None, _WRITING_FUNCTIONS[argument], ANY)
    return None


def _constant(operand: Operand) -> Any:
    return operand.value if type(operand) is Constant and is_exact(operand.value) else ANY


class WriteTargets:
    """It errs on the side of too many: a target that is not known stands for every object of its kind."""

    def __init__(self) -> None:
        # Keys and values, by the target's id, or by the kind of store where the target is not known.
        self._stores: defaultdict[int | str, set[tuple[Any, Any]]] = defaultdict(set)
        self._by_code: dict[int, tuple[Stores, object]] = {}
        self._appending: tuple[Any, int] | None = None
        self.appended: dict[int, tuple[Any, list[Any]]] = {}  # by id: an older list or deque, and its new items

    def note_return(self, frame: FrameType) -> bool:
        """True if it read the frame's variables. By now they hold what it wrote to, unless they were assigned twice."""
        code = frame.f_code
        if id(code) not in self._by_code:
            self._by_code[id(code)] = stores_of(code), code
        stores, unsteady = self._by_code[id(code)][0]
        if not stores:
            return False
        scopes = frame.f_locals, frame.f_globals
        for route, kind, key, value in stores:
            key = _value(key, scopes, unsteady) if type(key) is Route else key
            store = key if type(key) in (str, int) else ANY, value
            if kind == "global" or route is None:
                self._stores[id(scopes[1]) if kind == "global" else kind].add(store)
            elif (target := _value(route, scopes, unsteady)) is not MISSING:
                self._add(target, kind, store)
            elif kind == "attribute" or _may_be_container(route, scopes):
                self._stores[kind].add(store)
        return True

    def _add(self, target: Any, kind: str, store: tuple[Any, Any]) -> None:
        # A method that is taken from its class, as `list.append` is, writes to an argument.
        self._stores["item" if any(target is each for each in _CONTAINERS) else id(target)].add(store)
        if kind == "attribute":
            dicts = gc.get_referents(vars(target)) if issubclass(type(target), type) else [own_dict(target)]
            self._stores[id(dicts[0])].add(store)

    def before_builtin(self, builtin: Any, walk: Walk) -> None:
        owner, name = builtin.__self__, builtin.__name__
        if name == "append" and type(owner) in (list, deque) and id(owner) in walk.reached:
            self._appending = owner, len(owner)
        elif type(owner) is ModuleType:
            if name in _WRITING_FUNCTIONS:
                self._stores[_WRITING_FUNCTIONS[name]].add((ANY, ANY))
        elif name in _WRITING_METHODS:
            self._stores[id(owner)].add((ANY, ANY))

    def after_builtin(self) -> None:
        if self._appending is not None:
            (owner, length), self._appending = self._appending, None
            try:
                item = owner[length]
            except IndexError:
                item = MISSING
            if item is MISSING or len(owner) != length + 1:
                self._stores[id(owner)].add((ANY, ANY))
            else:
                self.appended.setdefault(id(owner), (owner, []))[1].append(item)

    def note_bound_builtins(self, walk: Walk) -> None:
        """C code may call these unseen, as `map` and `partial` do."""
        for value in walk.reached.values():
            if type(value) is operator.methodcaller:
                self._stores["item"].add((ANY, ANY))
            function, given = (value.func, value.args) if type(value) is functools.partial else (value, ())
            name = function.__name__ if _is_native(function) else ""
            if name in _WRITING_METHODS or name in _WRITING_FUNCTIONS:
                for target in (getattr(function, "__self__", None), *given[:1]):
                    if id(target) not in self.appended:
                        self._add(target, "attribute", (ANY, ANY))

    def only_appended(self, container: Any) -> list[Any] | None:
        if id(container) not in self.appended or any(type(key) is not str for key, _ in self._stores[id(container)]):
            return None
        return self.appended[id(container)][1]

    def include(self, walk: Walk, watch: Contents, key: Any, value: Any) -> bool:
        """Whether the call ran code that can put this value at this key."""
        place = watch.place
        target = place.identity[1]
        if isinstance(place, Items):
            return target in self.appended or any(type(each) is not str for each, _ in self._stores[target])
        if _match(self._stores[target], key, value):
            return True
        if isinstance(place.holder, defaultdict) and key not in watch.expected:
            return True
        # A backward pass assigns gradients without any Python.
        is_linked = isinstance(place, Linked) and walk.reach.values & set(place.link.triggers) - {key}
        return bool(is_linked) and walk.is_read(watch, key)

    def might_include(self, walk: Walk, watch: Contents, key: Any, value: Any) -> bool:
        """The same, for the code whose target is not known."""
        place = watch.place
        if isinstance(place, Items):
            return any(type(each) is not str for each, _ in self._stores["item"])
        kind = "cell" if isinstance(place, Cell) else "attribute" if place.by_name else "item"
        return walk.is_read(watch, key) and _match(self._stores[kind], key, value)


def _match(stores: set[tuple[Any, Any]], key: Any, value: Any) -> bool:
    keys = (ANY, key) if is_exact(key) else (ANY,)
    values = (ANY, value) if is_exact(value) else (ANY,)
    return bool(stores) if key is WHOLE else any((one, other) in stores for one in keys for other in values)


def _is_native(function: Any) -> bool:
    return type(function) in (BuiltinFunctionType, MethodWrapperType, type(list.append), type(list.__setitem__))


def _may_be_container(route: Route, scopes: Scopes) -> bool:
    """A variable that ends up holding a tensor or a number is taken to have held one all along."""
    if route.variable not in scopes[route.is_global]:
        return False
    last = _value(route, scopes, frozenset())
    return last is MISSING or issubclass(type(last), _CONTAINERS)


def _value(route: Route, scopes: Scopes, unsteady: frozenset[str]) -> Any:
    """Found without running any code. MISSING if that would take some, or if the route may lead elsewhere too."""
    value = MISSING if route.variable in unsteady else scopes[route.is_global].get(route.variable, MISSING)
    if value is MISSING and route.is_global and route.variable not in unsteady:
        value = vars(builtins).get(route.variable, MISSING)
    for step in route.steps:
        key = _value(step, scopes, unsteady) if type(step) is Route else step.value if type(step) is Constant else step
        if value is MISSING or type(key) not in (str, int):
            return MISSING
        value = _attribute(value, step) if type(step) is str else _item(value, key)
    return value


def _item(owner: Any, key: Any) -> Any:
    if issubclass(type(owner), dict):
        return dict.get(owner, key, MISSING)
    is_there = type(owner) in (list, tuple) and type(key) is int and -len(owner) <= key < len(owner)
    return owner[key] if is_there else MISSING


def _attribute(owner: Any, name: str) -> Any:
    if name == "__dict__":
        return MISSING if (attributes := own_dict(owner)) is None else attributes
    value = inspect.getattr_static(owner, name, MISSING)
    if value is MISSING:
        # A `__getattr__` usually serves the entries of a dict, as a module's does.
        tables = [each for each in list((own_dict(owner) or {}).values()) if issubclass(type(each), dict)]
        found = [dict.get(table, name) for table in tables if dict.__contains__(table, name)]
        return found[0] if len(found) == 1 else MISSING
    if type(value) is MemberDescriptorType and not issubclass(type(owner), type):
        try:
            return value.__get__(owner)
        except AttributeError:
            return MISSING
    return MISSING if hasattr(type(value), "__get__") else value
