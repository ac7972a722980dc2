"""Dropping ops whose results nothing uses, ops that repeat an earlier one, and needless copies."""

import dataclasses
from collections import Counter
from collections.abc import Hashable

from graphreplay.ir.program import Block, Buffer, Instruction, Kind, Op, Program, mentions, walk
from graphreplay.passes.editing import aliased_buffers, key_of, with_blocks, with_views, written_by
from graphreplay.passes.fold import LIBRARY_OR_EMPTY

# A result that serves twice stays allocated in between.
_LARGEST_SHARED = 4 << 20


def without_dead_ops(program: Program) -> Program:
    """An op that draws random numbers, or that could fail on an index, stays."""
    private = _private_buffers(program)

    def pruned(block: Block) -> Block:
        result: Block = []
        unread = private.intersection(buffer for each in block for buffer in each.makes)
        for each in reversed(block):
            written = written_by(each)
            if not (_is_plain(each) and not _can_trap(each) and written and unread.issuperset(written)):
                unread.difference_update(mentions([each]))
                result.append(with_blocks(each, [pruned(inner) for inner in each.blocks]))
        return result[::-1]

    return _with_body(program, pruned(program.body))


def without_repeated_ops(program: Program) -> Program:
    private, aliased = _private_buffers(program), aliased_buffers(program)
    written = {view.buffer for each in walk(program.body) for view in each.writes}

    def shared(block: Block) -> Block:
        result: Block = []
        first: dict[Hashable, Op] = {}
        renamed: dict[Buffer, Buffer] = {}
        versions: Counter[Buffer] = Counter()
        for each in block:
            if isinstance(each, Op) and any(view.buffer in renamed for view in each.operands):
                each = with_views(each, lambda view: view._replace(buffer=renamed.get(view.buffer, view.buffer)))
            versions.update(view.buffer for view in each.writes)
            if not (isinstance(each, Op) and (each.is_understood or each.is_on_host)):
                first.clear()
            elif _can_be_shared(each) and written.isdisjoint(each.makes) and aliased.isdisjoint(mentions([each])):
                key = len(each.nodes), key_of(each, lambda x: None if x in each.makes else (x, versions[x]))  # noqa: B023
                if (earlier := first.setdefault(key, each)) is not each and private.issuperset(each.makes):
                    renamed.update(zip(each.makes, earlier.makes, strict=True))
                    continue
            result.append(with_blocks(each, [shared(inner) for inner in each.blocks]))
        return result

    return _with_body(program, shared(program.body))


def without_host_copies(program: Program) -> Program:
    """Ops can read an upload where it arrives, and make a value that the host reads where it is read."""
    private, aliased = _private_buffers(program), aliased_buffers(program)
    written = {view.buffer for each in walk(program.body) for view in each.writes} | aliased
    renamed: dict[Buffer, Buffer] = {}
    copies = set()
    for op in program.body if all(each.is_understood or each.is_on_host for each in program.body) else ():
        if not (isinstance(op, Op) and op.name in ("clone", "_to_copy") and len(op.operands) == len(op.makes) == 1):
            continue
        source, target = op.operands[0].buffer, op.makes[0]
        is_whole = op.operands[0][1:] == op.results[1:] and source.nbytes == target.nbytes
        if not (is_whole and written.isdisjoint((source, target))) or source in renamed:
            continue
        if source.kind is Kind.STATE and target in private:
            renamed[target] = source
        elif op.is_substitute and source.kind is Kind.TEMPORARY and source in private:
            renamed[source] = target
        else:
            continue
        copies.add(op)

    def moved(op: Instruction) -> Instruction:
        if not isinstance(op, Op) or renamed.keys().isdisjoint(mentions([op])):
            return op
        return with_views(op, lambda view: view._replace(buffer=renamed.get(view.buffer, view.buffer)))

    return _with_body(program, [moved(each) for each in program.body if each not in copies])


def _private_buffers(program: Program) -> set[Buffer]:
    """Those that only the ops of one block use."""
    counts = Counter(mentions(program.body))
    blocks = [program.body, *(block for each in walk(program.body) for block in each.blocks)]
    by_ops = (Counter(mentions(each for each in block if isinstance(each, Op))) for block in blocks)
    private = {buffer for own in by_ops for buffer, count in own.items() if count == counts[buffer]}
    return private - program.escaping - {each.buffer for each in program.outputs}


def _is_plain(instruction: Instruction) -> bool:
    return isinstance(instruction, Op) and instruction.is_understood and not instruction.draws


def _can_trap(instruction: Instruction) -> bool:
    return isinstance(instruction, Op) and instruction.can_trap


def _can_be_shared(op: Op) -> bool:
    """Libraries follow settings such as TF32, which the call may change with no trace in the program."""
    is_small = 0 < sum(each.nbytes for each in op.makes) <= _LARGEST_SHARED
    return _is_plain(op) and is_small and not op.writes and not LIBRARY_OR_EMPTY.search(op.name)


def _with_body(program: Program, body: Block) -> Program:
    is_shorter = sum(1 for _ in walk(body)) < sum(1 for _ in walk(program.body))
    return dataclasses.replace(program, body=body) if is_shorter else program
