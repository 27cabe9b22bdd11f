"""Writes the stages of a loop's body as statements, one after another.

No sketch schedules them. Each runs only over its run-time sizes, in vectors along its last axis.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial

import numpy as np

from mlfc.relay_ir.graph import Node
from mlfc.relay_ir.tensors.tensor import constant, current_builder
from mlfc.tir.analysis.patterns import as_contraction, iteration_count, last_axis, row_axis
from mlfc.tir.analysis.skipping import size_conditions
from mlfc.tir.evaluate import evaluate_stage
from mlfc.tir.expr import ONE, ZERO, Buffer, Expr, Op, Var, const, op
from mlfc.tir.indexing import coefficient
from mlfc.tir.procedure import Procedure, Writer
from mlfc.tir.stage import Axis, Check, Reduce, Stage, make_map
from mlfc.tir.stmt import LoopKind
from mlfc.tir.visit import conjunction, conjuncts, substitute

_MAX_NESTED = 8
"""The most stages in one block. Each allocates around all that follows it there."""
_TILE_ROWS, _TILE_COLUMNS = 4, 64
_PARTIAL_SUMS = 16
_MIN_PARALLEL = 1 << 17
"""The points of a stage that repay waking the threads."""

Places = dict[Var, Expr]


def write_nodes(
    code: Writer, nodes: Sequence[Node], kept: set[Buffer], fail: Callable[[str], None]
) -> None:
    """Of the results, those in `kept` are allocated already. `fail` writes a check's failure."""
    if len(nodes) <= _MAX_NESTED:
        for node in nodes:
            for output in node.stage.outputs:
                if output not in kept:
                    code.allocate(output)
            _write(code, node.stage, partial(fail, node.fault or ""))
        return
    # The halves share their memory, but for what passes from one to the other.
    halves = nodes[: len(nodes) // 2], nodes[len(nodes) // 2 :]
    read = {x for node in halves[1] for x in node.stage.inputs} - kept
    passed = [code.allocate(x) for node in halves[0] for x in node.stage.outputs if x in read]
    for half in halves:
        with code.scope():
            write_nodes(code, half, kept.union(passed), fail)


def with_packed_weights(node: Node) -> Node:
    """The node, reading constant weights from a copy in the order of its loops."""
    stage, constants = node.stage, current_builder().constants
    if not (contraction := as_contraction(stage)) or (last := last_axis(stage)) is None:
        return node
    weights = contraction.weights
    if weights.buffers != {weights.buffer} or weights.buffer not in constants:
        return node
    axes = sorted((x for x in stage.all_axes if x in weights.vars), key=lambda x: x is last)
    copy = make_map("packed", axes, weights)
    if copy.output.size > weights.buffer.size:
        return node
    (array,) = evaluate_stage(copy, {weights.buffer: constants[weights.buffer]})
    return node.with_stage(stage.replacing(weights, constant(np.array(array, order="C"))[axes]))


def _write(code: Writer, stage: Stage, fail: Callable[[], None]) -> None:
    if isinstance(stage, Procedure):
        with code.scope():
            code.add(stage.body)
        return
    stops, _ = _stops(stage.axes, stage.domain)
    with code.when(conjunction([x for x in conjuncts(stage.domain) if not x.vars])):
        if isinstance(stage, Reduce):
            _reduce(code, stage, stops)
        elif isinstance(stage, Check):
            with _over(code, stops) as at, code.when(~substitute(stage.value, at)):
                fail()
        else:
            with _over(code, stops, _outer_kind(stage), LoopKind.VECTORIZED) as at:
                for output, value in zip(stage.outputs, stage.values, strict=True):
                    code.store(output[[at[x] for x in stage.axes]], substitute(value, at))


def _outer_kind(stage: Stage) -> LoopKind:
    return LoopKind.PARALLEL if iteration_count(stage) >= _MIN_PARALLEL else LoopKind.SERIAL


def _stops(axes: Sequence[Axis], condition: Expr) -> tuple[dict[Axis, Expr], Expr]:
    """How far each axis goes where the condition holds, and what is left of the condition."""
    stops, used = {axis: const(axis.extent) for axis in axes}, set()
    for part in size_conditions(condition):
        match part, list(part.vars):
            case Op("le", (zero, index)), [Axis() as axis] if zero is ZERO and axis in stops:
                if coefficient(index, axis) == -1:
                    stops[axis] = op("min", stops[axis], op("max", index + axis + 1, 0))
                    used.add(part)
    return stops, conjunction([x for x in conjuncts(condition) if x not in used])


@contextmanager
def _over(
    code: Writer,
    stops: Mapping[Axis, Expr],
    first: LoopKind = LoopKind.SERIAL,
    last: LoopKind | None = None,
) -> Iterator[Places]:
    """A nest of loops, of which the outermost and the innermost are offered as those kinds."""
    at: Places = dict.fromkeys(stops, ZERO)
    moving = [axis for axis, stop in stops.items() if stop is not const(1)]
    with ExitStack() as nest:
        for axis in moving:
            kind = first if axis is moving[0] else LoopKind.SERIAL
            kind = last if last and axis is moving[-1] else kind
            at[axis] = nest.enter_context(code.loop(stops[axis], kind=kind))
        yield at


@contextmanager
def _when(code: Writer, condition: Expr) -> Iterator[None]:
    """One part of a condition may guard what the next one reads."""
    with ExitStack() as nest:
        nest.enter_context(code.scope())
        for part in conjuncts(condition):
            nest.enter_context(code.when(part))
        yield


def _reduce(code: Writer, stage: Reduce, stops: Mapping[Axis, Expr]) -> None:
    over, counted = _stops(stage.over, stage.where)
    column, along = last_axis(stage), row_axis(stage, ())
    is_single = len(stage.values) == 1
    if is_single and along is None and column is not None and column not in counted.vars:
        _reduce_in_tiles(code, stage, stops, column)
        return
    with _over(code, stops, _outer_kind(stage)) as at, code.scope():
        totals = [code.variable(x, "total") for x in stage.identity]
        if is_single and along is not None and along not in counted.vars:
            stop = over.pop(along)
            with _over(code, over) as term, _when(code, substitute(counted, at | term)):
                _reduce_in_parts(code, stage, totals[0], at | term, along, stop)
        else:
            with _over(code, over) as term, _when(code, substitute(counted, at | term)):
                _update(code, stage, totals, at | term)
        for output, total in zip(stage.outputs, totals, strict=True):
            code.store(output[[at[x] for x in stage.axes]], total)


def _update(code: Writer, stage: Reduce, totals: Sequence[Expr], at: Places) -> None:
    new = stage.combine(totals, [substitute(x, at) for x in stage.values])
    new = tuple(map(code.let, new)) if len(new) > 1 else new
    for total, value in zip(totals, new, strict=True):
        code.store(total, value)


def _reduce_in_parts(
    code: Writer, stage: Reduce, total: Expr, at: Places, along: Axis, stop: Expr
) -> None:
    """Whole vectors along a reduced axis, and then the rest of it."""
    steps = stop // _PARTIAL_SUMS
    if along.extent >= _PARTIAL_SUMS:
        parts = code.array([_PARTIAL_SUMS], total.dtype, "parts")
        code.fill(parts, [_PARTIAL_SUMS], lambda _: stage.identity[0])
        with code.loops([steps, _PARTIAL_SUMS], LoopKind.VECTORIZED) as (step, lane):
            _update(code, stage, [parts[lane]], at | {along: step * _PARTIAL_SUMS + lane})
        with code.loop(_PARTIAL_SUMS) as lane:
            code.store(total, stage.combine([total], [parts[lane]])[0])
    with code.loop(stop, start=steps * _PARTIAL_SUMS) as last:
        _update(code, stage, [total], at | {along: last})


def _reduce_in_tiles(code: Writer, stage: Reduce, stops: Mapping[Axis, Expr], column: Axis) -> None:
    """A tile of results stays in registers. Its rows share a contraction's weights."""
    over, counted = _stops(stage.over, stage.where)
    outer = {x: stop for x, stop in stops.items() if x is not column}
    contraction, row = as_contraction(stage), Axis("row", 1)
    fixed = contraction.weights.vars | counted.vars if contraction else outer.keys()
    row = next((x for x in reversed(outer) if x.extent > 1 and x not in fixed), row)
    height = min(row.extent, _TILE_ROWS)
    width = _TILE_COLUMNS if height == 1 else _TILE_COLUMNS // 2
    outer[row] = (outer.get(row, ONE) + (height - 1)) // height

    def tile(at: Places, start: Expr, width: int) -> None:
        # The last tile repeats a row where it would pass the end.
        rows: list[Places] = [
            {row: op("min", at[row] * height + n, row.extent - 1)} for n in range(height)
        ]
        totals = [code.array([width], stage.output.dtype, "totals") for _ in rows]
        for sums in totals:
            code.fill(sums, [width], lambda _: stage.identity[0])
        with (
            _over(code, over) as term,
            _when(code, substitute(counted, at | term)),
            code.loop(width, kind=LoopKind.VECTORIZED) as lane,
        ):
            for own, sums in zip(rows, totals, strict=True):
                _update(code, stage, [sums[lane]], {**at, **own, **term, column: start + lane})
        for own, sums in zip(rows, totals, strict=True):
            with code.loop(width, kind=LoopKind.VECTORIZED) as lane:
                place: Places = {**at, **own, column: start + lane}
                code.store(stage.output[[place[x] for x in stage.axes]], sums[lane])

    whole, rest = divmod(column.extent, width)
    panel = Axis("panel", whole)
    needed = op("min", (stops[column] + (width - 1)) // width, whole)
    if whole:
        with _over(code, {panel: needed, **outer}, _outer_kind(stage)) as at, code.scope():
            tile(at, at[panel] * width, width)
    if rest:
        with _over(code, outer, _outer_kind(stage)) as at, code.scope():
            tile(at, const(whole * width), rest)
