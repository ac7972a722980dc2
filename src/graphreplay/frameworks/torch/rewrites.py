"""The passes that turn a program of PyTorch ops into another."""

import dataclasses
from collections import Counter
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from graphreplay.frameworks.torch.fusion.channels_last import KeepsBits, to_channels_last
from graphreplay.frameworks.torch.fusion.lowering import lower
from graphreplay.frameworks.torch.fusion.selection import Choose, approximate, likeliest, unmarked
from graphreplay.ir.program import Block, Buffer, Fused, Instruction, Op, Program, View, walk
from graphreplay.passes.fold import fold
from graphreplay.passes.fusion import grouping
from graphreplay.passes.redundancy import without_dead_ops, without_host_copies, without_repeated_ops

CHANNELS_LAST = "channels-last"  # starts its note
FAST = "fast"  # the pass that optimize="fast" adds, and the start of its note
# Why some of these templates cannot be used.
FindFaults = Callable[[Sequence[Fused]], dict[Fused, str]]


class Trials(NamedTuple):
    """What the passes ask of the device. The defaults are for rehearsal."""

    find_faults: FindFaults = lambda templates: {}
    keeps_bits: KeepsBits = lambda op: False
    choose: Choose = likeliest
    prefers_channels_last: Callable[[Op], bool] = lambda op: False


def rewrite(program: Program, passes: frozenset[str], trials: Trials) -> tuple[Program, list[str]]:
    """Returns the same program if no pass changed it, and notes for the report."""
    notes = []
    if "fusion" in passes:
        program = without_host_copies(without_repeated_ops(without_dead_ops(program)))
    if "folding" in passes:
        unfolded, program = program, fold(program, _copy_op)
        count = len(set(unfolded.body) - set(program.body))
        notes += [f"folded: {count} ops on constants run once"] * bool(count)
    if "rewiring" in passes and not any(_is_collective(each) for each in program.body):
        program = split_convolution_gradients(program)
    if "fusion" in passes:
        marked = (lambda each: approximate(each, trials.choose)) if FAST in passes else lambda each: each
        is_quicker = trials.prefers_channels_last if FAST in passes else None
        moved, count = to_channels_last(program, trials.keeps_bits, is_quicker) if "layouts" in passes else (program, 0)
        fused, left = fuse(moved := marked(moved), trials.find_faults)
        if count and fused is moved:
            # Unfused, its copies would cost more than cuDNN's own.
            (fused, left), count = fuse(marked(program), trials.find_faults), 0
        program = fused
        notes += [f"{CHANNELS_LAST}: {count} convolutions"] * bool(count) + left
        if names := Counter(each.name for each in approximated_ops(program)):
            notes.append(f"{FAST}: " + ", ".join(f"{count} of {name}" for name, count in names.items()))
    return program, notes


def approximated_ops(program: Program) -> list[Op]:
    """A marked op that has no group after all runs as it did. A convolution needs none."""
    convolutions = [each for each in program.body if each.name == "convolution"]
    ops = [*convolutions, *(op for each in program.body if isinstance(each, Fused) for op in each.ops)]
    return [each for each in ops if isinstance(each, Op) and each.approximation is not None]


def fuse(program: Program, find_faults: FindFaults, in_order: bool = False) -> tuple[Program, list[str]]:
    fused = grouping.fuse(program, lower, in_order)
    groups = [each for each in walk(fused.body) if isinstance(each, Fused)]
    templates = list(dict.fromkeys(each.template for each in groups if each.template))
    if not templates or not (faults := find_faults(templates)):
        return fused, []
    left = [each for each in groups if each.template in faults]
    why = next(faults[each.template] for each in left if each.template)
    if marked := [op for each in left for op in each.ops if op.approximation is not None]:
        # Their neighbours can still be fused.
        exact, notes = fuse(unmarked(program, marked), find_faults)
        return exact, [f"not {FAST}: {len(marked)} ops, such as {marked[0].name}, because {why}", *notes]
    if len(left) == len(groups):
        return program, [f"not fused: {why}"]
    note = f"not fused: {len(left)} of {len(groups)} groups, such as {left[0].name}, because {why}"
    return dataclasses.replace(fused, body=grouping.without(fused.body, faults)), [note]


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
    return dataclasses.replace(op, args=(*op.args[:-1], mask), results=results, makes=makes, origin=op.origin or op)
