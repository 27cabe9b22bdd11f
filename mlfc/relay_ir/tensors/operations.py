"""Operations on tensors that many operators share: views, reductions and products."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from itertools import accumulate, product
from typing import TypeVar

from mlfc.errors import ModelError
from mlfc.relay_ir.tensors.dim import capacity, is_dynamic
from mlfc.relay_ir.tensors.tensor import (
    Index,
    Shape,
    Tensor,
    TensorLike,
    broadcast_shapes,
    compute,
    elementwise,
    expect,
    primitive,
    reduce,
    reduce_tuple,
    same_size,
    stretched,
)
from mlfc.tir import expr
from mlfc.tir.dtype import FLOAT32, INT32, INT64, DType
from mlfc.tir.expr import ZERO, Expr, op
from mlfc.tir.indexing import ravel, unravel
from mlfc.tir.visit import conjunction

MAX_OPERANDS = 7
"""The most tensors that one kernel reads. TVM's C runtime passes nine, a result and scratch too."""

DIVISION_BY_ZERO = "an integer is divided by zero"
"""What a run says when that check fails."""

_Item = TypeVar("_Item")


def with_item(items: Sequence[_Item], at: int, *new: _Item) -> tuple[_Item, ...]:
    """`items` with the one at `at` replaced by any number of others."""
    return (*items[:at], *new, *items[at + 1 :])


def cast(x: Tensor, dtype: DType) -> Tensor:
    """`x` converted element by element, or `x` itself if it has that type."""
    return x if x.dtype == dtype else elementwise(lambda value: expr.cast(value, dtype), x)


def where(condition: Tensor, a: TensorLike, b: TensorLike) -> Tensor:
    """`a` where the condition holds and `b` elsewhere, with all three broadcast."""
    return primitive("select", condition, a, b)


def maximum(a: TensorLike, b: TensorLike) -> Tensor:
    """The greater of each pair of elements, after broadcasting."""
    return primitive("max", a, b)


def minimum(a: TensorLike, b: TensorLike) -> Tensor:
    """The lesser of each pair of elements, after broadcasting."""
    return primitive("min", a, b)


def exp(x: Tensor) -> Tensor:
    """The natural exponential of each element."""
    return primitive("exp", x)


def sqrt(x: Tensor) -> Tensor:
    """The square root of each element."""
    return primitive("sqrt", x)


def dequantize(x: Tensor, scale: Tensor, zero_point: TensorLike) -> Tensor:
    """`(x - zero_point) * scale`, in the scale's type.

    `zero_point` is int32. One stage, in the form that `fuse_quantization` looks for.
    """

    def element(value: Expr, step: Expr, zero: Expr) -> Expr:
        return expr.cast(expr.cast(value, INT32) - zero, step.dtype) * step

    return elementwise(element, x, scale, zero_point)


def quantize(x: Tensor, scale: Tensor, zero_point: Tensor) -> Tensor:
    """`round(x / scale) + zero_point`, saturated.

    To the zero point's type. One stage, in the form that `fuse_quantization` looks for.
    """

    def element(value: Expr, step: Expr, zero: Expr) -> Expr:
        steps = op("round", expr.cast(value, FLOAT32) / expr.cast(step, FLOAT32))
        return expr.cast(steps + expr.cast(zero, FLOAT32), zero.dtype)

    return elementwise(element, x, scale, zero_point)


def reshape(x: Tensor, shape: Sequence[int]) -> Tensor:
    """The same elements in row-major order. Where only a run can compare the sizes, it does."""
    if is_dynamic(math.prod(shape), x.size):
        same_size(math.prod(shape), x.size)
    elif math.prod(shape) != x.size:
        raise ModelError(f"a tensor of shape {x.shape} cannot take the shape {tuple(shape)}")
    if tuple(shape) == x.shape:
        return x
    if is_dynamic(*shape, *x.shape):
        return compute(shape, lambda i: _if_inside(x, _regrouped(i, shape, x.shape)))
    return compute(shape, lambda i: x[unravel(ravel(i, shape), x.shape)])


def _if_inside(x: Tensor, index: Index) -> Expr:
    """The first index is the only one that a failed check of sizes could leave out of range."""
    return op("guard", index[0] < x.buffer.shape[0], x[index], 0) if index else x[index]


def _regrouped(index: Index, shape: Sequence[int], source: Shape) -> Index:
    """The same position in `source`. Axes that match stay apart, so as not to divide by a Dim."""
    for own, other in product(range(1, len(shape) + 1), range(1, len(source) + 1)):
        inner = (own, other) != (len(shape), len(source))
        if inner and math.prod(shape[:own]) == math.prod(source[:other]):
            first = _regrouped(index[:own], shape[:own], source[:other])
            return first + _regrouped(index[own:], shape[own:], source[other:])
    return unravel(ravel(index, shape), source)


def transpose(x: Tensor, order: Sequence[int]) -> Tensor:
    """The view whose axis `n` is the axis `order[n]` of `x`."""
    if sorted(order) != list(range(x.rank)):
        raise ModelError(f"{list(order)} is not an order of the {x.rank} axes")
    shape = [x.shape[axis] for axis in order]
    return compute(shape, lambda i: x[[i[order.index(axis)] for axis in range(x.rank)]])


def move_axis(x: Tensor, source: int, destination: int) -> Tensor:
    """The view with one axis moved and the others in order. Either place may be negative."""
    order = list(range(x.rank))
    order.insert(destination % x.rank, order.pop(source))
    return transpose(x, order)


def expand(x: Tensor, shape: Shape) -> Tensor:
    """`x` repeated to fill the broadcast of its own shape with `shape`."""
    shape = broadcast_shapes(x.shape, shape)
    return compute(shape, stretched(x, shape).broadcast_at)


def along(x: Tensor, axis: int, rank: int) -> Tensor:
    """A vector, shaped to broadcast along one axis of a tensor of `rank`."""
    return reshape(x, with_item((1,) * rank, axis, x.size))


def take(x: Tensor, axis: int, picked: range) -> Tensor:
    """The view of those positions along an axis."""
    return strided(x, axis, picked.start, len(picked), picked.step if len(picked) > 1 else 1)


def strided(x: Tensor, axis: int, start: int, count: int, step: int = 1) -> Tensor:
    """Like `take`, for a start and a count that may be dynamic."""
    shape = with_item(x.shape, axis, count)
    return compute(shape, lambda i: x[with_item(i, axis, i[axis] * step + start)])


def padded_to(x: Tensor, shape: Sequence[int]) -> Tensor:
    """`x` with each axis cut short, or else filled up with zeros."""

    def element(i: Index) -> Expr:
        inside = [n < old for n, old, new in zip(i, x.shape, shape, strict=True) if old != new]
        return op("guard", conjunction(inside), x[i], 0)

    return compute(shape, element)


def with_sizes(x: Tensor, sizes: Mapping[int, int]) -> Tensor:
    """`x` with those sizes by axis, where only a run can compare them with its own. That run does.

    Axes that `x` lacks, and fixed sizes that differ, are left for the caller to refuse.
    """
    shape = list(x.shape)
    for axis, size in sizes.items():
        if -x.rank <= axis < x.rank and is_dynamic(shape[axis], size):
            same_size(shape[axis], size)
            shape[axis] = size
    if tuple(shape) == x.shape:
        return x
    fits = all(capacity(n) <= room for n, room in zip(shape, x.buffer.shape, strict=True))
    return compute(shape, lambda i: x[i]) if fits else padded_to(x, shape)


def may_divide(divisor: int, size: int) -> bool:
    """Whether `size` can be a multiple. If only a run can tell, the caller must check."""
    return divisor > 0 and (is_dynamic(rest := size % divisor) or rest == 0)


def concatenate(parts: Sequence[Tensor], axis: int) -> Tensor:
    """The parts end to end along an axis, in stages that each read at most `MAX_OPERANDS`."""
    others = [with_item(part.shape, axis) for part in parts]
    differ = len(set(others)) > 1 and not any(is_dynamic(*shape) for shape in others)
    if differ or len({(part.rank, part.dtype) for part in parts}) > 1:
        described = ", ".join(f"{part.dtype}{list(part.shape)}" for part in parts)
        raise ModelError(f"{described} cannot be joined along axis {axis}")
    shape = [functools.reduce(same_size, sizes) for sizes in zip(*others, strict=True)]
    parts = [part for part in parts if part.shape[axis] != 0] or parts[:1]
    while len(parts) > MAX_OPERANDS:
        groups = (parts[at : at + MAX_OPERANDS] for at in range(0, len(parts), MAX_OPERANDS))
        parts = [concatenate(group, axis) for group in groups]
    starts = list(accumulate((part.shape[axis] for part in parts), initial=0))

    def element(i: Index) -> Expr:
        *others, value = (
            part[with_item(i, axis, i[axis] - start)]
            for part, start in zip(parts, starts, strict=False)
        )
        for other, stop in reversed(list(zip(others, starts[1:], strict=False))):
            value = op("guard", i[axis] < stop, other, value)
        return value

    return compute((*shape[:axis], starts[-1], *shape[axis:]), element)


def reduce_axes(reducer: str, x: Tensor, axes: Sequence[int]) -> Tensor:
    """`x` combined by the reducer over those axes, which stay with extent 1."""
    axes = sorted(axes)
    shape = [1 if axis in axes else extent for axis, extent in enumerate(x.shape)]
    return reduce(
        reducer,
        shape,
        [x.shape[axis] for axis in axes],
        lambda i, r: x[[r[axes.index(n)] if n in axes else i[n] for n in range(x.rank)]],
    )


def without_axes(x: Tensor, axes: Sequence[int]) -> Tensor:
    """`x` with those axes dropped, each of which has extent 1."""
    return reshape(x, [extent for axis, extent in enumerate(x.shape) if axis not in axes])


def arg_reduce(reducer: str, x: Tensor, axis: int, *, last: bool = False) -> Tensor:
    """The int64 position that `argmax` or `argmin` picks. The axis stays, with extent 1."""
    # The reducer keeps the least position, so positions are negated to find the last.
    sign = -1 if last else 1

    def terms(i: Index, r: Index) -> list[Expr]:
        return [x[with_item(i, axis, r[0])], expr.cast(r[0] * sign, INT64)]

    return reduce_tuple(reducer, with_item(x.shape, axis, 1), [x.shape[axis]], terms)[1] * sign


def mean(x: Tensor, axes: Sequence[int]) -> Tensor:
    """The average over those axes, which stay with extent 1."""
    return reduce_axes("add", x, axes) / math.prod(x.shape[axis] for axis in axes)


def matmul(a: Tensor, b: Tensor) -> Tensor:
    """The product of matrices, or of stacks of them that broadcast."""
    depths = a.shape[-1], b.shape[-2]
    if (depths[0] != depths[1] and not is_dynamic(*depths)) or a.dtype != b.dtype:
        raise ModelError(f"{a.dtype}{list(a.shape)} cannot multiply {b.dtype}{list(b.shape)}")
    shape = (*broadcast_shapes(a.shape[:-2], b.shape[:-2]), a.shape[-2], b.shape[-1])
    a, b = (stretched(x, (*shape[:-2], *x.shape[-2:])) for x in (a, b))

    def term(i: Index, r: Index) -> Expr:
        *batch, row, column = i
        return a.broadcast_at((*batch, row, *r)) * b.broadcast_at((*batch, *r, column))

    # Of equal sizes the left's serves, by which attention knows the keys of its softmax again.
    depth = min(depths[0], same_size(*depths), key=lambda n: (capacity(n), is_dynamic(n)))
    return reduce("add", shape, [depth], term)


def as_matrices(multiply: Callable[[Tensor, Tensor], Tensor], a: Tensor, b: Tensor) -> Tensor:
    """Their product, where a vector counts as a row on the left and as a column on the right."""
    expect(a.rank > 0 and b.rank > 0, "a scalar is not a matrix")
    left = reshape(a, (1, a.size)) if a.rank == 1 else a
    product = multiply(left, reshape(b, (b.size, 1)) if b.rank == 1 else b)
    *batch, rows, columns = product.shape
    return reshape(product, batch + [rows] * (a.rank > 1) + [columns] * (b.rank > 1))


def scalar(x: Tensor) -> Expr:
    """The one element of `x`, whatever its rank."""
    x = with_sizes(x, dict.fromkeys(range(x.rank), 1))
    if x.buffer.size != 1:
        raise ModelError(f"a scalar is needed, not a tensor of shape {x.shape}")
    return x[(ZERO,) * x.rank]
