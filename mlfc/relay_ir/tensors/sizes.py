"""Reads a small tensor as sizes, by following the arithmetic on shapes that made it."""

from collections.abc import Sequence
from functools import cache

import numpy as np

from mlfc.relay_ir.tensors.dim import is_dynamic, size_of
from mlfc.relay_ir.tensors.tensor import (
    Tensor,
    current_builder,
)
from mlfc.tir.analyzer import Analyzer
from mlfc.tir.dtype import BOOL, INDEX, INT32, INT64
from mlfc.tir.expr import Const, Expr, Load, Op, as_expr, cast, const, op
from mlfc.tir.indexing import fixed_position
from mlfc.tir.stage import Map, Reduce, element_of, extents
from mlfc.tir.visit import rewrite_loads, substitute

_MAX_SIZES = 64
_EXACT_FLOATS = 1 << 24
_ARITHMETIC = ("add", "sub", "mul", "neg", "min", "max", "mod", "lt", "le", "eq", "ne")
_LOGIC = ("and", "or", "not")


class _NotASizeError(Exception):
    pass


def sizes_in(x: Tensor) -> list[int] | None:
    """The elements of a small tensor of whole numbers made from constants and shapes alone."""
    builder, analyzer = current_builder(), Analyzer()
    if is_dynamic(*x.shape) or x.size > _MAX_SIZES or x.dtype.encoding:
        return None

    @cache
    def lift(expr: Expr) -> Expr:
        """The same integer as an index, or the same truth as a condition on indices."""
        if expr.dtype == INDEX:
            # An index that reads memory is a size only if something has bounded it.
            if not np.isfinite(analyzer.bounds(expr)).all():
                raise _NotASizeError
            return analyzer.simplify(expr)
        if expr.dtype.is_float:
            return whole(expr)
        match expr:
            case Const(value):
                return expr if expr.dtype == BOOL else const(value)
            case Load():
                return element(expr)
            case Op("cast", (a,)) if a.dtype.is_float and expr.dtype != INT64:
                pass
            case Op("cast", (a,)) if expr.dtype == BOOL:
                return op("ne", cast(lift(a), INDEX), 0)
            case Op("cast", (a,)) if expr.dtype.bits >= 32:
                return op("select", lift(a), 1, 0) if a.dtype == BOOL else lift(a)
            case Op("select" | "guard", (test, a, b)):
                if isinstance(test := lift(test), Const):
                    return lift(a if test.value else b)
                return op("select", test, lift(a), lift(b))
            case Op("div", (a, b)) if analyzer.proves((lift(a) >= 0) & (lift(b) > 0)):
                return as_expr(size_of(lift(a)) // size_of(lift(b)))
            case _ if expr.dtype not in (BOOL, INT32, INT64):
                pass
            case Op(name, args) if name in _ARITHMETIC + (_LOGIC if expr.dtype == BOOL else ()):
                return analyzer.simplify(op(name, *map(lift, args)))
        raise _NotASizeError

    def whole(expr: Expr) -> Expr:
        """A float that is a whole number, and so small that no step has rounded it."""
        match expr:
            case Const(value) if float(value).is_integer() and abs(value) <= _EXACT_FLOATS:
                size = const(int(value))
            case Load():
                size = element(expr)
            case Op("cast", (a,)) if a.dtype != BOOL:
                size = lift(a)
            case Op("add" | "sub" | "mul" | "min" | "max" as name, args):
                size = analyzer.simplify(op(name, *map(lift, args)))
            case _:
                raise _NotASizeError
        if expr.dtype.bits < 32 or max(map(abs, analyzer.bounds(size))) > _EXACT_FLOATS:
            raise _NotASizeError
        return size

    def looked_up(load: Load) -> Expr:
        if (at := fixed_position(load)) is not None and load.buffer in builder.constants:
            return const(builder.constants[load.buffer][at], load.dtype)
        return load

    def element(load: Load) -> Expr:
        indices = [analyzer.simplify(rewrite_loads(index, looked_up)) for index in load.indices]
        stage = builder.producers.get(load.buffer)
        if fixed_position(load.buffer[indices]) is None:
            raise _NotASizeError
        if load.buffer in builder.constants:
            return lift(looked_up(load.buffer[indices]))
        if isinstance(stage, Map):
            return lift(element_of(stage, indices))
        if isinstance(stage, Reduce) and len(stage.values) == 1:
            return combined(stage, indices)
        raise _NotASizeError

    def combined(stage: Reduce, indices: Sequence[Expr]) -> Expr:
        if np.prod(extents(stage.over)) > _MAX_SIZES or stage.where.buffers or stage.where.vars:
            raise _NotASizeError
        total = stage.identity
        for at in np.ndindex(*extents(stage.over)):
            values = dict(zip(stage.all_axes, [*indices, *map(const, at)], strict=True))
            total = stage.combine(total, [substitute(stage.value, dict(values.items()))])
        return lift(total[0])

    try:
        lifted = [lift(x[at]) for at in np.ndindex(*x.shape)]
    except (_NotASizeError, RecursionError):
        return None
    return [size_of(op("select", n, 1, 0) if n.dtype == BOOL else n) for n in lifted]
