"""Finds a loop's trip count from its induction variables: integers that move by a fixed step."""

from collections.abc import Collection, Iterator, Mapping
from typing import NamedTuple

from mlfc.relay_ir.tensors.dim import bounded, greatest, size_of
from mlfc.relay_ir.tensors.sizes import sizes_in
from mlfc.relay_ir.tensors.tensor import current_builder, full
from mlfc.tir.dtype import BOOL, INT64
from mlfc.tir.expr import ONE, ZERO, Buffer, Const, Expr, Load, Op, Var, as_expr, const
from mlfc.tir.indexing import coefficient, fixed_position
from mlfc.tir.stage import Map, element_of, make_axes
from mlfc.tir.visit import conjuncts, replace_node

_MAX_TURNS = 1 << 40


class Induction(NamedTuple):
    """A value that is `start + step * n` in the iteration `n`."""

    start: int
    step: int


def turn_limits(
    going: Expr, variables: Mapping[Buffer, Induction], varying: Collection[Buffer]
) -> list[int | None]:
    """For each part of a body's condition, the iteration after which it fails, counted from 1.

    None where that is not known before the loop. Parts that always hold are left out.
    """
    producers, turn = current_builder().producers, Var("turn")
    number = bounded(Buffer("turn", (), INT64)[()], 0, _MAX_TURNS)
    parts = list(_parts(going))
    real = {x: producers.pop(x) for x in variables if x in producers}
    for buffer, (start, step) in variables.items():
        value = const(start + step * number, buffer.dtype)
        producers[buffer] = Map((buffer,), make_axes(buffer.shape), (value,))
    try:
        truths = [sizes_in(full((), part, BOOL)) for part in parts]
    finally:
        for buffer in variables:
            del producers[buffer]
        producers |= real

    def limit(condition: Expr) -> int | None:
        match replace_node(condition, as_expr(number), turn):
            case Op("le", (zero, index)) if zero is ZERO and index.buffers.isdisjoint(varying):
                if (slope := coefficient(index, turn) or 0) < 0:
                    return 1 + greatest(size_of((index - turn * slope) // -slope + 1), 0)
        return None

    limits: list[int | None] = []
    for truth in truths:
        match truth and as_expr(truth[0]):
            case Const(holds):
                limits += [] if holds else [1]
            case Op("select", (condition, yes, no)) if yes is ONE and no is ZERO:
                limits += map(limit, conjuncts(condition))
            case _:
                limits.append(None)
    return limits


def _parts(condition: Expr) -> Iterator[Expr]:
    """The conditions that it joins with `and`, in whichever stages."""
    for part in conjuncts(condition):
        stage = current_builder().producers.get(part.buffer) if isinstance(part, Load) else None
        if isinstance(stage, Map) and isinstance(part, Load) and fixed_position(part) is not None:
            yield from _parts(element_of(stage, part.indices))
        else:
            yield part
