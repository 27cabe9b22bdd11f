"""Bounds on indices and conditions, for many iterations of a loop nest at once."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from mlfc.tir import primitives
from mlfc.tir.dtype import BOOL, INDEX, Array
from mlfc.tir.expr import Const, Expr, Op, Sum, Var

_RISING = {"index": ("add", "min", "max"), "bool": ("and", "or")}
"""The primitives that never fall as an operand rises."""


class Interval(NamedTuple):
    """The least and the greatest value, over all lanes. They are one object if known to agree."""

    low: Array
    high: Array


_EITHER = Interval(np.array(False), np.array(True))


class Intervals:
    """Gives the `Interval` of an index or a condition, from those of its variables."""

    def __init__(self, variables: Mapping[Expr, Interval | None] | None = None) -> None:
        self._variables = variables or {}
        self._known = dict(self._variables)

    def binding(self, var: Var, value: Interval | None) -> Intervals:
        return Intervals({**self._variables, var: value})

    def of(self, expr: Expr) -> Interval | None:
        """None where nothing is known."""
        if expr not in self._known:
            self._known[expr] = self._infer(expr) if expr.dtype.scalar in (INDEX, BOOL) else None
        return self._known[expr]

    def truth(self, condition: Expr) -> Interval:
        return self.of(condition) or _EITHER

    def _infer(self, expr: Expr) -> Interval | None:
        match expr:
            case Const(value):
                return _exactly(np.array(value))
            case Sum(terms, constant):
                return self._sum(terms, constant)
            case Op("ramp", (base, Const(stride))) if start := self.of(base):
                reach = stride * (expr.dtype.lanes - 1)
                return Interval(start.low + min(reach, 0), start.high + max(reach, 0))
            case Op("broadcast", (a,)):
                return self.of(a)
            case Op(_, args):
                operands = [self.truth(x) if x.dtype.kind == "bool" else self.of(x) for x in args]
                known = [x for x in operands if x is not None]
                return _apply(expr, known) if len(known) == len(args) else None
        return None

    def _sum(self, terms: tuple[tuple[Expr, int], ...], constant: int) -> Interval | None:
        parts = [(known, factor) for atom, factor in terms if (known := self.of(atom))]
        if len(parts) < len(terms):
            return None
        low = sum((x[factor < 0] * factor for x, factor in parts), np.array(constant))
        if all(x.low is x.high for x, _ in parts):
            return _exactly(low)
        high = sum((x[factor > 0] * factor for x, factor in parts), np.array(constant))
        return Interval(low, high)


def _exactly(value: Array) -> Interval:
    return Interval(value, value)


def _apply(expr: Op, args: list[Interval]) -> Interval | None:
    # A raw primitive agrees with the plain one wherever it is reached.
    name = expr.name.removeprefix("raw_")
    if name not in primitives.SCALAR_PRIMITIVES:
        return None
    compute = functools.partial(primitives.apply, name, expr.dtype)
    if all(x.low is x.high for x in args):
        return _exactly(compute(*(x.low for x in args)))
    match name, args, expr.args:
        case _, [a, b], _ if name in _RISING[expr.dtype.kind]:
            return Interval(compute(a.low, b.low), compute(a.high, b.high))
        case "le" | "lt", [a, b], _:
            return Interval(compute(a.high, b.low), compute(a.low, b.high))
        case "not" | "neg", [a], _:
            return Interval(compute(a.high), compute(a.low))
        case "div" | "floordiv", [a, b], (_, Const(divisor)) if divisor > 0:
            return Interval(compute(a.low, b.low), compute(a.high, b.low))
        case "rem" | "mod", [a, _], (_, Const(divisor)) if divisor > 0:
            whole = (a.low // divisor != a.high // divisor) | (a.low < 0)
            least = np.where(a.low < 0, 1 - divisor, np.where(whole, 0, a.low % divisor))
            return Interval(least, np.where(whole, divisor - 1, a.high % divisor))
        case "select" | "guard", [test, a, b], _:
            low = np.minimum(*(np.where(outcome, a.low, b.low) for outcome in test))
            high = np.maximum(*(np.where(outcome, a.high, b.high) for outcome in test))
            return Interval(low, high)
    return None
