"""Softmax and its logarithm."""

from collections.abc import Sequence

from mlfc.relay_ir.tensors.operations import cast, exp, reduce_axes, where
from mlfc.relay_ir.tensors.tensor import Tensor, primitive


def softmax(x: Tensor, axes: Sequence[int]) -> Tensor:
    """Exponentials that add up to 1 over `axes`. The peak is taken off first, so none overflows."""
    weights = exp(x - reduce_axes("max", x, axes))
    return weights * (1 / reduce_axes("add", weights, axes))


def log_softmax(x: Tensor, axes: Sequence[int]) -> Tensor:
    """The logarithm of `softmax`, accurate even where that rounds to 0 or to 1."""
    shifted = x - reduce_axes("max", x, axes)
    # The peak adds exactly 1, which would swallow the terms on which its own result depends.
    is_peak = primitive("eq", shifted, 0)
    others = reduce_axes("add", where(is_peak, 0, exp(shifted)), axes)
    ties = reduce_axes("add", cast(is_peak, x.dtype), axes) - 1
    return shifted - primitive("log1p", others + ties)
