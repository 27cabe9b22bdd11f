"""Operations on tensors whose sizes, or whose need, only a run can tell."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

import numpy as np

from mlfc.errors import OptionError
from mlfc.relay_ir.tensors.dim import capacity, is_dynamic, least, size_of
from mlfc.relay_ir.tensors.parallel import each, is_for_gpu
from mlfc.relay_ir.tensors.tensor import (
    Shape,
    Tensor,
    compute,
    constant,
    current_builder,
    procedure,
    require,
)
from mlfc.tir.dtype import INT64
from mlfc.tir.expr import FALSE, TRUE, Const, Expr, Load, Op, as_expr, op
from mlfc.tir.indexing import ravel
from mlfc.tir.stage import Map, element_of
from mlfc.tir.stmt import LoopKind

_COPY_LANES = 16


def from_dense(flat: Tensor, shape: Shape) -> Tensor:
    """The tensor that a caller's flat array holds. Nothing beyond its elements is read."""

    def element(i: Sequence[Expr]) -> Expr:
        value = flat[ravel(i, shape)]
        for index, size in zip(i, shape, strict=True):
            value = op("guard", index < size, value, 0) if is_dynamic(size) else value
        return value

    return compute(shape, element)


def in_place(x: Tensor, index: Sequence[Expr]) -> Expr:
    """`x[index]`, from the caller's array if it can be: no pass inlines into a procedure."""
    builder = current_builder()
    match builder.producers.get(x.buffer):
        case Map(values=(Op("guard", (_, Load(flat), Const())),)) as copy:
            return element_of(copy, index) if builder.is_input(Tensor(flat)) else x[index]
    return x[index]


def to_dense(x: Tensor) -> Tensor:
    """The elements of `x` side by side, at the start of a buffer with room for its capacity."""
    if is_for_gpu(x):
        with procedure(([x.buffer.size], x.dtype)) as (code, (flat,)), each(code, x.shape) as i:
            code.store(flat[ravel(i, x.shape)], x[i])
        return flat
    with procedure(([x.buffer.size], x.dtype)) as (code, (flat,)), ExitStack() as loops:
        *outer, last = x.shape
        if is_dynamic(last):
            index = [*loops.enter_context(code.loops(x.shape, LoopKind.VECTORIZED))]
        else:
            lanes = np.gcd(last, _COPY_LANES).item()
            *index, start, lane = loops.enter_context(
                code.loops((*outer, last // lanes, lanes), LoopKind.VECTORIZED)
            )
            index.append(start * lanes + lane)
        code.store(flat[ravel(index, x.shape)], x[index])
    return flat


def resized(x: Tensor, shape: Shape) -> Tensor:
    """The leading part of `x`, for a result that fills only some of its bounded buffer."""
    return compute(shape, lambda i: x[i])


def limited(x: Tensor, bound: Shape) -> Tensor:
    """`x` with no more capacity than `bound`. A run in which it is larger fails."""
    if len(bound) != x.rank or any(
        not is_dynamic(n) and n > b for n, b in zip(x.shape, bound, strict=True)
    ):
        raise OptionError(f"a tensor of shape {x.shape} cannot have the bounds {bound}; mend them")
    if all(capacity(size) <= limit for size, limit in zip(x.shape, bound, strict=True)):
        return x
    fits = constant(x.shape, INT64) <= constant(bound, INT64)
    require(fits, f"a result exceeds the bounds {bound}")
    return resized(x, tuple(map(least, x.shape, bound)))


def either(condition: Expr, a: Tensor, b: Tensor) -> Tensor:
    """`a` if the condition holds and else `b`, which have one rank and one type."""
    if a is b:
        return a
    shape = [either_size(condition, m, n) for m, n in zip(a.shape, b.shape, strict=True)]
    return compute(shape, lambda i: op("guard", condition, a[i], b[i]))


def either_size(condition: Expr, a: int, b: int) -> int:
    """`a` in the runs in which the condition holds, and `b` in the others."""
    return size_of(op("select", condition, as_expr(a), as_expr(b)))


@contextmanager
def only_if(condition: Expr) -> Iterator[None]:
    """The stages made in here are skipped, and their checks pass, unless `condition` holds."""
    builder = current_builder()
    outer = builder.predicate
    if outer.buffers:
        # This one is read whether or not the outer branch is taken, and so may not be skipped.
        builder.predicate = TRUE
        condition = compute((), lambda _: op("guard", outer, condition, FALSE))[()]
    builder.predicate = condition
    try:
        yield
    finally:
        builder.predicate = outer
