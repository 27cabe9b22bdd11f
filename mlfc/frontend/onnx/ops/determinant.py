"""The determinant, by Gaussian elimination with partial pivoting."""

from mlfc.frontend.onnx.registry import onnx_op
from mlfc.relay_ir.tensors.tensor import Tensor, expect, procedure, same_size
from mlfc.tir.expr import const, op
from mlfc.tir.stmt import LoopKind


@onnx_op("Det")
def det(x: Tensor) -> Tensor:
    expect(x.rank >= 2, f"a tensor of shape {x.shape} holds no matrix")
    *batch, rows, columns = x.shape
    size = same_size(rows, columns)
    with procedure((batch, x.dtype)) as (code, (y,)), code.loops(batch) as at:
        matrix, product = code.array((size, size), x.dtype), code.variable(const(1, x.dtype))
        code.fill(matrix, (size, size), lambda i: x[(*at, *i)])
        with code.loop(size) as k:
            best = code.variable(k, "best")
            with code.loop(size, start=k + 1) as row:
                is_larger = op("abs", matrix[row, k]) > op("abs", matrix[best, k])
                code.store(best, op("select", is_larger, row, best))
            with code.loop(size, start=k) as column:
                held = code.let(matrix[k, column])
                code.store(matrix[k, column], matrix[best, column])
                code.store(matrix[best, column], held)
            pivot = code.let(matrix[k, k], "pivot")
            code.store(product, product * op("select", op("eq", best, k), pivot, -pivot))
            with code.when(op("ne", pivot, 0)), code.loop(size, start=k + 1) as row:
                factor = code.let(matrix[row, k] / pivot, "factor")
                with code.loop(size, start=k + 1, kind=LoopKind.VECTORIZED) as column:
                    element = matrix[row, column]
                    code.store(element, element - factor * matrix[k, column])
        code.store(y[at], product)
    return y
