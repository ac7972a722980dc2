"""Rules for ops that move elements without computing on them."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from graphreplay.frameworks.torch.fusion.call import Call, Stores, operand
from graphreplay.ir.program import View
from graphreplay.passes.fusion.index import Index
from graphreplay.passes.fusion.loop import Loop, Store, type_of
from graphreplay.passes.fusion.views import Position, size_of

_MOST_PARTS = 48
_INDEX_DTYPES = (torch.int32, torch.int64)


def _replaced(position: Position, axis: int, new: Index) -> list[Index]:
    return [*position[:axis], new, *position[axis + 1 :]]


def _moved(call: Call, source_of: Callable[[Loop, Position], Position], name: str = "self") -> list[Store]:
    return call.store(lambda loop, position: operand(loop, call[name], source_of(loop, position), call.target.dtype))


def flip(call: Call) -> Stores:
    shape = call.target.shape
    axes = {each % max(len(shape), 1) for each in call["dims"]}
    return _moved(call, lambda _, at: [x * -1 + (shape[i] - 1) if i in axes else x for i, x in enumerate(at)])


def roll(call: Call) -> Stores:
    shape = call.target.shape
    if not call["dims"] or not shape:
        return None
    shifts = [0] * len(shape)
    for axis, shift in zip(call["dims"], call["shifts"], strict=True):
        shifts[axis] += shift
    return _moved(call, lambda _, at: [(x - shift) % size for x, shift, size in zip(at, shifts, shape, strict=True)])


def repeat(call: Call) -> Stores:
    shape = call["self"].shape
    return _moved(call, lambda _, at: [x % size for x, size in zip(at[len(at) - len(shape) :], shape, strict=True)])


def _placed(call: Call, parts: Sequence[tuple[View, Sequence[int]]], filling: float | None) -> list[Store]:
    """Each part lies in the result from its start on each axis. The rest has the filling."""
    dtype = call.target.dtype

    def value(loop: Loop, position: Position) -> str:
        initial = f"{type_of(dtype)}()" if filling is None else operand(loop, filling, position, dtype)
        result = loop.mutable(type_of(dtype), initial)
        for part, starts in parts:
            for inner in loop.inside(position, starts, part.shape):
                loop.do(f"{result} = {operand(loop, part, inner, dtype)};")
        return result

    return call.store(value)


def cat(call: Call) -> Stores:
    return _joined(call, [each for each in call["tensors"] if size_of(each)], call["dim"] % len(call.target.shape))


def stack(call: Call) -> Stores:
    axis = call["dim"] % len(call.target.shape)
    return _joined(call, [_with_axis(each, axis) for each in call["tensors"]], axis)


def _with_axis(view: View, axis: int) -> View:
    shape, strides = view.shape, view.strides
    return view._replace(shape=(*shape[:axis], 1, *shape[axis:]), strides=(*strides[:axis], 0, *strides[axis:]))


def _joined(call: Call, views: list[View], axis: int) -> Stores:
    parts, start = [], 0
    for view in views:
        parts.append((view, [start * (each == axis) for each in range(len(view.shape))]))
        start += view.shape[axis]
    return _placed(call, parts, None) if len(parts) <= _MOST_PARTS else None


def pad(call: Call) -> Stores:
    before = list(call["pad"][::2])[::-1]
    return _placed(call, [(call["self"], [0] * (len(call.target.shape) - len(before)) + before)], call["value"])


def slice_backward(call: Call) -> Stores:
    axis = call["dim"] % len(call.target.shape)
    places, gradient = range(call.target.shape[axis])[call["start"] : call["end"]], call["grad_output"]
    fits = call["step"] == 1 and gradient.shape[axis : axis + 1] == (len(places),)
    return _spread(call, gradient, axis, places.start) if fits else None


def select_backward(call: Call) -> Stores:
    axis = call["dim"] % len(call.target.shape)
    return _spread(call, _with_axis(call["grad_output"], axis), axis, call["index"] % call.target.shape[axis])


def _spread(call: Call, gradient: View, axis: int, start: int) -> Stores:
    shape = call.target.shape
    if len(gradient.shape) != len(shape) or any(
        x != y for i, (x, y) in enumerate(zip(gradient.shape, shape, strict=True)) if i != axis
    ):
        return None
    return _placed(call, [(gradient, [start * (each == axis) for each in range(len(shape))])], 0)


def triangle(call: Call, comparison: str) -> Stores:
    kind = type_of(call.target.dtype)

    def value(loop: Loop, at: Position) -> str:
        is_kept = f"int64({at[-1]}) - int64({at[-2]}) {comparison} {loop.number('int64', call['diagonal'])}"
        return loop.let(kind, f"{is_kept} ? {operand(loop, call['self'], at, call.target.dtype)} : {kind}()")

    return call.store(value)


# Indices that are tensors. A loop of its own checks them all, whichever results are used.


def _check(indices: View, bounds: range) -> Store:
    def check(loop: Loop, position: Position) -> str:
        index = operand(loop, indices, position, torch.int64)
        loop.do(f"REQUIRE({bounds.start} <= {index} && {index} < {bounds.stop});")
        return ""

    return Store(None, check, [indices], bounds=bounds)


def _index(loop: Loop, indices: View, position: Position, bounds: range) -> Index:
    index = operand(loop, indices, position, torch.int64)
    return loop.index(f"{index} + ({index} < 0 ? {bounds.stop} : 0)" if bounds.start else index, bounds.stop)


def _are_indices(indices: Any, source: View) -> bool:
    return isinstance(indices, View) and indices.dtype in _INDEX_DTYPES and bool(source.shape and size_of(source))


def embedding(call: Call) -> Stores:
    indices, table = call["indices"], call["weight"]
    if not _are_indices(indices, table):
        return None
    bounds = range(table.shape[0])
    rows = _moved(call, lambda loop, at: [_index(loop, indices, at[:-1], bounds), at[-1]], "weight")
    return [*rows, _check(indices, bounds)]


def index_select(call: Call) -> Stores:
    indices, source = call["index"], call["self"]
    if not _are_indices(indices, source):
        return None
    axis = call["dim"] % len(source.shape)
    bounds = range(source.shape[axis])
    taken = _moved(call, lambda loop, at: _replaced(at, axis, _index(loop, indices, [at[axis]], bounds)))
    return [*taken, _check(indices, bounds)]


def gather(call: Call) -> Stores:
    indices, source = call["index"], call["self"]
    if not _are_indices(indices, source) or len(indices.shape) != len(source.shape):
        return None
    axis = call["dim"] % len(source.shape)
    bounds = range(source.shape[axis])
    taken = _moved(call, lambda loop, at: _replaced(at, axis, _index(loop, indices, at, bounds)))
    return [*taken, _check(indices, bounds)]


def index(call: Call) -> Stores:
    source = call["self"]
    given = {axis: each for axis, each in enumerate(call["indices"]) if each is not None}
    if not given or not all(_are_indices(each, source) for each in given.values()):
        return None
    bounds = {axis: range(-source.shape[axis], source.shape[axis]) for axis in given}
    rank = max(len(each.shape) for each in given.values())
    # The axes of the indices take the place of the indexed axes if those are neighbours, and otherwise come first.
    first = min(given) if max(given) - min(given) == len(given) - 1 else 0

    def source_of(loop: Loop, at: Position) -> Position:
        own, others = at[first : first + rank], iter([*at[:first], *at[first + rank :]])
        axes = range(len(source.shape))
        return [_index(loop, given[x], own, bounds[x]) if x in given else next(others) for x in axes]

    return [*_moved(call, source_of), *(_check(each, bounds[axis]) for axis, each in given.items())]


def index_copy(call: Call) -> Stores:
    indices, source, target = call["index"], call["source"], call.target
    if "out" in call or not call.is_in_place:
        return None
    if not _are_indices(indices, source) or len(source.shape) != len(target.shape):
        return None
    axis = call["dim"] % len(target.shape)
    bounds = range(target.shape[axis])

    def place(loop: Loop, at: Position) -> Position:
        return _replaced(at, axis, _index(loop, indices, [at[axis]], bounds))

    copied = Store(target, lambda loop, at: loop.read(source, at), [source, indices], scattered=source, place=place)
    return [copied, _check(indices, bounds)]
