"""Weakens a condition on single points to one on a whole tile, so that tiles can be skipped."""

from mlfc.tir.expr import ONE, TRUE, ZERO, Const, Expr, Op, Var, terms_of
from mlfc.tir.indexing import coefficient
from mlfc.tir.region import Spans
from mlfc.tir.visit import substitute


def _undivided(condition: Expr) -> Expr:
    """`x // d < n` as `x < n * d`, which can bound a loop over `x`."""
    match condition:
        case Op("le", (zero, index)) if zero is ZERO:
            for atom, factor in terms_of(index)[0]:
                match atom:
                    case Op("floordiv", (x, Const(divisor))) if factor == -1 and divisor > 0:
                        return x < (index + atom + 1) * int(divisor)
    return condition


def somewhere(condition: Expr, spans: Spans) -> Expr:
    """A condition that holds if the given one holds at any point of the spans."""
    condition = _undivided(condition)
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
