"""Runs statements with NumPy, so that a procedure of constants can be folded."""

from collections.abc import Mapping

import numpy as np

from mlfc.tir.dtype import Array
from mlfc.tir.evaluate import apply_node
from mlfc.tir.expr import Buffer, Expr, Load, Op
from mlfc.tir.procedure import Procedure, is_elementwise, work
from mlfc.tir.stmt import Allocate, Evaluate, For, If, Let, Seq, Stmt, Store, While

_MAX_STEPS = 500_000
"""A second or two. What might take longer is left to the compiled code."""
_LANES = 256
"""About how many elements NumPy handles in the time that calling it takes."""


def is_quick(stage: Procedure) -> bool:
    """Whether the procedure takes few enough steps to be interpreted while compiling."""
    return work(stage.body, _LANES) <= _MAX_STEPS


def interpret(stage: Procedure, arrays: Mapping[Buffer, Array]) -> list[Array]:
    """The stage's outputs. Elements that it does not set are zero."""
    outputs = {x: np.zeros(x.shape, x.dtype.numpy) for x in stage.outputs}
    _Interpreter({**{x: arrays[x] for x in stage.inputs}, **outputs}).run(stage.body, {})
    return list(outputs.values())


class _Interpreter:
    def __init__(self, memory: dict[Buffer, Array]) -> None:
        self._memory = memory

    def run(self, stmt: Stmt, bound: Mapping[Expr, Array]) -> None:
        known = dict(bound)
        match stmt:
            case Seq(stmts):
                for part in stmts:
                    self.run(part, bound)
            case Store(buffer, indices, value, None):
                at = tuple(self._value(index, known) for index in indices)
                self._memory[buffer][at] = self._value(value, known)
            case For(var, start, stop, body):
                steps = np.arange(int(self._value(start, known)), int(self._value(stop, known)))
                for step in [steps] if steps.size > 1 and is_elementwise(stmt) else steps:
                    self.run(body, {**bound, var: np.asarray(step)})
            case While(condition, body):
                while self._value(condition, dict(bound)):
                    self.run(body, bound)
            case If(condition, body, otherwise):
                self.run(body if self._value(condition, known) else otherwise, bound)
            case Let(var, value, body):
                self.run(body, {**bound, var: self._value(value, known)})
            case Allocate(buffer, body, None):
                self._memory[buffer] = np.zeros(buffer.shape, buffer.dtype.numpy)
                self.run(body, bound)
            case Evaluate(Op("prefetch")):
                pass
            case _:
                raise TypeError(f"cannot interpret a {type(stmt).__name__}")

    def _value(self, expr: Expr, known: dict[Expr, Array]) -> Array:
        if expr not in known:
            known[expr] = np.asarray(self._compute(expr, known), expr.dtype.numpy)
        return known[expr]

    def _compute(self, expr: Expr, known: dict[Expr, Array]) -> object:
        args = [self._value(arg, known) for arg in expr.args]
        if not isinstance(expr, Load):
            return apply_node(expr, args)
        # An index can be out of range only under a guard, which discards what is read.
        at = tuple(x % max(n, 1) for x, n in zip(args, expr.buffer.shape, strict=True))
        return self._memory[expr.buffer][at] if expr.buffer.size else 0
