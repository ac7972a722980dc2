"""What a piece of code can name, read from its bytecode."""

import functools
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from types import CodeType

from graphreplay.function.state.operands import UNKNOWN, Operand, Step, arguments_of, operands_before, steps_of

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
_IDENTIFIER = re.compile(r"[^\W\d]\w*")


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
    facts, steps = CodeFacts(), steps_of(code)
    for step in steps:
        _note(facts, step)
    facts.only_called -= facts.names
    facts.names.update(code.co_names)
    if not REFLECTION.isdisjoint(code.co_names):
        facts.lookups = [
            (_at_entry(subject, steps), _at_entry(name, steps)) for subject, name in _find_lookups(code, steps)
        ]
    if "modules" in code.co_names:
        facts.module_keys = [_at_entry(key, steps) for key in _find_module_keys(steps)]
    return facts


def words_in(text: str) -> list[str]:
    return _IDENTIFIER.findall(text)


def _add_words(constants: Iterable[object], names: set[str]) -> None:
    for constant in constants:
        if isinstance(constant, tuple | frozenset):
            _add_words(constant, names)
        # Dotted paths and format strings hold names. Prose would only add false ones.
        elif isinstance(constant, str) and (" " not in constant or "{" in constant):
            names.update(words_in(constant))


def _note(facts: CodeFacts, step: Step) -> None:
    operation, operand = step.operation, step.operand
    if operation in ("LOAD_CONST", "RETURN_CONST", "KW_NAMES"):  # a function's docstring is never loaded
        _add_words([operand], facts.names)
    elif operation == "MATCH_CLASS":
        facts.names.add("__match_args__")
    if not isinstance(operand, str):
        return
    facts.lines.setdefault(operand, step.line)
    if operation == "LOAD_METHOD":
        facts.only_called.add(operand)
    elif operation in _NAMING:
        facts.names.add(operand)
    if operation in _NAMED_STORES:
        facts.stores.setdefault(operand, step.line)
    if operation.endswith("_GLOBAL") or operation in _GLOBAL_LOADS:
        facts.globals.add(operand)
    elif operation == "IMPORT_NAME":
        facts.imports.add(operand)


def _at_entry(operand: Operand, steps: list[Step]) -> Operand:
    """Unknown if the code assigns any part of it."""
    variable, attributes = operand.chain[:1], operand.chain[1:]
    for step in steps if variable else ():
        if step.operation.startswith("STORE_") and step.operand in (
            attributes if step.operation == "STORE_ATTR" else variable
        ):
            return UNKNOWN
    return operand


def _calls_by_callee(steps: list[Step]) -> dict[int, list[Operand]]:
    """The arguments of calls, by the last step of the expression that is called."""
    calls = {}
    for index, step in enumerate(steps):
        if step.operation == "CALL":
            arguments, start = arguments_of(steps, index)
            if start > 0 and not steps[start].is_target:
                calls[start - 1 - (steps[start - 1].operation == "PUSH_NULL")] = arguments
    return calls


def _find_lookups(code: CodeType, steps: list[Step]) -> Iterable[tuple[Operand, Operand]]:
    calls = _calls_by_callee(steps)
    for index, step in enumerate(steps):
        name, is_attribute = step.operand, step.operation in _ATTRIBUTE_LOADS
        if not (is_attribute or step.operation in _GLOBAL_LOADS) or name not in REFLECTION:
            continue
        if name == "__dict__":
            receiver = UNKNOWN if step.operation == "LOAD_SUPER_ATTR" else operands_before(steps, index, 1)[0][0]
            yield receiver, UNKNOWN
        elif name in _SLOTS:
            arguments, position = calls.get(index, []), _SLOTS[str(name)]
            key = arguments[-position] if len(arguments) >= position else UNKNOWN
            if len(arguments) > position:
                yield arguments[0], key
            elif arguments and code.co_argcount and _follows_super(steps, index):
                yield Operand(chain=code.co_varnames[:1]), key
            else:
                yield UNKNOWN, key
        elif name in BY_ARGUMENT:
            # A function that is passed on, as to map() or reduce(), is called from C.
            is_called = step.effect == 2 or index in calls
            if not is_called and (name == "getattr" or not is_attribute):
                yield UNKNOWN, UNKNOWN
        elif not (is_attribute and name in ("eval", "exec")):
            yield UNKNOWN, UNKNOWN


def _follows_super(steps: list[Step], index: int) -> bool:
    """Whether the attribute is asked of `super()`."""
    before = [step.operand for step in steps[max(index - 3, 0) : index]]
    return before[-2:] == ["super", 0] or before[:2] == ["super", "__class__"]


def _find_module_keys(steps: list[Step]) -> Iterable[Operand]:
    """One for each mention of `sys.modules`."""
    calls, keys = _calls_by_callee(steps), {}
    for index, step in enumerate(steps):
        if step.operation == "BINARY_SUBSCR":
            (key,), start = operands_before(steps, index, 1)
            keys[start - 1] = key
        elif step.operation == "CONTAINS_OP":
            keys[index - 1] = operands_before(steps, index, 2)[0][0]
        elif step.operand == "get" and calls.get(index):
            keys[index - 1] = calls[index][0]
    for index, step in enumerate(steps):
        if step[:2] == ("LOAD_ATTR", "modules") and str(steps[index - 1].operand).endswith("sys"):
            yield keys.get(index, UNKNOWN)
