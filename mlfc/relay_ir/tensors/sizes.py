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
_MAX_CHOSEN = (1 << 31) - 1
"""An index has 32 bits on some targets."""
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
        self._analyzer = Analyzer()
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
                return self._choice(test, a, b)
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
            case Op("div", (a, b)) if self._analyzer.proves(self.lift(b) > 0):
                above, below = size_of(self.lift(a)), size_of(self.lift(b))
                if above % below != 0:
                    raise _NotASizeError
                size = as_expr(above // below)
            case _:
                raise _NotASizeError
        if expr.dtype.bits < 32 or max(map(abs, self._analyzer.bounds(size))) > _EXACT_FLOATS:
            raise _NotASizeError
        return size

    def _element(self, load: Load) -> Expr:
        if (element := element_at(load)) is None:
            raise _NotASizeError
        return self.lift(element)

    def _choice(self, test: Expr, a: Expr, b: Expr) -> Expr:
        """A flag that only a run gives may choose between sizes, as an `If` does."""
        try:
            test = self.lift(test)
        except _NotASizeError:
            if not (isinstance(test, Load) and fixed_position(test) is not None):
                raise
            ends = (end for x in (a, b) for end in self._analyzer.bounds(self.lift(x)))
            if a.dtype == BOOL or max(map(abs, ends)) > _MAX_CHOSEN:
                raise
        if isinstance(test, Const):
            return self.lift(a if test.value else b)
        return op("select", test, self.lift(a), self.lift(b))


def element_at(load: Load) -> Expr | None:
    """What a load at a fixed place reads: a constant, or the expression that computes it."""
    builder = current_builder()
    indices = [Analyzer().simplify(rewrite_loads(index, _looked_up)) for index in load.indices]
    stage = builder.producers.get(load.buffer)
    if fixed_position(load.buffer[indices]) is None:
        return None
    if load.buffer in builder.constants:
        return _looked_up(load.buffer[indices])
    if isinstance(stage, Map):
        return element_of(stage, indices)
    if isinstance(stage, Reduce) and len(stage.values) == 1:
        return _combined(stage, indices)
    return None


def _looked_up(load: Load) -> Expr:
    constants = current_builder().constants
    if (at := fixed_position(load)) is not None and load.buffer in constants:
        return const(constants[load.buffer][at], load.dtype)
    return load


def _combined(stage: Reduce, indices: Sequence[Expr]) -> Expr | None:
    if np.prod(extents(stage.over)) > _MAX_SIZES or stage.where.buffers or stage.where.vars:
        return None
    total = stage.identity
    for at in np.ndindex(*extents(stage.over)):
        values = dict(zip(stage.all_axes, [*indices, *map(const, at)], strict=True))
        total = stage.combine(total, [substitute(stage.value, dict(values.items()))])
    return total[0]
