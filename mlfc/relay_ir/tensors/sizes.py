"""Reads a small tensor as sizes, by following the arithmetic on shapes that made it."""

from collections.abc import Sequence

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
    lifter = _Lifter()
    if is_dynamic(*x.shape) or x.size > _MAX_SIZES or x.dtype.encoding:
        return None
    try:
        lifted = [lifter.lift(x[at]) for at in np.ndindex(*x.shape)]
    except (_NotASizeError, RecursionError):
        return None
    return [size_of(op("select", n, 1, 0) if n.dtype == BOOL else n) for n in lifted]


class _Lifter:
    def __init__(self) -> None:
        self._builder, self._analyzer = current_builder(), Analyzer()
        self._lifted: dict[Expr, Expr] = {}

    def lift(self, expr: Expr) -> Expr:
        """The same integer as an index, or the same truth as a condition on indices."""
        if expr not in self._lifted:
            self._lifted[expr] = self._lift(expr)
        return self._lifted[expr]

    def _lift(self, expr: Expr) -> Expr:
        if expr.dtype == INDEX:
            # An index that reads memory is a size only if something has bounded it.
            if not np.isfinite(self._analyzer.bounds(expr)).all():
                raise _NotASizeError
            return self._analyzer.simplify(expr)
        if expr.dtype.is_float:
            return self._whole(expr)
        match expr:
            case Const(value):
                return expr if expr.dtype == BOOL else const(value)
            case Load():
                return self._element(expr)
            case Op("cast", (a,)) if a.dtype.is_float and expr.dtype != INT64:
                pass
            case Op("cast", (a,)) if expr.dtype == BOOL:
                return op("ne", cast(self.lift(a), INDEX), 0)
            case Op("cast", (a,)) if expr.dtype.bits >= 32:
                return op("select", self.lift(a), 1, 0) if a.dtype == BOOL else self.lift(a)
            case Op("select" | "guard", (test, a, b)):
                if isinstance(test := self.lift(test), Const):
                    return self.lift(a if test.value else b)
                return op("select", test, self.lift(a), self.lift(b))
            case Op("div", (a, b)) if self._analyzer.proves(
                (self.lift(a) >= 0) & (self.lift(b) > 0)
            ):
                return as_expr(size_of(self.lift(a)) // size_of(self.lift(b)))
            case _ if expr.dtype not in (BOOL, INT32, INT64):
                pass
            case Op(name, args) if name in _ARITHMETIC + (_LOGIC if expr.dtype == BOOL else ()):
                return self._analyzer.simplify(op(name, *map(self.lift, args)))
        raise _NotASizeError

    def _whole(self, expr: Expr) -> Expr:
        """A float that is a whole number, and so small that no step has rounded it."""
        match expr:
            case Const(value) if float(value).is_integer() and abs(value) <= _EXACT_FLOATS:
                size = const(int(value))
            case Load():
                size = self._element(expr)
            case Op("cast", (a,)) if a.dtype != BOOL:
                size = self.lift(a)
            case Op("add" | "sub" | "mul" | "min" | "max" as name, args):
                size = self._analyzer.simplify(op(name, *map(self.lift, args)))
            case _:
                raise _NotASizeError
        if expr.dtype.bits < 32 or max(map(abs, self._analyzer.bounds(size))) > _EXACT_FLOATS:
            raise _NotASizeError
        return size

    def _looked_up(self, load: Load) -> Expr:
        if (at := fixed_position(load)) is not None and load.buffer in self._builder.constants:
            return const(self._builder.constants[load.buffer][at], load.dtype)
        return load

    def _element(self, load: Load) -> Expr:
        indices = [
            self._analyzer.simplify(rewrite_loads(index, self._looked_up)) for index in load.indices
        ]
        stage = self._builder.producers.get(load.buffer)
        if fixed_position(load.buffer[indices]) is None:
            raise _NotASizeError
        if load.buffer in self._builder.constants:
            return self.lift(self._looked_up(load.buffer[indices]))
        if isinstance(stage, Map):
            return self.lift(element_of(stage, indices))
        if isinstance(stage, Reduce) and len(stage.values) == 1:
            return self._combined(stage, indices)
        raise _NotASizeError

    def _combined(self, stage: Reduce, indices: Sequence[Expr]) -> Expr:
        if np.prod(extents(stage.over)) > _MAX_SIZES or stage.where.buffers or stage.where.vars:
            raise _NotASizeError
        total = stage.identity
        for at in np.ndindex(*extents(stage.over)):
            values = dict(zip(stage.all_axes, [*indices, *map(const, at)], strict=True))
            total = stage.combine(total, [substitute(stage.value, dict(values.items()))])
        return self.lift(total[0])
