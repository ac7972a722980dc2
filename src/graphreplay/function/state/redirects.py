"""Giving the functions that a capture runs code in which some calls go to other functions.

`float(x)` and `math.exp(x)` must return plain numbers, so a stand-in cannot follow them by itself. The replacements
take the place of the instructions that load such a function, so no variable changes, and any thread can run the code.
"""

import builtins
import contextlib
import dis
import sys
from collections.abc import Callable, Iterator, Mapping
from types import CodeType, FunctionType, ModuleType
from typing import Any

from graphreplay.function.state.bytecode import instructions_of
from graphreplay.function.state.code import call_sites
from graphreplay.function.state.walk import Walk
from graphreplay.ir.source import Original
from graphreplay.reasons import Origin, origin_of_file

Replacements = Mapping[int, Callable[..., Any]]  # by the ids of the functions that they stand for

_ATTRIBUTE_LOADS = ("LOAD_ATTR", "LOAD_METHOD")
_NULL_COMES_FIRST = sys.version_info < (3, 13)


@contextlib.contextmanager
def redirected(walk: Walk, replacements: Replacements) -> Iterator[None]:
    """In the functions that the walk has reached, and that it expects to run."""
    arrays, swapped = walk.arrays, []
    # A compiler would compile the new code again.
    is_compiled = any(map(arrays.source_of, walk.codes))
    for_libraries = {key: each for key, each in replacements.items() if key != id(type)}
    try:
        for function in () if is_compiled else list(walk.reached.values()):
            if (
                type(function) is not FunctionType
                or (id(code := function.__code__), id(function.__globals__)) not in walk.ran
            ):
                continue
            origin = origin_of_file(code.co_filename)
            if origin is Origin.USER or (origin is Origin.LIBRARY and code not in arrays.attribute_code):
                new = _redirect(code, function.__globals__, replacements if origin is Origin.USER else for_libraries)
                if new is not code:
                    swapped.append((function, code, new))
                    function.__code__ = new
        yield
    finally:
        for function, code, new in swapped:
            if function.__code__ is new:
                function.__code__ = code


def _redirect(code: CodeType, variables: dict[str, Any], replacements: Replacements) -> CodeType:
    """The new code has the same offsets and lines."""
    constants = [_redirect(x, variables, replacements) if type(x) is CodeType else x for x in code.co_consts]
    has_changed, raw = (
        any(new is not old for new, old in zip(constants, code.co_consts, strict=True)),
        bytearray(code.co_code),
    )
    for start, end, pushes_null, function in _loads_of_callees(code, variables):
        if id(function) in replacements and (function is not type or _has_one_argument(code, start, end)):
            load = [("EXTENDED_ARG", len(constants) >> 8), ("LOAD_CONST", len(constants) & 0xFF)]
            null = [("PUSH_NULL", 0)] * pushes_null
            ops = null + load if _NULL_COMES_FIRST else load + null
            ops += [("NOP", 0)] * ((end - start) // 2 - len(ops))
            raw[start:end] = (byte for name, argument in ops for byte in (dis.opmap[name], argument))
            constants.append(replacements[id(function)])
            has_changed = True
    return code.replace(co_code=bytes(raw), co_consts=(*constants, Original(code))) if has_changed else code


def _loads_of_callees(code: CodeType, variables: dict[str, Any]) -> Iterator[tuple[int, int, bool, Any]]:
    """For `name(...)` and `module.name(...)`: the offsets around the load, whether it pushes a NULL, and the value."""
    ops = [each for each in dis.get_instructions(code) if each.opname != "EXTENDED_ARG"]
    raw = code.co_code

    def start_of(index: int) -> int:
        offset = ops[index].offset
        while offset and raw[offset - 2] == dis.EXTENDED_ARG:
            offset -= 2
        return offset

    targets = {each.offset for each in dis.get_instructions(code) if each.is_jump_target}
    for first, load in enumerate(ops):
        if load.opname != "LOAD_GLOBAL":
            continue
        value, after = variables.get(load.argval, vars(builtins).get(load.argval)), first + 1
        if type(value) is ModuleType and ops[after].opname in _ATTRIBUTE_LOADS and start_of(after) not in targets:
            value, after = vars(value).get(ops[after].argval), after + 1
        pushes_null = sum(dis.stack_effect(each.opcode, each.arg) for each in ops[first:after]) == 2
        following = ops[after].opname
        if following not in _ATTRIBUTE_LOADS if pushes_null else following == "PUSH_NULL" and not _NULL_COMES_FIRST:
            yield start_of(first), start_of(after), pushes_null, value


def _has_one_argument(code: CodeType, start: int, end: int) -> bool:
    ops, sites = instructions_of(code), call_sites(code).values()
    return any(start <= ops[index].offset < end for x in sites if len(x.arguments) == 1 for index in x.callee)
