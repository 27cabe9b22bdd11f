"""Conditions on sizes that are read at run time, and how they let whole tiles be skipped."""

import math
from collections.abc import Mapping, Sequence
from functools import lru_cache

from mlfc.tir.analysis.region import Span, Spans
from mlfc.tir.analyzer import Analyzer, Bounds
from mlfc.tir.expr import ONE, TRUE, ZERO, Const, Expr, Op, Var, op, terms_of
from mlfc.tir.indexing import ceil_div, coefficient, unravel
from mlfc.tir.stage import Axis, Reduce, Stage, extents
from mlfc.tir.visit import conjunction, conjuncts, loads, substitute

_CAPACITY_PER_USE = 4
"""Ranges of sizes are given generously, so schedules are chosen for a size well inside."""


def size_conditions(condition: Expr) -> list[Expr]:
    """The parts of a condition that read memory, but only single elements of it."""
    return [x for x in conjuncts(condition) if x.buffers and not any(y.vars for y in loads(x))]


def varying_axes(stage: Stage) -> set[Var]:
    """The axes of which a run may need only a part."""
    return {x for part in size_conditions(stage.domain) for x in part.vars}


def free_sizes(*roots: Expr) -> dict[Expr, Bounds]:
    """The clamped values under `roots` that are read from memory, each with its range."""
    found: dict[Expr, Bounds] = {}
    seen, pending = set(roots), list(roots)
    while pending:
        match node := pending.pop():
            case Op("min", (Op("max", (Op("cast"), Const(low))), Const(high))) if _is_size(node):
                found[node] = Bounds(min(low, high), high)
            case _:
                pending += (x for x in dict.fromkeys(node.args) if x not in seen)
                seen.update(node.args)
    return found


def _is_size(node: Expr) -> bool:
    return node.dtype.kind == "index" and not node.vars


def typical_size(low: float, high: float) -> int:
    """The value in a range at which schedules are ranked and measured."""
    return max(int(low), ceil_div(int(high), _CAPACITY_PER_USE))


def typical_sizes(*roots: Expr) -> dict[Expr, int]:
    """That of each of the `free_sizes`."""
    return {size: typical_size(*bounds) for size, bounds in free_sizes(*roots).items()}


def typical_extents(stage: Stage, limits: Mapping[Axis, int] | None = None) -> dict[Axis, int]:
    """How much of each axis a run is expected to cover, or a part of one that has `limits`."""
    return {x: min(n, (limits or {}).get(x, n)) for x, n in _typical_extents(stage).items()}


@lru_cache(maxsize=1 << 5)
def _typical_extents(stage: Stage) -> dict[Axis, int]:
    found, conditions = {x: x.extent for x in stage.all_axes}, size_conditions(stage.needed)
    known = {x: Bounds(n, n) for x, n in typical_sizes(*conditions).items()}
    analyzer = Analyzer(known | {x: Bounds(0, x.extent - 1) for x in stage.all_axes})
    for condition in map(_undivided, conditions):
        for axis in (x for x in stage.all_axes if x in condition.vars):
            count: float = ceil_div(axis.extent, _CAPACITY_PER_USE)
            match condition:
                case Op("le", (zero, index)) if zero is ZERO and (
                    slope := coefficient(index, axis)
                ):
                    room = analyzer.bounds(index - axis * slope).high
                    if not math.isinf(room):
                        count = room // -slope + 1 if slope < 0 else axis.extent
            found[axis] = min(found[axis], max(int(count), 1))
    return found


def _undivided(condition: Expr) -> Expr:
    """`x // d < n` as `x < n * d`, which can bound a loop over `x`."""
    match condition:
        case Op("le", (zero, index)) if zero is ZERO:
            for atom, factor in terms_of(index)[0]:
                match atom:
                    case Op("floordiv", (x, Const(divisor))) if factor == -1 and divisor > 0:
                        return x < (index + atom + 1) * int(divisor)
    return condition


def may_hold_in(condition: Expr, spans: Spans) -> Expr:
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


def holds_in(condition: Expr, spans: Spans) -> Expr:
    """A condition that holds only if the given one holds at every point of the spans."""
    return ~may_hold_in(~_undivided(condition), spans)


def spans_along(axes: Sequence[Axis], start: Expr, count: int) -> dict[Axis, Span]:
    """Spans that hold `count` points from `start` on, counted along the axes in row-major order."""
    spans, period = dict[Axis, Span](), math.prod(extents(axes))
    for axis, digit in zip(axes, unravel(start, extents(axes)), strict=True):
        # Where the points pass the end of an inner axis, they begin it again.
        first = op("select", start % period + count > period, ZERO, digit) if spans else digit
        spans[axis] = Span(first, axis.extent - first)
        period //= axis.extent
    return spans


def may_count_from(stage: Reduce, over: Sequence[Axis], start: Expr) -> Expr:
    """False if all terms from `start` on, along the axes `over`, lie beyond a run-time size."""
    spans = spans_along(over, start, math.prod(extents(over)))
    limits = (x for x in size_conditions(stage.where) if x.vars == {over[0]})
    return conjunction([may_hold_in(limit, spans) for limit in limits])
