"""The values of a temporary that depends on constants alone. A capture runs nothing, so they come from the CPU."""

import dataclasses
import functools
import re
from typing import Any

import torch

from graphreplay.frameworks.torch import private
from graphreplay.frameworks.torch.interpreter import Interpreter
from graphreplay.ir.program import Block, Buffer, Kind, Op, Program, View
from graphreplay.passes.editing import with_views

_CPU = torch.device("cpu")
# Ops that give the same values on every device. These only fill, select and cast,
_MOVES = re.compile(
    r"(new_)?(zeros|ones|full)(_like)?|scalar_tensor|lift_fresh|eye|fill|zero|masked_fill|where|tri[lu]|clone|copy"
    r"|_to_copy|cat|stack|repeat|flip|roll|constant_pad_nd|index|index_select|gather"
)
# and these compute, which is exact for integers.
_COMPUTES = re.compile(
    r"arange|add|r?sub|mul|neg|abs|floor_divide|remainder|(cum)?sum|any|all|minimum|maximum|clamp(_min|_max)?"
    r"|eq|ne|[lg][te]|(bitwise|logical)_(and|or|xor|not)"
)


def constant_slice(block: Block, buffer: Buffer) -> tuple[Op, ...] | None:
    """The ops that gave the buffer its present values, if those depend on nothing else and are the same on the CPU."""
    needed, ops = {buffer}, []
    for op in reversed(block):
        if not isinstance(op, Op):
            return None
        if needed.isdisjoint(op.makes) and not (op.writes and any(each.buffer in needed for each in op.writes)):
            continue
        needed.update(each.buffer for each in (*op.reads, *op.writes))
        if not _is_exact(op) or any(each.kind is not Kind.TEMPORARY or each.has_moved for each in needed):
            return None
        ops.append(op)
        needed.difference_update(op.makes)
        if not needed:
            return tuple(reversed(ops))
    return None


def _is_exact(op: Op) -> bool:
    if not op.is_understood or op.draws or type(op.results) is not View:
        return False
    name, result = op.name.removesuffix("_"), op.results
    given = (*op.reads, *(each for each in (*op.args, *op.kwargs.values()) if type(each) is not View))
    if not any(map(_is_inexact, (*given, result))):
        return bool(_MOVES.fullmatch(name) or _COMPUTES.fullmatch(name))
    # A float that is out of an integer's range is cast in different ways.
    return bool(_MOVES.fullmatch(name)) and (result.dtype.is_floating_point or result.dtype is torch.bool)


def _is_inexact(value: Any) -> bool:
    if isinstance(value, View | torch.Tensor):
        return bool(value.dtype.is_floating_point or value.dtype.is_complex)
    return isinstance(value, float | complex)


def evaluate(ops: tuple[Op, ...], view: View) -> torch.Tensor | None:
    """None if an op fails, as for an index out of range."""
    # An interpreter sets the addresses of its buffers, so it gets copies.
    copy_of = functools.cache(dataclasses.replace)

    def moved(view: View) -> View:
        return view._replace(buffer=copy_of(view.buffer))

    def on_cpu(op: Op) -> Op:
        return dataclasses.replace(op, kwargs=op.kwargs | {"device": _CPU} if "device" in op.kwargs else op.kwargs)

    body: Block = [on_cpu(with_views(op, moved)) for op in ops]
    interpreter = Interpreter(Program(body, escaping={copy_of(view.buffer)}), {}, _CPU)
    with private.untraced(), interpreter.running():
        try:
            interpreter.run(body)
        except (IndexError, RuntimeError):
            return None
        return interpreter.tensor(moved(view))
