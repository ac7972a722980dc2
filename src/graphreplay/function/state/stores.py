"""What a piece of code may assign to, read from its bytecode."""

import functools
from types import CodeType
from typing import Any, NamedTuple

from graphreplay.function.state.bytecode import (
    Constant,
    Instruction,
    Operand,
    Route,
    instructions_of,
    is_key,
    variable_access,
)
from graphreplay.function.values.constants import is_exact

ANY: Any = object()


class Store(NamedTuple):
    """The `target` is None where it is no Route. The `key` may be a Route. Key and value are constants, or ANY."""

    target: Route | None
    kind: str  # "attribute", "item", "global" or "cell"
    key: Any
    value: Any = ANY


class Stores(NamedTuple):
    stores: frozenset[Store]
    unsteady: frozenset[str]  # variables that may hold several values in one call


MUTATORS = frozenset({
    *("append", "appendleft", "extend", "extendleft", "insert", "pop", "popleft", "popitem", "remove", "clear"),
    *("update", "setdefault", "add", "discard", "sort", "reverse", "rotate", "move_to_end", "set", "reset"),
    *("difference_update", "intersection_update", "symmetric_difference_update"),
})  # fmt: skip
# No profile event shows a call of these.
ITEM_SLOTS = frozenset({"__setitem__", "__delitem__", "__iadd__", "__imul__", "__ior__", "__iand__", "__isub__"})
ATTRIBUTE_SLOTS = frozenset({"__setattr__", "__delattr__", "__set__", "__delete__"})
# C functions that write to an argument, which no profile event shows.
WRITING_FUNCTIONS = {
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
        verb, scope = variable_access(instruction.operation)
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


def _store_at(instruction: Instruction, operands: list[Operand], code: CodeType) -> Store | None:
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
        argument in ITEM_SLOTS or argument in ATTRIBUTE_SLOTS
    ):
        # An override hands its own object on. Elsewhere the object may be an argument.
        owner = Route(code.co_varnames[0]) if code.co_name == argument and code.co_argcount else None
        return Store(owner, "item" if argument in ITEM_SLOTS else "attribute", ANY)
    if name == "LOAD_ATTR" and argument in MUTATORS:
        return Store(top, "item", ANY)  # C code may call it, as map() does.
    if name == "LOAD_ATTR" and argument in WRITING_FUNCTIONS:
        return Store(None, WRITING_FUNCTIONS[argument], ANY)
    return None


def _constant(operand: Operand) -> Any:
    return operand.value if type(operand) is Constant and is_exact(operand.value) else ANY
