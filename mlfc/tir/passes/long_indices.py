"""Gives every index 32 bits, for a target that addresses memory with no more."""

import functools
from dataclasses import replace

from mlfc.tir.analyzer import Analyzer
from mlfc.tir.dtype import INDEX, INT32, INT64
from mlfc.tir.expr import Buffer, Expr, Load, Op, Sum, Var, cast, linear, load, op
from mlfc.tir.passes.manager import FunctionPass
from mlfc.tir.passes.narrow_sizes import knowing_clamps
from mlfc.tir.passes.simplify import map_children_knowing
from mlfc.tir.stmt import (
    Allocate,
    For,
    Function,
    Let,
    Stmt,
    Store,
    all_expressions,
    children,
    map_children,
    map_own_exprs,
)
from mlfc.tir.visit import AccessRewrite, walk

_LEAST, _GREATEST = INT32.limits


class ConfineIndices(FunctionPass):
    """Computes in int64 just the indices that may not fit 32 bits, such as those read from data.

    What is left may wrap, but only where it is a place in a buffer, whose low bits are all of it.
    """

    def run(self, function: Function) -> Function:
        function = _storing_longs(function)
        known = knowing_clamps(function)
        for node in walk(*all_expressions(function.body)):
            match node:
                case Op("cast", (x,)) if node.dtype == INDEX and _is_short(x):
                    low, high = map(int, x.dtype.limits)
                    known = known.assuming((node >= low) & (node <= high))
        return replace(function, body=_confined(function.body, known, {}), index_bits=32)


def _storing_longs(function: Function) -> Function:
    """With an array of int64 in place of each array of indices, which has the same bytes."""

    @functools.cache
    def stored(buffer: Buffer) -> Buffer:
        return replace(buffer, dtype=INT64) if buffer.dtype == INDEX else buffer

    def loaded(x: Load) -> Expr:
        return cast(load(stored(x.buffer), x.indices, x.mask), x.dtype)

    def visit(stmt: Stmt) -> Stmt:
        stmt = map_children(map_own_exprs(stmt, AccessRewrite(Load, loaded).apply), visit)
        match stmt:
            case Store(buffer, indices, Op("cast", (Load() as x,))) if x.dtype.lanes > 1:
                return Store(stored(buffer), indices, x)
            case Store(buffer, indices, value):
                return Store(stored(buffer), indices, cast(value, stored(buffer).dtype))
            case Allocate(buffer):
                return replace(stmt, buffer=stored(buffer))
        return stmt

    params = tuple(stored(x) if isinstance(x, Buffer) else x for x in function.params)
    return replace(function, params=params, body=visit(function.body))


def _is_short(value: Expr) -> bool:
    return not value.dtype.is_float and value.dtype.bits <= 32


def _confined(stmt: Stmt, known: Analyzer, longs: dict[Expr, Expr]) -> Stmt:
    """`longs` has the int64 variable that stands for each index variable that needs one."""
    place = _Place(known, longs)

    def inside(longs: dict[Expr, Expr]) -> Stmt:
        return map_children_knowing(stmt, known, lambda x, inner: _confined(x, inner, longs))

    if isinstance(stmt, Let) and not place.fits(stmt.value):
        var = Var(stmt.var.name, INT64)
        (body,) = children(inside({**longs, stmt.var: var}))
        return Let(var, place.long(stmt.value), body)
    return map_own_exprs(inside(longs), place.saturated if isinstance(stmt, For) else place.short)


class _Place:
    """The two forms of the expressions at one place."""

    def __init__(self, known: Analyzer, longs: dict[Expr, Expr]) -> None:
        self._known, self._longs = known, longs
        self.short, self.long = functools.cache(self._short), functools.cache(self._long)

    def fits(self, expr: Expr) -> bool:
        if expr.dtype != INDEX:
            return True
        low, high = self._known.bounds(expr)
        return low >= _LEAST and high <= _GREATEST

    def saturated(self, index: Expr) -> Expr:
        """No thread counts further."""
        if self.fits(index):
            return self.short(index)
        return cast(op("min", op("max", self.long(index), _LEAST), _GREATEST), INDEX)

    def _short(self, expr: Expr) -> Expr:
        if expr in self._longs:
            return cast(self._longs[expr], INDEX)
        if not isinstance(expr, Op | Sum) or expr.dtype.lanes > 1 or all(map(self.fits, expr.args)):
            return expr.with_args(list(map(self.short, expr.args))) if expr.args else expr
        return cast(self._of_longs(expr), expr.dtype)

    def _long(self, expr: Expr) -> Expr:
        if expr.dtype != INDEX:
            return self.short(expr)
        if self.fits(expr) or not expr.args:
            return self._longs.get(expr, cast(self.short(expr), INT64))
        return self._of_longs(expr)

    def _of_longs(self, expr: Expr) -> Expr:
        if isinstance(expr, Op):
            dtype = INT64 if expr.dtype == INDEX else expr.dtype
            return op(expr.name, *map(self.long, expr.args), dtype=dtype)
        assert isinstance(expr, Sum)
        usual = linear(x for x in expr.terms if self.fits(x[0]))
        terms = [x for x in expr.terms if not (self.fits(usual) and self.fits(x[0]))]
        start = self.long(usual) if self.fits(usual) else cast(linear(()), INT64)
        return sum((self.long(atom) * factor for atom, factor in terms), start + expr.constant)
