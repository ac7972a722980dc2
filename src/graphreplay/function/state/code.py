"""What a piece of code can name, read from its bytecode."""

import dataclasses
import functools
import re
import sys
from collections.abc import Iterable
from dataclasses import dataclass, field
from types import CodeType, FrameType
from typing import NamedTuple

from graphreplay.function.state.bytecode import BytecodeOp, Operand, Route, StackItem, instructions_of
from graphreplay.function.state.watches import Path
from graphreplay.reasons import GENERATED, Origin, Reason, origin_of_file, reason_among, reason_at, stack_places

# Ways to reach an attribute without naming it. The observer sees calls of the first group, but none of the second.
BY_ARGUMENT = {"getattr", "hasattr", "setattr", "delattr", "vars", "dir"}
_SLOTS = {"__getattribute__": 1, "__setattr__": 2, "__delattr__": 1}  # with the name's position from the end
_UNTRACEABLE = {"attrgetter", "methodcaller", "eval", "exec"}
REFLECTION = {*BY_ARGUMENT, *_SLOTS, *_UNTRACEABLE, "__dict__"}

_NAMED_STORES = {f"{verb}_{kind}" for verb in ("STORE", "DELETE") for kind in ("ATTR", "GLOBAL", "DEREF")}
_ATTRIBUTE_LOADS = ("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR")
_GLOBAL_LOADS = ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS")
_NAMING = {
    *(*_GLOBAL_LOADS, "LOAD_ATTR", "LOAD_SUPER_ATTR", "IMPORT_NAME", "IMPORT_FROM"),
    *(f"{verb}_{kind}" for verb in ("STORE", "DELETE") for kind in ("ATTR", "GLOBAL", "NAME")),
}
# With how many operands they have.
_WHOLE_USES = {"COMPARE_OP": 2, "CONTAINS_OP": 2, "FORMAT_VALUE": 1, "FORMAT_SIMPLE": 1, "CONVERT_VALUE": 1}
_SHOWING = {"repr", "str", "ascii", "format"}
_IDENTIFIER = re.compile(r"[^\W\d]\w*")


class CallSite(NamedTuple):
    arguments: list[Operand]
    runs_code: bool  # working out the arguments calls something, which may change what an earlier one stands for
    callee: list[int]  # the instructions that load what is called


@dataclass
class CodeFacts:
    lines: dict[str, int] = field(default_factory=dict)  # where each name first appears
    stores: dict[str, int] = field(default_factory=dict)
    names: set[str] = field(default_factory=set)  # attributes, globals, and words in strings
    only_called: set[str] = field(default_factory=set)  # names that only ever stand for a method being called
    globals: set[str] = field(default_factory=set)
    imports: set[str] = field(default_factory=set)
    # Reflection that makes no visible call, as (object, name). Both have their values when the code starts.
    lookups: list[tuple[Operand, Operand]] = field(default_factory=list)
    module_keys: list[Operand] = field(default_factory=list)  # what it looks up in sys.modules, likewise


@functools.lru_cache(maxsize=8192)
def facts_of(code: CodeType) -> CodeFacts:
    facts, instructions = CodeFacts(), instructions_of(code)
    for instruction in instructions:
        _note(facts, instruction)
    facts.only_called -= facts.names
    facts.names.update(code.co_names)
    if not REFLECTION.isdisjoint(code.co_names):
        facts.lookups = [(_at_entry(subject, code), _at_entry(name, code)) for subject, name in _find_lookups(code)]
    if "modules" in code.co_names:
        facts.module_keys = [_at_entry(key, code) for key in _find_module_keys(code)]
    return facts


@functools.lru_cache(maxsize=1024)
def compared_or_shown(code: CodeType) -> list[Operand]:
    """What it compares or turns into text, where that has its value when the code starts."""
    found = [x.operand for each in instructions_of(code) for x in each.top(_WHOLE_USES.get(each.operation, 0))]
    if not _SHOWING.isdisjoint(code.co_names):
        found += [argument for site in call_sites(code).values() for argument in site.arguments]
    return [each for each in dict.fromkeys(x for x in found if type(x) is Route) if _at_entry(each, code)]


def words_in(text: str) -> list[str]:
    return _IDENTIFIER.findall(text)


def _add_words(constants: Iterable[object], names: set[str]) -> None:
    for constant in constants:
        if isinstance(constant, tuple | frozenset):
            _add_words(constant, names)
        # Dotted paths and format strings hold names. Prose would only add false ones.
        elif isinstance(constant, str) and (" " not in constant or "{" in constant):
            names.update(words_in(constant))


def _note(facts: CodeFacts, instruction: BytecodeOp) -> None:
    operation, argument = instruction.operation, instruction.argument
    if operation in ("LOAD_CONST", "RETURN_CONST", "KW_NAMES"):  # a function's docstring is never loaded
        _add_words([argument], facts.names)
    elif operation == "MATCH_CLASS":
        facts.names.add("__match_args__")
    if not isinstance(argument, str):
        return
    facts.lines.setdefault(argument, instruction.line)
    if operation == "LOAD_METHOD":
        facts.only_called.add(argument)
    elif operation in _NAMING:
        facts.names.add(argument)
    if operation in _NAMED_STORES:
        facts.stores.setdefault(argument, instruction.line)
    if operation.endswith("_GLOBAL") or operation in _GLOBAL_LOADS:
        facts.globals.add(argument)
    elif operation == "IMPORT_NAME":
        facts.imports.add(argument)


@functools.lru_cache(maxsize=1024)
def call_sites(code: CodeType) -> dict[int, CallSite]:
    """By the offset of the instruction. Calls with keywords or stars are left out."""
    instructions, sites = instructions_of(code), {}
    for index, call in enumerate(instructions):
        if call.operation == "CALL" and instructions[index - 1].operation != "KW_NAMES":
            items = call.top(call.argument + 2)
            start = max(each.producer for each in items[:2])
            between = [each.operation for each in instructions[start + 1 : index]] if start >= 0 else ["CALL"]
            arguments = [_unless_assigned(each, instructions, index) for each in items[2:]]
            runs_code = any(each.startswith("CALL") for each in between)
            sites[call.offset] = CallSite(arguments, runs_code, [each.producer for each in items[:2]])
    return sites


def _unless_assigned(item: StackItem, instructions: list[BytecodeOp], index: int) -> Operand:
    """None if a variable was assigned after the operand was loaded, as in `f(a, a := b)`."""
    since = instructions[item.producer : index] if item.operand else ()
    return None if any(each.operation.startswith("STORE_") for each in since) else item.operand


def _at_entry(operand: Operand, code: CodeType) -> Operand:
    """Unknown if the code assigns any part of it."""
    if type(operand) is Route:
        for each in instructions_of(code):
            parts = operand.steps if each.operation == "STORE_ATTR" else (operand.variable,)
            if each.operation.startswith("STORE_") and each.argument in parts:
                return None
    return operand


def _calls_by_callee(code: CodeType) -> dict[int, list[Operand]]:
    return {index: site.arguments for site in call_sites(code).values() for index in site.callee}


def _find_lookups(code: CodeType) -> Iterable[tuple[Operand, Operand]]:
    calls, instructions = _calls_by_callee(code), instructions_of(code)
    for index, each in enumerate(instructions):
        name, is_attribute = each.argument, each.operation in _ATTRIBUTE_LOADS
        if not (is_attribute or each.operation in _GLOBAL_LOADS) or name not in REFLECTION:
            continue
        if name == "__dict__":
            yield None if each.operation == "LOAD_SUPER_ATTR" else each.top(1)[0].operand, None
        elif name in _SLOTS:
            arguments, position = calls.get(index, []), _SLOTS[name]
            key = arguments[-position] if len(arguments) >= position else None
            if len(arguments) > position:
                yield arguments[0], key
            elif arguments and code.co_argcount and _follows_super(instructions, index):
                yield Route(code.co_varnames[0]), key
            else:
                yield None, key
        elif name in BY_ARGUMENT:
            # A function that is passed on, as to map() or reduce(), is called from C.
            is_called = each.effect == 2 or index in calls
            if not is_called and (name == "getattr" or not is_attribute):
                yield None, None
        elif not (is_attribute and name in ("eval", "exec")):
            yield None, None


def _follows_super(instructions: list[BytecodeOp], index: int) -> bool:
    """Whether the attribute is asked of `super()`."""
    before = [each.argument for each in instructions[max(index - 3, 0) : index]]
    return before[-2:] == ["super", 0] or before[:2] == ["super", "__class__"]


def _find_module_keys(code: CodeType) -> Iterable[Operand]:
    """One for each mention of `sys.modules`."""
    calls, instructions, keys = _calls_by_callee(code), instructions_of(code), {}
    for index, each in enumerate(instructions):
        if each.operation in ("BINARY_SUBSCR", "CONTAINS_OP"):
            table, key = each.top(2)[:: 1 if each.operation == "BINARY_SUBSCR" else -1]
            keys[table.producer] = key.operand
        elif each.argument == "get" and calls.get(index):
            keys[index - 1] = calls[index][0]
    for index, each in enumerate(instructions):
        if each[:2] == ("LOAD_ATTR", "modules") and str(instructions[index - 1].argument).endswith("sys"):
            yield keys.get(index)


def blame(
    kind: str, message: str, path: Path, ran: list[CodeType], frame: FrameType | None = None, fix: str | None = None
) -> Reason:
    """A reason about a piece of state, placed at the line of the user's code that assigns or names it."""
    if fix is not None:
        return dataclasses.replace(blame(kind, message, path, ran, frame), fix=fix)
    codes = [code for code in ran if origin_of_file(code.co_filename) is Origin.USER]
    codes = [code for code in codes if code.co_filename != GENERATED]
    while isinstance(path, tuple):
        path, _, name = path
        if isinstance(name, str):
            stores = [(code, facts_of(code).stores) for code in codes]
            for code, lines in stores + [(code, facts_of(code).lines) for code in codes]:
                if name in lines:
                    return reason_at(kind, message, code.co_filename, lines[name])
    definitions = [(code.co_filename, facts_of(code).lines.get(path, code.co_firstlineno)) for code in codes[:1]]
    return reason_among(kind, message, definitions or stack_places(frame or sys._getframe()))
