"""Applies the target's intrinsic rules until none applies."""

from dataclasses import dataclass, replace

import mlfc.tir.instructions.arm_intrinsics
import mlfc.tir.instructions.gpu_intrinsics
import mlfc.tir.instructions.narrow_intrinsics
import mlfc.tir.instructions.riscv_intrinsics
import mlfc.tir.instructions.word_intrinsics
import mlfc.tir.routines  # noqa: F401  (each registers its rules)
from mlfc.tir.analyzer import Analyzer
from mlfc.tir.dtype import INDEX, INT32
from mlfc.tir.expr import Const, Expr, Op, cast, op
from mlfc.tir.instructions.intrinsics import apply_rule
from mlfc.tir.passes.manager import FunctionPass
from mlfc.tir.passes.simplify import map_children_knowing
from mlfc.tir.stmt import Function, Stmt, map_own_exprs


@dataclass(frozen=True)
class LowerIntrinsics(FunctionPass):
    """Rewrites each primitive by the rules under `keys`, into what the back end can print."""

    keys: tuple[str, ...]
    natural: tuple[str, ...] = ("raw_div", "raw_rem")
    """What divides an index that is not negative by a constant, and gives the remainder."""

    def run(self, function: Function) -> Function:
        return replace(function, body=self._stmt(function.body, Analyzer(), {}))

    def _stmt(self, stmt: Stmt, analyzer: Analyzer, done: dict[Expr, Expr]) -> Stmt:
        def inside(child: Stmt, known: Analyzer) -> Stmt:
            return self._stmt(child, known, done if known is analyzer else {})

        stmt = map_children_knowing(stmt, analyzer, inside)
        return map_own_exprs(stmt, lambda expr: self._expr(expr, analyzer, done))

    def _expr(self, expr: Expr, analyzer: Analyzer, done: dict[Expr, Expr]) -> Expr:
        if not expr.args:
            return expr
        if (new := done.get(expr)) is None:
            if isinstance(expr, Op) and (new := self._natural_division(expr, analyzer)) is None:
                new = apply_rule(expr, self.keys)
            if new is not None:
                new = self._expr(new, analyzer, done)
            else:
                args = tuple([self._expr(arg, analyzer, done) for arg in expr.args])
                new = expr if args == expr.args else expr.with_args(args)
            done[expr] = new
        return new

    def _natural_division(self, expr: Op, analyzer: Analyzer) -> Expr | None:
        """Where nothing is negative, rounding down needs no correction."""
        match expr.name, expr.args:
            case "floordiv" | "mod" as name, (a, Const(divisor) as b) if a.dtype == INDEX:
                if divisor > 0 and (bounds := analyzer.bounds(a)).low >= 0:
                    raw = self.natural[name == "mod"]
                    if "narrow" in self.keys and max(bounds.high, divisor) < 2**31:
                        # A 32-bit processor would call a library to divide 64 bits.
                        return cast(op(raw, cast(a, INT32), cast(b, INT32)), INDEX)
                    return op(raw, a, b)
        return None
