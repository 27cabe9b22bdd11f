"""Products of integers less their zero points.

The reduction multiplies the stored integers, as dot-product instructions do. The zero points' share
is taken off its result.
"""

from collections.abc import Callable, Sequence

from mlfc.frontend.common.arguments import fitting
from mlfc.frontend.onnx.ops.indexing import pad
from mlfc.frontend.onnx.ops.linear import matmul
from mlfc.frontend.onnx.ops.quantization import spread
from mlfc.frontend.onnx.ops.windows import window_over, window_size
from mlfc.frontend.onnx.registry import onnx_op
from mlfc.relay_ir.tensors.nn.convolution import convolve
from mlfc.relay_ir.tensors.nn.integer_products import narrowest_type
from mlfc.relay_ir.tensors.nn.window import make_window
from mlfc.relay_ir.tensors.operations import along, as_matrices, cast, reduce_axes, reshape
from mlfc.relay_ir.tensors.tensor import Tensor, compute, constant, full
from mlfc.tir.dtype import INT32


def _widened(x: Tensor, zero: Tensor | None) -> tuple[Tensor, Tensor | None]:
    """The operand and its zero point as int32. A constant has that taken off at once."""
    x = cast(x, INT32)
    if zero is None or (zero.value is not None and not zero.value.any()):
        return x, None
    zero = cast(fitting(zero, x), INT32)
    if x.value is None or zero.value is None:
        return x, zero
    values = x.value - zero.value
    return cast(constant(values, narrowest_type(values)), INT32), None


def _centred_product(
    product: Callable[[], Tensor],
    depth: int,
    zeros: tuple[Tensor | None, Tensor | None],
    sums: tuple[Callable[[], Tensor], Callable[[], Tensor]],
) -> Tensor:
    """The sum of `depth` terms `(a - zeros[0]) * (b - zeros[1])`, from those of `a` and `b`."""
    (a_zero, b_zero), (a_sum, b_sum) = zeros, sums
    shares = []
    if a_zero is not None:
        shares.append(a_zero * (b_sum() if b_zero is None else b_sum() - b_zero * depth))
    if b_zero is not None:
        shares.append(b_zero * a_sum())
    # The product comes last, so that it is the reduction that takes the epilogue.
    y = product()
    for share in shares:
        y -= share
    return y


@onnx_op("MatMulInteger")
def matmul_integer(
    a: Tensor, b: Tensor, a_zero: Tensor | None = None, b_zero: Tensor | None = None
) -> Tensor:
    """The int32 product of `a - a_zero` and `b - b_zero`."""

    def multiply(left: Tensor, right: Tensor) -> Tensor:
        left, left_zero = _widened(left, a_zero and by_row(a_zero))
        right, right_zero = _widened(right, b_zero)
        return _centred_product(
            lambda: matmul(left, right),
            left.shape[-1],
            (left_zero, right_zero),
            (
                lambda: reduce_axes("add", left, [left.rank - 1]),
                lambda: reduce_axes("add", right, [right.rank - 2]),
            ),
        )

    return as_matrices(multiply, a, b)


def by_row(parameter: Tensor) -> Tensor:
    """A parameter of a product's left operand, shaped to broadcast. A vector runs down its rows."""
    return along(parameter, 0, 2) if parameter.rank == 1 else parameter


@onnx_op("ConvInteger")
def conv_integer(
    x: Tensor,
    w: Tensor,
    x_zero: Tensor | None = None,
    w_zero: Tensor | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Sequence[int] | None = None,
    group: int = 1,
    kernel_shape: Sequence[int] | None = None,
    pads: Sequence[int] | None = None,
    strides: Sequence[int] | None = None,
) -> Tensor:
    size, filters = window_size(w, kernel_shape), w.shape[0]
    slides = window_over(x, size, strides, dilations, pads, auto_pad).slides
    # With the zero point as padding, its share of every sum is the same.
    x = pad(x, [0, 0, *(s.before for s in slides), 0, 0, *(s.after for s in slides)], x_zero)
    window = make_window(x.shape[2:], size, strides, dilations)
    x, x_zero = _widened(x, x_zero and reshape(x_zero, ()))
    w, w_zero = _widened(w, w_zero and spread(w_zero, w, 0))

    def window_sums() -> Tensor:
        sums = convolve(x, full((group, *w.shape[1:]), 1, INT32), window, group)
        shape = (x.shape[0], filters, *window.counts)
        return compute(shape, lambda i: sums[(i[0], i[1] // (filters // group), *i[2:])])

    return _centred_product(
        lambda: convolve(x, w, window, group),
        w.size // max(filters, 1),
        (x_zero, w_zero and along(w_zero, 1, x.rank)),
        (window_sums, lambda: along(reduce_axes("add", w, range(1, w.rank)), 1, x.rank)),
    )
