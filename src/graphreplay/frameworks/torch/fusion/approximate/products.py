"""Rules for matrix products with few rows, and for attention with few queries."""

import math
from collections.abc import Sequence

import torch

from graphreplay.frameworks.torch.fusion.call import Call, Stores, operand, rounded
from graphreplay.ir.program import View
from graphreplay.passes.fusion import views
from graphreplay.passes.fusion.index import Index
from graphreplay.passes.fusion.loop import PACK_ALIGNMENT, Loop, Store, Tile
from graphreplay.passes.fusion.tiles import TileLoop
from graphreplay.passes.fusion.views import Position

FEW_ROWS, _MOST_ROWS = 16, 128
_ENOUGH_BLOCKS = 256
_TILES = ((32, 16), (32, 32), (64, 32), (64, 64))
_MOST_QUERIES, _MOST_PACKS_IN_A_HEAD = 16, 32


def _factors(call: Call) -> tuple[View, View]:
    return (call["mat1"] if "mat1" in call else call["self"]), call["mat2"]


def tiles_for(call: Call) -> list[tuple[int, ...]]:
    """The heights and widths that are worth timing, the likeliest first."""
    rows, columns = call.target.shape
    if rows <= FEW_ROWS:
        widths = (16, 8, 32) if columns >= 16 * _ENOUGH_BLOCKS else (8, 16)
        # Without matrix instructions, a wide tile takes too many registers.
        return [(rows, width) for width in widths if width < 32 or call.target.dtype is not torch.float32]
    if call.target.dtype is torch.float32:
        return [(8, 16), (16, 16)]
    return [(height, width) for height, width in _TILES if height < rows + 32]


def matrix_product(call: Call) -> Stores:
    """It computes float32 in full, whether TF32 is allowed or not."""
    (left, right), target = _factors(call), call.target
    bias = call["self"] if "mat1" in call else None
    if call.get("alpha", 1) != 1 or call.get("beta", 1) != 1 or not left.dtype == right.dtype == target.dtype:
        return None
    if target.shape[0] > _MOST_ROWS or not _has_whole_packs(left) or not views.is_row_major(target):
        return None

    def value(loop: Loop, at: Position) -> str:
        assert isinstance(loop, TileLoop)
        result = loop.product(left, right, at[0] * target.shape[1] + at[1])
        return rounded(loop, target, f"{result} + {operand(loop, bias, at, torch.float32)}" if bias else result)

    return [Store(target, value, tile=Tile(*target.shape, *call.approximation), rounds=True)]


def outer_product(call: Call) -> Stores:
    """Rotary embeddings make their angles with one."""
    left, right, target = call["self"], call["mat2"], call.target
    if left.shape[-1] != 1 or left.dtype != target.dtype:
        return None

    def value(loop: Loop, at: Position) -> str:
        return rounded(loop, target, " * ".join(operand(loop, each, at, torch.float32) for each in (left, right)))

    return call.store(value)


def attention(call: Call) -> Stores:
    """It makes only the first result. The others serve a backward pass."""
    query, key, value, target = call["query"], call["key"], call["value"], call.target
    mask = call.get("attn_bias", call.get("attn_mask"))
    operands: Sequence[View] = (query, key, value)
    if call["dropout_p"] or call.get("return_debug_mask") or any(len(each.shape) != 4 for each in operands):
        return None
    (batch, heads, queries, size), (_, groups, keys, _) = query.shape, key.shape
    if not keys or not groups or key.shape != value.shape or key.shape[0] != batch or heads % groups:
        return None
    # Kernels differ in where a causal mask of another shape has its diagonal.
    if queries > _MOST_QUERIES or (call["is_causal"] and keys != queries) or (mask and mask.dtype != query.dtype):
        return None
    if not _has_whole_packs(query) or size * query.dtype.itemsize > _MOST_PACKS_IN_A_HEAD * PACK_ALIGNMENT:
        return None
    scale = 1 / math.sqrt(size) if call["scale"] is None else call["scale"]
    if target.strides[-1] != 1 or not math.isfinite(scale):
        return None

    def result(loop: Loop, at: Position) -> str:
        assert isinstance(loop, TileLoop)

        def bias(head: Position, place: Index) -> str:
            given = operand(loop, mask, [*head, place], torch.float32) if mask else "0.0f"
            return loop.let("float32", f"{place} > {head[2]} ? -INFINITE : {given}" if call["is_causal"] else given)

        def head(row: Index) -> Position:
            return views.in_memory_order(target, row * size)[:3]

        element = views.address(target, at) - target.offset
        return rounded(loop, target, loop.attention(operands, head, bias, scale, element))

    return [Store(target, result, tile=Tile(batch * heads * queries, size, 1, size), rounds=True)]


def _has_whole_packs(view: View) -> bool:
    return view.shape[-1] > 0 and view.shape[-1] * view.dtype.itemsize % PACK_ALIGNMENT == 0
