"""What passes need to compare ops and to put them on other buffers."""

import dataclasses
from collections.abc import Callable, Hashable
from typing import Any

from graphreplay.ir.program import Block, Buffer, Cond, Instruction, Kind, Op, Program, View, While, buffers_of
from graphreplay.ir.spans import overlap_groups


def with_views(op: Op, change: Callable[[View], View]) -> Op:
    def changed(value: Any) -> Any:
        if type(value) is View:
            return change(value)
        return type(value)(map(changed, value)) if type(value) in (list, tuple) else value

    fields = {name: changed(getattr(op, name)) for name in ("args", "results", "operands", "reads", "writes")}
    kwargs = {name: changed(value) for name, value in op.kwargs.items()}
    makes = tuple(change(buffer.whole()).buffer for buffer in op.makes)
    return dataclasses.replace(op, **fields, kwargs=kwargs, makes=makes, origin=op.origin or op)


def with_blocks(instruction: Instruction, blocks: list[Block]) -> Instruction:
    if isinstance(instruction, Cond):
        return dataclasses.replace(instruction, bodies=blocks)
    return dataclasses.replace(instruction, body=blocks[0]) if isinstance(instruction, While) else instruction


def key_of(op: Op, name: Callable[[Buffer], Hashable], change: Callable[[View], View] = lambda view: view) -> Hashable:
    """Equal for two ops that do the same to buffers of the same names, once their views are changed."""

    def key(value: Any) -> Hashable:
        if type(value) is View:
            view = change(value)
            return name(view.buffer), *view[1:]
        if type(value) in (list, tuple):
            return tuple(map(key, value))
        if hasattr(value, "shape"):
            # An array on the host, whose text would round its values or leave some out.
            return (value.dtype, repr(value.item())) if value.shape == () else id(value)
        # The text tells 1 from 1.0, and 0.0 from -0.0.
        return repr(value)

    given = key(op.args), key(list(op.kwargs.items()))
    return op.target, given, key(op.results), op.grad_mode, op.default_dtype, op.approximation


def written_by(instruction: Instruction) -> set[Buffer]:
    return {*instruction.makes, *(view.buffer for view in instruction.writes)}


def aliased_buffers(program: Program) -> set[Buffer]:
    """The older buffers that share memory with another, as arrays do that are made from one address."""
    buffers = list(buffers_of(program.body))
    spans = {at: (each.address, each.address + each.nbytes) for at, each in enumerate(buffers) if each.nbytes}
    sharing = (buffers[at] for group in overlap_groups(spans) if len(group) > 1 for at in group)
    return {each for each in sharing if each.kind is Kind.STATE}
