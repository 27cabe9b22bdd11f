"""Matrix products."""

from mlfc.frontend.arguments import expect, fitting
from mlfc.frontend.registry import onnx_op
from mlfc.relay_ir import library
from mlfc.relay_ir.library import cast, move_axis, reshape
from mlfc.relay_ir.tensor import Tensor
from mlfc.tir.dtype import FLOAT64


@onnx_op("MatMul")
def matmul(a: Tensor, b: Tensor) -> Tensor:
    expect(a.rank > 0 and b.rank > 0, "a scalar is not a matrix")
    left = reshape(a, (1, a.size)) if a.rank == 1 else a
    product = library.matmul(left, reshape(b, (b.size, 1)) if b.rank == 1 else b)
    *batch, rows, columns = product.shape
    return reshape(product, batch + [rows] * (a.rank > 1) + [columns] * (b.rank > 1))


@onnx_op("Gemm")
def gemm(
    a: Tensor,
    b: Tensor,
    c: Tensor | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    opset: int,
) -> Tensor:
    expect(b.rank == 2 and (a.rank == 2 or opset >= 29), f"{a.shape} or {b.shape} is not a matrix")
    product = matmul(
        move_axis(a, -1, -2) if transA and a.rank > 1 else a, move_axis(b, 1, 0) if transB else b
    )
    exact = a.dtype.is_float or (alpha.is_integer() and beta.is_integer() and min(alpha, beta) >= 0)
    dtype = a.dtype if exact else FLOAT64
    y = cast(product, dtype) * alpha
    if c is not None and beta:
        y += cast(fitting(c, y), dtype) * beta
    return cast(y, a.dtype)
