"""The passes that turn a program of PyTorch ops into another."""

import dataclasses

import torch

from graphreplay.ir.program import Block, Buffer, Instruction, Op, Program, View
from graphreplay.passes.fold import fold
from graphreplay.tuning import TUNING


def rewrite(program: Program, can_fold: bool) -> tuple[Program, list[str]]:
    """For a program of ops alone. Returns the same one if no pass changed it, and notes for the report."""
    folded = fold(program, _copy_op) if can_fold and "folding" in TUNING.passes else program
    count = len(set(program.body) - set(folded.body))
    can_overlap = "rewiring" in TUNING.passes and not any(_is_collective(each) for each in program.body)
    rewritten = split_convolution_gradients(folded) if can_overlap else folded
    return rewritten, [f"folded: {count} ops on constants run once"] if count else []


def _is_collective(instruction: Instruction) -> bool:
    return isinstance(instruction, Op) and instruction.target.namespace == "c10d"


def _copy_op(target: Buffer, source: Buffer, like: Instruction) -> Op:
    to, origin = target.whole(), source.whole()
    op = Op(name="copy_", source=like.source, target=torch.ops.aten.copy_.default, args=(to, origin), results=to)
    op.operands, op.reads, op.writes, op.is_understood = (to, origin), (origin,), (to,), True
    return op


def split_convolution_gradients(program: Program) -> Program:
    """Apart, the weight's gradient can overlap the rest of the backward pass."""
    body: Block = []
    for op in program.body:
        if isinstance(op, Op) and op.target is torch.ops.aten.convolution_backward.default and all(op.args[-1][:2]):
            body += [_only(op, [True, False, False]), _only(op, [False, *op.args[-1][1:]])]
        else:
            body.append(op)
    return program if len(body) == len(program.body) else dataclasses.replace(program, body=body)


def _only(op: Op, mask: list[bool]) -> Op:
    results = tuple(each if is_wanted else None for each, is_wanted in zip(op.results, mask, strict=True))
    makes = tuple(each.buffer for each in results if isinstance(each, View))
    return dataclasses.replace(op, args=(*op.args[:-1], mask), results=results, makes=makes, origin=op)
