"""Reductions over whole axes."""

from collections.abc import Callable, Sequence
from functools import partial

from mlfc.frontend.common.arguments import Ints, axes_in, axis_in, ints
from mlfc.frontend.onnx.ops.operands import expect_at_most
from mlfc.frontend.onnx.registry import onnx_op
from mlfc.relay_ir.tensors.operations import cast, exp, mean, reduce_axes, reshape, where, with_item
from mlfc.relay_ir.tensors.tensor import Index, Tensor, primitive, reduce_tuple
from mlfc.tir import expr
from mlfc.tir.dtype import FLOAT64, INT64
from mlfc.tir.expr import Expr

Reduction = Callable[[Tensor, Sequence[int]], Tensor]
total: Reduction = partial(reduce_axes, "add")


def _in_floats(reduction: Reduction) -> Reduction:
    return lambda x, axes: cast(
        reduction(x if x.dtype.is_float else cast(x, FLOAT64), axes), x.dtype
    )


def _mean(x: Tensor, axes: Sequence[int]) -> Tensor:
    """The sum of narrow integers can overflow where their mean does not."""
    return cast(
        mean(x if x.dtype.is_float or x.dtype.bits == 64 else cast(x, INT64), axes), x.dtype
    )


def _log_sum_exp(x: Tensor, axes: Sequence[int]) -> Tensor:
    peak = reduce_axes("max", x, axes)
    peak = where(primitive("abs", peak) < float("inf"), peak, 0)
    return primitive("log", total(exp(x - peak), axes)) + peak


_REDUCTIONS: dict[str, Reduction] = {
    "ReduceSum": total,
    "ReduceMean": _mean,
    "ReduceProd": partial(reduce_axes, "mul"),
    "ReduceMin": partial(reduce_axes, "min"),
    "ReduceMax": partial(reduce_axes, "max"),
    "ReduceSumSquare": lambda x, axes: total(x * x, axes),
    "ReduceL1": lambda x, axes: total(primitive("abs", x), axes),
    "ReduceL2": _in_floats(lambda x, axes: primitive("sqrt", total(x * x, axes))),
    "ReduceLogSum": _in_floats(lambda x, axes: primitive("log", total(x, axes))),
    "ReduceLogSumExp": _in_floats(_log_sum_exp),
}


def without_axes(x: Tensor, axes: Sequence[int]) -> Tensor:
    """`x` with those axes dropped, each of which has extent 1."""
    return reshape(x, [extent for axis, extent in enumerate(x.shape) if axis not in axes])


def _reduce(
    reduction: Reduction,
    x: Tensor,
    axes: Ints | None = None,
    *,
    keepdims: int = 1,
    noop_with_empty_axes: int = 0,
) -> Tensor:
    along = [] if axes is None else axes_in(ints(axes, "axes"), x.rank)
    along = along if along or noop_with_empty_axes else list(range(x.rank))
    result = reduction(x, along)
    return result if keepdims else without_axes(result, along)


def arg_extreme(
    reducer: str, x: Tensor, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0
) -> Tensor:
    """The int64 position along an axis that the reducer `argmax` or `argmin` picks."""
    axis = axis_in(axis, x.rank)
    expect_at_most(1, x.shape[axis], "the axis is empty")
    # The reducer keeps the least position, so positions are negated to find the last.
    sign = -1 if select_last_index else 1

    def terms(i: Index, r: Index) -> list[Expr]:
        return [x[with_item(i, axis, r[0])], expr.cast(r[0] * sign, INT64)]

    _, found = reduce_tuple(reducer, with_item(x.shape, axis, 1), [x.shape[axis]], terms)
    return found * sign if keepdims else without_axes(found * sign, [axis])


for _op, _reduction in _REDUCTIONS.items():
    onnx_op(_op)(partial(_reduce, _reduction))
onnx_op("ArgMin")(partial(arg_extreme, "argmin"))
onnx_op("ArgMax")(partial(arg_extreme, "argmax"))
