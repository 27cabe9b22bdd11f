"""Support vector machines."""

from collections.abc import Sequence
from itertools import accumulate, combinations, pairwise

import numpy as np

from mlfc.errors import UnsupportedError
from mlfc.frontend.common.arguments import one_of
from mlfc.frontend.onnx.ops.classical import ML, as_rows, classified, integer_labels, transformed
from mlfc.frontend.onnx.registry import onnx_op
from mlfc.relay_ir.tensors.operations import cast, concatenate, exp, matmul, where
from mlfc.relay_ir.tensors.tensor import Index, Tensor, constant, expect, full, primitive, reduce
from mlfc.tir.dtype import FLOAT32, Array
from mlfc.tir.expr import Expr


def _decisions(
    x: Tensor, vectors: Sequence[float], weights: Array, rho: Sequence[float],
    kernel: str, parameters: Sequence[float],
) -> Tensor:  # fmt: skip
    """`weights` has a row for each support vector, and a column for each decision."""
    rows = cast(as_rows(x), FLOAT32)
    count, width = len(weights), rows.shape[1]
    expect(len(vectors) == count * width > 0, "its support vectors do not suit its input")
    expect(len(rho) == weights.shape[1] and len(parameters) == 3, "its lists differ in length")
    support = constant(np.reshape(vectors, (count, width)).T, FLOAT32)
    gamma, offset, degree = parameters

    def squared_gap(i: Index, r: Index) -> Expr:
        gap = rows[i[0], r[0]] - support[r[0], i[1]]
        return gap * gap

    match one_of(kernel, "kernel_type", "LINEAR", "POLY", "RBF", "SIGMOID"):
        case "LINEAR":
            likeness = matmul(rows, support)
        case "POLY":
            likeness = primitive("pow", matmul(rows, support) * gamma + offset, degree)
        case "SIGMOID":
            likeness = primitive("tanh", matmul(rows, support) * gamma + offset)
        case _:
            likeness = exp(reduce("add", (rows.shape[0], count), [width], squared_gap) * -gamma)
    return matmul(likeness, constant(weights, FLOAT32)) + constant(rho, FLOAT32)


@onnx_op("SVMRegressor", domain=ML)
def svm_regressor(
    x: Tensor,
    *,
    coefficients: Sequence[float],
    rho: Sequence[float],
    support_vectors: Sequence[float],
    kernel_params: Sequence[float] = (0, 0, 0),
    kernel_type: str = "LINEAR",
    n_supports: int = 0,
    one_class: int = 0,
    post_transform: str = "NONE",
) -> Tensor:
    expect(n_supports == len(coefficients), "it needs a coefficient for each support vector")
    weights = np.reshape(coefficients, (-1, 1))
    y = _decisions(x, support_vectors, weights, rho, kernel_type, kernel_params)
    return where(y > 0, full((), 1, FLOAT32), -1) if one_class else transformed(y, post_transform)


@onnx_op("SVMClassifier", domain=ML)
def svm_classifier(
    x: Tensor,
    *,
    coefficients: Sequence[float],
    rho: Sequence[float],
    support_vectors: Sequence[float],
    vectors_per_class: Sequence[int],
    classlabels_ints: Sequence[int] = (),
    classlabels_strings: Sequence[str] = (),
    kernel_params: Sequence[float] = (0, 0, 0),
    kernel_type: str = "LINEAR",
    post_transform: str = "NONE",
    prob_a: Sequence[float] = (),
    prob_b: Sequence[float] = (),
) -> tuple[Tensor, Tensor]:
    """Each pair of classes has a score, which gives a vote to the first if it is positive."""
    if prob_a or prob_b:
        raise UnsupportedError("its probabilities are not supported; train it without them")
    one_of(post_transform, "post_transform", "NONE")
    labels, count = integer_labels(classlabels_ints), sum(vectors_per_class)
    fits = len(vectors_per_class) == len(labels) > 1 and min(vectors_per_class) >= 0
    expect(fits and len(coefficients) == count * (len(labels) - 1), "its lists differ in length")
    given = np.reshape(coefficients, (len(labels) - 1, count))
    own = [slice(*span) for span in pairwise(accumulate(vectors_per_class, initial=0))]
    pairs = np.array([*combinations(range(len(labels)), 2)])
    weights = np.zeros((count, len(pairs)))
    for n, (a, b) in enumerate(pairs):
        weights[own[a], n], weights[own[b], n] = given[b - 1, own[a]], given[a, own[b]]
    y = _decisions(x, support_vectors, weights, rho, kernel_type, kernel_params)
    wins = cast(y > 0, FLOAT32)
    ballots = constant(np.eye(len(labels))[pairs.T.ravel()], FLOAT32)
    label, _ = classified(matmul(concatenate([wins, 1 - wins], 1), ballots), labels, "NONE")
    return label, concatenate([-y, y], 1) if len(labels) == 2 else y
