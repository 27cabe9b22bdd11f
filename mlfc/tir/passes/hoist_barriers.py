"""Takes a GPU's barriers out of the branches that a whole block takes or skips."""

import math
from dataclasses import replace

from mlfc.tir.analyzer import Analyzer
from mlfc.tir.expr import TRUE, ZERO, Const, Expr, Var, as_expr, const, op
from mlfc.tir.passes.manager import FunctionPass
from mlfc.tir.passes.simplify import map_children_knowing
from mlfc.tir.stmt import (
    For,
    Function,
    If,
    Let,
    Stmt,
    While,
    branch,
    has_barrier,
    map_children,
    map_own_exprs,
    seq,
    written,
)


class HoistBarriers(FunctionPass):
    """Repeats a branch's condition around each stretch of work between its barriers.

    OpenCL allows a barrier in such a branch, or in a loop whose length is read from memory, but
    PoCL 3.1 then gives wrong results or hangs. So such a loop takes the most turns that it can. A
    block meets the barriers of what it skips, and does nothing else there.
    """

    def run(self, function: Function) -> Function:
        return replace(function, body=_only_if(TRUE, _fixed_loops(function.body, Analyzer())))


def _fixed_loops(stmt: Stmt, known: Analyzer) -> Stmt:
    """The statement, in which a loop with barriers has a constant length if it has a bound."""
    if not has_barrier(stmt):
        return stmt
    stmt = map_children_knowing(stmt, known, _fixed_loops)
    if not isinstance(stmt, For) or isinstance(length := stmt.stop - stmt.start, Const):
        return stmt
    if math.isinf(most := known.bounds(length).high):
        return stmt
    turn, first, count = Var("turn"), Var("first"), Var("count")
    body = branch(turn < count, Let(stmt.var, first + turn, stmt.body))
    loop = For(turn, ZERO, const(int(most)), body, stmt.kind)
    return Let(first, stmt.start, Let(count, length, loop))


def _only_if(taken: Expr, stmt: Stmt) -> Stmt:
    """The statement with no effect unless `taken`, and with no barrier in a branch."""

    def guarded(value: Expr) -> Expr:
        return value if isinstance(value, Const) else _guard(taken, value)

    if not has_barrier(stmt):
        return branch(taken, stmt)
    match stmt:
        case If(condition) if condition.buffers & written(stmt):
            held = Var("taken", condition.dtype)
            return _only_if(taken, Let(held, condition, replace(stmt, condition=held)))
        case If(condition, body, otherwise):
            sides = (condition, body), (~condition, otherwise)
            return seq(*(_only_if(_guard(taken, test), side) for test, side in sides))
        case While(condition, body):
            stmt = While(_guard(taken, condition), body)
        case For() | Let():
            stmt = map_own_exprs(stmt, guarded)
    return map_children(stmt, lambda child: _only_if(taken, child))


def _guard(condition: Expr, value: Expr) -> Expr:
    """What `value` reads may exist only where the condition holds."""
    return op("guard", condition, value, as_expr(0, value.dtype))
