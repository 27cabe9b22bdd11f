"""Works out the sizes of a run once, at the start of a kernel."""

from dataclasses import replace
from functools import cache

from mlfc.tir.analysis.skipping import free_sizes
from mlfc.tir.dtype import INDEX
from mlfc.tir.expr import Buffer, Expr, Sum, Var
from mlfc.tir.indexing import fixed_position
from mlfc.tir.passes.manager import FunctionPass
from mlfc.tir.stmt import Function, Let, map_exprs, written
from mlfc.tir.visit import loads


class HoistSizes(FunctionPass):
    """Names each index that depends only on run-time sizes.

    LLVM would read and clamp them in every loop, since any store might have changed them.
    """

    def run(self, function: Function) -> Function:
        steady = {x for x in function.params if isinstance(x, Buffer)} - written(function.body)
        counters = {x for x in steady if x.dtype.kind == "int" and x.dtype.bits >= 32}
        sizes: dict[Expr, Var] = {}

        def is_size(expr: Expr) -> bool:
            if expr.dtype != INDEX or expr.vars or isinstance(expr, Sum):
                return False
            is_safe = all(x.buffer in steady and fixed_position(x) is not None for x in loads(expr))
            return is_safe and bool(free_sizes(expr))

        @cache
        def named(expr: Expr) -> Expr:
            if expr.buffers.isdisjoint(counters):
                return expr
            if is_size(expr):
                return sizes.setdefault(expr, Var("size"))
            return expr.with_args([*map(named, expr.args)]) if expr.args else expr

        body = map_exprs(function.body, named) if counters else function.body
        for size, var in reversed(sizes.items()):
            body = Let(var, size, body)
        return replace(function, body=body) if sizes else function
