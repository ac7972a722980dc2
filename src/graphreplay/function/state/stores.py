"""What a piece of code may assign to, read from its bytecode."""

import dis
import functools
import re
from types import CodeType
from typing import Any, NamedTuple

from graphreplay.function.values.constants import is_exact

ANY: Any = object()


class Step(NamedTuple):
    is_item: bool
    key: Any


class Route(NamedTuple):
    """An expression such as `variable.attribute["key"]`."""

    variable: str
    steps: tuple[Step, ...] = ()
    is_global: bool = False


class Store(NamedTuple):
    """The `target` is None where it is no Route. The `key` may be a Route. Key and value are constants, or ANY."""

    target: Route | None
    kind: str  # "attribute", "item", "global" or "cell"
    key: Any
    value: Any = ANY


class Stores(NamedTuple):
    stores: frozenset[Store]
    unsteady: frozenset[str]  # variables that may hold several values in one call


class _Constant(NamedTuple):
    value: Any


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

_VARIABLE = re.compile("(LOAD|STORE|DELETE)_(FAST|DEREF|GLOBAL|NAME)")
_NO_EFFECT = {"EXTENDED_ARG", "NOP", "RESUME", "NOT_TAKEN", "KW_NAMES"}


@functools.lru_cache(maxsize=8192)
def stores_of(code: CodeType) -> Stores:
    """Follows the stack through straight code. Whatever it loses track of is None, and so could be anything."""
    instructions = list(dis.get_instructions(code))
    loops = [range(each.argval, each.offset) for each in instructions if "JUMP_BACKWARD" in each.opname]
    parameters = code.co_argcount + code.co_kwonlyargcount + (code.co_flags & 0b1100).bit_count()
    assigned, unsteady = set(code.co_varnames[:parameters]), set()
    stores: set[Store] = set()
    stack: list[Any] = []
    for instruction in instructions:
        name, operand = instruction.opname, instruction.argval
        # Padded, so that it can be popped beyond what is known.
        stack = [None] * 4 + ([] if instruction.is_jump_target else stack[-16:])
        if found := _VARIABLE.findall(name):
            variables = operand if type(operand) is tuple else (operand,)
            for (verb, scope), variable in zip(found, variables, strict=True):
                if verb == "LOAD":
                    stack.append(Route(variable, (), scope == "GLOBAL"))
                    continue
                value = _constant(stack.pop()) if verb == "STORE" else ANY
                if variable in assigned or scope != "FAST" or any(instruction.offset in loop for loop in loops):
                    unsteady.add(variable)
                assigned.add(variable)
                if scope in ("GLOBAL", "NAME") or variable in code.co_freevars:
                    stores.add(Store(None, "cell" if scope == "DEREF" else "global", variable, value))
        elif name not in _NO_EFFECT:
            stores.update(_stores_at(instruction, stack, code))
            _advance(instruction, stack)
    return Stores(frozenset(stores), frozenset(unsteady))


def _stores_at(instruction: dis.Instruction, stack: list[Any], code: CodeType) -> list[Store]:
    name, operand = instruction.opname, instruction.argval
    top, second, third = (each if type(each) is Route else None for each in stack[:-4:-1])
    if name in ("STORE_ATTR", "DELETE_ATTR"):
        return [Store(top, "attribute", operand, _constant(stack[-2]) if name == "STORE_ATTR" else ANY)]
    if name in ("STORE_SUBSCR", "DELETE_SUBSCR"):
        return [Store(second, "item", _key(stack[-1]), _constant(stack[-3]) if name == "STORE_SUBSCR" else ANY)]
    if name == "STORE_SLICE":
        return [Store(third, "item", ANY)]
    if name == "BINARY_OP" and instruction.argrepr.endswith("="):
        return [Store(second, "item", ANY)]
    if name in ("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR"):
        if operand in ITEM_SLOTS or operand in ATTRIBUTE_SLOTS:
            # An override hands its own object on. Elsewhere the object may be an argument.
            owner = Route(code.co_varnames[0]) if code.co_name == operand and code.co_argcount else None
            return [Store(owner, "item" if operand in ITEM_SLOTS else "attribute", ANY)]
        if operand in MUTATORS and name == "LOAD_ATTR" and not _loads_method(instruction):
            return [Store(top, "item", ANY)]  # C code may call it, as map() does.
        if operand in WRITING_FUNCTIONS and name == "LOAD_ATTR" and not _loads_method(instruction):
            return [Store(None, WRITING_FUNCTIONS[operand], ANY)]
    return []


def _advance(instruction: dis.Instruction, stack: list[Any]) -> None:
    name, operand = instruction.opname, instruction.argval
    if name in ("LOAD_CONST", "LOAD_SMALL_INT"):
        stack.append(_Constant(operand))
    elif name == "LOAD_ATTR" and not _loads_method(instruction):
        stack.append(_further(stack.pop(), Step(False, operand)))
    elif name == "BINARY_SUBSCR" or (name == "BINARY_OP" and instruction.argrepr == "[]"):
        key = _key(stack.pop())
        stack.append(_further(stack.pop(), Step(True, key)))
    elif name == "COPY" and operand <= len(stack):
        stack.append(stack[-operand])
    elif name == "SWAP" and operand <= len(stack):
        stack[-1], stack[-operand] = stack[-operand], stack[-1]
    elif name == "BINARY_OP":
        stack[-2:] = [None]
    else:
        stack.clear()


def _loads_method(instruction: dis.Instruction) -> bool:
    return dis.stack_effect(instruction.opcode, instruction.arg) > 0


def _constant(value: Any) -> Any:
    return value.value if type(value) is _Constant and is_exact(value.value) else ANY


def _key(value: Any) -> Any:
    if type(value) is _Constant and type(value.value) in (str, int):
        return value.value
    return value if type(value) is Route else ANY


def _further(route: Any, step: Step) -> Route | None:
    return route._replace(steps=(*route.steps, step)) if type(route) is Route and step.key is not ANY else None
