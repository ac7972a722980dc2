"""Rules for reductions along any axes. They add in float32, in the order that is quickest, and round once."""

import dataclasses
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch

from graphreplay.frameworks.torch.fusion.call import Call, Stores, operand, rounded
from graphreplay.frameworks.torch.fusion.reductions import row_at
from graphreplay.ir.program import View
from graphreplay.passes.fusion import views
from graphreplay.passes.fusion.index import Index
from graphreplay.passes.fusion.kernels import LONGEST_ROW
from graphreplay.passes.fusion.loop import Loop, Reduction, Store
from graphreplay.passes.fusion.views import Position

Value = Callable[[Loop, Position], str]  # in float32

# A block for each row wastes most of its threads on short rows.
_SHORT_ROW, _MOST_SHORT_ROWS = 128, 4096


class _Rows:
    """The positions of a shape, in rows along some of its axes."""

    def __init__(self, shape: Sequence[int], axes: Iterable[int]) -> None:
        self._shape, self._axes = shape, sorted({each % max(len(shape), 1) for each in axes}) if shape else []
        self.kept = [axis for axis in range(len(shape)) if axis not in self._axes]
        self.size, self.count = (math.prod(shape[axis] for axis in each) for each in (self._axes, self.kept))
        self.fits = 1 < self.size <= LONGEST_ROW and (self.size >= _SHORT_ROW or self.count <= _MOST_SHORT_ROWS)

    def sum(self, name: str, term: Value) -> Value:
        return lambda loop, at: f"{self._reduce(loop, at, 'Sum<float32>', name, term)}.sum"

    def mean(self, name: str, term: Value) -> Value:
        return lambda loop, at: loop.let("float32", f"{self.sum(name, term)(loop, at)} / {self.size}")

    def largest(self, term: Value) -> Value:
        return lambda loop, at: f"{self._reduce(loop, at, 'Largest', 'largest', term)}.value"

    def moments(self, x: Value) -> tuple[Value, Value, Value]:
        """The mean, the distance from it, and the mean square of that. A second pass corrects the mean's rounding."""
        rough = self.mean("mean", x)
        distance = _formula("{x} - {mean}", x=x, mean=rough)

        def powers(loop: Loop, at: Position) -> str:
            return self._reduce(loop, at, "Powers", "powers", distance)

        rest = _formula(f"{{powers}}.sum / {self.size}", powers=powers)
        spread = _formula(f"fma(-{{rest}}, {{rest}}, {{powers}}.squares / {self.size})", rest=rest, powers=powers)
        centred = _formula("{x} - {rest}", x=distance, rest=rest)
        return _formula("{a} + {b}", a=rough, b=rest), centred, _formula("{v} < 0 ? 0 : {v}", v=spread)

    def _reduce(self, loop: Loop, at: Position, state: str, name: str, term: Value) -> str:
        def element(column: Index) -> str:
            position = list(at)
            for axis in reversed(self._axes):
                position[axis], column = column % self._shape[axis], column // self._shape[axis]
            return term(loop, position)

        row = row_at([at[axis] for axis in self.kept], tuple(self._shape[axis] for axis in self.kept))
        lanes = min(self.size & -self.size, 4) if self.size >= _SHORT_ROW else 1
        return loop.reduce(Reduction(state, "float32", self.size, lanes), row, element, name)

    def stores(self, *results: tuple[View | None, Value]) -> list[Store]:
        """The results have this shape, or its size 1 along the rows."""

        def store(view: View, value: Value) -> Store:
            return Store(view, lambda loop, at: rounded(loop, view, value(loop, at)), rows=self.count, rounds=True)

        return [store(view, value) for view, value in results if view is not None]

    def statistics(self, view: View | None) -> Any:
        """With a value for each row."""
        return _reshaped(view, [size if axis in self.kept else 1 for axis, size in enumerate(self._shape)])


def _reshaped(view: View | None, shape: Sequence[int]) -> Any:
    """For a contiguous one."""
    strides = tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
    return view and view._replace(shape=tuple(shape), strides=strides)


def _of(value: Any) -> Value:
    return lambda loop, at: operand(loop, value, at, torch.float32)


def _formula(text: str, **values: Value) -> Value:
    def value(loop: Loop, at: Position) -> str:
        return loop.let("float32", text.format(**{name: each(loop, at) for name, each in values.items()}))

    return value


def _along_dims(call: Call, result: Callable[[_Rows, Value], Value]) -> Stores:
    source, target = call["self"], call.target
    rows = _Rows(source.shape, call.get("dim") or range(len(source.shape)))
    if not rows.fits or source.dtype not in (
        target.dtype,
        *[torch.float16, torch.bfloat16] * (target.dtype.itemsize > 2),
    ):
        return None
    if len(target.shape) < len(source.shape):
        strides = dict(zip(rows.kept, target.strides, strict=True))
        shape = tuple(size if axis in strides else 1 for axis, size in enumerate(source.shape))
        target = target._replace(shape=shape, strides=tuple(strides.get(axis, 0) for axis in range(len(shape))))
    return rows.stores((target, result(rows, _of(source))))


def total(call: Call) -> Stores:
    return _along_dims(call, lambda rows, x: rows.sum("", x))


def mean(call: Call) -> Stores:
    return _along_dims(call, lambda rows, x: rows.mean("", x))


def length(call: Call) -> Stores:
    if call["ord"] != 2:
        return None
    return _along_dims(call, lambda rows, x: _formula("sqrt({sum})", sum=rows.sum("", _formula("{x} * {x}", x=x))))


def variance(call: Call, text: str = "{variance}") -> Stores:
    def result(rows: _Rows, x: Value) -> Value:
        share = rows.size / (rows.size - correction) if rows.size > correction else math.inf
        return _formula(text, variance=_formula("{v} * {share}", v=rows.moments(x)[2], share=_of(share)))

    correction = 1 if call.get("correction") is None else call["correction"]
    return _along_dims(call, result) if "correction" in call else None


def softmax(call: Call, is_log: bool = False) -> Stores:
    rows, x = _Rows(call["self"].shape, [call["dim"]]), _of(call["self"])
    shifted = _formula("{x} - {top}", x=x, top=rows.largest(x))
    powers = rows.sum("", _formula("exp({x})", x=shifted))
    value = _formula("{x} - log({sum})" if is_log else "exp({x}) / {sum}", x=shifted, sum=powers)
    return rows.stores((call.target, value)) if rows.fits else None


def softmax_backward(call: Call, is_log: bool = False) -> Stores:
    rows, g, y = _Rows(call["output"].shape, [call["dim"]]), _of(call["grad_output"]), _of(call["output"])
    terms = rows.sum("", g if is_log else _formula("{g} * {y}", g=g, y=y))
    value = _formula("fma(-exp({y}), {sum}, {g})" if is_log else "{y} * ({g} - {sum})", g=g, y=y, sum=terms)
    return rows.stores((call.target, value)) if rows.fits else None


@dataclasses.dataclass
class _Norm:
    """The shapes in which a layer, RMS or group norm takes its input and its weight."""

    shape: tuple[int, ...]
    affine: tuple[int, ...]
    rows: _Rows

    @classmethod
    def of(cls, call: Call) -> "_Norm | None":
        given = (each for each in (*call.values(), *call.results) if isinstance(each, View))
        if not all(map(views.is_row_major, given)):
            return None
        if "group" in call:
            shape = call["N"], call["group"], call["C"] // call["group"], call["HxW"]
            norm = cls(shape, (1, *shape[1:3], 1), _Rows(shape, [2, 3]))
        else:
            size = math.prod(call["normalized_shape"])
            matrix = views.size_of(call["input"]) // size, size
            norm = cls(matrix, (1, size), _Rows(matrix, [1]))
        return norm if norm.rows.fits else None

    def parameter(self, view: View | None, default: int) -> Value:
        return _of(default if view is None else _reshaped(view, self.affine))


def norm(call: Call, is_centred: bool = True) -> Stores:
    if (layout := _Norm.of(call)) is None:
        return None
    rows, x = layout.rows, _of(_reshaped(call["input"], layout.shape))
    eps = torch.finfo(torch.float32).eps if call["eps"] is None else call["eps"]
    centre, x, spread = rows.moments(x) if is_centred else (_of(0), x, rows.mean("", _formula("{x} * {x}", x=x)))
    scale = _formula("rsqrt({v} + {eps})", v=spread, eps=_of(eps))
    weight, bias = layout.parameter(call["weight"], 1), layout.parameter(call.get("bias"), 0)
    value = _formula("fma({x} * {scale}, {weight}, {bias})", x=x, scale=scale, weight=weight, bias=bias)
    statistics = zip(map(rows.statistics, call.results[:0:-1]), (scale, centre), strict=False)
    return rows.stores((_reshaped(call.target, layout.shape), value), *statistics)


def norm_backward(call: Call, is_centred: bool = True) -> Stores:
    if (layout := _Norm.of(call)) is None:
        return None
    rows, columns = layout.rows, _Rows(layout.shape, [axis for axis, size in enumerate(layout.affine) if size == 1])
    if any(call.results[1:]) and not columns.fits:
        return None
    x, g = (_of(_reshaped(call[name], layout.shape)) for name in ("input", "grad_out"))
    scale, centre = _of(rows.statistics(call["rstd"])), _of(rows.statistics(call.get("mean")) or 0)
    normal = _formula("({x} - {mean}) * {scale}", x=x, mean=centre, scale=scale)
    inner = _formula("{g} * {weight}", g=g, weight=layout.parameter(call["weight"], 1))
    slope = rows.mean("slope", _formula("{g} * {x}", g=inner, x=normal))
    offset = rows.mean("offset", inner) if is_centred else _of(0)
    value = _formula(
        "fma(-{x}, {slope}, {g} - {offset}) * {scale}", g=inner, x=normal, slope=slope, offset=offset, scale=scale
    )
    sums = columns.sum("weight", _formula("{g} * {x}", g=g, x=normal)), columns.sum("bias", g)
    parameters = zip((_reshaped(each, layout.affine) for each in call.results[1:]), sums, strict=False)
    return rows.stores((_reshaped(call.target, layout.shape), value)) + columns.stores(*parameters)
