"""Writes out the iterations of unrolled loops."""

from collections.abc import Mapping
from dataclasses import replace

from mlfc.tir.expr import Const, Expr, Var, const
from mlfc.tir.passes.manager import FunctionPass
from mlfc.tir.stmt import For, Function, LoopKind, Stmt, map_children, map_own_exprs, seq
from mlfc.tir.visit import Substitution


class Unroll(FunctionPass):
    """Replaces each unrolled loop by a copy of its body for each iteration.

    A loop whose bounds are not constants stays a loop.
    """

    def run(self, function: Function) -> Function:
        return replace(function, body=_unroll(function.body, {}, Substitution({})))


def _unroll(stmt: Stmt, values: Mapping[Var, Expr], substitution: Substitution) -> Stmt:
    stmt = map_own_exprs(stmt, substitution.apply)
    match stmt:
        case For(var, Const(start), Const(stop), body, LoopKind.UNROLLED):
            turns = ({**values, var: const(n)} for n in range(start, stop))
            return seq(*(_unroll(body, turn, Substitution(turn)) for turn in turns))
        case For(kind=LoopKind.UNROLLED):
            stmt = replace(stmt, kind=LoopKind.SERIAL)
    return map_children(stmt, lambda child: _unroll(child, values, substitution))
