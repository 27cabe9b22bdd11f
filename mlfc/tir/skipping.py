"""Weakens a condition on single points to one on a whole tile, so that tiles can be skipped."""

from mlfc.tir.expr import ONE, TRUE, ZERO, Expr, Op, Var
from mlfc.tir.indexing import coefficient
from mlfc.tir.region import Spans
from mlfc.tir.visit import substitute


def somewhere(condition: Expr, spans: Spans) -> Expr:
    """A condition that holds if the given one holds at any point of the spans."""
    best: dict[Var, Expr] = {}
    for axis, (start, extent) in spans.items():
        best[axis] = start
        if extent is ONE or axis not in condition.vars:
            continue
        match condition:
            case Op("le", (zero, index)) if zero is ZERO and (slope := coefficient(index, axis)):
                best[axis] = start if slope < 0 else start + extent - 1
            case _:
                return TRUE
    return substitute(condition, best)
