"""Which arguments a Triton kernel writes, according to the text of its IR."""

import re
from collections import defaultdict

_STATEMENT = re.compile(r'\s*(?:%[^=]*= )?"?([\w.]+|\^)')
_STRING, _NAME, _ARGUMENT = re.compile(r'"[^"]*"'), re.compile(r"%[\w.$-]+"), re.compile(r"(%[\w.$-]+): (\S+)")
_POINTER = "!tt.ptr"
# The place of the address among a statement's names.
_STORES = {"tt.store": 0, "tt.atomic_rmw": 1, "tt.atomic_cas": 1}
_CONTROL = re.compile(r"scf\.(for|if|yield)|cf\.(cond_)?br|\^")
_DERIVES = re.compile(
    r"tt\.(addptr|splat|unsplat|broadcast|expand_dims|reshape|trans|bitcast)|arith\.select|ub\.poison"
)
# These leave out all that could make up an address, or hide an effect: casts between integers and pointers,
# descriptors, assembly, printing and calls. They also leave out `while`, in which a kernel can wait for others.
_COMPUTES = re.compile(
    r"(arith|math)\.\w+|llvm\.intr\.assume|(gpu|ttg)\.barrier|module"
    r"|tt\.(get_program_id|get_num_programs|make_range|return|assert|(reduce|scan)(\.return)?|dot(_scaled)?"
    r"|cat|join|split|gather|histogram|clampf|mulhiui|precise_\w+|fp_to_fp)"
)
_CARRIED = "carried"  # stands for every pointer that goes into or out of a loop or a branch


def access_modes(ir: str) -> list[str] | None:
    """For each argument "w" if it may be written, "r" for other pointers, or "". None if the IR leaves that open."""
    if f"{_POINTER}<{_POINTER}" in ir:
        return None
    arguments: list[tuple[str, str]] = []
    origins: defaultdict[str, set[str]] = defaultdict(set)
    stored: set[str] = set()
    for line in ir.split("\n"):
        statement, text = _STATEMENT.match(line), _STRING.sub("", line)
        op, names, has_pointer = statement[1] if statement else "", _NAME.findall(text), _POINTER in text
        if op == "tt.func":
            arguments = _ARGUMENT.findall(text)
        elif op in _STORES:
            stored.add(names[_STORES[op]])
        elif _CONTROL.fullmatch(op):
            for name in names if has_pointer else ():
                origins[name].add(_CARRIED)
                origins[_CARRIED].add(name)
        elif _DERIVES.fullmatch(op):
            if has_pointer:
                origins[names[0]].update(names[1:2] if op == "tt.addptr" else names[1:])
        elif op != "tt.load" and (has_pointer or not _only_computes(op, text)):
            return None
    while new := set().union(*map(origins.__getitem__, stored)) - stored:
        stored |= new
    return [("w" if name in stored else "r") if kind.startswith(_POINTER) else "" for name, kind in arguments]


def _only_computes(op: str, text: str) -> bool:
    return not op or bool(_COMPUTES.fullmatch(op)) or (op == "tt.extern_elementwise" and "pure = true" in text)
