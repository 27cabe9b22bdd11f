"""The rewritings of stages behind the schedule primitives that add or change a stage."""

from collections.abc import Container, Sequence
from dataclasses import replace

from mlfc.tir.expr import TRUE, Buffer, Expr, Load, Op, Var, linear, op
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


def with_bias(total: Stage, reader: Stage, inputs: Container[Buffer]) -> tuple[Stage, Stage] | None:
    """An integer sum that starts from what its reader used to add to it, and that reader."""
    if not isinstance(total, Reduce) or total.reducer != "add" or total.value.dtype.is_float:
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
