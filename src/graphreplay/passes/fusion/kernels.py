"""From the stores of a group of ops to its kernels. Independent loops share a launch, each on blocks of its own."""

import functools
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Generic, TypeVar

from graphreplay.ir.program import Buffer, KernelCall, View
from graphreplay.ir.spans import SpanIndex
from graphreplay.passes.fusion.loop import Access, LanesDiverge, Loop, Split, Store, Tile, parameters_of
from graphreplay.passes.fusion.tiles import TileLoop
from graphreplay.passes.fusion.views import contains, may_overlap, size_of

# Below these sizes, one element for each thread is quickest.
_PACKED_SIZE, _PACKED_ROW, _DOUBLY_PACKED_SIZE = 1 << 17, 512, 1 << 21
_MOST_STORES_IN_A_LOOP = 8
LONGEST_ROW = 1 << 14  # since one block takes a whole row
_MOST_PARAMETERS = 448  # every driver takes 4 KiB
_MOST_INLINED_LOOPS = 8
_MOST_FUNCTIONS = 24  # in a kernel, since one thread compiles it
_MOST_BLOCKS = (1 << 31) - 1
# From this size on, positions have 64 bits. Their partial sums can be a few times as large.
_WIDE_SIZE = 1 << 29
_Item = TypeVar("_Item")
_Grid = Tile | int  # what a block takes: a tile, one of this many rows, or with 0, any elements


class _Overlaps(Generic[_Item]):
    """Finds the items whose views may overlap a view, without a look at all others of its buffer."""

    def __init__(self, items: Iterable[tuple[View, _Item]]) -> None:
        self._items: defaultdict[Buffer, list[tuple[View, _Item]]] = defaultdict(list)
        for view, item in items:
            self._items[view.buffer].append((view, item))
        self._indices = {buffer: SpanIndex([view.span] for view, _ in own) for buffer, own in self._items.items()}

    def of(self, view: View) -> list[tuple[View, _Item]]:
        """In order."""
        near = self._indices[view.buffer].overlapping(view.span) if view.buffer in self._indices else ()
        return [pair for at in near if may_overlap((pair := self._items[view.buffer][at])[0], view)]


class Group:
    """Raises `Split` if the ops cannot run at once."""

    def __init__(self, stores: Sequence[Store], needed: Collection[Buffer]) -> None:
        """Only the `needed` buffers are written."""
        self._targets = _Overlaps((each.target, each) for each in stores if each.target is not None)
        self._producer = functools.cache(self._find_producer)
        # For each store, what leads to it: the rows of reductions or the tile of a product, and buffers with offsets.
        self._grids: dict[Store, _Grid] = {}
        self._buffers: dict[Store, set[tuple[Buffer, int]]] = {}
        for store in stores:
            producers = [each for view in store.reads if (each := self._producer(store.op, view))]
            self._grids[store] = self._grid_of(store, producers)
            # Products of one operand are quicker side by side than in the same blocks.
            reads, producers = ((), []) if store.tile else (store.reads, producers)
            own = {(x.buffer, x.offset) for x in (*reads, store.domain) if size_of(x) * 2 > size_of(store.domain)}
            self._buffers[store] = own.union(*(self._buffers[each] for each in producers))
        self._roots = [each for each in stores if self._is_stored(each, needed)]
        views = (view for each in stores for view in (*each.reads, each.target or each.domain))
        self._is_wide = any(max(size_of(x), x.buffer.nbytes // x.dtype.itemsize) >= _WIDE_SIZE for x in views)

    def _grid_of(self, store: Store, producers: list[Store]) -> _Grid:
        tiles = {grid: each for each in producers if isinstance(grid := self._grids[each], Tile)}
        for tile, producer in tiles.items():
            if store.tile or store.rows or len(tiles) > 1 or size_of(store.domain) != tile.rows * tile.columns:
                raise Split(producer.op, only_dependents=True)
            return tile
        if store.tile:
            return store.tile
        if len(rows := {store.rows, *(self._grids[each] for each in producers)} - {0}) > 1:
            raise Split(store.op)
        return next(iter(rows), 0)

    def _find_producer(self, op: int, view: View) -> Store | None:
        """The store whose values an op reads through this view, if they are not those in memory."""
        for target, store in self._targets.of(view)[::-1]:
            if store.op < op:
                if store.scattered or not contains(target, view):
                    raise Split(store.op, only_dependents=True)
                return store
        return None

    def _is_stored(self, store: Store, needed: Collection[Buffer]) -> bool:
        if (view := store.target) is None:
            return True
        later = (target for target, each in self._targets.of(view) if each.op > store.op and not each.scattered)
        return view.buffer in needed and not any(contains(each, view) for each in later)

    def kernels(self) -> list[KernelCall]:
        loops = [self._loop(grid, sections) for grid, sections in self._clusters()]
        _check_races([x for loop in loops for x in loop.loads], [x for loop in loops for x in loop.stores])
        return [_kernel(each) for each in _batches(loops)]

    def _clusters(self) -> list[tuple[_Grid, list[list[Store]]]]:
        """Stores go into one loop if they have one size, or the same grid, and share some of their work."""
        clusters: list[tuple[_Grid, dict[int, list[Store]]]] = []
        by_buffer: defaultdict[tuple[Buffer, int], set[int]] = defaultdict(set)
        # The last results depend on most, so they gather the earlier ones.
        for store in sorted(self._roots, key=lambda each: (not self._grids[each], -each.op)):
            own, size = self._grids[store], size_of(store.domain)
            if own and isinstance(own, int) and (size % own or size // own > LONGEST_ROW):
                raise Split(store.op)
            for number in sorted(set[int]().union(*(by_buffer[each] for each in self._buffers[store]))):
                grid, sections = clusters[number]
                if (own == grid if own else size in sections) and len(sections.get(size, ())) < _MOST_STORES_IN_A_LOOP:
                    break
            else:
                number = len(clusters)
                clusters.append((own, {}))
            clusters[number][1].setdefault(size, []).append(store)
            for buffer in self._buffers[store]:
                by_buffer[buffer].add(number)
        return [(grid, list(sections.values())) for grid, sections in clusters]

    def _loop(self, grid: _Grid, sections: list[list[Store]], most_lanes: int = 8) -> Loop:
        if isinstance(grid, Tile):
            loop: Loop = TileLoop(self._producer, grid, self._is_wide)
            loop.add(sections[0], 1)
            return loop
        loop = Loop(self._producer, grid, self._is_wide)
        try:
            for stores in sections:
                loop.add(stores, min(_lanes(stores, grid), most_lanes))
        except LanesDiverge:
            return self._loop(grid, sections, most_lanes // 2)
        return loop


def _lanes(stores: Sequence[Store], rows: int) -> int:
    size = size_of(stores[0].domain) // (rows or 1)
    if size < (_PACKED_ROW if rows else _PACKED_SIZE):
        return 1
    is_narrow = all(each.domain.dtype.itemsize <= 2 for each in stores)
    return min(size & -size, 8 if is_narrow and size >= _DOUBLY_PACKED_SIZE else 4)


def _check_races(loads: Sequence[Access], stores: Sequence[Access]) -> None:
    """Threads run in any order, so an element that is written may be touched only by the thread that writes it."""
    written = _Overlaps((each.view, each) for each in stores)
    for store in stores:
        for _, other in written.of(store.view):
            if other is not store:
                raise Split(max(store.op, other.op))
    for load in loads:
        for _, store in written.of(load.view):
            if load.place != store.place:
                raise Split(store.op, only_dependents=load.op == store.op < load.root)


def _batches(loops: Sequence[Loop]) -> Iterator[list[Loop]]:
    batch: list[Loop] = []
    arguments: set[object] = set()
    functions: set[str] = set()
    blocks = 0
    for loop in loops:
        is_full = blocks + loop.blocks > _MOST_BLOCKS or len(functions | {loop.definition}) > _MOST_FUNCTIONS
        if batch and (is_full or len(arguments | loop.arguments.keys()) > _MOST_PARAMETERS):
            yield batch
            batch, arguments, functions, blocks = [], set(), set(), 0
        batch.append(loop)
        arguments.update(loop.arguments)
        functions.add(loop.definition)
        blocks += loop.blocks
    if batch:
        yield batch


def _kernel(loops: Sequence[Loop]) -> KernelCall:
    """Loops with the same text, such as those for two parameters of one shape, are one function."""
    arguments = list(dict.fromkeys(each for loop in loops for each in loop.arguments))
    names = {each: f"{'p' if isinstance(each, Buffer) else 'n'}{number}" for number, each in enumerate(arguments)}
    functions: dict[str, str] = {}
    calls, blocks = [], 0
    for loop in loops:
        function = functions.setdefault(loop.definition, f"loop{len(functions)}")
        given = ", ".join([f"BLOCK - {blocks}", *(names[each] for each in loop.arguments)])
        blocks += loop.blocks
        # Without this test a kernel often has one text for all batch sizes, and is compiled once. A tile's never has.
        test = f"if (BLOCK < {blocks}) " if len(loops) > 1 or isinstance(loop, TileLoop) else ""
        calls.append(f"  {test}return {function}({given});\n")
    kind = "INLINE" if len(loops) <= _MOST_INLINED_LOOPS else "OUTLINE"
    parameters = ", ".join(parameters_of(names))
    shared = max(each.shared_bytes for each in loops)
    code = f"alignas(16) SHARED char shared[{shared}];\n" * bool(shared)
    code += "".join(f"{kind} void {name}{definition}\n" for definition, name in functions.items())
    code += "TILE_" * any(isinstance(each, TileLoop) for each in loops)
    code += f"KERNEL fused({parameters}) {{\n{''.join(calls)}}}\n"
    return KernelCall(code, blocks, tuple((x, 0) if isinstance(x, Buffer) else (None, *x) for x in arguments))
