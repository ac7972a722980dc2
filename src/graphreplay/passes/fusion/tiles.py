"""Loops in which each block makes a tile of a matrix product or of attention, and then of the results that follow."""

import contextlib
from collections.abc import Callable, Hashable, Iterator, Sequence

from graphreplay.ir.program import Buffer, View
from graphreplay.passes.fusion import views
from graphreplay.passes.fusion.blockwide import ATTENTION_CHUNK, PITCH_PADDING, WARP, WARP_TILE
from graphreplay.passes.fusion.index import Index, variable
from graphreplay.passes.fusion.loop import PACK_ALIGNMENT, Loop, Producer, Reduction, Split, Store, Tile, type_of
from graphreplay.passes.fusion.prelude import THREADS
from graphreplay.passes.fusion.views import Position

# Every block computes its rows of an operand anew. Beyond these counts of elements, a launch of their own is quicker.
_MOST_COMPUTED_IN_A_BLOCK, _MOST_COMPUTED = 1 << 13, 1 << 22
_TALLEST_COMPUTED = 16
_MOST_COMPUTED_KEYS = 64
_WARPS = THREADS // WARP
# Such a buffer is often a bias or a norm's weight, which would otherwise come from memory in the middle of the kernel.
_LARGEST_PREFETCHED = 16 << 10


class TileLoop(Loop):
    """The block's tile starts at the row `top` and the column `left`."""

    def __init__(self, producer: Producer, tile: Tile, is_wide: bool) -> None:
        super().__init__(producer, 0, is_wide)
        self._tile, self._row, self._column = tile, variable("row", tile.rows), variable("column", tile.columns)
        across = -(-tile.columns // tile.width)
        self.blocks = -(-tile.rows // tile.height) * across
        self._prologue.append(f"I top = block / {across} * {tile.height}, left = block % {across} * {tile.width};")
        # Past the edge, a block repeats the last row or column.
        self._clamped_row = f"I row = smaller<I>(top + line, {tile.rows - 1});"
        self._clamped_column = f"I column = smaller<I>(left + line, {tile.columns - 1});"
        self._results: dict[int, str] = {}
        self._operands: dict[Hashable, str] = {}
        self._last: list[str] = []
        self._weights: set[Buffer] = set()
        self._may_compute = True

    # For the rules of ops

    def read(self, view: View, position: Position) -> str:
        if not self._may_compute and (store := self._producer(self._op, view)) and (store.rounds or store.rows):
            raise Split(store.op, only_dependents=True)
        return super().read(view, position)

    def product(self, left: View, right: View, element: Index) -> str:
        """In float32. `element` counts through the result row by row."""
        self._require_own(element)
        if self._op not in self._results:
            tile, kind, lanes = self._tile, type_of(left.dtype), PACK_ALIGNMENT // left.dtype.itemsize
            packs, name, first_load = left.shape[1] // lanes, f"product{next(self._names)}", len(self.loads)
            # The weights' loads come first, so that they are under way during all the rest.
            rest, self._prologue = self._prologue[1:], self._prologue[:1]
            with self._only_copies():
                weights = self._function(
                    self._clamped_column, kind, packs, lanes, lambda k: self.read(right, [k, self._column])
                )
            self._weights.update(x.view.buffer for x in self.loads[first_load:] if views.fills_half(x.view))
            self._prologue += [f"Product<{kind}, {tile.height}, {tile.width}, {packs}> {name}({weights});", *rest]
            rows = self._left_operand(left, packs, lanes)
            shares = _WARPS // -(-tile.height // WARP_TILE) // -(-tile.width // WARP_TILE)
            sums = self._shared("float", shares * tile.height * (tile.width + PITCH_PADDING) * 4)
            self._last.append(f"{name}.multiply({sums}, {rows}, {weights});")
            self._results[self._op] = f"{name}.sum({sums}, row - top, column - left)"
        return self.let("float32", self._results[self._op])

    def attention(
        self,
        operands: Sequence[View],
        head: Callable[[Index], Position],
        bias: Callable[[Position, Index], str],
        scale: float,
        element: Index,
    ) -> str:
        """In float32. For each row of the result, `head` gives the batch, the head and the query."""
        self._require_own(element)
        if self._op not in self._results:
            query, key, value = operands
            *_, count, size = key.shape
            kind, lanes, at = type_of(query.dtype), PACK_ALIGNMENT // query.dtype.itemsize, head(self._row)
            grouped = [at[0], at[1] // (query.shape[1] // key.shape[1]), variable("line", count)]

            def function(view: View, position: Position, parameters: str) -> str:
                def element(column: Index) -> str:
                    return self.read(view, [*position, column])

                return self._function("I row = top;", kind, size // lanes, lanes, element, parameters)

            functions = [function(query, at, "I pack")]
            with self._only_copies(count > _MOST_COMPUTED_KEYS):
                functions += [function(each, grouped, "I line, I pack") for each in (key, value)]
                functions.append(
                    self._function("I row = top;", "float32", 1, 1, lambda _: bias(at, grouped[2]), "I line")
                )
            floats = min(count, ATTENTION_CHUNK) + _WARPS * (3 + size)
            name = self._shared(f"Attention<{kind}, {count}, {size}>", 4 * floats)
            self._last.append(f"{name}->attend({', '.join(functions)}, float({scale!r}));")
            self._results[self._op] = f"{name}->result(column)"
        return self.let("float32", self._results[self._op])

    def reduce(self, order: Reduction, row: Index, element: Callable[[Index], str], name: str = "") -> str:
        if row.text != self._row.text or self._tile.height > _TALLEST_COMPUTED:
            raise Split(self._op, only_dependents=True)
        if (key := (self._op, name)) not in self._reductions:
            self._reductions[key] = self._reduce_rows(order, self._tile.height, self._clamped_row, element)
        return f"{self._reductions[key]}[row - top]"

    # For the group

    def add(self, stores: Sequence[Store], lanes: int) -> None:
        """Each thread takes single elements."""
        rows, columns, height, width = self._tile
        body = self._section_for(stores, self._row * columns + self._column, 1)
        place = f"I row = top + thread / {width}, column = left + thread % {width}"
        head = f"EACH(thread, {height * width}) if ({place}; row < {rows} && column < {columns}) {{"
        self._sections += [*self._last, "BARRIER;", head, *body, "}"]

    @contextlib.contextmanager
    def _only_copies(self, is_on: bool = True) -> Iterator[None]:
        """For an operand that many blocks read, and that none should compute."""
        self._may_compute = not is_on
        yield
        self._may_compute = True

    def _prefetches(self) -> Iterator[str]:
        if not self._weights:
            return
        loaded = (each.view.buffer for each in self.loads)
        chosen = self._weights.union(x for x in loaded if PACK_ALIGNMENT <= x.nbytes <= _LARGEST_PREFETCHED)
        for buffer, name in self.arguments.items():
            if isinstance(buffer, Buffer) and buffer in chosen and buffer.address % PACK_ALIGNMENT == 0:
                yield f"prefetch<{buffer.nbytes // PACK_ALIGNMENT * PACK_ALIGNMENT}, {self.blocks}>({name}, block);"

    def _require_own(self, element: Index) -> None:
        if element.text != (self._row * self._tile.columns + self._column).text:
            raise Split(self._op, only_dependents=True)

    def _left_operand(self, left: View, packs: int, lanes: int) -> str:
        """A function for its packs. If it is computed, that is done once, into shared memory."""
        producer = self._producer(self._op, left)
        if (left, producer) not in self._operands:
            height, size, kind = self._tile.height, left.shape[1], type_of(left.dtype)
            is_small = height * size <= min(_MOST_COMPUTED_IN_A_BLOCK, _MOST_COMPUTED // self.blocks)
            if producer and not (is_small and height <= _TALLEST_COMPUTED):
                raise Split(producer.op, only_dependents=True)
            rows = self._function(self._clamped_row, kind, packs, lanes, lambda k: self.read(left, [self._row, k]))
            if producer:
                # With this pitch, the packs that a quarter of a warp reads lie in different banks.
                pitch = packs + (4 - packs) % 8
                staged = self._shared(f"Widest<{kind}>", height * pitch * PACK_ALIGNMENT)
                place = f"{staged}[at / {packs} * {pitch} + at % {packs}]"
                self._prologue += [
                    f"EACH(at, {height * packs}) {place} = {rows}(at / {packs}, at % {packs});",
                    "BARRIER;",
                ]
                rows = f"[&](I line, I pack) {{ return {staged}[line * {pitch} + pack]; }}"
            self._operands[left, producer] = rows
        return self._operands[left, producer]
