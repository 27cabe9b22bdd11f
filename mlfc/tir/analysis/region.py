"""Which part of a buffer a stage reads, when its axes cover only part of their range."""

import math
from bisect import bisect_left
from collections.abc import Iterable, Mapping
from functools import cache, partial, reduce
from typing import NamedTuple

from mlfc.tir.analyzer import Analyzer
from mlfc.tir.expr import ONE, TRUE, ZERO, Const, Expr, Load, Op, Var, const, op, terms_of
from mlfc.tir.stage import Axis, Reduce, Stage
from mlfc.tir.visit import substitute, walk

_WORTH_A_PROOF = 1024


class Span(NamedTuple):
    """The positions from `start` on, `extent` of them."""

    start: Expr
    extent: Expr


Spans = Mapping[Axis, Span]


def whole(extent: int) -> Span:
    """The span of every position of an axis of `extent`."""
    return Span(ZERO, const(extent))


def whole_spans(stage: Stage) -> dict[Axis, Span]:
    """Spans that cover all of the stage, with the axes that it reduces."""
    return {axis: whole(axis.extent) for axis in stage.all_axes}


def spans_needed(
    stage: Stage, readers: Iterable[tuple[Stage, Spans]], analyzer: Analyzer
) -> dict[Axis, Span]:
    """How much of the stage its readers need, when each covers the given spans."""
    regions = [
        region
        for reader, spans in readers
        if (reads := [load for load in reader.loads if load.buffer in stage.outputs])
        for region in _regions_read(reader, spans, reads, analyzer)
    ]
    needed = whole_spans(stage)
    for axis, spans in zip(stage.axes, zip(*regions, strict=True), strict=False):
        needed[axis] = reduce(partial(_hull, size=axis.extent), dict.fromkeys(spans))
    return needed


def greatest_extents(stage: Stage, spans: Spans, analyzer: Analyzer) -> dict[Axis, int]:
    """For each axis, a constant that the extent of its span cannot exceed.

    A proof can see that the two ends of a clipped span move together. Bounds cannot.
    """

    def bounded(axis: Axis) -> int:
        return int(max(0, min(analyzer.bounds(spans[axis].extent).high, axis.extent)))

    def proven(axis: Axis) -> int:
        extent = spans[axis].extent
        if isinstance(extent, Const):
            return bounded(axis)
        return bisect_left(range(bounded(axis)), True, key=lambda n: analyzer.proves(extent <= n))

    large = math.prod(map(bounded, stage.axes)) >= _WORTH_A_PROOF
    return {axis: proven(axis) if large else bounded(axis) for axis in stage.all_axes}


def _regions_read(
    stage: Stage, spans: Spans, reads: Iterable[Load], analyzer: Analyzer
) -> list[list[Span]]:
    """For each load and dimension, a span inside the buffer that covers what is read."""
    steps: dict[Expr, Expr] = {}
    values: dict[Var, Expr] = {}
    inner = analyzer
    for axis, (start, extent) in spans.items():
        step = Var(axis.name)
        steps[step], values[axis] = extent, start + step
        inner = inner.within(step, 0, extent)
    may_stray = _is_guarded(stage) or _may_be_empty(spans, analyzer)

    @cache
    def covering(index: Expr, size: int) -> Span:
        span, exact = _cover(inner.simplify(substitute(index, values)), steps, inner)
        if span is None:
            return whole(size)
        if may_stray or not exact:
            span = clip(span, whole(size), analyzer)
        return Span(*map(analyzer.simplify, span))

    return [list(map(covering, load.indices, load.buffer.shape)) for load in reads]


def clip(span: Span, limit: Span, analyzer: Analyzer) -> Span:
    """The part of `span` that lies in `limit`."""
    start = analyzer.simplify(op("max", span.start, limit.start))
    stop = analyzer.simplify(op("min", span.start + span.extent, limit.start + limit.extent))
    return Span(start, analyzer.simplify(op("max", stop - start, 0)))


def _hull(first: Span, second: Span, size: int) -> Span:
    """A span that covers both, in a dimension of `size`."""
    # An empty span may start anywhere, even outside the dimension.
    if first == second or second.extent is ZERO:
        return first
    if first.extent is ZERO:
        return second
    low, high = second.start - first.start, second.start + second.extent - first.start
    if isinstance(low, Const) and isinstance(high, Const) and isinstance(first.extent, Const):
        start = min(0, low.value)
        return Span(first.start + start, const(max(first.extent.value, high.value) - start))
    return whole(size)


def _cover(index: Expr, steps: Mapping[Expr, Expr], inner: Analyzer) -> tuple[Span | None, bool]:
    """The span of `index` as each step runs through its extent, and whether both ends are met."""
    terms, constant = terms_of(index)
    start, extent, exact = const(constant), ONE, True
    for atom, factor in terms:
        if atom in steps:
            reach = (steps[atom] - 1) * abs(factor)
            start, extent = (start - reach if factor < 0 else start), extent + reach
        elif atom.buffers or not atom.vars.isdisjoint(steps):
            low, high = inner.bounds(atom).scaled(factor)
            if not high - low < float("inf"):
                return None, False
            start, extent, exact = start + int(low), extent + int(high - low), False
        else:
            start += atom * factor
    return Span(start, extent), exact


def _is_guarded(stage: Stage) -> bool:
    """Whether the stage's indices may leave their buffers, at points where nothing is read."""
    if isinstance(stage, Reduce) and stage.where is not TRUE:
        return True
    return any(isinstance(node, Op) and node.name == "guard" for node in walk(*stage.exprs))


def _may_be_empty(spans: Spans, analyzer: Analyzer) -> bool:
    return not all(analyzer.proves(span.extent > 0) for span in spans.values())
