"""Turns each vectorized loop into operations on vectors with one lane for each iteration."""

from dataclasses import dataclass, replace

from mlfc.tir.dtype import BOOL, INDEX
from mlfc.tir.expr import Const, Expr, Load, Op, Sum, Var, broadcast, const, load, op
from mlfc.tir.indexing import coefficient
from mlfc.tir.passes.manager import FunctionPass
from mlfc.tir.stmt import For, Function, If, LoopKind, Seq, Stmt, Store, map_children, seq
from mlfc.tir.visit import substitute


@dataclass(frozen=True)
class Vectorize(FunctionPass):
    """Replaces each vectorized loop by its body on vectors.

    A loop that has no vector form, such as one of unknown length, stays a loop.
    """

    lanes: int | None = None
    """The length of the target's vectors, if it has only one."""

    def run(self, function: Function) -> Function:
        return replace(function, body=_visit(function.body, self.lanes))


class _NoVectorFormError(Exception):
    pass


def _visit(stmt: Stmt, lanes: int | None) -> Stmt:
    stmt = map_children(stmt, lambda child: _visit(child, lanes))
    if not isinstance(stmt, For) or stmt.kind is not LoopKind.VECTORIZED:
        return stmt
    length = stmt.stop - stmt.start
    if isinstance(length, Const) and length.value > 1 and lanes in (None, length.value):
        try:
            return _Lanes(stmt.var, stmt.start, length.value).stmt(stmt.body, None)
        except _NoVectorFormError:
            pass
    return replace(stmt, kind=LoopKind.SERIAL)


def _both(mask: Expr | None, condition: Expr) -> Expr:
    return condition if mask is None else mask & condition


class _Lanes:
    """The iterations of one loop, side by side. A mask says which of them are running."""

    def __init__(self, var: Var, start: Expr, lanes: int) -> None:
        self._var, self._start, self._lanes = var, start, lanes
        self._done: dict[tuple[Expr, Expr | None], Expr] = {}

    def stmt(self, stmt: Stmt, mask: Expr | None) -> Stmt:
        match stmt:
            case Store(buffer, (index,), value, None) if index.dtype.lanes == 1:
                if self._varies(index):
                    return Store(
                        buffer, (self._vector(index, mask),), self._vector(value, mask), mask
                    )
                if mask is None:
                    return Store(buffer, (index,), self._reduction(buffer[index], value))
            case If(condition, body, otherwise) if self._varies(condition):
                taken = self._vector(condition, mask)
                body = self.stmt(body, _both(mask, taken))
                return seq(body, self.stmt(otherwise, _both(mask, ~taken)))
            case If(condition) if mask is None or not condition.buffers:
                return map_children(stmt, lambda child: self.stmt(child, mask))
            case For(_, start, stop) if not self._varies(start) and not self._varies(stop):
                return map_children(stmt, lambda child: self.stmt(child, mask))
            case Seq():
                return map_children(stmt, lambda child: self.stmt(child, mask))
        raise _NoVectorFormError

    def _reduction(self, total: Expr, value: Expr) -> Expr:
        """Every lane updates the same element, so the lanes are combined first."""
        match value:
            case Op("fma", (a, b, so_far)) if so_far is total:
                name, new = "add", a * b
            case Op("add" | "mul" | "min" | "max" as name, (so_far, new)) if so_far is total:
                pass
            case _:
                raise _NoVectorFormError
        return op(name, total, op(f"reduce_{name}", self._vector(new, None), dtype=total.dtype))

    def _varies(self, expr: Expr) -> bool:
        return self._var in expr.vars

    def _vector(self, expr: Expr, mask: Expr | None) -> Expr:
        key = expr, (mask if expr.buffers else None)
        if key not in self._done:
            self._done[key] = self._widen(*key)
        return self._done[key]

    def _widen(self, expr: Expr, mask: Expr | None) -> Expr:
        if expr.dtype.lanes > 1:
            raise _NoVectorFormError
        dtype = expr.dtype.with_lanes(self._lanes)
        if not self._varies(expr):
            return broadcast(self._uniform(expr, mask), self._lanes)
        if expr.dtype == INDEX and (stride := coefficient(expr, self._var)):
            base = self._uniform(substitute(expr, {self._var: self._start}), mask)
            return op("ramp", base, stride, dtype=dtype)
        match expr:
            case Sum(terms, constant):
                parts = (self._vector(atom, mask) * factor for atom, factor in terms)
                return sum(parts, const(constant, dtype))
            case Load(buffer, (index,)):
                return load(buffer, [self._vector(index, mask)], mask)
            case Op("guard" | "select" as name, (condition, a, b)) if not self._varies(condition):
                condition = self._uniform(condition, mask)
                return op(name, condition, self._vector(a, mask), self._vector(b, mask))
            case Op("guard", (condition, a, b)):
                taken = self._vector(condition, mask)
                a, b = self._vector(a, _both(mask, taken)), self._vector(b, _both(mask, ~taken))
                return op("select", taken, a, b)
            case Op(name, args):
                return op(name, *(self._vector(arg, mask) for arg in args), dtype=dtype)
        raise _NoVectorFormError

    def _uniform(self, expr: Expr, mask: Expr | None) -> Expr:
        """A value that all lanes share. It may read memory only if some lane is running."""
        if mask is None or not expr.buffers:
            return expr
        return op("guard", op("reduce_or", mask, dtype=BOOL), expr, 0)
