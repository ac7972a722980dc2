"""Constant folding. Ops on constants alone, such as those that build a causal mask, run once and not on each replay."""

import dataclasses
import re
from collections.abc import Callable

from graphreplay.ir.program import Block, Buffer, Instruction, Kind, Op, Program, buffers_of

# Constants stay allocated, where other temporaries share the pool.
_LARGEST, _TOTAL = 4 << 20, 16 << 20
# The values of `empty` are none. The others would set up a cuBLAS workspace for one more stream.
LIBRARY_OR_EMPTY = re.compile("empty|mm|mv|dot|conv|attention")

CopyOp = Callable[[Buffer, Buffer, Instruction], Op]  # target, source, and the instruction to take the line from


def fold(program: Program, copy_op: CopyOp) -> Program:
    """Moves such ops into the setup. The program must have only ops."""
    setup: Block = []
    body: Block = []
    constants: set[Buffer] = set()
    first_users: dict[Buffer, Instruction] = {}  # in the body, for constants
    resets: dict[Instruction, Block] = {}
    held = 0
    next_number = 1 + max((x.number for x in buffers_of(program.body) if x.kind is Kind.CONSTANT), default=-1)
    for op in program.body:
        if held < _TOTAL and _can_fold(op, constants) and not any(x.buffer in first_users for x in op.writes):
            setup.append(op)
            constants.update(op.makes)
            continue
        body.append(op)
        for buffer in dict.fromkeys(x.buffer for x in op.operands if x.buffer in constants):
            held += buffer.nbytes * (buffer not in first_users)
            first_users.setdefault(buffer, op)
        for buffer in dict.fromkeys(x.buffer for x in op.writes if x.buffer in constants):
            # Each replay must start from its first value.
            constants.remove(buffer)
            first_value, user = Buffer(Kind.CONSTANT, next_number, buffer.nbytes), first_users[buffer]
            next_number += 1
            setup.append(copy_op(first_value, buffer, user))
            resets.setdefault(user, []).append(copy_op(buffer, first_value, user))
    if not setup:
        return program
    return dataclasses.replace(program, setup=setup, body=[x for op in body for x in (*resets.get(op, ()), op)])


def _can_fold(op: Instruction, constants: set[Buffer]) -> bool:
    if not (isinstance(op, Op) and op.is_understood) or op.is_on_host or op.draws or LIBRARY_OR_EMPTY.search(op.name):
        return False
    is_small = sum(each.nbytes for each in op.makes) <= _LARGEST
    return is_small and all(x.buffer in constants or x.buffer.kind is Kind.CONSTANT for x in op.operands)
