"""Tests a guard once outside the loops that do not change it."""

from dataclasses import replace

from mlfc.tir.expr import Const, Expr, Op
from mlfc.tir.passes.manager import FunctionPass
from mlfc.tir.stmt import (
    BOUND,
    NOTHING,
    For,
    Function,
    If,
    LoopKind,
    Stmt,
    Store,
    map_children,
    written,
)


class HoistGuards(FunctionPass):
    """Turns a guard into a branch around the loops that do not change it.

    Applies to nests around one store, whose value is guarded as a whole, as padding is.
    """

    def run(self, function: Function) -> Function:
        return replace(function, body=_visit(function.body))


def _visit(stmt: Stmt) -> Stmt:
    stmt = map_children(stmt, _visit)
    if isinstance(stmt, For) and stmt.kind not in (LoopKind.PARALLEL, *BOUND):
        return _hoist(stmt)
    return stmt


def _hoist(loop: For) -> Stmt:
    match loop.body:
        case Store(value=Op("guard", (condition, then, otherwise))) as store:
            arms: tuple[Stmt, Stmt] = replace(store, value=then), replace(store, value=otherwise)
        case If(condition, body, other) if other != NOTHING:
            arms = body, other
        case _:
            return loop
    if loop.var in condition.vars or (condition.buffers and not _may_read_first(loop, condition)):
        return loop
    first, second = (_hoist(replace(loop, body=arm)) for arm in arms)
    return If(condition, first, second)


def _may_read_first(loop: For, condition: Expr) -> bool:
    """Whether the loop is sure to read what the condition does, and leaves that as it is."""
    turns = loop.stop - loop.start
    runs = isinstance(turns, Const) and turns.value > 0
    return runs and condition.buffers.isdisjoint(written(loop))
