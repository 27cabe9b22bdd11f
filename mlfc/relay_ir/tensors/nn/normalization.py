"""The normalisations, which divide a tensor by a statistic of some of its elements."""

import math
from collections.abc import Sequence

from mlfc.relay_ir.tensors.nn.pooling import lp_norm
from mlfc.relay_ir.tensors.nn.window import Same, make_window
from mlfc.relay_ir.tensors.operations import (
    cast,
    may_divide,
    mean,
    reduce_axes,
    reshape,
    sqrt,
    where,
    with_item,
)
from mlfc.relay_ir.tensors.tensor import Index, Tensor, expect, primitive, reduce
from mlfc.tir.dtype import DType
from mlfc.tir.expr import Expr


def moments(x: Tensor, axes: Sequence[int]) -> tuple[Tensor, Tensor]:
    """The mean and the population variance over `axes`, which stay with extent 1."""
    centre = mean(x, axes)
    deviation = x - centre
    return centre, mean(deviation * deviation, axes)


def standardize(x: Tensor, axes: Sequence[int], epsilon: float) -> tuple[Tensor, Tensor, Tensor]:
    """`x` with zero mean and unit variance, its mean, and its inverse standard deviation."""
    centre, variance = moments(x, axes)
    scale = 1 / sqrt(variance + epsilon)
    # The subtraction in `moments` is cheaper to repeat than to store.
    return (x - centre) * scale, centre, scale


def standardize_groups(x: Tensor, count: int, epsilon: float, precision: DType) -> Tensor:
    """Each of `count` groups of channels standardised, with the channel axis split in two."""
    fits = x.rank > 1 and may_divide(count, x.shape[1])
    expect(fits, f"{x.shape} does not have {count} groups of channels")
    groups = reshape(x, with_item(x.shape, 1, count, x.shape[1] // count))
    return cast(standardize(cast(groups, precision), range(2, groups.rank), epsilon)[0], x.dtype)


def batch_normalize(
    x: Tensor, scale: Tensor, bias: Tensor, centre: Tensor, variance: Tensor, epsilon: float
) -> Tensor:
    """`x` standardised by the given statistics, scaled and shifted. All four broadcast to `x`."""
    return (x - centre) * (scale / sqrt(variance + epsilon)) + bias


def mean_variance_normalize(x: Tensor, axes: Sequence[int], epsilon: float) -> Tensor:
    """Like `standardize`, but `epsilon` is added to the standard deviation."""
    deviation = x - mean(x, axes)
    return deviation / (sqrt(mean(deviation * deviation, axes)) + epsilon)


def rms_normalize(x: Tensor, axes: Sequence[int], epsilon: float) -> Tensor:
    """`x` over the root of its mean square, to which `epsilon` is added first."""
    return x * (1 / sqrt(mean(x * x, axes) + epsilon))


def lp_normalize(x: Tensor, axes: Sequence[int], p: int) -> Tensor:
    """`x` over its p-norm. What is all zeros stays so."""
    # Dividing by the peak first keeps the sum from overflowing or vanishing.
    peak = reduce_axes("max", primitive("abs", x), axes)
    x /= where((peak > 0) & (peak < math.inf), peak, 1)
    norm = lp_norm(x, axes, p)
    return x / where(primitive("eq", norm, 0), 1, norm)


def local_response_normalize(
    x: Tensor, size: int, alpha: float, beta: float, bias: float
) -> Tensor:
    """`x / (bias + alpha * m) ** beta`, where `m` is the mean square of `size` nearby channels."""
    expect(x.rank > 1, "its input has no channel axis")
    window = make_window(x.shape[1:2], [size], padding=Same.MORE_AFTER)

    def square(i: Index, r: Index) -> Expr:
        neighbour = x[with_item(i, 1, *window.source(i[1:2], r))]
        return neighbour * neighbour

    squares = reduce("add", x.shape, [size], square, lambda i, r: window.inside(i[1:2], r))
    base = squares * (alpha / size) + bias
    # Nearly every model has the default, and square roots vectorise.
    return x / (sqrt(base) * sqrt(sqrt(base)) if beta == 0.75 else primitive("pow", base, beta))
