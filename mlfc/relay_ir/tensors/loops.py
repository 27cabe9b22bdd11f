"""A loop whose length only a run can tell, as one procedure that holds its body's stages.

The body is not fused or tiled, so a loop that is short and of known length is better unrolled.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from mlfc.errors import UnsupportedError
from mlfc.relay_ir.graph import Node
from mlfc.relay_ir.tensors.dim import bounded, capacity, is_dynamic
from mlfc.relay_ir.tensors.dynamic import limited, resized
from mlfc.relay_ir.tensors.operations import padded_to
from mlfc.relay_ir.tensors.tensor import (
    Shape,
    Tensor,
    constant,
    current_builder,
    procedure,
    require,
)
from mlfc.tir.dtype import INDEX, INT64
from mlfc.tir.expr import TRUE, Buffer, Expr, Var, as_expr, cast, op
from mlfc.tir.procedure import Procedure, Writer
from mlfc.tir.stage import Axis, Check, Reduce, Stage, extents, positions
from mlfc.tir.stmt import LoopKind
from mlfc.tir.visit import substitute

# Counted loops cannot be left early, but a nest of short ones is soon through: 2**40 in all.
_LEVELS, _TURNS = 5, 256


class Iteration(NamedTuple):
    """What a loop's body gives: whether to go on, the next state, and its rows."""

    going: Expr
    state: Sequence[Tensor]
    rows: Sequence[Tensor]
    """What the iteration adds to the results that grow."""


Body = Callable[[Tensor, Sequence[Tensor]], Iteration]
"""It takes the iteration's number and the state."""


@dataclass(frozen=True)
class _Slot:
    """Where a loop keeps a value: a buffer, and a list of the sizes that change in the loop."""

    shape: Shape
    """On the axes that change, the room for them."""
    changing: tuple[int, ...] = ()

    def packed(self, x: Tensor) -> list[Tensor]:
        if not self.changing:
            return [Tensor(x.buffer)]
        x = limited(x, tuple(map(capacity, self.shape)))
        sizes = constant([x.shape[axis] for axis in self.changing], INT64)
        return [padded_to(Tensor(x.buffer), tuple(map(capacity, self.shape))), sizes]

    def unpacked(self, parts: Iterator[Tensor]) -> Tensor:
        buffer, shape = next(parts).buffer, list(self.shape)
        if self.changing:
            sizes = next(parts)
            for n, axis in enumerate(self.changing):
                shape[axis] = bounded(sizes[n], 0, shape[axis])
        return Tensor(buffer, tuple(shape) if is_dynamic(*shape) else None)

    def admitting(self, old: Tensor, new: Tensor, largest: Callable[[], Shape]) -> "_Slot":
        """A slot that also holds what an iteration makes of its value."""
        if (old.rank, old.dtype) != (new.rank, new.dtype):
            raise UnsupportedError(
                f"a value goes from {old.dtype}{list(old.shape)} to {new.dtype}{list(new.shape)}, "
                "which needs a constant trip count; give it one, or keep that rank fixed"
            )
        shape = list(self.shape)
        changing = {
            *self.changing,
            *(n for n, size in enumerate(new.shape) if size != old.shape[n]),
        }
        for axis in changing:
            shape[axis] = capacity(shape[axis])
            if capacity(new.shape[axis]) > shape[axis]:
                shape[axis] = largest()[axis]
        return _Slot(tuple(shape), tuple(sorted(changing)))


def repeat(
    limit: Expr,
    going: Expr,
    state: Sequence[Tensor],
    body: Body,
    most_rows: Callable[[], int],
    largest: Callable[[int], Shape],
) -> list[Tensor]:
    """The last state and the stacked rows. `largest` is asked about each value that grows."""
    slots = [_Slot(x.shape) for x in state]

    def packed(values: Sequence[Tensor]) -> list[Tensor]:
        return [part for slot, x in zip(slots, values, strict=True) for part in slot.packed(x)]

    def unpacked(parts: Sequence[Tensor]) -> list[Tensor]:
        rest = iter(parts)
        return [*(slot.unpacked(rest) for slot in slots), *rest]

    # Only the body shows which sizes change, so it is built anew until the slots hold its results.
    while True:
        first, number = packed(state), Tensor(Buffer("iteration", (), INT64))
        current = [Tensor(Buffer("state", x.shape, x.dtype)) for x in first]
        with current_builder().loop_body(number, current) as nodes:
            step = body(number, old := unpacked(current))
            changes = enumerate(zip(slots, old, step.state, strict=True))
            needed = [slot.admitting(a, b, partial(largest, at)) for at, (slot, a, b) in changes]
            if needed == slots:
                step = step._replace(state=packed(step.state))
                break
        slots = needed
    inner = {x.buffer for x in (number, *current)}.union(*(x.stage.outputs for x in nodes))
    if any(not inner.isdisjoint(as_expr(n).buffers) for x in step.rows for n in x.shape):
        raise UnsupportedError("a scanned output changes size; give the loop a constant trip count")
    room = most_rows() if step.rows else 0
    return unpacked(_write_loop(limit, going, first, number, current, nodes, step, room))


def _write_loop(
    limit: Expr,
    going: Expr,
    state: Sequence[Tensor],
    number: Tensor,
    current: Sequence[Tensor],
    nodes: Sequence[Node],
    step: Iteration,
    room: int,
) -> list[Tensor]:
    """`nodes` make `step` from `number` and `current`."""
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
