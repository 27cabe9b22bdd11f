"""Tests a guard once outside the loops that do not change it."""

from dataclasses import replace

from mlfc.tir.expr import Op
from mlfc.tir.passes.manager import FunctionPass
from mlfc.tir.stmt import BOUND, NOTHING, For, Function, If, LoopKind, Stmt, Store, map_children


class HoistGuards(FunctionPass):
    """Applies to nests around one store, whose value is guarded as a whole: copies with padding."""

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
    if loop.var in condition.vars or condition.buffers:
        return loop
    first, second = (_hoist(replace(loop, body=arm)) for arm in arms)
    return If(condition, first, second)
