"""What a capture did: instructions on views of numbered buffers.

A program holds no device memory. Its `address`, `nodes` and `kernels` fields say where the latest capture of it put
each buffer and instruction. All else is fixed once it is recorded, so a pass makes a new program that shares the
instructions it leaves alone.
"""

import enum
import math
import os
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from graphreplay.ir.source import Source
from graphreplay.ir.spans import Span


class Kind(enum.Enum):
    """Each value is the prefix with which such a buffer is printed."""

    INPUT = "in"  # a static input
    STATE = "state"  # older than the call, such as a weight
    CONSTANT = "const"  # host values that were copied to the device once
    TEMPORARY = "t"  # made by the call
    HOST = "host"  # made by the call, but not on the device. Instructions hold its values, and no views of it.


@dataclass(eq=False, slots=True)
class Buffer:
    kind: Kind
    number: int  # among those of its kind
    nbytes: int
    address: int = 0
    has_moved: bool = False  # it was resized with values in it, so its address was another before

    def __repr__(self) -> str:
        return f"{self.kind.value}{self.number}"

    def whole(self) -> "View":
        return View(self, BYTE, 0, (self.nbytes,), (1,))


class _Byte:
    itemsize = 1

    def __repr__(self) -> str:
        return "byte"


BYTE = _Byte()
HOST_STAGE = "host stage"  # the target of a break at which the host program runs


class View(NamedTuple):
    """The offset and the strides count elements. The dtype is the framework's, or `BYTE`, and has an `itemsize`."""

    buffer: Buffer
    dtype: Any
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    is_conjugated: bool = False
    is_negated: bool = False

    @property
    def span(self) -> Span:
        """From its first element to its last, gaps included."""
        start = self.buffer.address + self.offset * self.dtype.itemsize
        if 0 in self.shape:
            return start, start
        last = sum((size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True))
        return start, start + (last + 1) * self.dtype.itemsize

    def __repr__(self) -> str:
        """Such as `t3:float32[4,8]`, or with an offset and other strides than row-major ones, `t3+2:float32[4/8]`."""
        dense = [math.prod(self.shape[axis + 1 :]) for axis in range(len(self.shape))]
        axes = zip(self.shape, self.strides, dense, strict=True)
        sizes = ",".join(
            str(size) if size < 2 or stride == usual else f"{size}/{stride}" for size, stride, usual in axes
        )
        text = f"{self.buffer}{f'+{self.offset}' if self.offset else ''}:{str(self.dtype).rpartition('.')[2]}[{sizes}]"
        return "-" * self.is_negated + text + "*" * self.is_conjugated


@dataclass(eq=False, slots=True, kw_only=True)
class Instruction:
    name: str
    source: Source
    operands: tuple[View, ...] = ()  # all that it is given
    reads: tuple[View, ...] = ()  # those whose values it may use
    writes: tuple[View, ...] = ()  # those that it may change
    makes: tuple[Buffer, ...] = ()
    is_understood: bool = False  # if not, it may also touch any other memory
    is_on_host: bool = False  # then it is no part of a replay, and its arguments and results are left out
    is_substitute: bool = False  # the plain call has no such op
    nodes: range = range(0)  # its place among the nodes of the graph that it is in

    @property
    def blocks(self) -> list["Block"]:
        return []


Block = list[Instruction]


@dataclass(eq=False, slots=True, kw_only=True)
class Op(Instruction):
    """`results = target(*args, **kwargs)`, with a view in the place of each array on the device."""

    target: Any
    args: tuple[Any, ...] = ()
    kwargs: dict[str, Any] = field(default_factory=dict)
    results: Any = None
    draws: bool = False
    can_trap: bool = False
    calls_library: bool = False  # which may use scratch memory
    grad_mode: bool = False  # some ops leave out what only a backward pass needs
    default_dtype: Any = None  # of new floating-point arrays
    settings: Any = None  # for a convolution, those that chose its kernels
    is_in_backward: bool = False
    # If it may round in another way than PyTorch's kernel does: which of our kernels it takes, such as a tile's size.
    approximation: tuple[int, ...] | None = None
    origin: "Op | None" = None  # the recorded op that a pass made it from
    kernels: frozenset[Hashable] | None = None  # of its nodes, if they were looked at
    replaced: "Op | None" = None  # the plain call's op, for which the substitutes before this one stand


@dataclass(eq=False, slots=True, kw_only=True)
class Read(Op):
    """A plain call's op that gives the host the values of a tensor. The graph copies them to its operand instead."""


class KernelCall(NamedTuple):
    """A launch of generated code."""

    code: str  # CUDA C++, with one kernel, which is called `fused`
    blocks: int
    arguments: tuple[tuple[Buffer | None, int], ...]  # a buffer and an offset in bytes, or no buffer and a number


@dataclass(eq=False, slots=True, kw_only=True)
class Fused(Instruction):
    """Kernels that do the work of these ops. It makes only those of their results that something else uses."""

    ops: tuple[Op, ...]
    kernels: tuple[KernelCall, ...] = ()
    template: "Fused | None" = None  # the same on buffers of its own, shared with the groups that are like it


@dataclass(eq=False, slots=True, kw_only=True)
class Opaque(Instruction):
    """Kernels that no op launched, such as Triton's, CuPy's or Inductor's. They cannot be launched again."""


@dataclass(eq=False, slots=True, kw_only=True)
class Break(Instruction):
    """The host reads a value with the op `target`, runs a stage of its program, or with None, calls eagerly."""

    target: Any = None
    args: tuple[Any, ...] = ()
    kwargs: dict[str, Any] = field(default_factory=dict)
    results: Any = None
    expected: Hashable = None  # the outcome that the rest was recorded for
    live: tuple[View, ...] = ()  # the temporaries that the rest could use, after any outcome
    addresses: tuple[int, ...] = ()  # of those, at this point


@dataclass(eq=False, slots=True, kw_only=True)
class Cond(Instruction):
    """Runs the body that its operand picks. The first body makes the results, and the others write to them."""

    bodies: list[Block]

    @property
    def blocks(self) -> list[Block]:
        return self.bodies


@dataclass(eq=False, slots=True, kw_only=True)
class While(Instruction):
    """Starts if its first operand is true, and goes on while the second is, which its body computes."""

    body: Block
    limit: int | None

    @property
    def blocks(self) -> list[Block]:
        return [self.body]


@dataclass(eq=False)
class Program:
    body: Block = field(default_factory=list)
    outputs: list[View] = field(default_factory=list)
    escaping: set[Buffer] = field(default_factory=set)  # temporaries that outlive the call, such as saved activations
    setup: Block = field(default_factory=list)  # runs once, before the first replay

    def __str__(self) -> str:
        lines = ["once:", *_lines(self.setup, "  ")] if self.setup else []
        return "\n".join([*lines, *_lines(self.body, ""), f"return {_text(self.outputs)}"])


def walk(block: Iterable[Instruction]) -> Iterator[Instruction]:
    """In the order of their recording, with those of the bodies."""
    for instruction in block:
        yield instruction
        for inner in instruction.blocks:
            yield from walk(inner)


def ops_of(block: Iterable[Instruction]) -> Iterator[Op]:
    """With those that were fused."""
    for each in walk(block):
        yield from each.ops if isinstance(each, Fused) else [each] if isinstance(each, Op) else []


def mentions(block: Iterable[Instruction]) -> Iterator[Buffer]:
    """Each buffer, as often as it is made or is an operand."""
    return (buffer for each in walk(block) for buffer in (*each.makes, *(view.buffer for view in each.operands)))


def leaves(value: Any) -> Iterator[Any]:
    """The values among an op's arguments or results, without the lists around them."""
    if type(value) in (list, tuple):
        for each in value:
            yield from leaves(each)
    else:
        yield value


def buffers_of(block: Iterable[Instruction]) -> set[Buffer]:
    return set(mentions(block))


def pieces_of(block: Block) -> list[Block]:
    """The runs of instructions between its breaks."""
    pieces: list[Block] = [[]]
    for instruction in block:
        if isinstance(instruction, Break):
            pieces.append([])
        else:
            pieces[-1].append(instruction)
    return pieces


def _lines(block: Block, indent: str) -> Iterator[str]:
    for each in block:
        if each.is_on_host:
            continue
        if isinstance(each, Fused):
            yield f"{indent}{_text(each.makes)} = fused:"
            yield from _lines(list(each.ops), indent + "  ")
            continue
        place = f"  # {os.path.basename(each.source.file)}:{each.source.line}" if each.source.file else ""
        yield indent + _statement(each) + place
        for index, inner in enumerate(each.blocks):
            yield f"{indent}  case {index}:" if isinstance(each, Cond) else f"{indent}  do:"
            yield from _lines(inner, indent + "    ")


def _statement(instruction: Instruction) -> str:
    if not isinstance(instruction, Op | Break):
        kind = "opaque " if isinstance(instruction, Opaque) else ""
        return f"{kind}{instruction.name}({_text(instruction.operands)[1:-1]})"
    arguments = [*map(_text, instruction.args), *(f"{key}={_text(each)}" for key, each in instruction.kwargs.items())]
    call = f"{instruction.name}({', '.join(arguments)})"
    call = f"{_text(instruction.results)} = {call}" if instruction.makes else call
    if isinstance(instruction, Break):
        return f"break: {call}" + (f", expecting {instruction.expected}" if instruction.target else "")
    return call


def _text(value: Any) -> str:
    if isinstance(value, list | tuple) and not isinstance(value, View):
        return f"[{', '.join(map(_text, value))}]"
    return " ".join(repr(value).split())
