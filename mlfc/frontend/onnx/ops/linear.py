"""Matrix products, and Einstein summation."""

import functools
import itertools
import math
import operator
import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

from mlfc.errors import ModelError
from mlfc.frontend.common.arguments import fitting
from mlfc.frontend.onnx.registry import onnx_op
from mlfc.relay_ir.tensors import operations
from mlfc.relay_ir.tensors.dim import capacity
from mlfc.relay_ir.tensors.operations import as_matrices, cast, move_axis, reshape
from mlfc.relay_ir.tensors.tensor import (
    Index,
    Tensor,
    broadcast_shapes,
    compute,
    expect,
    reduce,
    stretched,
)
from mlfc.tir.dtype import FLOAT64
from mlfc.tir.expr import Expr

_TERM = r"[a-zA-Z]*(?:\.\.\.)?[a-zA-Z]*"
_Labels = tuple[str, ...]


@onnx_op("MatMul")
def matmul(a: Tensor, b: Tensor) -> Tensor:
    """The product as NumPy has it, so either operand may be a vector."""
    return as_matrices(operations.matmul, a, b)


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
    """`alpha * (a @ b) + beta * c`, with either matrix transposed first."""
    # PyTorch writes this for a Linear on a vector in a script, and onnxruntime takes it for a row.
    if a.rank == 1 and opset < 29:
        a = reshape(a, [a.size, 1] if transA else [1, a.size])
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


@onnx_op("Einsum")
def einsum(*operands: Tensor, equation: str) -> Tensor:
    """Contracts two operands at a time, always the pair that takes the least work."""
    terms, result = _parse_equation(equation, [x.rank for x in operands])
    extents: dict[str, int] = {}
    for x, labels in zip(operands, terms, strict=True):
        for label, extent in zip(labels, x.shape, strict=True):
            (extents[label],) = broadcast_shapes((extents.get(label, 1),), (extent,))
    pending = [
        (stretched(x, [extents[label] for label in labels]), labels)
        for x, labels in zip(operands, terms, strict=True)
    ]

    def labels_of(chosen: Iterable[int]) -> _Labels:
        return tuple(dict.fromkeys(label for n in chosen for label in pending[n][1]))

    def work(pair: tuple[int, int]) -> int:
        return math.prod(capacity(extents[label]) for label in labels_of(pair))

    while len(pending) > 2:
        pair = min(itertools.combinations(range(len(pending)), 2), key=work)
        rest = [n for n in range(len(pending)) if n not in pair]
        kept = tuple(label for label in labels_of(pair) if label in result + labels_of(rest))
        product = _contract([pending[n] for n in pair], kept, extents)
        pending = [(product, kept), *(pending[n] for n in rest)]
    return _contract(pending, result, extents)


def _parse_equation(equation: str, ranks: Sequence[int]) -> tuple[list[_Labels], _Labels]:
    """The labels of each operand and of the result. An ellipsis's count back from its end."""
    parsed = re.fullmatch(f"({_TERM}(?:,{_TERM})*)(?:->({_TERM}))?", equation.replace(" ", ""))
    problem = f"the equation {equation!r} does not suit operands of ranks {list(ranks)}"
    if parsed is None or parsed[1].count(",") + 1 != len(ranks):
        raise ModelError(problem)

    def expanded(term: str, hidden: int) -> _Labels:
        head, ellipsis, tail = term.partition("...")
        return (*head, *(str(n) for n in range(-hidden, 0) if ellipsis), *tail)

    written = parsed[1].split(",")
    hidden = [rank - len(term.replace(".", "")) for term, rank in zip(written, ranks, strict=True)]
    terms = list(map(expanded, written, hidden))
    once = sorted(x for x, count in Counter(parsed[1]).items() if count == 1 and x.isalpha())
    result = expanded("..." + "".join(once) if parsed[2] is None else parsed[2], max(hidden))
    known = {label for labels in terms for label in labels}
    expect([*map(len, terms)] == [*ranks] and len(known & {*result}) == len(result), problem)
    return terms, result


def _contract(
    factors: Sequence[tuple[Tensor, _Labels]], kept: _Labels, extents: Mapping[str, int]
) -> Tensor:
    summed = tuple(dict.fromkeys(x for _, labels in factors for x in labels if x not in kept))

    def product(i: Index, r: Index = ()) -> Expr:
        at = dict(zip(kept + summed, i + r, strict=True))
        values = (x.broadcast_at([at[label] for label in labels]) for x, labels in factors)
        return functools.reduce(operator.mul, values)

    shape, over = ([extents[label] for label in labels] for labels in (kept, summed))
    return reduce("add", shape, over, product) if over else compute(shape, product)
