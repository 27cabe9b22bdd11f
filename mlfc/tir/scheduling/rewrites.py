"""The rewritings of stages behind the schedule primitives that add or change a stage."""

from collections.abc import Container, Sequence
from dataclasses import replace

from mlfc.tir.dtype import INT32
from mlfc.tir.expr import TRUE, Buffer, Const, Expr, Load, Op, Var, linear, op
from mlfc.tir.indexing import ceil_div
from mlfc.tir.stage import Axis, Map, Reduce, Stage, extents, make_map, positions
from mlfc.tir.visit import conjunction, conjuncts, loads, replace_node, substitute, walk

Layout = Sequence[tuple[Axis, int]]


def is_always_read(stage: Stage, source: Expr) -> bool:
    """Whether the load is in range at every point, so that copying it needs no guard."""
    return all(map(stage.analyzer.proves_in_range, loads(source)))


def is_layout(layout: Layout) -> bool:
    """Whether each axis's steps divide one another, down to 1."""
    steps: dict[Axis, int] = {}
    for axis, step in layout:
        if step < 1 or steps.get(axis, step) % step:
            return False
        steps[axis] = step
    return set(steps.values()) <= {1}


def packed(stage: Stage, source: Load, layout: Layout, name: str) -> tuple[Map, Stage]:
    """A copy of what `source` reads, and the stage as it reads that."""
    axes: list[Axis] = []
    digits: list[Expr] = []
    parts: dict[Axis, list[tuple[Expr, int]]] = {}
    for axis, step in layout:
        above = parts.setdefault(axis, [])
        span = above[-1][1] if above else None
        axes.append(Axis(axis.name + "_" * len(above), ceil_div(span or axis.extent, step)))
        digits.append((axis % span if span else axis) // step)
        above.append((axes[-1], step))
    old: dict[Var, Expr] = {axis: linear(above) for axis, above in parts.items()}
    inside = conjunction([old[axis] < axis.extent for axis in parts])
    copy = make_map(name, axes, op("guard", inside, substitute(source, old), 0)).simplified()
    limits = [x for x in conjuncts(stage.needed) if x.buffers and x.vars <= old.keys()]
    copy = replace(copy, domain=substitute(conjunction(limits), old))
    return copy, stage.replacing(source, copy.output[digits])


def factored(stage: Reduce, whole: Axis, lanes: int) -> tuple[Reduce, Reduce]:
    """A reduction into partial results that take turns along `whole`, and one of those."""
    turn, lane = Axis(whole.name, ceil_div(whole.extent, lanes)), Axis("lane", lanes)
    axes = (*stage.axes, lane)
    outputs = tuple(Buffer(f"{x.name}_lanes", extents(axes), x.dtype) for x in stage.outputs)
    over = tuple(turn if axis is whole else axis for axis in stage.over)
    where = (whole < whole.extent) & stage.where
    first = replace(stage, outputs=outputs, axes=axes, over=over, where=where, initial=())
    first = first.substituted({whole: turn * lanes + lane})
    values = tuple(output[positions(axes)] for output in outputs)
    return first.simplified(), replace(stage, values=values, over=(lane,), where=TRUE)


def in_parts(stage: Reduce, whole: Axis, length: int) -> tuple[Reduce, Reduce]:
    """A reduction over each stretch of `length` along `whole`, and one of their results."""
    part, within = Axis("part", ceil_div(whole.extent, length)), Axis(whole.name, length)
    axes = (part, *stage.axes)
    outputs = tuple(Buffer(f"{x.name}_parts", extents(axes), x.dtype) for x in stage.outputs)
    over = tuple(within if axis is whole else axis for axis in stage.over)
    where = (whole < whole.extent) & stage.where
    first = replace(stage, outputs=outputs, axes=axes, over=over, where=where, initial=())
    first = first.substituted({whole: part * length + within})
    values = tuple(output[positions(axes)] for output in outputs)
    return first.simplified(), replace(stage, values=values, over=(part,), where=TRUE)


def with_bias(total: Stage, reader: Stage, inputs: Container[Buffer]) -> tuple[Stage, Stage] | None:
    """A sum that starts from what its reader used to add to it, and that reader."""
    if not isinstance(total, Reduce) or total.reducer != "add":
        return None
    if not isinstance(reader, Map) or reader.axes != total.axes:
        return None
    element = total.output[positions(total.axes)]
    match [x for x in walk(*reader.exprs) if total.output in x.buffers]:
        case (load, Op("add", (_, bias)) as biased, *_) if load is element:
            rest = replace_node(reader.value, biased, Var("sum", biased.dtype))
            movable = all(x in inputs for x in bias.buffers) and is_always_read(reader, bias)
            if movable and total.output not in rest.buffers:
                started = replace(total, initial=(sum(total.initial, bias),))
                return started, reader.replacing(biased, load)
    return None


def interleaved(sources: Sequence[Load], axis: Axis, lanes: int) -> tuple[Map, list[Expr]]:
    """One table of what the loads read along `axis`, `lanes` of each in turn, and loads of that."""
    group, which = Axis("group", ceil_div(axis.extent, lanes)), Axis("which", len(sources))
    lane = Axis("lane", lanes)
    place = group * lanes + lane
    *others, value = (substitute(x, {axis: place}) for x in sources)
    for number, other in reversed(list(enumerate(others))):
        value = op("select", which <= number, other, value)
    value = op("guard", place < axis.extent, value, 0)
    table = make_map("columns", [group, which, lane], value).simplified()
    return table, [table.output[axis // lanes, n, axis % lanes] for n in range(len(sources))]


def kept_wide(stage: Stage) -> Stage:
    """The stage, less each narrowing of a clamped integer that is then widened again."""
    for node in reversed(list(walk(*stage.exprs))):
        match node:
            case Op("cast", (Op("cast", (value,)) as narrow,)) if (
                value.dtype == node.dtype == INT32
            ):
                match value:
                    case Op("min", (Op("max", (_, Const(low))), Const(high))):
                        least, most = narrow.dtype.limits
                        if narrow.dtype.kind in ("int", "uint") and least <= low <= high <= most:
                            stage = stage.replacing(node, value)
    return stage
