"""Turns a schedule into a function of loops.

Lowering walks each nest from the outside in, and carries the span that every axis still has to
cover. A tail or a border is the same body lowered again for a smaller span, so the inner loops
need no guards.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

from mlfc.tir.analysis.caches import spread_shape
from mlfc.tir.analysis.region import (
    Span,
    Spans,
    clip,
    greatest_extents,
    spans_needed,
    whole_spans,
)
from mlfc.tir.analysis.skipping import size_conditions
from mlfc.tir.analyzer import Analyzer
from mlfc.tir.dtype import INT32
from mlfc.tir.expr import FALSE, ONE, ZERO, Buffer, Const, Expr, Load, Op, Var, const, op
from mlfc.tir.indexing import coefficient, offset_of
from mlfc.tir.lowering.cursor import CACHE_LINE, Cursor
from mlfc.tir.lowering.edges import (
    edge_tests,
    least,
    unrolled_until,
    unswitched,
    upper_limit,
)
from mlfc.tir.lowering.place import Body, Place
from mlfc.tir.lowering.threads import distribute
from mlfc.tir.procedure import Procedure
from mlfc.tir.scheduling.inner_products import with_loops_replaced
from mlfc.tir.scheduling.nests import Loop, Nest, Prefetch
from mlfc.tir.scheduling.rewrites import is_always_read
from mlfc.tir.scheduling.schedule import Schedule
from mlfc.tir.stage import Check, Reduce, Stage
from mlfc.tir.stmt import (
    BOUND,
    NOTHING,
    Allocate,
    For,
    Function,
    Let,
    LoopKind,
    Return,
    Stmt,
    Store,
    branch,
    prefetch,
    seq,
)
from mlfc.tir.visit import conjunction, conjuncts, substitute

_FIXED_LENGTH = (LoopKind.UNROLLED, LoopKind.VECTORIZED)


def lower(schedule: Schedule, name: str) -> Function:
    """The schedule as loops. The function takes `arguments_of` it, and then the outputs."""
    lowering, root = _Lowering(schedule), Place(Analyzer(), {}, {}, {})
    nests = [nest for nest in schedule.nests if nest.site is None]
    body = seq(*(lowering.nest(nest, whole_spans(nest.stage), root) for nest in nests))
    for nest in nests[:-1]:
        for buffer in nest.stage.outputs:
            body = Allocate(buffer, body)
    function = Function(name, (*arguments_of(schedule), *schedule.kernel.outputs), body)
    if schedule.threads is None:
        return function
    return distribute(function, schedule.threads, checks=isinstance(nests[-1].stage, Check))


def arguments_of(schedule: Schedule) -> list[Buffer]:
    """The kernel's inputs that the schedule still reads, and then its packed constants."""
    read = {x for nest in schedule.nests for expr in nest.stage.exprs for x in expr.buffers}
    read.update(*map(arguments_of, schedule.inner.values()))
    inputs = [*schedule.kernel.inputs, *(packing.output for packing in schedule.packings)]
    return [x for x in inputs if x in read]


@dataclass(frozen=True)
class _Piece:
    """Iterations of a loop that share their code: `count` steps, the last cut short at `stop`."""

    count: Expr
    start: Expr
    step: int
    stop: Expr | None = None

    def span(self, iteration: Expr) -> Span:
        start = self.start + iteration * self.step
        if self.stop is None:
            return Span(start, const(self.step))
        return Span(start, op("min", self.stop - start, self.step))


class _Lowering:
    def __init__(self, schedule: Schedule) -> None:
        self._schedule = schedule
        self._cursors: dict[Prefetch, Cursor] = {}

    def nest(self, nest: Nest, spans: Spans, place: Place) -> Stmt:
        if isinstance(nest.stage, Procedure):
            inner = {var: lower(x, "").body for var, x in self._schedule.inner.items()}
            return with_loops_replaced(nest.stage.body, inner) if inner else nest.stage.body
        hints = self._hints(nest.stage.domain)
        place = Place(
            place.analyzer, spans, place.windows, place.limits, hints=hints, tested=nest.tested
        )
        return branch(conjunction([x for x in hints if not x.vars]), self._nest(nest, place))

    def _hints(self, condition: Expr) -> tuple[Expr, ...]:
        """The parts of a condition that read single inputs, and so can be tested anywhere."""
        inputs = self._schedule.kernel.inputs
        return tuple(x for x in size_conditions(condition) if x.buffers.issubset(inputs))

    def _reads_inputs(self, stage: Stage, condition: Expr) -> bool:
        inputs = self._schedule.kernel.inputs
        return all(x in inputs for x in condition.buffers) and is_always_read(stage, condition)

    def _nest(self, nest: Nest, place: Place) -> Stmt:
        stage = nest.stage

        def targets(at: Place) -> list[Load]:
            indices = [at.spans[axis].start for axis in stage.axes]
            return [at.element(output, indices) for output in stage.outputs]

        def assign(at: Place) -> Stmt:
            values = [at.resolve(value) for value in stage.values]
            if isinstance(stage, Check):
                return branch(~values[0], Return(const(1, INT32)))
            return _store(targets(at), values)

        if not isinstance(stage, Reduce):
            return self._loops(nest, nest.loops, place, assign)

        first = next((n for n, x in enumerate(nest.loops) if nest.reduces(x)), len(nest.loops))
        outer, inner = nest.loops[:first], nest.loops[first:]

        def update(at: Place) -> Stmt:
            values = stage.combine(targets(at), [at.resolve(value) for value in stage.values])
            body = _store(targets(at), values)
            for condition in reversed(at.conditions):
                body = branch(at.resolve(condition), body)
            return body

        def start(at: Place) -> Stmt:
            return _store(targets(at), [at.resolve(x) for x in stage.initial or stage.identity])

        def clear_and_update(at: Place) -> Stmt:
            # The copies host no stage: clearing reads at most the kernel's inputs.
            spatial = [replace(loop) for loop in inner if not nest.reduces(loop)]
            clear = self._loops(nest, spatial, replace(at, tested=None), start)
            hints = at.hints + self._hints(stage.where)
            conditions = (*(x for x in at.hints if at.tested in x.vars), *conjuncts(stage.where))
            hoistable = tuple(x for x in conditions if self._reads_inputs(stage, x))
            at = replace(at, conditions=conditions, hints=hints, hoistable=hoistable)
            at = replace(at, tested=None, unswitches=nest.tested is not None)
            return seq(clear, self._loops(nest, inner, at, update))

        return self._loops(nest, outer, place, clear_and_update)

    def _loops(self, nest: Nest, loops: Sequence[Loop], place: Place, body: Body) -> Stmt:
        if not loops:
            return body(place)
        if place.unswitches and (edges := edge_tests(nest, loops, place)) is not None:
            place = replace(place, unswitches=False)
            return unswitched(nest, edges, place, lambda at: self._loops(nest, loops, at, body))
        size = next(n for n, loop in enumerate(loops, 1) if not loop.fused)
        group, rest = loops[:size], loops[size:]

        def inside(at: Place) -> Stmt:
            def hosted(inner: Place) -> Stmt:
                return self._host(
                    nest, group[-1], inner, lambda x: self._loops(nest, rest, x, body)
                )

            fetch = self._fetch_tile(nest, rest, at) if group[-1] is nest.fetches_at else NOTHING
            return seq(fetch, self._prefetching(nest, group[-1], at, hosted))

        pieces = [_pieces(loop, rest, place) for loop in group]
        # A parallel loop stays whole, so that the threads meet only once.
        if size > 1 or group[0].kind in (LoopKind.PARALLEL, *BOUND):
            return _fused_loop(group, pieces, place, inside)
        parts = [(piece, place) for piece in pieces[0]]
        if group[0].kind is LoopKind.SERIAL and [x.kind for x in rest] == [LoopKind.VECTORIZED]:
            parts = [x for piece in pieces[0] for x in _unmasked(group[0], rest[0], piece, place)]
        return seq(*(_plain_loop(group[0], piece, at, inside) for piece, at in parts))

    def _prefetching(self, nest: Nest, loop: Loop, place: Place, body: Body) -> Stmt:
        result = body(place)
        for guest in self._schedule.nests:
            for plan in guest.prefetches:
                cursor = self._cursors.setdefault(plan, Cursor(plan))
                if loop is plan.panels:
                    result = cursor.around(result, nest.stage, guest.stage, place)
                elif loop is plan.loop:
                    result = seq(cursor.requests(), result)
        return result

    def _fetch_tile(self, nest: Nest, loops: Sequence[Loop], place: Place) -> Stmt:
        """One request for each line of the results, and of the inputs that vary as they do."""
        stage, inputs = nest.stage, self._schedule.kernel.inputs
        own = stage.output[stage.axes]
        read = (x for x in stage.loads if x.buffer in inputs and x.vars == own.vars)
        far = [x for x in (*read, own) if x.buffer not in place.windows if not offset_of(x).buffers]
        if not far:
            return NOTHING

        def request(at: Place) -> Stmt:
            return seq(*(prefetch(x.buffer, at.resolve(offset_of(x))) for x in far))

        line = CACHE_LINE // own.dtype.bytes
        lines = [
            replace(x, step=max(x.step, line) if x.axis is stage.axes[-1] else x.step)
            for x in loops
            if x.kind is not LoopKind.VECTORIZED
        ]
        return self._loops(nest, lines, replace(place, tested=None), request)

    def _host(self, host: Nest, loop: Loop, place: Place, body: Body) -> Stmt:
        """Compute the stages placed in this loop, and then the rest of its body."""
        guests = [nest for nest in self._schedule.nests if nest.site == (host, loop)]
        if not guests:
            return body(place)
        needed = self._needed(host, loop, place)
        windows = dict(place.windows)
        parts = []
        for nest in guests:
            spans = [needed[nest][axis] for axis in nest.stage.axes]
            greatest = greatest_extents(nest.stage, needed[nest], place.analyzer)
            shape = tuple(greatest[axis] for axis in nest.stage.axes)
            if self._schedule.kernel.links:
                shape = spread_shape(nest.stage, shape)
            for buffer in nest.stage.outputs:
                parts.append(replace(buffer, shape=shape))
                windows[buffer] = parts[-1], tuple(span.start for span in spans)
        readers = {reader for nest in guests for reader in self._schedule.readers(nest)}
        limits = place.limits if readers <= {host, *guests} else {**place.limits, **needed}
        place = replace(place, windows=windows, limits=limits)
        result = seq(*(self.nest(nest, needed[nest], place) for nest in guests), body(place))
        for part in reversed(parts):
            result = Allocate(part, result)
        return result

    def _needed(self, host: Nest, loop: Loop, place: Place) -> dict[Nest, Spans]:
        """How much of each stage in this loop one iteration needs, from consumers to producers."""
        needed = {host: place.spans}
        for nest in reversed(self._schedule.nests):
            if not self._schedule.is_inside(nest, (host, loop)):
                continue
            readers = ((x.stage, needed[x]) for x in self._schedule.readers(nest))
            needed[nest] = spans = spans_needed(nest.stage, readers, place.analyzer)
            # Regions are estimates, so that of one iteration can exceed that of its loop.
            for axis in nest.stage.axes if nest in place.limits else ():
                spans[axis] = clip(spans[axis], place.limits[nest][axis], place.analyzer)
        return needed


def _store(targets: Sequence[Load], values: Sequence[Expr]) -> Stmt:
    if len(values) == 1:
        return Store(targets[0].buffer, targets[0].indices, values[0])
    # Each value may read any target, so all are computed before one is stored.
    held = [Var("next", value.dtype) for value in values]
    body = seq(*(Store(x.buffer, x.indices, var) for x, var in zip(targets, held, strict=True)))
    for var, value in zip(held, values, strict=True):
        body = Let(var, value, body)
    return body


def _pieces(loop: Loop, inner: Sequence[Loop], place: Place) -> list[_Piece]:
    analyzer, step = place.analyzer, loop.step
    span = place.spans[loop.axis]
    low, high = span.start, span.start + span.extent
    cuts = [op("min", op("max", low, cut), high) for cut in loop.cuts]
    following = next((x for x in inner if x.axis is loop.axis), None)
    needs_length = following is not None and following.kind in _FIXED_LENGTH
    pieces = []
    for start, stop in pairwise(map(analyzer.simplify, [low, *cuts, high])):
        extent = stop - start
        tails = sorted(analyzer.residues(extent, step) - {0})
        if tails and not needs_length:
            pieces.append(_Piece((extent + (step - 1)) // step, start, step, stop))
            continue
        pieces.append(_Piece(extent // step, start, step))
        for tail in tails:
            present = op("select", op("eq", extent % step, tail), ONE, ZERO)
            pieces.append(_Piece(present, stop - tail, tail))
    pieces = [replace(piece, count=analyzer.simplify(piece.count)) for piece in pieces]
    return [piece for piece in pieces if analyzer.bounds(piece.count).high > 0]


def _unmasked(loop: Loop, lanes: Loop, piece: _Piece, place: Place) -> list[tuple[_Piece, Place]]:
    """Split off the iterations whose vectors lie wholly within a size, and so need no mask."""
    var, (start, extent) = Var(loop.name), place.spans[lanes.axis]
    masks = [x for x in place.conditions if x in place.hints and x.vars == {loop.axis, lanes.axis}]
    if len(masks) == 1 and loop.axis is not lanes.axis and piece.step == 1 and piece.stop is None:
        (mask,) = masks
        last = substitute(mask, {loop.axis: piece.start + var, lanes.axis: start + extent - 1})
        full = _narrow(var, ZERO, piece.count, last, place.analyzer)
        if full and full[0] is ZERO and (coefficient(mask.args[1], lanes.axis) or 0) < 0:
            count = place.analyzer.simplify(op("max", full[1], 0))
            others = tuple(x for x in place.conditions if x is not mask)
            rest = _Piece(piece.count - count, piece.start + count, 1)
            return [(replace(piece, count=count), replace(place, conditions=others)), (rest, place)]
    return [(piece, place)]


def _enter(place: Place, loop: Loop, span: Span, analyzer: Analyzer) -> Place:
    span = Span(analyzer.simplify(span.start), analyzer.simplify(span.extent))
    return replace(place, analyzer=analyzer, spans={**place.spans, loop.axis: span})


def _plain_loop(loop: Loop, piece: _Piece, place: Place, body: Body) -> Stmt:
    var = Var(loop.name)
    start, stop = ZERO, piece.count
    inner = _enter(place, loop, piece.span(var), place.analyzer.within(var, start, stop))
    ready, inner = inner.take_ready()
    if loop.kind is LoopKind.SERIAL or loop.axis is place.tested:
        ready = list(dict.fromkeys(ready + inner.worth_entering(loop.axis)))
    tests, limits = [], []
    stops = loop.axis is place.tested and loop.kind is LoopKind.UNROLLED
    for condition in map(inner.analyzer.simplify, ready):
        narrowed = _narrow(var, start, stop, condition, place.analyzer)
        # Only a serial loop can have bounds that are not known until it runs.
        if narrowed and (
            loop.kind is LoopKind.SERIAL or all(isinstance(x, Const) for x in narrowed)
        ):
            start, stop = narrowed
        elif stops and (limit := upper_limit(condition, var)) is not None:
            limits.append(limit)
        else:
            tests.append(condition)
    test = conjunction(tests)
    if test is FALSE:
        return NOTHING
    if limits and isinstance(stop, Const):
        turn = branch(test & (var >= start), body(inner))
        return unrolled_until(var, stop.value, least(limits), turn)
    test &= conjunction([var < limit for limit in limits])
    return For(var, start, stop, branch(test, body(inner)), loop.kind)


def _narrow(
    var: Var, start: Expr, stop: Expr, condition: Expr, analyzer: Analyzer
) -> tuple[Expr, Expr] | None:
    """The bounds of the iterations in which `condition` holds, if they are a range."""
    match condition:
        case Op("le", (zero, index)) if zero is ZERO and (slope := coefficient(index, var)):
            room = (index - var * slope) // abs(slope)
            if slope > 0:
                return analyzer.simplify(op("max", start, -room)), stop
            return start, analyzer.simplify(op("min", stop, room + 1))
    return None


def _fused_loop(
    group: Sequence[Loop], pieces: Sequence[Sequence[_Piece]], place: Place, body: Body
) -> Stmt:
    if not all(pieces):
        return NOTHING
    analyzer = place.analyzer
    counts = [analyzer.simplify(sum((x.count for x in part), ZERO)) for part in pieces]
    needed = counts
    if group[0].kind is LoopKind.PARALLEL:
        needed = [_needed_count(x, n, place) for x, n in zip(group, counts, strict=True)]

    def level(depth: int, remainder: Expr, at: Place) -> Stmt:
        if depth == len(group):
            return body(at)
        loop, var = group[depth], Var(group[depth].name)
        stride = math.prod(needed[depth + 1 :], start=ONE)

        def choose(options: Sequence[_Piece], first: Expr, known: Analyzer) -> Stmt:
            piece, *others = options
            here = var < first + piece.count
            inner = _enter(at, loop, piece.span(var - first), known.assuming(here))
            wanted = conjunction(inner.worth_entering(loop.axis))
            taken = branch(wanted, level(depth + 1, remainder % stride, inner))
            if not others:
                return taken
            return branch(here, taken, choose(others, first + piece.count, known.assuming(~here)))

        known = at.analyzer.within(var, 0, counts[depth])
        position = remainder // stride
        if any(x.buffers for x in needed[1:]):
            # An analyzer finds no bounds for a quotient of run-time values.
            position = op("min", op("max", position, 0), counts[depth] - 1)
        return Let(var, position, choose(pieces[depth], ZERO, known))

    fused = Var("task")
    total = math.prod(needed, start=ONE)
    return For(fused, ZERO, total, level(0, fused, place), group[0].kind)


def _needed_count(loop: Loop, count: Expr, place: Place) -> Expr:
    """The iterations that a run's sizes reach. A single task then wakes no other thread."""
    var, analyzer = Var(loop.name), place.analyzer
    span = Span(place.spans[loop.axis].start + var * loop.step, const(loop.step))
    inner = _enter(place, loop, span, analyzer.within(var, ZERO, count))
    short = sum(cut % loop.step > 0 for cut in loop.cuts)
    if count is ONE or (loop.cuts and place.spans[loop.axis].start is not ZERO):
        return count
    for condition in map(inner.analyzer.simplify, inner.worth_entering(loop.axis)):
        if narrowed := _narrow(var, ZERO, count, condition, analyzer):
            count = analyzer.simplify(op("min", count, op("max", narrowed[1], 0) + short))
    return count
