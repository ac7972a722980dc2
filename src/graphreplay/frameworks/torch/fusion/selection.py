"""The pass that marks the ops which are to be approximated."""

import dataclasses
from collections import Counter
from collections.abc import Callable, Collection, Hashable, Sequence

import torch

from graphreplay.frameworks.torch.fusion.approximate.products import FEW_ROWS, tiles_for
from graphreplay.frameworks.torch.fusion.approximate.rules import APPROXIMATE_RULES, ATTENTION, PRODUCTS
from graphreplay.frameworks.torch.fusion.lowering import calls_of, lower
from graphreplay.ir.program import Block, Op, Program, View, leaves, mentions
from graphreplay.passes.editing import key_of
from graphreplay.passes.fusion.grouping import template_of
from graphreplay.passes.fusion.loop import PACK_ALIGNMENT
from graphreplay.passes.fusion.views import has_repeats

Ways = list[Op]  # to run one op: as it is, and then marked in each way, the likeliest first
Choose = Callable[[Sequence[Ways]], list[Op]]

SPARES_COPIES = (1,)  # the mark of an attention whose keys are copies of fewer heads
_DTYPES = (torch.float16, torch.bfloat16, torch.float32)


def likeliest(options: Sequence[Ways]) -> list[Op]:
    """A choice without timing. Beyond a few rows, cuBLAS often wins."""
    return [
        ways[0] if ways[0].name in PRODUCTS and ways[0].results.shape[0] > FEW_ROWS else ways[1] for ways in options
    ]


def approximate(program: Program, choose: Choose) -> Program:
    """Returns the same program if it marks no op. Layers repeat, so each shape is chosen for once."""
    counts = Counter(mentions(program.body))
    used = {x for x, count in counts.items() if count > 1} | program.escaping | {x.buffer for x in program.outputs}
    copies = (each for each in program.body if each.name == "clone" and each.reads and has_repeats(each.reads[0]))
    repeated = {buffer for each in copies for buffer in each.makes}
    keys: dict[Op, Hashable] = {}
    options: dict[Hashable, Ways] = {}
    for op in (each for each in program.body if isinstance(each, Op) and _is_covered(each)):
        if op.name not in ATTENTION or used.intersection(op.makes) <= {op.results[0].buffer}:
            spares_copies = op.name in ATTENTION and op.args[1].buffer in repeated
            key = keys[op] = key_of(op, lambda buffer: None, _wherever), spares_copies
            options[key] = options.get(key) or _ways_of(op, spares_copies)
    options = {key: ways for key, ways in options.items() if len(ways) > 1}
    chosen = dict(zip(options, choose(list(options.values())), strict=True))
    marks = {op: way.approximation for op, key in keys.items() if (way := chosen.get(key))}
    return _marked(program, {op: mark for op, mark in marks.items() if mark is not None})


def unmarked(program: Program, ops: Collection[Op]) -> Program:
    return _marked(program, dict.fromkeys(ops))


def _marked(program: Program, marks: dict[Op, tuple[int, ...] | None]) -> Program:
    body: Block = [
        dataclasses.replace(op, approximation=marks[op], origin=op.origin or op)
        if isinstance(op, Op) and op in marks
        else op
        for op in program.body
    ]
    return dataclasses.replace(program, body=body) if marks else program


def _is_covered(op: Op) -> bool:
    if op.name not in APPROXIMATE_RULES or op.is_on_host or op.writes or op.target.namespace != "aten":
        return False
    views = [each for each in (*op.operands, next(leaves(op.results))) if isinstance(each, View)]
    floats = [each for each in views if "with_indices" not in op.name or each.dtype is not torch.int64]
    return all(each.dtype in _DTYPES and 0 not in each.shape for each in floats)


def _wherever(view: View) -> View:
    return view._replace(offset=view.span[0] % PACK_ALIGNMENT)


def _ways_of(op: Op, spares_copies: bool) -> Ways:
    marks = tiles_for(next(calls_of(op))) if op.name in PRODUCTS else [SPARES_COPIES if spares_copies else ()]
    ways = (dataclasses.replace(op, approximation=each) for each in marks)
    return [op, *(each for each in ways if lower(each) and template_of([each], lower))]
