"""Matrix products."""

from mlfc.frontend.arguments import expect
from mlfc.frontend.registry import onnx_op
from mlfc.relay_ir import library
from mlfc.relay_ir.library import cast, reshape, transpose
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
) -> Tensor:
    expect(a.rank == b.rank == 2, f"{a.shape} and {b.shape} are not both matrices")
    product = library.matmul(
        transpose(a, (1, 0)) if transA else a, transpose(b, (1, 0)) if transB else b
    )
    exact = a.dtype.is_float or (alpha.is_integer() and beta.is_integer() and min(alpha, beta) >= 0)
    dtype = a.dtype if exact else FLOAT64
    y = cast(product, dtype) * alpha
    if c is not None and beta:
        y += cast(c, dtype) * beta
        expect(y.shape == product.shape, f"{c.shape} does not broadcast to {product.shape}")
    return cast(y, a.dtype)
