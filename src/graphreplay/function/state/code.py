"""What a piece of code can name, read from its bytecode."""

import dis
import functools
import re
import sys
from dataclasses import dataclass, field
from types import CodeType

# Ways to reach an attribute without naming it. The first group takes the object as its first argument.
_BY_ARGUMENT = {"getattr", "hasattr", "setattr", "delattr", "vars", "dir"}
_BY_ATTRIBUTE = {"__dict__", "__getattribute__", "__setattr__", "__reduce_ex__", "__reduce__", "__getstate__"}
_UNTRACEABLE = {"attrgetter", "methodcaller", "eval", "exec", "pickle", "dumps"}
REFLECTION = _BY_ARGUMENT | _BY_ATTRIBUTE | _UNTRACEABLE

_ITEM_WRITERS = {
    *("append", "appendleft", "extend", "extendleft", "insert", "pop", "popleft", "popitem", "remove", "clear"),
    *("update", "setdefault", "add", "discard", "sort", "reverse", "rotate", "move_to_end", "set", "reset"),
    *("heappush", "heappop", "setitem", "__setitem__"),
}
_VARIABLE_LOADS = {"LOAD_FAST", "LOAD_FAST_CHECK", "LOAD_FAST_BORROW", "LOAD_DEREF", "LOAD_GLOBAL"}
_NAMED_STORES = {f"{verb}_{kind}" for verb in ("STORE", "DELETE") for kind in ("ATTR", "GLOBAL", "DEREF")}
_FILLER = {"EXTENDED_ARG", "PUSH_NULL", "PRECALL", "NOP", "CACHE"}
_IDENTIFIER = re.compile(r"[^\W\d]\w*")

Step = tuple[str, object]


@dataclass
class CodeFacts:
    lines: dict[str, int] = field(default_factory=dict)  # where each name first appears
    stores: dict[str, int] = field(default_factory=dict)
    names: set[str] = field(default_factory=set)  # attributes, globals, and words in strings
    only_called: set[str] = field(default_factory=set)  # names that only ever stand for a method being called
    globals: set[str] = field(default_factory=set)
    imports: set[str] = field(default_factory=set)
    # Objects whose attributes it reaches by computed names, as (variable, attribute, ...).
    subjects: set[tuple[str, ...]] = field(default_factory=set)
    unknown_subjects: bool = False
    writes_items: bool = False

    @property
    def reflects(self) -> bool:
        return bool(self.subjects) or self.unknown_subjects


@functools.lru_cache(maxsize=8192)
def facts_of(code: CodeType) -> CodeFacts:
    facts = CodeFacts()
    _add_words(code.co_consts, facts.names, skip=code.co_consts[:1] if code.co_name[0] != "<" else ())
    steps: list[Step] = []
    reassigned: set[object] = set()
    for instruction in dis.get_instructions(code):
        line = (instruction.positions and instruction.positions.lineno) or code.co_firstlineno
        for operation, operand in _unfused(instruction):
            steps.append((operation, operand))
            if operation in ("STORE_FAST", "STORE_DEREF", "STORE_GLOBAL"):
                reassigned.add(operand)
            _note(facts, operation, operand, line)
            if operation == "LOAD_METHOD":
                facts.only_called.add(str(operand))
            elif instruction.opcode in dis.hasname:
                facts.names.add(str(operand))
            facts.writes_items |= operation == "BINARY_OP" and instruction.argrepr.endswith("=")
    facts.only_called -= facts.names
    facts.names.update(code.co_names)
    facts.writes_items |= not _ITEM_WRITERS.isdisjoint(code.co_names)
    if not REFLECTION.isdisjoint(code.co_names):
        _find_subjects(steps, reassigned, facts)
    return facts


def _add_words(constants: tuple[object, ...] | frozenset[object], names: set[str], skip: tuple[object, ...]) -> None:
    for constant in constants:
        if isinstance(constant, tuple | frozenset):
            _add_words(constant, names, ())
        elif isinstance(constant, str) and (constant.isidentifier() or _may_hold_names(constant, skip)):
            names.update(_IDENTIFIER.findall(constant))


def _may_hold_names(text: str, docstring: tuple[object, ...]) -> bool:
    """Dotted paths and format strings do. Prose would only add false names."""
    return text not in docstring and (" " not in text or "{" in text)


def _unfused(instruction: dis.Instruction) -> list[Step]:
    name, operand = instruction.opname, instruction.argval
    if name in _FILLER:
        return []
    # From Python 3.12 on, the lowest bit marks a method.
    if name == "LOAD_ATTR" and sys.version_info >= (3, 12) and (instruction.arg or 0) & 1:
        return [("LOAD_METHOD", operand)]
    if "_FAST_" in name and isinstance(operand, tuple):
        return [(f"{verb}_FAST", each) for verb, each in zip(re.findall("LOAD|STORE", name), operand, strict=True)]
    return [(name, operand)]


def _note(facts: CodeFacts, operation: str, operand: object, line: int) -> None:
    if operation in ("STORE_SUBSCR", "DELETE_SUBSCR", "STORE_SLICE"):
        facts.writes_items = True
    if operation == "MATCH_CLASS":
        facts.names.add("__match_args__")
    if not isinstance(operand, str):
        return
    facts.lines.setdefault(operand, line)
    if operation in _NAMED_STORES:
        facts.stores.setdefault(operand, line)
    if operation.endswith("_GLOBAL") or operation == "LOAD_NAME":
        facts.globals.add(operand)
    elif operation == "IMPORT_NAME":
        facts.imports.add(operand)


def _find_subjects(steps: list[Step], reassigned: set[object], facts: CodeFacts) -> None:
    for index, (operation, operand) in enumerate(steps):
        if not operation.startswith("LOAD_") or operation == "LOAD_CONST" or operand not in REFLECTION:
            continue
        subject: tuple[str, ...] = ()
        if operand in _BY_ARGUMENT and operation == "LOAD_GLOBAL":
            subject = _chain(steps, index + 1)
            after = steps[index + 1 + len(subject) :][:3]
            if _names_a_constant(after):
                continue
            if not _is_whole_argument(after):
                subject = ()
        elif operand == "__dict__":
            start = index - 1
            while steps[start][0] == "LOAD_ATTR":
                start -= 1
            subject = _chain(steps, start)[: index - start]
        elif operand in ("eval", "exec") and operation != "LOAD_GLOBAL":
            continue
        if subject and subject[0] not in reassigned:
            facts.subjects.add(subject)
        else:
            facts.unknown_subjects = True


def _chain(steps: list[Step], start: int) -> tuple[str, ...]:
    """The `variable.attribute...` that begins here, if one does."""
    if steps[start][0] not in _VARIABLE_LOADS:
        return ()
    end = start + 1
    while steps[end][0] == "LOAD_ATTR":
        end += 1
    return tuple(str(operand) for _, operand in steps[start:end])


def _is_simple_load(step: Step) -> bool:
    return step[0] in _VARIABLE_LOADS or step[0] in ("LOAD_CONST", "LOAD_SMALL_INT")


def _names_a_constant(after: list[Step]) -> bool:
    if len(after) < 3 or after[0][0] != "LOAD_CONST" or not isinstance(after[0][1], str):
        return False
    return after[1] == ("CALL", 2) or (_is_simple_load(after[1]) and after[2] == ("CALL", 3))


def _is_whole_argument(after: list[Step]) -> bool:
    """False if the expression goes on, as in `layers[i]` or `pick()`.

    Longer ones pass, so the walk opens all that a subject leads to.
    """
    return after[0] == ("CALL", 1) or (_is_simple_load(after[0]) and after[1][0] not in ("BINARY_SUBSCR", "BINARY_OP"))
