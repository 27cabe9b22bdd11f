"""How small and how large a value that the model computes can be, from interval arithmetic."""

import math
import operator
from collections.abc import Callable
from functools import cache
from itertools import product

import numpy as np

from mlfc.relay_ir.tensors.tensor import current_builder
from mlfc.tir.analyzer import Analyzer, Bounds
from mlfc.tir.dtype import BOOL, FLOAT32, INDEX, INT32, INT64
from mlfc.tir.expr import Buffer, Const, Expr, Load, Op, cast, const, op
from mlfc.tir.indexing import fixed_position
from mlfc.tir.stage import Map, Reduce, element_of, extents

_MONOTONIC: dict[str, Callable[..., float]] = {
    "add": operator.add, "sub": operator.sub, "mul": operator.mul, "neg": operator.neg,
    "div": np.divide, "min": min, "max": max, "cast": float,
    "floor": np.floor, "ceil": np.ceil, "round": np.rint, "sqrt": np.sqrt,
}  # fmt: skip
"""These are least and greatest where their operands are, unless a divisor passes through zero."""


def value_bounds(value: Expr) -> Bounds:
    """The least and the greatest that a value can be, by the stages that compute it.

    It ignores overflow, NaN and empty reductions, so a run must still check the value.
    """
    builder = current_builder()

    @cache
    def of(expr: Expr, analyzer: Analyzer) -> Bounds:
        if expr.dtype == INDEX:
            return analyzer.bounds(expr)
        match expr:
            case Const(number):
                return Bounds(number, number)
            case _ if expr.dtype == BOOL:
                return Bounds(0, 1)
            case Load(buffer, indices):
                stage = builder.producers.get(buffer)
                if (at := fixed_position(expr)) is None:
                    return anywhere_in(buffer)
                if isinstance(stage, Map):
                    return of(analyzer.simplify(element_of(stage, indices)), analyzer)
                if (array := builder.constants.get(buffer)) is not None:
                    return Bounds(float(array[at]), float(array[at]))
                return anywhere_in(buffer)
            case Op("select" | "guard", (_, a, b)):
                ends = *of(a, analyzer), *of(b, analyzer)
                return Bounds(min(ends), max(ends))
            case Op("mod", (_, b)) if of(b, analyzer).low > 0:
                return Bounds(0, of(b, analyzer).high - (not expr.dtype.is_float))
            case Op("div", (_, b)) if of(b, analyzer).low <= 0 <= of(b, analyzer).high:
                pass
            case Op(name, args) if name in _MONOTONIC:
                corners = product(*(of(arg, analyzer) for arg in args))
                found = np.array([_MONOTONIC[name](*map(float, x)) for x in corners])
                found = found.astype(np.float32) if expr.dtype == FLOAT32 else found
                found = found if expr.dtype.is_float else np.trunc(found)
                if not np.isnan(found).any():
                    return Bounds(float(found.min()), float(found.max()))
        return Bounds()

    @cache
    def anywhere_in(buffer: Buffer) -> Bounds:
        stage = builder.producers.get(buffer)
        if stage is None and (array := builder.constants.get(buffer)) is not None and array.size:
            return Bounds(float(array.min()), float(array.max()))
        if not isinstance(stage, Map | Reduce):
            return Bounds()
        each = of(stage.values[stage.outputs.index(buffer)], stage.analyzer)
        if isinstance(stage, Map) or stage.reducer not in ("add", "mul"):
            return each
        if stage.reducer == "mul":
            return Bounds()
        count = max(math.prod(extents(stage.over)), 1)
        return Bounds(min(each.low, 0), max(each.high, 0)).scaled(count)

    try:
        with np.errstate(all="ignore"):
            return of(value, Analyzer())
    except RecursionError:
        return Bounds()


def distance(start: Expr, end: Expr) -> int | None:
    """`end - start`, if the model computes the two integers so that it is always the same."""
    builder = current_builder()

    @cache
    def linear(expr: Expr) -> Expr:
        match expr:
            case Load(buffer, indices) if fixed_position(expr) is not None:
                stage = builder.producers.get(buffer)
                if buffer in builder.constants and math.isfinite(number := value_bounds(expr).low):
                    return const(number)
                if isinstance(stage, Map):
                    return linear(Analyzer().simplify(element_of(stage, indices)))
            case Op("add" | "sub" as name, args):
                return op(name, *map(linear, args))
            case Op("cast", (a,)) if {a.dtype, expr.dtype} <= {INT32, INT64}:
                return linear(a)
        return cast(expr, INDEX)

    try:
        gap = linear(end) - linear(start)
    except RecursionError:
        return None
    return int(gap.value) if isinstance(gap, Const) else None
