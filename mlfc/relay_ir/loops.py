"""A loop whose length only a run can tell, as one procedure that holds its body's stages.

The body is not fused or tiled, so a loop that is short and of known length is better unrolled.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

from mlfc.errors import UnsupportedError
from mlfc.relay_ir.dim import bounded, is_dynamic
from mlfc.relay_ir.dynamic import resized
from mlfc.relay_ir.tensor import Tensor, current_builder, procedure, require
from mlfc.tir.dtype import INDEX, INT64
from mlfc.tir.expr import TRUE, Buffer, Expr, Var, cast, op
from mlfc.tir.procedure import Procedure, Writer
from mlfc.tir.stage import Axis, Check, Reduce, Stage, extents, positions
from mlfc.tir.stmt import LoopKind
from mlfc.tir.visit import substitute

# Counted loops cannot be left early, but a nest of short ones is soon through: 2**40 in all.
_LEVELS, _TURNS = 5, 256


class Iteration(NamedTuple):
    going: Expr
    state: Sequence[Tensor]
    rows: Sequence[Tensor]
    """What the iteration adds to the results that grow."""


def repeat(
    limit: Expr,
    going: Expr,
    state: Sequence[Tensor],
    body: Callable[[Tensor, Sequence[Tensor]], Iteration],
    most_rows: Callable[[], int],
) -> list[Tensor]:
    """The last state and the stacked rows. `body` takes the iteration's number and the state."""
    builder = current_builder()
    number = Tensor(Buffer("iteration", (), INT64))
    current = [Tensor(Buffer("state", x.buffer.shape, x.dtype)) for x in state]
    with builder.setting_aside([x.buffer for x in (number, *current)]) as nodes:
        step = body(number, current)
    for old, new in zip(state, step.state, strict=True):
        if (old.shape, old.dtype) != (new.shape, new.dtype) or is_dynamic(*old.shape):
            raise UnsupportedError(
                f"a value goes from {old.dtype}{list(old.shape)} to {new.dtype}{list(new.shape)}, "
                "which needs a fixed trip count; give it one, or keep that shape fixed"
            )
    if any(is_dynamic(*x.shape) for x in step.rows):
        raise UnsupportedError("a scanned output varies in size; give the loop a fixed trip count")
    room = most_rows() if step.rows else 0
    faults = [node.fault or "" for node in nodes if isinstance(node.stage, Check)]
    faults += [f"the loop exceeds the bound of {room} iterations"] * bool(step.rows)

    shapes = [(x.shape, x.dtype) for x in state] + [((room, *x.shape), x.dtype) for x in step.rows]
    with procedure(*shapes, ((), INT64), ((), INT64)) as (code, (*results, count, failure)):
        finals, stacks = results[: len(state)], results[len(state) :]
        _copy(code, finals, state)
        code.store(count[()], 0)
        code.store(failure[()], 0)
        more = code.variable(going & (limit > 0), "more")
        with _as_long_as(code, more):
            for x in (number, *current):
                code.allocate(x.buffer)
            _copy(code, [number, *current], [count, *finals])
            checks = iter(range(1, len(faults) + 1))
            for node in nodes:
                _write(code, node.stage, failure[()], next(checks) if node.fault else 0)
            _copy(code, finals, step.state)
            if step.rows:
                with code.when(count[()] >= room):
                    code.store(failure[()], len(faults))
                with code.when(count[()] < room):
                    _copy(code, stacks, step.rows, cast(count[()], INDEX))
            code.store(count[()], count[()] + 1)
            code.store(more, step.going & (count[()] < limit) & op("eq", failure[()], 0))
    for status, fault in enumerate(faults, 1):
        require((failure < status) | (failure > status), fault)
    length = bounded(count[()], 0, room)
    return [*finals, *(resized(x, (length, *x.shape[1:])) for x in stacks)]


@contextmanager
def _as_long_as(code: Writer, condition: Expr) -> Iterator[None]:
    with ExitStack() as nest:
        for _ in range(_LEVELS):
            nest.enter_context(code.loop(_TURNS))
            nest.enter_context(code.when(condition))
        yield


@contextmanager
def _over(code: Writer, axes: Sequence[Axis], *, lanes: bool) -> Iterator[Callable[[Expr], Expr]]:
    """Loops over the axes, and a function that puts their counters in an expression."""
    with code.loops(extents(axes), LoopKind.VECTORIZED if lanes else LoopKind.SERIAL) as at:
        counters: dict[Var, Expr] = dict(zip(axes, at, strict=True))
        yield lambda expr: substitute(expr, counters)


def _copy(code: Writer, targets: Sequence[Tensor], sources: Sequence[Tensor], *row: Expr) -> None:
    for target, source in zip(targets, sources, strict=True):
        with code.loops(source.shape, LoopKind.VECTORIZED) as at:
            code.store(target[(*row, *at)], source[at])


def _write(code: Writer, stage: Stage, failure: Expr, status: int) -> None:
    for output in stage.outputs:
        code.allocate(output)
    if isinstance(stage, Procedure):
        code.add(stage.body)
        return
    targets = [output[positions(stage.axes)] for output in stage.outputs]
    with code.when(TRUE if stage.domain.vars else stage.domain):
        with _over(code, stage.axes, lanes=not isinstance(stage, Check)) as here:
            if isinstance(stage, Check):
                with code.when(~here(stage.value)):
                    code.store(failure, status)
            first = stage.identity if isinstance(stage, Reduce) else stage.values
            for target, value in zip(targets, first, strict=False):
                code.store(here(target), here(value))
        if isinstance(stage, Reduce):
            axes = (*stage.axes[:-1], *stage.over, *stage.axes[-1:])
            with _over(code, axes, lanes=bool(stage.axes)) as here, code.when(here(stage.where)):
                values = [here(x) for x in stage.combine(targets, stage.values)]
                values = [code.let(x) for x in values] if len(values) > 1 else values
                for target, value in zip(targets, values, strict=True):
                    code.store(here(target), value)
