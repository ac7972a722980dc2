"""Which expressions an instruction takes as its operands, read backwards through the bytecode."""

import dis
import functools
import re
import sys
from types import CodeType
from typing import NamedTuple

_VARIABLE_LOADS = {"LOAD_FAST", "LOAD_FAST_CHECK", "LOAD_FAST_BORROW", "LOAD_DEREF", "LOAD_GLOBAL"}
_CONSTANT_LOADS = {"LOAD_CONST", "LOAD_SMALL_INT"}
_FILLER = {"EXTENDED_ARG", "PRECALL", "NOP", "CACHE", "NOT_TAKEN"}
_JUMPS = {*dis.hasjrel, *dis.hasjabs}


class Step(NamedTuple):
    """One instruction, or one half of a fused pair, in the same form on every version of Python."""

    operation: str
    operand: object
    offset: int
    line: int
    effect: int  # on the depth of the stack
    jumps: bool
    is_target: bool


class Operand(NamedTuple):
    """A constant, or `variable.attribute...`. Of any other expression, neither is set."""

    constant: object = None
    chain: tuple[str, ...] = ()


UNKNOWN = Operand()


def steps_of(code: CodeType) -> list[Step]:
    steps, is_target = [], False
    for instruction in dis.get_instructions(code):
        is_target |= instruction.is_jump_target
        line = (instruction.positions and instruction.positions.lineno) or code.co_firstlineno
        for operation, operand, effect in _normalized(instruction, code):
            jumps = instruction.opcode in _JUMPS
            steps.append(Step(operation, operand, instruction.offset, line, effect, jumps, is_target))
            is_target = False
    return steps


def _normalized(instruction: dis.Instruction, code: CodeType) -> list[tuple[str, object, int]]:
    name, operand, argument = instruction.opname, instruction.argval, instruction.arg or 0
    if name in _FILLER:
        return []
    if "_FAST_" in name and isinstance(operand, tuple):
        verbs = zip(re.findall("LOAD|STORE", name), operand, strict=True)
        return [(f"{verb}_FAST", each, 1 if verb == "LOAD" else -1) for verb, each in verbs]
    # Python 3.11 shares the effect of a call with the PRECALL before it.
    effect = -argument - 1 if name == "CALL" else dis.stack_effect(instruction.opcode, instruction.arg)
    if name == "LOAD_ATTR" and sys.version_info >= (3, 12) and argument & 1:
        name = "LOAD_METHOD"
    elif name == "BINARY_OP" and instruction.argrepr == "[]":
        name = "BINARY_SUBSCR"
    elif instruction.opcode in dis.hasconst:
        operand = code.co_consts[argument]
    return [(name, operand, effect)]


def operands_before(steps: list[Step], index: int, count: int) -> tuple[list[Operand], int]:
    """The topmost values on the stack at this step, and the step at which they start, or -1 if that is unsure."""
    found: list[Operand] = []
    stop = index
    while len(found) < count:
        start = _start_of_expression(steps, stop)
        if start < 0:
            return [UNKNOWN] * (count - len(found)) + found, -1
        found.insert(0, _operand(steps[start:stop]))
        stop = start
    return found, stop


def _start_of_expression(steps: list[Step], stop: int) -> int:
    """Only in straight code that assigns nothing is a value sure to come from the steps just before."""
    depth = 0
    for index in range(stop - 1, -1, -1):
        step = steps[index]
        if steps[index + 1].is_target or step.jumps or step.operation.startswith(("STORE_", "SWAP", "COPY")):
            break
        depth += step.effect
        if depth >= 1:
            return index if depth == 1 else -1
    return -1


def _operand(steps: list[Step]) -> Operand:
    first, *rest = steps
    if first.operation in _CONSTANT_LOADS and not rest:
        return Operand(constant=first.operand)
    if first.operation in _VARIABLE_LOADS and all(step.operation == "LOAD_ATTR" for step in rest):
        return Operand(chain=tuple(str(step.operand) for step in steps))
    return UNKNOWN


def arguments_of(steps: list[Step], index: int) -> tuple[list[Operand], int]:
    """As `operands_before`, for a call. One with keywords or stars has a single unknown argument."""
    call = steps[index]
    if call.operation != "CALL" or not isinstance(call.operand, int) or steps[index - 1].operation == "KW_NAMES":
        return [UNKNOWN], -1
    return operands_before(steps, index, call.operand)


class CallSite(NamedTuple):
    arguments: list[Operand]
    runs_code: bool  # working out the arguments calls something, which may change what an earlier one stands for


@functools.lru_cache(maxsize=1024)
def call_sites(code: CodeType) -> dict[int, CallSite]:
    """By the offset of the instruction."""
    steps, sites = steps_of(code), {}
    for index, step in enumerate(steps):
        if step.operation == "CALL":
            arguments, start = arguments_of(steps, index)
            runs_code = start < 0 or any(each.operation.startswith("CALL") for each in steps[start:index])
            sites[step.offset] = CallSite(arguments, runs_code)
    return sites
