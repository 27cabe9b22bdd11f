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
from mlfc.tir.visit import replace_node, walk


class HoistGuards(FunctionPass):
    """Turns a guard into a branch around the loops that do not change it.

    Applies to nests around one store, whose value is guarded as a whole, as padding is, or in
    part by a flag in memory.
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
        case Store() as store if (guard := _guard_of(store.value)) is not None:
            condition, *values = guard.args
            then, otherwise = (replace_node(store.value, guard, x) for x in values)
            arms: tuple[Stmt, Stmt] = replace(store, value=then), replace(store, value=otherwise)
        case If(condition, body, other) if other != NOTHING:
            arms = body, other
        case _:
            return loop
    if loop.var in condition.vars or (condition.buffers and not _may_read_first(loop, condition)):
        return loop
    first, second = (_hoist(replace(loop, body=arm)) for arm in arms)
    return If(condition, first, second)


def _guard_of(value: Expr) -> Expr | None:
    """One around the whole value, or else one on a flag in memory that the value always tests."""
    # Operands come first, so the last guard lies under no other.
    match [x for x in walk(value) if isinstance(x, Op) and x.name == "guard"]:
        case [*_, last] if last is value or (last.args[0].buffers and not last.args[0].vars):
            return last
    return None


def _may_read_first(loop: For, condition: Expr) -> bool:
    """Whether the loop is sure to read what the condition does, and leaves that as it is."""
    turns = loop.stop - loop.start
    runs = isinstance(turns, Const) and turns.value > 0
    return runs and condition.buffers.isdisjoint(written(loop))
