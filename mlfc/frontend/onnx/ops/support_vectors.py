"""Support vector machines."""

from collections.abc import Sequence
from itertools import accumulate, combinations, pairwise

import numpy as np

from mlfc.frontend.common.arguments import one_of
from mlfc.frontend.onnx.ops.activation import sigmoid
from mlfc.frontend.onnx.ops.classical import (
    as_rows,
    both_classes,
    classified,
    distances,
    integer_labels,
    linear_regressor,
    transformed,
)
from mlfc.frontend.onnx.ops.indexing import gather
from mlfc.frontend.onnx.registry import onnx_op
from mlfc.frontend.onnx.schemas import ML
from mlfc.relay_ir.tensors.operations import (
    cast,
    concatenate,
    exp,
    matmul,
    maximum,
    minimum,
    reduce_axes,
    reshape,
    transpose,
    where,
)
from mlfc.relay_ir.tensors.tensor import (
    Tensor,
    compute,
    constant,
    expect,
    full,
    primitive,
    procedure,
)
from mlfc.tir.dtype import FLOAT32, INT64, Array
from mlfc.tir.expr import TRUE, as_expr, op

_MAX_SWEEPS = 100
_LEAST_CHANCE = 1e-7


def _decisions(
    x: Tensor, vectors: Sequence[float], weights: Array, rho: Sequence[float],
    kernel: str, parameters: Sequence[float],
) -> Tensor:  # fmt: skip
    """`weights` has a row for each support vector, and a column for each decision."""
    rows = cast(as_rows(x), FLOAT32)
    count, width = len(weights), rows.shape[1]
    expect(len(vectors) == count * width > 0, "its support vectors do not suit its input")
    expect(len(rho) == weights.shape[1] and len(parameters) == 3, "its lists differ in length")
    support = constant(np.reshape(vectors, (count, width)), FLOAT32)
    gamma, offset, degree = parameters

    match one_of(kernel, "kernel_type", "LINEAR", "POLY", "RBF", "SIGMOID"):
        case "LINEAR":
            likeness = matmul(rows, transpose(support, (1, 0)))
        case "POLY":
            likeness = primitive(
                "pow", matmul(rows, transpose(support, (1, 0))) * gamma + offset, degree
            )
        case "SIGMOID":
            likeness = primitive("tanh", matmul(rows, transpose(support, (1, 0))) * gamma + offset)
        case _:
            likeness = exp(distances(rows, support) * -gamma)
    return matmul(likeness, constant(weights, FLOAT32)) + constant(rho, FLOAT32)


@onnx_op("SVMRegressor", domain=ML)
def svm_regressor(
    x: Tensor,
    *,
    coefficients: Sequence[float],
    rho: Sequence[float],
    support_vectors: Sequence[float] = (),
    kernel_params: Sequence[float] = (0, 0, 0),
    kernel_type: str = "LINEAR",
    n_supports: int = 0,
    one_class: int = 0,
    post_transform: str = "NONE",
) -> Tensor:
    """Without support vectors, the coefficients are those of the features."""
    if n_supports:
        expect(n_supports == len(coefficients), "it needs a coefficient for each support vector")
        weights = np.reshape(coefficients, (-1, 1))
        y = _decisions(x, support_vectors, weights, rho, kernel_type, kernel_params)
    else:
        y = linear_regressor(x, coefficients=coefficients, intercepts=rho[:1])
    return where(y > 0, full((), 1, FLOAT32), -1) if one_class else transformed(y, post_transform)


@onnx_op("SVMClassifier", domain=ML)
def svm_classifier(
    x: Tensor,
    *,
    coefficients: Sequence[float],
    rho: Sequence[float],
    support_vectors: Sequence[float] = (),
    vectors_per_class: Sequence[int] = (),
    classlabels_ints: Sequence[int] = (),
    classlabels_strings: Sequence[str] = (),
    kernel_params: Sequence[float] = (0, 0, 0),
    kernel_type: str = "LINEAR",
    post_transform: str = "NONE",
    prob_a: Sequence[float] = (),
    prob_b: Sequence[float] = (),
) -> tuple[Tensor, Tensor]:
    """Each pair of classes has a score, which gives a vote to the first if it is positive.

    Without support vectors, each class has a score of its own.
    """
    labels, count = integer_labels(classlabels_ints), sum(vectors_per_class)
    if not count:
        y = linear_regressor(x, coefficients=coefficients, intercepts=rho[:1], targets=len(labels))
        label, scores = classified(y, labels, post_transform)
        if len(labels) == 2 and not prob_a:
            # ONNX's reference and onnxruntime take any high score for the second class's.
            best = reshape(reduce_axes("max", y, [1]), label.shape)
            label = where(best >= 0.5 if min(coefficients) >= 0 else best > 0, labels[1], label)
        return label, scores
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
    if prob_a or prob_b:
        expect(len(prob_a) == len(prob_b) == len(pairs), "its lists differ in length")
        chances = sigmoid(-(y * constant(prob_a, FLOAT32) + constant(prob_b, FLOAT32)))
        y = _coupled(_by_pair(chances, pairs, len(labels)))
    elif len(labels) == 2:
        is_raw = post_transform == "NONE"
        return label, concatenate([-y, y], 1) if is_raw else both_classes(y, post_transform)
    return label, transformed(y, post_transform)


def _by_pair(chances: Tensor, pairs: Array, classes: int) -> Tensor:
    """For each row, a matrix of the chance that one class beats another, with a diagonal of 0."""
    places, (first, second) = np.zeros((classes, classes), np.int64), pairs.T
    places[first, second] = np.arange(len(pairs))
    places[second, first] = np.arange(len(pairs)) + len(pairs)
    chances = minimum(maximum(chances, _LEAST_CHANCE), 1 - _LEAST_CHANCE)
    matrix = gather(concatenate([chances, 1 - chances], 1), constant(places, INT64), axis=1)
    return matrix * constant(1 - np.eye(classes), FLOAT32)


def _coupled(beats: Tensor) -> Tensor:
    """Each class's probability, by the second method of Wu, Lin and Weng.

    That minimises `p Q p` a class at a time. It stops where libsvm does, which is well short.
    """
    rows, classes, _ = beats.shape
    diagonal = reduce_axes("add", beats * beats, [1])
    q = compute(
        beats.shape,
        lambda i: op(
            "select",
            op("eq", i[1], i[2]),
            diagonal[i[0], 0, i[1]],
            -beats[i] * beats[i[0], i[2], i[1]],
        ),
    )
    zero = as_expr(0, FLOAT32)
    with procedure(((rows, classes), FLOAT32)) as (code, (result,)), code.loop(rows) as row:
        p, slope = (code.array([classes], FLOAT32, name) for name in ("p", "slope"))
        code.fill(p, [classes], lambda _: 1 / classes)
        unsettled = code.variable(TRUE, "unsettled")
        with code.loop(_MAX_SWEEPS), code.when(unsettled):
            code.fill(slope, [classes], lambda _: 0)
            with code.loops([classes, classes]) as (a, b):
                code.store(slope[a], slope[a] + q[row, a, b] * p[b])
            level, error = code.variable(zero, "level"), code.variable(zero, "error")
            with code.loop(classes) as a:
                code.store(level, level + p[a] * slope[a])
            with code.loop(classes) as a:
                code.store(error, op("max", error, op("abs", slope[a] - level)))
            code.store(unsettled, error >= 0.005 / classes)
            with code.when(unsettled), code.loop(classes) as a:
                step = code.let((level - slope[a]) / q[row, a, a], "step")
                total = code.let(step + 1, "total")
                code.store(p[a], p[a] + step)
                raised = level + step * (step * q[row, a, a] + slope[a] * 2)
                code.store(level, raised / total / total)
                with code.loop(classes) as b:
                    code.store(slope[b], (slope[b] + step * q[row, a, b]) / total)
                    code.store(p[b], p[b] / total)
        with code.loop(classes) as a:
            code.store(result[row, a], p[a])
    return result
