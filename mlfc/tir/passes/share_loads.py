"""Loads once what neighbouring branches would each load."""

from dataclasses import replace
from functools import partial

from mlfc.tir.analyzer import Analyzer
from mlfc.tir.expr import Const, Load, Op, Var
from mlfc.tir.passes.manager import FunctionPass
from mlfc.tir.passes.simplify import map_children_knowing
from mlfc.tir.stmt import (
    NOTHING,
    Function,
    If,
    Let,
    Seq,
    Stmt,
    Store,
    all_expressions,
    map_exprs,
    seq,
    statements,
    written,
)
from mlfc.tir.visit import loads, replace_node


class ShareLoads(FunctionPass):
    """Moves a vector that two branches in a row both load to before the first.

    The rows of a tile at an edge are such branches, and all read the same weights.
    """

    def run(self, function: Function) -> Function:
        return replace(function, body=_visit(function.body, Analyzer()))


def _visit(stmt: Stmt, analyzer: Analyzer) -> Stmt:
    if not isinstance(stmt, Seq) or not any(map(_is_guarded_stores, stmt.stmts)):
        return map_children_knowing(stmt, analyzer, _visit)
    changed, rest = written(stmt), list(stmt.stmts)
    held: list[dict[Var, Load]] = [{} for _ in rest]
    for at in range(len(rest) - 1):
        if not all(map(_is_guarded_stores, rest[at : at + 2])):
            continue
        first, second = (loads(*all_expressions(x)) for x in rest[at : at + 2])
        for load in first:
            if load in second and changed.isdisjoint(load.buffers) and _is_safe(load, analyzer):
                held[at][var := Var("shared", load.dtype)] = load
                rule = partial(replace_node, node=load, replacement=var)
                rest[at:] = [map_exprs(x, rule) if _is_guarded_stores(x) else x for x in rest[at:]]
    body: Stmt = NOTHING
    for part, values in zip(reversed(rest), reversed(held), strict=True):
        body = seq(_visit(part, analyzer), body)
        for var, load in values.items():
            body = Let(var, load, body)
    return body


def _is_guarded_stores(stmt: Stmt) -> bool:
    if not isinstance(stmt, If) or stmt.otherwise != NOTHING:
        return False
    return all(isinstance(x, Seq | Store) for x in statements(stmt.body))


def _is_safe(load: Load, analyzer: Analyzer) -> bool:
    """Whether it is a dense vector that lies in its buffer even if neither branch is taken."""
    match load.indices:
        case (Op("ramp", (start, Const(1))),) if load.mask is None:
            fits = (start >= 0) & (start + load.dtype.lanes <= load.buffer.size)
            return not start.buffers and analyzer.proves(fits)
    return False
