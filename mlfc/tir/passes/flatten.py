"""Makes every buffer one-dimensional."""

from dataclasses import replace
from functools import cache

from mlfc.tir.expr import Address, Buffer, Expr, Load, address, load
from mlfc.tir.indexing import offset_of, ravel
from mlfc.tir.passes.manager import FunctionPass
from mlfc.tir.stmt import Allocate, Function, Stmt, Store, map_children, map_own_exprs
from mlfc.tir.visit import rewrite_accesses


class FlattenBuffers(FunctionPass):
    """Gives each buffer one axis, and each load and store its row-major offset."""

    def run(self, function: Function) -> Function:
        @cache
        def flat(buffer: Buffer) -> Buffer:
            return buffer if len(buffer.shape) == 1 else replace(buffer, shape=(buffer.size,))

        def flat_load(old: Load) -> Expr:
            return load(flat(old.buffer), [offset_of(old)], old.mask)

        def flat_expr(expr: Expr) -> Expr:
            expr = rewrite_accesses(expr, Address, lambda x: address(flat(x.buffer), x.offset))
            return rewrite_accesses(expr, Load, flat_load)

        def visit(stmt: Stmt) -> Stmt:
            stmt = map_children(map_own_exprs(stmt, flat_expr), visit)
            match stmt:
                case Store(buffer, indices):
                    return replace(
                        stmt, buffer=flat(buffer), indices=(ravel(indices, buffer.shape),)
                    )
                case Allocate(buffer):
                    return replace(stmt, buffer=flat(buffer))
            return stmt

        params = tuple(flat(x) if isinstance(x, Buffer) else x for x in function.params)
        return replace(function, params=params, body=visit(function.body))
