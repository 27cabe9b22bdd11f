"""Makes every buffer one-dimensional."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache

from mlfc.tir.expr import Address, Buffer, Expr, Load, Op, address, load
from mlfc.tir.indexing import offset_of, ravel
from mlfc.tir.passes.manager import FunctionPass
from mlfc.tir.stmt import (
    Allocate,
    Evaluate,
    Function,
    Stmt,
    Store,
    map_children,
    map_own_exprs,
    prefetch,
)
from mlfc.tir.visit import AccessRewrite


class FlattenBuffers(FunctionPass):
    """Gives each buffer one axis, and each load and store its row-major offset."""

    def run(self, function: Function) -> Function:
        @cache
        def flat(buffer: Buffer) -> Buffer:
            return buffer if len(buffer.shape) == 1 else replace(buffer, shape=(buffer.size,))

        addresses = AccessRewrite(Address, lambda x: address(flat(x.buffer), x.offset))
        loads = AccessRewrite(Load, lambda x: load(flat(x.buffer), [offset_of(x)], x.mask))
        body = _flatten(function.body, lambda expr: loads.apply(addresses.apply(expr)), flat)
        params = tuple(flat(x) if isinstance(x, Buffer) else x for x in function.params)
        return replace(function, params=params, body=body)


def _flatten(
    stmt: Stmt, flat_expr: Callable[[Expr], Expr], flat: Callable[[Buffer], Buffer]
) -> Stmt:
    stmt = map_children(map_own_exprs(stmt, flat_expr), lambda x: _flatten(x, flat_expr, flat))
    match stmt:
        case Store(buffer, indices, value, mask):
            return Store(flat(buffer), (ravel(indices, buffer.shape),), value, mask)
        case Evaluate(Op("prefetch", (Load(buffer, (offset,)),))):
            return prefetch(buffer, offset)
        case Allocate(buffer):
            return replace(stmt, buffer=flat(buffer))
    return stmt
