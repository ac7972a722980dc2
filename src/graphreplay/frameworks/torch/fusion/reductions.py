"""Rules that combine several elements. Each takes them in the order of PyTorch's own kernel, and so keeps its bits."""

import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any

import torch

from graphreplay.frameworks.torch.fusion.call import Call, Stores, math_type, number, operand, rounded
from graphreplay.ir.program import View
from graphreplay.passes.fusion import views
from graphreplay.passes.fusion.index import Index, total
from graphreplay.passes.fusion.kernels import LONGEST_ROW
from graphreplay.passes.fusion.loop import Loop, Reduction, Store, type_of
from graphreplay.passes.fusion.views import Position, is_row_major

_WARP, _LARGEST_BLOCK, _PACK = 32, 512, 4
_SHORTEST_PACKED_ROW = 128
# A block for each row wastes most of its threads on short rows.
_MOST_SHORT_ROWS = 2048
LARGEST_WINDOW = 25


def _halvings(count: int, unit: int = 1) -> tuple[int, ...]:
    return tuple(unit * count >> step for step in range(1, count.bit_length()))


def _as_rows(view: View, axes: int) -> View | None:
    """As a matrix, with the last axes as its columns, if it is contiguous."""
    if not is_row_major(view):
        return None
    rows, size = math.prod(view.shape[:-axes]), math.prod(view.shape[-axes:])
    is_worthwhile = 1 < size <= LONGEST_ROW and (size >= _SHORTEST_PACKED_ROW or rows <= _MOST_SHORT_ROWS)
    return view._replace(shape=(rows, size), strides=(size, 1)) if is_worthwhile else None


def row_at(position: Position, shape: tuple[int, ...]) -> Index:
    return total(index * math.prod(shape[axis + 1 :]) for axis, index in enumerate(position))


def _is_aligned(view: View) -> bool:
    return not view.span[0] % (_PACK * view.dtype.itemsize)


def _order_of_sum(matrix: View) -> Reduction | None:
    rows, size = matrix.shape
    lanes = _PACK if size >= _SHORTEST_PACKED_ROW else 1
    if size % lanes or (lanes > 1 and not _is_aligned(matrix)):
        return None
    widest, tallest = (min(1 << each.bit_length() - 1, _LARGEST_BLOCK) for each in (size // lanes, rows))
    height = min(tallest, _LARGEST_BLOCK // min(widest, _WARP))
    width = min(widest, _LARGEST_BLOCK // height)
    # The rows of a block of threads take a row each, unless that leaves each thread much to do.
    height = height if -(-size // width) >= min(16 * height, 256) else 1
    distances = (*_halvings(width), *_halvings(height, width))
    kind = type_of(matrix.dtype)
    return Reduction(f"Sum<{kind}>", kind, size, lanes, width * height, lanes, distances)


def row_sum(call: Call, is_mean: bool = False) -> Stores:
    """A 16-bit result would hide a difference in the order from the trial."""
    source, target = call["self"], call.target
    rank = len(source.shape)
    axes = sorted(each % max(rank, 1) for each in call.get("dim") or range(rank))
    if not rank or axes != list(range(rank - len(axes), rank)) or call.is_in_place:
        return None
    if source.dtype not in (torch.float32, torch.float64) or target.dtype != source.dtype:
        return None
    if (matrix := _as_rows(source, len(axes))) is None or (order := _order_of_sum(matrix)) is None:
        return None
    rows, kind = matrix.shape[0], type_of(target.dtype)

    def value(loop: Loop, position: Position) -> str:
        row = row_at(position, target.shape)
        state = loop.reduce(order, row, lambda column: loop.read(matrix, [row, column]))
        share = f" * ({loop.number(kind, rows)} / {loop.number(kind, views.size_of(matrix))})" if is_mean else ""
        return loop.let(kind, f"{state}.sum{share}")

    return [Store(target, value, [matrix], rows=rows, is_statistic=True)]


def layer_norm(call: Call) -> Stores:
    source, axes, (target, means, scales) = call["input"], len(call["normalized_shape"]), call.results
    weight, bias = call["weight"], call["bias"]
    if source.dtype is torch.float64 or (matrix := _as_rows(source, axes)) is None or matrix.shape[1] % _PACK:
        return None
    given = [each for each in (source, weight, bias) if each is not None]
    if not all(each.dtype is source.dtype and _is_aligned(each) and _as_rows(each, axes) for each in given):
        return None
    (rows, size), warps = matrix.shape, 4
    distances = (*_halvings(_WARP), *_halvings(warps, _WARP))
    order = Reduction("Moments", "float32", size, _PACK, warps * _WARP, 1, distances)

    def moments(loop: Loop, position: Position) -> str:
        row = row_at(position[:-axes], source.shape[:-axes])
        return loop.reduce(order, row, lambda column: f"float({loop.read(matrix, [row, column])})")

    def mean(loop: Loop, position: Position) -> str:
        return loop.let("float32", f"{moments(loop, position)}.mean")

    def scale(loop: Loop, position: Position) -> str:
        variance = f"{moments(loop, position)}.squares / {loop.number('float32', size)}"
        return loop.let("float32", f"rsqrt({variance} + {number(loop, call['eps'], torch.float32)})")

    def value(loop: Loop, position: Position) -> str:
        x, w, b = (
            None if each is None else operand(loop, each, position, torch.float32) for each in (source, weight, bias)
        )
        centred, factor = f"({x} - {mean(loop, position)})", scale(loop, position)
        left, right = (w, f"({factor} * {centred})") if w else (factor, centred)
        return rounded(loop, target, f"fma({left}, {right}, {b})" if b else f"{left} * {right}")

    def statistic(view: View, of: Callable[[Loop, Position], str]) -> Store:
        return Store(view, lambda loop, at: rounded(loop, view, of(loop, at)), [matrix], rows=rows, is_statistic=True)

    statistics = statistic(means, mean), statistic(scales, scale)
    return [Store(target, value, [matrix, *given[1:]], rows=rows), *statistics]


def _is_channels_last(view: View) -> bool | None:
    """None if it is in neither that layout nor the usual one, or in both."""
    order = (0, *range(2, len(view.shape)), 1)
    moved = view._replace(shape=tuple(view.shape[x] for x in order), strides=tuple(view.strides[x] for x in order))
    return None if is_row_major(view) == is_row_major(moved) else is_row_major(moved)


def batch_norm(call: Call, is_cudnn: bool = False) -> Stores:
    """For inference."""
    source, (target, *saved), eps = call["input"], call.results, "epsilon" if is_cudnn else "eps"
    is_channels_last = _is_channels_last(source)
    if call["training"] or call["running_mean"] is None:
        return None
    if is_channels_last is None and (is_cudnn or not is_row_major(source)):
        return None
    formula = "fma({weight} * ({x} - {mean}), {scale}, {bias})"
    if is_cudnn and is_channels_last:
        formula = "fma({x}, {scale} * {weight}, fma(-{mean} * {weight}, {scale}, {bias}))"
    elif is_cudnn:
        # This kernel of cuDNN adds a zero, which turns -0.0 into 0.0.
        formula += " + 0"
    wide = torch.float64 if source.dtype is torch.float64 else torch.float32

    def mean(loop: Loop, channel: Position) -> str:
        return operand(loop, call["running_mean"], channel, wide)

    def scale(loop: Loop, channel: Position) -> str:
        variance = operand(loop, call["running_var"], channel, wide)
        return loop.let(type_of(wide), f"rsqrt({variance} + {number(loop, call[eps], wide)})")

    def value(loop: Loop, position: Position) -> str:
        channel = position[1:2]
        weight = operand(loop, 1 if call["weight"] is None else call["weight"], channel, wide)
        bias = operand(loop, 0 if call["bias"] is None else call["bias"], channel, wide)
        x, statistics = (
            operand(loop, source, position, wide),
            {"mean": mean(loop, channel), "scale": scale(loop, channel)},
        )
        return rounded(loop, target, formula.format(x=x, weight=weight, bias=bias, **statistics))

    kept = [Store(view, each) for view, each in zip(saved, (mean, scale), strict=False) if views.size_of(view)]
    return [Store(target, value, rounds=True), *kept] if all(each.domain.dtype is wide for each in kept) else None


def pair(value: Any) -> list[int]:
    return list(value) * (2 // len(value)) if isinstance(value, list | tuple) else [value] * 2


def window_of(call: Call) -> tuple[list[int], list[int], list[int], list[int]]:
    """The size, strides, padding and dilation of a pooling."""
    size = pair(call["kernel_size"])
    return size, pair(call["stride"] or size), pair(call["padding"]), pair(call.get("dilation", 1))


def _window(call: Call) -> Callable[[Loop, Position], Iterator[tuple[str, Position]]] | None:
    """Yields each element of a window that lies in the image, row by row, with its position."""
    source, (size, strides, padding, dilation) = call["self"], window_of(call)

    def elements(loop: Loop, at: Position) -> Iterator[tuple[str, Position]]:
        for offsets in itertools.product(*map(range, size)):
            places = [at[axis] * strides[axis] + offsets[axis] * dilation[axis] for axis in (-2, -1)]
            for inner in loop.inside(places, padding, source.shape[-2:]):
                yield loop.read(source, [*at[:-2], *inner]), inner

    return elements if source.dtype.is_floating_point and math.prod(size) <= LARGEST_WINDOW else None


def max_pool(call: Call) -> Stores:
    (target, places), kind, width = call.results, type_of(call.target.dtype), call["self"].shape[-1]
    if (elements := _window(call)) is None:
        return None

    def search(loop: Loop, at: Position) -> tuple[str, str]:
        best = loop.mutable(kind, f"cast<{kind}>({loop.number('float32', -math.inf)})")
        # A window of nothing but -inf has its first place, or with channels last, the place 0.
        place = loop.mutable("int64", "0" if len(at) == 4 and _is_channels_last(target) else "-1")
        for element, (row, column) in elements(loop, at):
            is_better = f"{place} < 0 || {element} > {best} || {element} != {element}"
            loop.do(f"if ({is_better}) {best} = {element}, {place} = {row * width + column};")
        return best, place

    return [Store(target, lambda loop, at: search(loop, at)[0]), Store(places, lambda loop, at: search(loop, at)[1])]


def average_pool(call: Call) -> Stores:
    kind = math_type(call.target.dtype)
    if (elements := _window(call)) is None or call["ceil_mode"] or call["divisor_override"]:
        return None

    def value(loop: Loop, at: Position) -> str:
        result, count = loop.mutable(kind, "0"), loop.mutable("int32", "0")
        for element, _ in elements(loop, at):
            loop.do(f"{result} += {element}, {count}++;")
        whole = loop.number(kind, math.prod(pair(call["kernel_size"])))
        return rounded(loop, call.target, f"{result} / {whole if call['count_include_pad'] else count}")

    return call.store(value)
