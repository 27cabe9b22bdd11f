"""Makes a kernel of a group of stages, in a form that forgets how the model happened to say it.

Inputs become flat, axes of extent 1 go, neighbouring axes that always move together become one,
and everything is named by its position.
"""

import math
from collections.abc import Callable, Container, Sequence
from dataclasses import replace
from functools import cache, partial

from mlfc.tir.expr import ZERO, Buffer, Expr, Load, Sum, Var
from mlfc.tir.indexing import offset_of, unravel
from mlfc.tir.procedure import Procedure
from mlfc.tir.stage import ROW, Axis, Kernel, Reduce, Stage, extents, make_axes
from mlfc.tir.visit import rewrite_loads, substitute, walk


def leading_axes(stage: Stage, count: int) -> tuple[Axis, ...]:
    """The first axes of the stage, as many as have `count` points."""
    prefixes = (stage.axes[:n] for n in range(len(stage.axes) + 1))
    return next(axes for axes in prefixes if math.prod(extents(axes)) == count)


def extract_kernel(
    stages: Sequence[Stage], rows: int | None, constants: Container[Buffer]
) -> tuple[Kernel, tuple[Buffer, ...]]:
    """The kernel and its arguments.

    With `rows`, each stage's first axis becomes the row. Without, all stages have one shape.
    """
    flat = cache(lambda buffer: Buffer(buffer.name, (buffer.size,), buffer.dtype))
    produced = {flat(x): (n, k) for n, s in enumerate(stages) for k, x in enumerate(s.outputs)}
    sources = {flat(x): x for stage in stages for x in stage.inputs}

    def flatten(load: Load) -> Expr:
        return flat(load.buffer)[offset_of(load)] if flat(load.buffer) in sources else load

    stages = [_map_loads(stage, flatten) for stage in stages]
    if rows is not None:
        stages = [_by_rows(stage, rows) for stage in stages]
    elif not isinstance(stages[0], Procedure):
        shared = stages[-1].axes
        stages = [x.reindexed(shared, dict(zip(x.axes, shared, strict=True))) for x in stages]
        axes, old = _coalesce(shared, stages, "i")
        stages = [x.reindexed(axes, old) for x in stages]

    params: dict[Buffer, Buffer] = {}
    done: list[Stage] = []

    def rebind(load: Load) -> Expr:
        if load.buffer not in sources:
            return load
        if load.buffer in produced:
            stage, output = produced[load.buffer]
            buffer = done[stage].outputs[output]
            return buffer[unravel(load.indices[0], buffer.shape)]
        if load.buffer not in params:
            params[load.buffer] = replace(load.buffer, name=f"in{len(params)}")
        return params[load.buffer][load.indices]

    for number, stage in enumerate(stages):
        name = "out" if stage is stages[-1] else f"s{number}"
        outputs = tuple(replace(x, name=name + "_" * n) for n, x in enumerate(stage.outputs))
        if isinstance(stage, Reduce):
            over, old = _coalesce(stage.over, [stage], "r")
            stage = replace(stage, over=over).map_exprs(partial(substitute, values=old))
        done.append(_map_loads(stage.with_outputs(outputs), rebind))
    known = frozenset(param for key, param in params.items() if sources[key] in constants)
    return Kernel(tuple(params.values()), tuple(done), known), tuple(sources[x] for x in params)


def _map_loads(stage: Stage, rule: Callable[[Load], Expr]) -> Stage:
    return stage.map_exprs(lambda expr: rewrite_loads(expr, rule)).simplified()


def _by_rows(stage: Stage, rows: int) -> Stage:
    leading, row = leading_axes(stage, rows), Axis(ROW, rows)
    axes, old = _coalesce(stage.axes[len(leading) :], [stage], "i")
    old |= zip(leading, unravel(row, extents(leading)), strict=True)
    return stage.reindexed((row, *axes) if rows > 1 else axes, old)


def _coalesce(
    axes: Sequence[Axis], stages: Sequence[Stage], prefix: str
) -> tuple[tuple[Axis, ...], dict[Var, Expr]]:
    """Fewer axes for the same points, and what to put in place of the old ones."""
    nodes = list(walk(*(expr for stage in stages for expr in stage.exprs)))
    runs: list[list[Axis]] = []
    for axis in axes:
        if axis.extent != 1:
            if runs and all(_move_together(node, runs[-1][-1], axis) for node in nodes):
                runs[-1].append(axis)
            else:
                runs.append([axis])
    new = make_axes((math.prod(extents(run)) for run in runs), prefix)
    old: dict[Var, Expr] = dict.fromkeys(axes, ZERO)
    return new, old | {run[-1]: axis for run, axis in zip(runs, new, strict=True)}


def _move_together(node: Expr, outer: Axis, inner: Axis) -> bool:
    """Whether the node sees the two axes only as `outer * inner.extent + inner`."""
    if isinstance(node, Sum):
        factors = dict(node.terms)
        return factors.get(outer, 0) == factors.get(inner, 0) * inner.extent
    return outer not in node.args and inner not in node.args
