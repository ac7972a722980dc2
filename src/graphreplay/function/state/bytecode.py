"""Reads bytecode into one form for every version of Python, with what is known of each instruction's operands."""

import dis
import functools
import re
from types import CodeType
from typing import Any, NamedTuple

_VARIABLE = re.compile("(LOAD|STORE|DELETE)_(FAST|DEREF|GLOBAL|NAME)")
_FILLER = {"EXTENDED_ARG", "PRECALL", "NOP", "CACHE", "NOT_TAKEN", "RESUME"}
_JUMPS = {*dis.hasjrel, *dis.hasjabs}
_ONLY_PUSH = ("PUSH_NULL", "BUILD_", "LOAD_CLOSURE", "LOAD_COMMON_CONSTANT")


class Constant(NamedTuple):
    value: Any


class Route(NamedTuple):
    """An expression such as `variable.attribute["key"]`. A step is an attribute's name, or an item's key."""

    variable: str
    steps: tuple["str | Constant | Route", ...] = ()
    is_global: bool = False


Operand = Constant | Route | None  # None for any other expression


class StackItem(NamedTuple):
    operand: Operand
    producer: int  # the index of the instruction that left it there, or -1 if that is not known


class BytecodeOp(NamedTuple):
    """One instruction, or one half of a fused pair."""

    operation: str
    argument: Any
    offset: int
    line: int
    effect: int  # on the depth of the stack
    stack: tuple[StackItem, ...]  # before it runs. Only straight code is followed, so the bottom may be missing.

    @property
    def access(self) -> tuple[str, str]:
        """Such as ("STORE", "GLOBAL"). Both are empty for an operation that is on no variable."""
        found = _VARIABLE.match(self.operation)
        return (found[1], found[2]) if found else ("", "")

    def top(self, count: int) -> tuple[StackItem, ...]:
        """The topmost comes last."""
        return ((StackItem(None, -1),) * count + self.stack)[len(self.stack) :]


@functools.lru_cache(maxsize=64)  # Several readers ask for the same code, one soon after another.
def instructions_of(code: CodeType) -> list[BytecodeOp]:
    found: list[BytecodeOp] = []
    stack: tuple[StackItem, ...] = ()
    for each in dis.get_instructions(code):
        if each.is_jump_target:
            stack = ()
        line = (each.positions and each.positions.lineno) or code.co_firstlineno
        for operation, argument, effect in _normalized(each, code):
            found.append(BytecodeOp(operation, argument, each.offset, line, effect, stack))
            stack = () if each.opcode in _JUMPS else _stack_after(found[-1], len(found) - 1)
    return found


def _normalized(instruction: dis.Instruction, code: CodeType) -> list[tuple[str, Any, int]]:
    name, argument, number = instruction.opname, instruction.argval, instruction.arg or 0
    if name in _FILLER:
        return []
    if "_FAST_" in name and isinstance(argument, tuple):
        verbs = zip(re.findall("LOAD|STORE", name), argument, strict=True)
        return [(f"{verb}_FAST", each, 1 if verb == "LOAD" else -1) for verb, each in verbs]
    # Python 3.11 shares the effect of a call with the PRECALL before it.
    effect = -number - 1 if name == "CALL" else dis.stack_effect(instruction.opcode, instruction.arg)
    if name == "LOAD_ATTR" and effect > 0:
        name = "LOAD_METHOD"
    elif name == "BINARY_OP":
        name, argument = ("BINARY_SUBSCR", None) if instruction.argrepr == "[]" else (name, (instruction.argrepr,))
    elif name == "LOAD_SMALL_INT":
        name = "LOAD_CONST"
    elif instruction.opcode in dis.hasconst:
        argument = code.co_consts[number]
    return [(name, argument, effect)]


def _stack_after(instruction: BytecodeOp, index: int) -> tuple[StackItem, ...]:
    operation, argument, _, _, effect, stack = instruction
    verb, scope = instruction.access
    results: list[Operand]
    if operation == "COPY":
        return (*stack, instruction.top(argument)[0])
    if operation == "SWAP":
        first, *between, last = instruction.top(argument)
        return (*stack[:-argument], last, *between, first)
    if verb == "LOAD":
        results = [None] * (effect - 1) + [Route(argument, (), scope == "GLOBAL")]
    elif verb or operation == "KW_NAMES":
        results = []
    elif operation == "LOAD_CONST":
        results = [Constant(argument)]
    elif operation == "LOAD_ATTR":
        results = [_further(instruction.top(1)[0].operand, argument)]
    elif operation == "BINARY_SUBSCR":
        owner, key = (each.operand for each in instruction.top(2))
        results = [_further(owner, key) if is_key(key) else None]
    elif effect > 0 and operation.startswith(_ONLY_PUSH):
        results = [None] * effect
    else:
        # Only the net effect is known. At worst it has replaced one more value than that.
        results = [None] * (2 if operation == "LOAD_SUPER_ATTR" and effect == -1 else max(effect, 0) + 1)
    kept = max(len(stack) + effect - len(results), 0)
    return (*stack[:kept], *(StackItem(each, index) for each in results))


def is_key(operand: Operand) -> bool:
    return type(operand) is Route or (type(operand) is Constant and type(operand.value) in (str, int))


def _further(route: Operand, step: Any) -> Route | None:
    return route._replace(steps=(*route.steps, step)) if type(route) is Route else None
