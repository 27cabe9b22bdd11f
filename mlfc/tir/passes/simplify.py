"""Simplifies each expression under what the statements around it establish."""

from collections.abc import Callable
from dataclasses import replace

from mlfc.tir.analyzer import Analyzer
from mlfc.tir.dtype import INDEX
from mlfc.tir.expr import ONE, ZERO, Const, Op, Var
from mlfc.tir.passes.manager import FunctionPass
from mlfc.tir.stmt import (
    NOTHING,
    For,
    Function,
    If,
    Let,
    Stmt,
    Store,
    branch,
    expressions,
    map_children,
    map_exprs,
    map_own_exprs,
    written,
)
from mlfc.tir.visit import substitute


def map_children_knowing(
    stmt: Stmt, analyzer: Analyzer, function: Callable[[Stmt, Analyzer], Stmt]
) -> Stmt:
    """Rewrite the statement's children, each with the analyzer that holds inside it."""
    if isinstance(stmt, Store):
        return stmt
    read = frozenset().union(*(expr.buffers for expr in expressions(stmt)))
    match stmt:
        case For() | Let() | If() if read and read & written(stmt):
            # After the store, the same load is another value.
            pass
        case For(var, start, stop):
            analyzer = analyzer.within(var, start, stop)
        case Let(var, value) if var.dtype == INDEX:
            analyzer = analyzer.within(var, value, value + 1)
        case If(condition, body, otherwise):
            body = function(body, analyzer.assuming(condition))
            return branch(condition, body, function(otherwise, analyzer.assuming(~condition)))
    return map_children(stmt, lambda child: function(child, analyzer))


class Simplify(FunctionPass):
    """Simplifies a function's expressions by the ranges of its loops and the tests around them."""

    def run(self, function: Function) -> Function:
        return replace(function, body=_simplify(function.body, Analyzer()))


def _simplify(stmt: Stmt, analyzer: Analyzer) -> Stmt:
    stmt = map_own_exprs(stmt, analyzer.simplify)
    match stmt:
        case Store():
            return stmt
        case If(Const(holds), body, otherwise):
            return _simplify(body if holds else otherwise, analyzer)
        case For(_, start, stop) if analyzer.proves(stop <= start):
            return NOTHING
        case For(var, start, stop, body) if stop - start is ONE:
            return _simplify(Let(var, start, body), analyzer)
        case For(var, Const(0), Op("select", (condition, Const(1), Const(0))), body):
            return _simplify(If(condition, Let(var, ZERO, body)), analyzer)
        case Let(var, Const(), body) if var.dtype == INDEX:
            # The analyzer replaces a variable that has only one value.
            return _simplify(body, analyzer.within(var, stmt.value, stmt.value + 1))
        case Let(var, Const() | Var() as value, body):
            return _simplify(map_exprs(body, lambda x: substitute(x, {var: value})), analyzer)
    stmt = map_children_knowing(stmt, analyzer, _simplify)
    return NOTHING if isinstance(stmt, For) and stmt.body == NOTHING else stmt
