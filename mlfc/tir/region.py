"""Which part of a buffer a stage reads, when its axes cover only part of their range."""

from collections.abc import Mapping
from typing import NamedTuple

from mlfc.tir.analyzer import Analyzer
from mlfc.tir.expr import ONE, TRUE, ZERO, Const, Expr, Load, Op, Var, const, op, terms_of
from mlfc.tir.stage import Axis, Reduce, Stage
from mlfc.tir.visit import substitute, walk


class Span(NamedTuple):
    """The positions from `start` on, `extent` of them."""

    start: Expr
    extent: Expr


Spans = Mapping[Axis, Span]


def whole(extent: int) -> Span:
    return Span(ZERO, const(extent))


def region_read(stage: Stage, spans: Spans, load: Load, analyzer: Analyzer) -> list[Span]:
    """For each dimension, a span inside the buffer that covers what `load` reads."""
    steps: dict[Expr, Expr] = {}
    values: dict[Var, Expr] = {}
    inner = analyzer
    for axis, (start, extent) in spans.items():
        step = Var(axis.name)
        steps[step], values[axis] = extent, start + step
        inner = inner.within(step, 0, extent)
    region = []
    for index, size in zip(load.indices, load.buffer.shape, strict=True):
        span, exact = _cover(inner.simplify(substitute(index, values)), steps, inner)
        if span is None:
            span = whole(size)
        elif not exact or _is_guarded(stage) or _may_be_empty(spans, analyzer):
            span = clip(span, whole(size), analyzer)
        region.append(Span(*map(analyzer.simplify, span)))
    return region


def clip(span: Span, limit: Span, analyzer: Analyzer) -> Span:
    """The part of `span` that lies in `limit`."""
    start = analyzer.simplify(op("max", span.start, limit.start))
    stop = analyzer.simplify(op("min", span.start + span.extent, limit.start + limit.extent))
    return Span(start, analyzer.simplify(op("max", stop - start, 0)))


def hull(first: Span, second: Span, size: int) -> Span:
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
