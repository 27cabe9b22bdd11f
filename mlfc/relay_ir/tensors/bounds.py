"""How small and how large a value that the model computes can be."""

import math
import operator
from collections.abc import Callable, Sequence
from functools import cache
from itertools import product

import numpy as np

from mlfc.relay_ir.tensors.sizes import element_at
from mlfc.relay_ir.tensors.tensor import current_builder
from mlfc.tir.analysis.skipping import free_sizes
from mlfc.tir.analyzer import Analyzer, Bounds
from mlfc.tir.dtype import BOOL, FLOAT32, INDEX, INT32, INT64, Array
from mlfc.tir.evaluate import evaluate
from mlfc.tir.expr import Buffer, Const, Expr, Load, Op, cast, const, op
from mlfc.tir.indexing import fixed_position
from mlfc.tir.primitives import LIBRARY_FUNCTIONS
from mlfc.tir.stage import Map, Reduce, element_of, extents
from mlfc.tir.visit import walk

_MONOTONIC: dict[str, Callable[..., float]] = {
    "add": operator.add, "sub": operator.sub, "mul": lambda a, b: a * b if a and b else 0.0,
    "neg": operator.neg, "div": np.divide, "min": min, "max": max, "cast": float,
    "floor": np.floor, "ceil": np.ceil, "round": np.rint, "sqrt": np.sqrt, "abs": abs,
    "pow": np.power, "exp": np.exp, "expm1": np.expm1, "log": np.log, "log1p": np.log1p,
    "tanh": np.tanh, "erf": math.erf, "atan": np.arctan, "sinh": np.sinh, "cosh": np.cosh,
    "asinh": np.arcsinh, "shl": lambda a, b: a * np.exp2(b), "shr": lambda a, b: a // np.exp2(b),
    "lt": operator.lt, "le": operator.le,
}  # fmt: skip
"""These are least and greatest at the ends of their operands' ranges, or at zero."""
_DOMAINS = {"sqrt": 0.0, "log": 0.0, "log1p": -1.0}
"""The least operand that gives a number."""
_LIBRARY_ERROR = 1e-6
"""How far, in proportion, two libraries' results may lie apart."""
_MAX_TRIALS = 1 << 22
_MAX_CUTS = 200

_Box = dict[Expr, Bounds]
"""A range for each size."""


def value_bounds(value: Expr) -> Bounds:
    """The least and the greatest that a value can be, by the stages that compute it.

    It ignores overflow, NaN and empty reductions, so a run must still check the value.
    """
    try:
        with np.errstate(all="ignore"):
            if (formula := in_sizes(value)) is None:
                return _by_intervals(value, {})
            # Intervals alone would put `n * (m / n)` far above `m`.
            box = free_sizes(formula)
            return _by_trial(formula, box) or _by_cutting(formula, box)
    except RecursionError:
        return Bounds()


class _NotOfSizesError(Exception):
    pass


def in_sizes(value: Expr) -> Expr | None:
    """The value as one expression, if it is made of constants and sizes alone."""

    @cache
    def spelled_out(expr: Expr) -> Expr:
        if expr.dtype == INDEX and [*free_sizes(expr)] == [expr]:
            return expr
        if not isinstance(expr, Load):
            return expr.with_args([*map(spelled_out, expr.args)]) if expr.args else expr
        if (element := element_at(expr)) is None:
            raise _NotOfSizesError
        return spelled_out(element)

    try:
        return None if value.vars else spelled_out(value)
    except (_NotOfSizesError, RecursionError):
        return None


def formula_bounds(formula: Expr, known: _Box) -> Bounds:
    """The bounds of what `in_sizes` gave, where some of the indices in it lie in known ranges."""
    with np.errstate(all="ignore"):
        return _by_intervals(formula, known)


def _by_trial(formula: Expr, box: _Box) -> Bounds | None:
    """The exact bounds, if the sizes have few values and NumPy rounds as every target does."""
    if math.prod(high - low + 1 for low, high in box.values()) > _MAX_TRIALS or any(
        isinstance(x, Op) and x.name in LIBRARY_FUNCTIONS for x in walk(formula)
    ):
        return None
    grids = np.ix_(*(np.arange(low, high + 1, dtype=np.int64) for low, high in box.values()))
    found = evaluate(formula, dict(zip(box, grids, strict=True))).astype(np.float64)
    # A size of zero may make a quotient of sizes infinite, and an integer the greatest.
    found = found[np.abs(found) < 2.0**63]
    return Bounds(float(found.min()), float(found.max())) if found.size else None


def _by_cutting(formula: Expr, whole: _Box) -> Bounds:
    """Intervals over parts of the ranges. The part that allows the most is cut again and again."""
    parts = [(_by_intervals(formula, whole), whole)]
    for _ in range(_MAX_CUTS):
        (_, most), box = parts[-1]
        cuts = [
            [(_by_intervals(formula, part), part) for part in _halves(box, size)]
            for size, (low, high) in box.items()
            if low < high
        ]
        # Where the value grows with every size, no cut lowers the bound.
        best = min(cuts, key=lambda cut: max(x.high for x, _ in cut), default=None)
        if best is None or max(x.high for x, _ in best) >= most:
            break
        parts = sorted(parts[:-1] + best, key=lambda part: part[0].high)
    return Bounds(min(x.low for x, _ in parts), parts[-1][0].high)


def _halves(box: _Box, size: Expr) -> list[_Box]:
    low, high = map(int, box[size])
    middle = math.isqrt(low * high) if low >= 0 else (low + high) // 2
    return [box | {size: Bounds(low, middle)}, box | {size: Bounds(middle + 1, high)}]


def _by_intervals(value: Expr, box: _Box) -> Bounds:
    @cache
    def of(expr: Expr, analyzer: Analyzer) -> Bounds:
        if expr.dtype == INDEX:
            return analyzer.bounds(expr)
        match expr:
            case Const(number):
                return Bounds(number, number)
            case Load(buffer, indices):
                builder = current_builder()
                if (element := element_at(expr)) is not None:
                    return of(analyzer.simplify(element), analyzer)
                if buffer not in builder.producers and buffer in builder.constants:
                    return _in_table(builder.constants[buffer], indices)
                return anywhere_in(buffer)
            case Op("select" | "guard", (test, a, b)):
                always, ever = of(test, analyzer)
                ends = [*(of(a, analyzer) if ever else ()), *(() if always else of(b, analyzer))]
                return Bounds(min(ends), max(ends))
            case Op(name, args):
                found = _of_primitive(name, [of(x, analyzer) for x in args], expr)
                return found & Bounds(0, 1) if expr.dtype == BOOL else found
        return Bounds()

    @cache
    def anywhere_in(buffer: Buffer) -> Bounds:
        stage = current_builder().producers.get(buffer)
        if buffer.dtype == BOOL:
            return Bounds(0, 1)
        if not isinstance(stage, Map | Reduce):
            return Bounds()
        each = of(stage.values[stage.outputs.index(buffer)], stage.analyzer)
        if isinstance(stage, Map) or stage.reducer not in ("add", "mul"):
            return each
        count = max(math.prod(extents(stage.over)), 1)
        if stage.reducer == "mul":
            most = float(np.power(max(-each.low, each.high, 1.0), count))
            return Bounds(0 if each.low >= 0 else -most, most)
        return Bounds(min(each.low, 0), max(each.high, 0)).scaled(count)

    return of(value, Analyzer(box))


def _in_table(table: Array, indices: Sequence[Expr]) -> Bounds:
    """The bounds of those elements that the indices can pick."""
    part = table[
        tuple(slice(x.value, x.value + 1) if isinstance(x, Const) else np.s_[:] for x in indices)
    ]
    return Bounds(float(part.min()), float(part.max())) if part.size else Bounds()


def _of_primitive(name: str, operands: list[Bounds], expr: Expr) -> Bounds:
    match name, operands:
        case "eq" | "ne", [a, b] if a.high < b.low or b.high < a.low:
            return Bounds(name == "ne", name == "ne")
        case "cast", [a] if expr.dtype == BOOL:
            return Bounds(a.low > 0 or a.high < 0, 1)
        case "sin" | "cos", _:
            return Bounds(-1, 1)
        case "mod" | "rem", [a, b] if b.low > 0:
            most = b.high - (not expr.dtype.is_float)
            return Bounds(-most if name == "rem" and a.low < 0 else 0, most)
        case "div", [_, b] if b.low <= 0 <= b.high:
            return Bounds()
        case "pow", [a, b] if a.low < 0:
            whole = b.low == b.high and float(b.low).is_integer()
            if not whole or b.low < 0:
                return Bounds()
        case _, [a] if name in _DOMAINS:
            operands = [Bounds(*(max(x, _DOMAINS[name]) for x in a))]
    if name not in _MONOTONIC:
        return Bounds()
    corners = product(*([*x, *[0] * (x.low < 0 < x.high)] for x in operands))
    found = np.array([_MONOTONIC[name](*map(float, x)) for x in corners], np.float64)
    if name in LIBRARY_FUNCTIONS:
        # Every library knows the powers of 1.
        error = np.where((found == 1) & (name == "pow"), 0, _LIBRARY_ERROR)
        found = np.concatenate([found * (1 - error), found * (1 + error)])
    found = found.astype(np.float32) if expr.dtype == FLOAT32 else found
    found = found if expr.dtype.is_float else np.trunc(found)
    return Bounds() if np.isnan(found).any() else Bounds(float(found.min()), float(found.max()))


def distance(start: Expr, end: Expr) -> int | None:
    """`end - start`, if the model computes the two integers so that it is always the same."""
    builder = current_builder()

    @cache
    def linear(expr: Expr) -> Expr:
        match expr:
            case Load(buffer, indices) if fixed_position(expr) is not None:
                stage = builder.producers.get(buffer)
                if buffer in builder.constants and math.isfinite(number := value_bounds(expr).low):
                    return const(number)
                if isinstance(stage, Map):
                    return linear(Analyzer().simplify(element_of(stage, indices)))
            case Op("add" | "sub" as name, args):
                return op(name, *map(linear, args))
            case Op("cast", (a,)) if {a.dtype, expr.dtype} <= {INT32, INT64}:
                return linear(a)
        return cast(expr, INDEX)

    try:
        gap = linear(end) - linear(start)
    except RecursionError:
        return None
    return int(gap.value) if isinstance(gap, Const) else None
