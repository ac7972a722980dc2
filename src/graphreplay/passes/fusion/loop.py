"""Writing the code of one loop: a device function that computes some of a group's results, element by element.

A result of an earlier op of the group is never loaded. It is computed where it is needed, through whatever view.
"""

import contextlib
import ctypes
import functools
import itertools
import re
from collections import ChainMap, Counter
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from graphreplay.ir.program import Buffer, View
from graphreplay.passes.fusion import views
from graphreplay.passes.fusion.index import Index, variable
from graphreplay.passes.fusion.prelude import THREADS
from graphreplay.passes.fusion.views import Position

PACK_ALIGNMENT = 16  # bytes
_MOST_SHARED_BYTES = 47 << 10
# A result that is needed at more positions than this, as in a stencil, is cheaper to store.
_MOST_COPIES = 5
# Each reshaping of a transposed result doubles the text of a position.
_LONGEST_POSITION = 1500
_LARGEST_STATE = 12  # of a reduction, in bytes


class Tile(NamedTuple):
    """How a result, taken as a matrix, is cut among the blocks."""

    rows: int
    columns: int
    height: int
    width: int


@dataclass(eq=False)
class Store:
    """One result of an op: for each position in `domain`, a value of the target's type, as C."""

    target: View | None  # None for a check, which stores nothing
    value: Callable[["Loop", Position], str]
    reads: Sequence[View] = ()
    scattered: View | None = None  # the source of a scatter, whose values go to `place` in the target
    place: Callable[["Loop", Position], Position] | None = None
    rows: int = 0  # of the reduction that it calls
    tile: Tile | None = None  # of the matrix product or the attention that it calls
    is_statistic: bool = False  # always stored, since it shows the order of a reduction
    bounds: range | None = None  # for a check: the valid values of the indices that it reads
    rounds: bool = False  # then another way to compute it could give other bits
    op: int = 0  # its op's place in the group

    @property
    def domain(self) -> View:
        return self.scattered or self.target or self.reads[0]


class Reduction(NamedTuple):
    """The order in which a row's elements are combined, which decides the bits. With no `threads`, it is any."""

    state: str  # a type of the prelude
    element: str  # the type that it adds
    size: int
    lanes: int  # the elements in a pack
    threads: int = 0  # each takes every so many packs
    states: int = 1  # in a thread: one, or one for each lane
    distances: tuple[int, ...] = ()  # in each step, threads merge the state of the thread this much further on


class Split(Exception):
    """The op at this place, with all that depends on it, must go into a later launch. Or only its dependents must."""

    def __init__(self, op: int, only_dependents: bool = False) -> None:
        self.op, self.only_dependents = op, only_dependents


class LanesDiverge(Exception):
    """The elements of a pack would take different branches."""


class Access(NamedTuple):
    view: View
    place: Hashable  # equal only for accesses by one thread to one element
    op: int
    root: int  # the op whose result it serves


Producer = Callable[[int, View], Store | None]  # of what the op at this place reads, unless that is in memory


def type_of(dtype: Any) -> str:
    return str(dtype).rpartition(".")[2]


def parameters_of(names: dict[Buffer | tuple[int], str]) -> list[str]:
    return [f"{'void*' if isinstance(x, Buffer) else 'uint64'} {name}" for x, name in names.items()]


class Loop:
    """Each thread takes a pack of elements. A value that differs among them has the word `lane` in its text."""

    def __init__(self, producer: Producer, rows: int, is_wide: bool) -> None:
        """With `rows`, each block takes one row of each result, and can reduce."""
        self._producer, self._rows, self._index_type = producer, rows, "int64" if is_wide else "int32"
        self.arguments: dict[Buffer | tuple[int], str] = {}  # with their names. A number stands as its bits.
        self.loads: list[Access] = []
        self.stores: list[Access] = []
        self.blocks, self.shared_bytes = rows, 0
        self._reductions: dict[Hashable, str] = {}
        self._prologue: list[str] = []
        self._sections: list[str] = []
        self._names = itertools.count()
        self._op = self._root = 0
        self._lines: list[str] = []
        self._known: ChainMap[Hashable, str] = ChainMap()
        self._copies: Counter[Store] = Counter()
        self._lanes, self._section = 1, object()

    # For the rules of ops

    def read(self, view: View, position: Position) -> str:
        store = self._producer(self._op, view)
        if store is None or store.target is None:
            return self._load(view, views.address(view, position))
        if view[2:5] != store.target[2:5]:
            position = views.locate(store.target, views.address(view, position))
        if sum(len(each.text) for each in position) > _LONGEST_POSITION:
            raise Split(store.op, only_dependents=True)
        return self._compute(store, position)

    def let(self, kind: str, text: str) -> str:
        if (kind, text) not in self._known:
            name = f"v{next(self._names)}"
            if "lane" in text:
                self._lines.append(f"{kind} {name}[{self._lanes}]; LANES({self._lanes}) {name}[lane] = {text};")
            else:
                self._lines.append(f"{kind} {name} = {text};")
            self._known[kind, text] = f"{name}[lane]" if "lane" in text else name
        return self._known[kind, text]

    def number(self, kind: str, value: float) -> str:
        """It is a parameter of the kernel, so that the compiler cannot fold it in ways that change bits."""
        if isinstance(value, float) or (kind == "float32" and abs(value) < 1 << 24):
            own, raw = ("float64", ctypes.c_double(value)) if kind == "float64" else ("float32", ctypes.c_float(value))
        else:
            own, raw = "int64", ctypes.c_int64(value)
        bits = int.from_bytes(bytes(raw), "little")
        name = self.arguments.setdefault((bits,), f"n{len(self.arguments)}")
        return self.let(kind, f"cast<{kind}>(bits_as<{own}>({name}))")

    def index(self, value: str, size: int) -> Index:
        """From a value that was read. One out of range is clamped, and the op's check stops the device."""
        return variable(self.let("I", f"smaller<uint64>({value}, {size - 1})"), size)

    def mutable(self, kind: str, initial: str) -> str:
        name = f"v{next(self._names)}"
        self._lines.append(f"{kind} {name}[{self._lanes}];" if self._lanes > 1 else f"{kind} {name};")
        name += "[lane]" * (self._lanes > 1)
        self.do(f"{name} = {initial};")
        return name

    def do(self, statement: str) -> None:
        self._lines.append(f"LANES({self._lanes}) {statement}" if "lane" in statement else statement)

    def inside(self, position: Position, starts: Sequence[int], shape: Sequence[int]) -> Iterator[list[Index]]:
        """Yields the position within a box, for code that runs only where it is in the box. Or nothing, if never."""
        if not position:
            yield []
            return
        for first in self._within(position[0], starts[0], shape[0]):
            yield from ([first, *rest] for rest in self.inside(position[1:], starts[1:], shape[1:]))

    def _within(self, index: Index, start: int, size: int) -> Iterator[Index]:
        if index.high < start or index.low >= start + size or not size:
            return
        if index.low >= start and index.high < start + size:
            yield index - start
            return
        lanes = self._lanes if "lane" in index.text else 1
        if start % lanes or size % lanes or (lanes > 1 and not self._is_packed(index)):
            raise LanesDiverge
        distance = self.let("I", str((index - start) // lanes))
        self._lines.append(f"if (0 <= {distance} && {distance} < {size // lanes}) {{")
        self._known = self._known.new_child()
        yield variable(distance, size // lanes) * lanes + variable("lane", lanes)
        self._known = self._known.parents
        self._lines.append("}")

    def reduce(self, order: Reduction, row: Index, element: Callable[[Index], str], name: str = "") -> str:
        """The state after all elements of a row, which must be the same row for the whole block.

        Each of an op's reductions has its own `name`.
        """
        if not self._rows or row.variables() - {"block"}:
            raise Split(self._op, only_dependents=True)
        if (key := (self._op, name, row.text)) not in self._reductions:
            states = (
                self._reduce_in_order(order, element) if order.threads else self._reduce_rows(order, 1, "", element)
            )
            self._reductions[key] = f"{states}[0]"
        return self._reductions[key]

    def _reduce_in_order(self, order: Reduction, element: Callable[[Index], str]) -> str:
        packs, lane = order.size // order.lanes, "lane" if order.states > 1 else "0"
        body, value = self._pack(packs, order.lanes, element)
        name = self._shared(order.state, order.threads * _LARGEST_STATE)
        self._prologue += [
            f"EACH(thread, {order.threads}) {{",
            f"{order.state} own[{order.states}] = {{}};",
            f'_Pragma("unroll 4") for (I pack = thread; pack < {packs}; pack += {order.threads}) {{',
            *body,
            f"LANES({order.lanes}) own[{lane}].add({value});",
            "}",
            *(f"own[0].merge(own[{each}]);" for each in range(1, order.states)),
            f"{name}[thread] = own[0];",
            "}",
            "BARRIER;",
        ]
        for distance, merged in zip(order.distances, itertools.accumulate(order.distances), strict=True):
            merge = f"{name}[thread].merge({name}[thread + {distance}]);"
            self._prologue.append(f"EACH(thread, {order.threads}) if (!(thread & {merged})) {merge} BARRIER;")
        return name

    def _reduce_rows(self, order: Reduction, rows: int, head: str, element: Callable[[Index], str]) -> str:
        packs = order.size // order.lanes
        function = self._function(head, order.element, packs, order.lanes, element)
        name = self._shared(order.state, (rows + THREADS // 32) * _LARGEST_STATE)
        self._prologue.append(f"reduce_rows<{rows}, {packs}>({name}, {function});")
        return name

    def _pack(self, packs: int, lanes: int, element: Callable[[Index], str]) -> tuple[list[str], str]:
        """The lines that compute the elements at `pack`, and their value."""
        with self._new_section(lanes) as body:
            try:
                return body, element(variable("pack", packs) * lanes + variable("lane", lanes))
            except LanesDiverge:
                # The op that branches is the one whose value was being written.
                raise Split(self._op, only_dependents=True) from None

    def _function(
        self,
        head: str,
        kind: str,
        packs: int,
        lanes: int,
        element: Callable[[Index], str],
        parameters: str = "I line, I pack",
    ) -> str:
        """The name of one that returns a pack. `head` defines what else its positions use."""
        (body, value), name = self._pack(packs, lanes, element), f"f{next(self._names)}"
        if loaded := re.fullmatch(r"(\w+)\.at\[lane\]", value):
            ending = f"return {loaded[1]};"
        else:
            ending = f"Pack<{kind}, {lanes}> out; LANES({lanes}) out.at[lane] = {value}; return out;"
        self._prologue += [f"auto {name} = [&]({parameters}) {{", *filter(None, [head]), *body, ending, "};"]
        return name

    def _shared(self, kind: str, size: int) -> str:
        """The name of a pointer to this many bytes of shared memory."""
        name = f"s{next(self._names)}"
        self._prologue.append(f"auto {name} = ({kind}*)(shared + {self.shared_bytes});")
        self.shared_bytes += -(-size // PACK_ALIGNMENT) * PACK_ALIGNMENT
        if self.shared_bytes > _MOST_SHARED_BYTES:
            raise Split(self._op, only_dependents=self._op < self._root)
        return name

    # For the group

    def add(self, stores: Sequence[Store], lanes: int) -> None:
        """These have domains of one size. A loop without rows takes only one such list."""
        packs = views.size_of(stores[0].domain) // (self._rows or 1) // lanes
        pack = (
            variable("block", self._rows) * packs + variable("pack", packs) if self._rows else variable("pack", packs)
        )
        body = self._section_for(stores, pack * lanes + variable("lane", lanes), lanes)
        if self._rows:
            self._sections += [f"EACH(pack, {packs}) {{", *body, "}"]
        else:
            self.blocks = -(-packs // THREADS)
            test = f"pack < {packs}" if packs % THREADS else "true"  # so that other sizes can share the kernel
            head = f"EACH(thread, {THREADS}) if (I pack = block * {THREADS} + thread; {test}) {{"
            self._sections += [head, *body, "}"]

    def _section_for(self, stores: Sequence[Store], count: Index, lanes: int) -> list[str]:
        """The lines that store the elements which come after `count` others."""
        first, endings = stores[0].domain, []
        with self._new_section(lanes) as body:
            for store in stores:
                self._op = self._root = store.op
                position = views.in_memory_order(first if first.shape == store.domain.shape else store.domain, count)
                value = self._compute(store, position)
                if store.target is not None:
                    element = views.address(store.target, store.place(self, position) if store.place else position)
                    endings.append(self._store(store.target, element, value, store.place is not None))
        # All loads come first, since a result may replace an operand.
        return body + endings

    @functools.cached_property
    def definition(self) -> str:
        """From its parameters on. It is for a loop that has all its stores."""
        lines, depth = [f"({', '.join([f'{self._index_type} block', *parameters_of(self.arguments)])}) {{"], 1
        start = f"using I = {self._index_type};", *self._prefetches(), "await_earlier_kernels();"
        for line in [*start, *self._prologue, *self._sections, "}"]:
            depth -= line.startswith("}")
            lines.append("  " * depth + line)
            depth += line.endswith("{")
        return "\n".join(lines)

    def _prefetches(self) -> Iterable[str]:
        """The lines that come before the wait for earlier kernels."""
        return ()

    @contextlib.contextmanager
    def _new_section(self, lanes: int) -> Iterator[list[str]]:
        outer = self._lines, self._known, self._copies, self._lanes, self._section
        self._lines, self._known, self._copies, self._lanes, self._section = [], ChainMap(), Counter(), lanes, object()
        yield self._lines
        self._lines, self._known, self._copies, self._lanes, self._section = outer

    def _compute(self, store: Store, position: Position) -> str:
        if (key := (store, *map(str, position))) not in self._known:
            self._copies[store] += 1
            if self._copies[store] > _MOST_COPIES:
                raise Split(store.op, only_dependents=True)
            reader, self._op = self._op, store.op
            self._known[key] = store.value(self, position)
            self._op = reader
        return self._known[key]

    def _is_packed(self, index: Index) -> bool:
        """Whether the lanes are at consecutive places, from a multiple of their count."""
        return self._lanes > 1 and (index % self._lanes).text == "lane" and "lane" not in (index // self._lanes).text

    def _memory(self, view: View, element: Index) -> tuple[str, bool]:
        """What to assign to or from, and whether that is a whole pack."""
        name, kind = self.arguments.setdefault(view.buffer, f"p{len(self.arguments)}"), type_of(view.dtype)
        if self._is_packed(element) and view.buffer.address % PACK_ALIGNMENT == 0:
            return f"((Pack<{kind}, {self._lanes}>*){name})[{element // self._lanes}]", True
        return f"(({kind}*){name})[{element}]", False

    def _load(self, view: View, element: Index) -> str:
        self.loads.append(Access(view, (self._section, view.dtype, element.text), self._op, self._root))
        memory, is_pack = self._memory(view, element)
        return f"{self.let('auto', memory)}.at[lane]" if is_pack else self.let(type_of(view.dtype), memory)

    def _store(self, view: View, element: Index, value: str, is_scattered: bool) -> str:
        # Indices may repeat, and then other threads come to the same element.
        place = None if is_scattered else (self._section, view.dtype, element.text)
        self.stores.append(Access(view, place, self._op, self._root))
        (memory, is_pack), each = self._memory(view, element), f"LANES({self._lanes}) " * (self._lanes > 1)
        if is_pack:
            return (
                f"{{ Pack<{type_of(view.dtype)}, {self._lanes}> out; {each}out.at[lane] = {value}; {memory} = out; }}"
            )
        return f"{each}{memory} = {value};"
