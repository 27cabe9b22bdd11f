"""The numeric operators of `ai.onnx.ml`: preprocessing, linear models and forests."""

import functools
import math
import operator
from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from mlfc.errors import ModelError
from mlfc.frontend.arguments import expect, fitting, one_of
from mlfc.frontend.ops.activation import sigmoid
from mlfc.frontend.ops.indexing import gather
from mlfc.frontend.ops.normalization import softmax
from mlfc.frontend.ops.pooling import lp_norm
from mlfc.frontend.registry import onnx_op
from mlfc.relay_ir.library import cast, expand, matmul, reduce_axes, reshape, where
from mlfc.relay_ir.tensor import Index, Tensor, compute, constant, primitive, reduce, require
from mlfc.tir import expr
from mlfc.tir.dtype import FLOAT32, INDEX, INT32, INT64, Array
from mlfc.tir.expr import Expr, op

_DOMAIN = "ai.onnx.ml"
_BRANCHES = (1, 1, 0), (1, 0, 0), (0, 1, 1), (0, 0, 1), (0, 1, 0), (1, 0, 1), (0, 1, 0)
"""For each mode of a node, whether it holds of a value below, at and above the split."""
_MEMBER = 6


@onnx_op("ArrayFeatureExtractor", domain=_DOMAIN)
def array_feature_extractor(x: Tensor, indices: Tensor) -> Tensor:
    rows = reshape(x, (1, x.size)) if x.rank == 1 else x
    return gather(rows, reshape(indices, [indices.size]), axis=-1)


@onnx_op("Binarizer", domain=_DOMAIN)
def binarizer(x: Tensor, *, threshold: float = 0.0) -> Tensor:
    return cast((x if x.dtype.is_float else cast(x, FLOAT32)) > threshold, x.dtype)


@onnx_op("Scaler", domain=_DOMAIN)
def scaler(x: Tensor, *, offset: Sequence[float] = (0,), scale: Sequence[float] = (1,)) -> Tensor:
    x = x if x.dtype.is_float else cast(x, FLOAT32)
    shift, factor = (fitting(constant(values, x.dtype), x) for values in (offset, scale))
    return cast((x - shift) * factor, FLOAT32)


@onnx_op("Imputer", domain=_DOMAIN)
def imputer(
    x: Tensor,
    *,
    imputed_value_floats: Sequence[float] = (),
    imputed_value_int64s: Sequence[int] = (),
    replaced_value_float: float = 0.0,
    replaced_value_int64: int = 0,
) -> Tensor:
    old = replaced_value_float if x.dtype.is_float else replaced_value_int64
    new = constant(imputed_value_floats if x.dtype.is_float else imputed_value_int64s, x.dtype)
    missing = primitive("ne", x, x) if math.isnan(old) else primitive("eq", x, old)
    return where(missing, fitting(new, x), x)


@onnx_op("Normalizer", domain=_DOMAIN)
def normalizer(x: Tensor, *, norm: str = "MAX") -> Tensor:
    expect(x.rank in (1, 2), f"{x.shape} is not a batch of rows")
    x, last = cast(x, FLOAT32), [x.rank - 1]
    if one_of(norm, "norm", "MAX", "L1", "L2") == "MAX":
        size = reduce_axes("max", x, last)
    else:
        size = lp_norm(x, int(norm[1]), lambda powers: reduce_axes("add", powers, last))
    return x / where(primitive("eq", size, 0), 1, size)


@onnx_op("OneHotEncoder", domain=_DOMAIN)
def one_hot_encoder(x: Tensor, *, cats_int64s: Sequence[int], zeros: int = 1) -> Tensor:
    hot = primitive("eq", reshape(cast(x, INT64), (*x.shape, 1)), constant(cats_int64s, INT64))
    if not zeros:
        require(reduce_axes("max", hot, [x.rank]), "a value is in no category")
    return cast(hot, FLOAT32)


@onnx_op("LinearRegressor", domain=_DOMAIN)
def linear_regressor(
    x: Tensor,
    *,
    coefficients: Sequence[float],
    intercepts: Sequence[float] = (0,),
    post_transform: str = "NONE",
    targets: int = 1,
) -> Tensor:
    expect(x.rank in (1, 2), f"{x.shape} is not a batch of rows")
    one_of(post_transform, "post_transform", "NONE")
    rows = cast(reshape(x, (1, x.size)) if x.rank == 1 else x, FLOAT32)
    expect(len(coefficients) == targets * rows.shape[1], "its coefficients do not suit its input")
    y = matmul(rows, constant(np.reshape(coefficients, (targets, -1)).T, FLOAT32))
    return y + fitting(constant(intercepts, FLOAT32), y)


@onnx_op("TreeEnsemble", domain=_DOMAIN)
def tree_ensemble(
    x: Tensor,
    *,
    leaf_targetids: Sequence[int],
    leaf_weights: Array,
    n_targets: int,
    nodes_falseleafs: Sequence[int],
    nodes_falsenodeids: Sequence[int],
    nodes_featureids: Sequence[int],
    nodes_modes: Array,
    nodes_splits: Array,
    nodes_trueleafs: Sequence[int],
    nodes_truenodeids: Sequence[int],
    tree_roots: Sequence[int],
    aggregate_function: int = 1,
    membership_values: Array | None = None,
    nodes_hitrates: Array | None = None,
    nodes_missing_value_tracks_true: Sequence[int] | None = None,
    post_transform: int = 0,
) -> Tensor:
    """Every row descends every tree, one level in each stage. `nodes_hitrates` is only a hint."""
    expect(x.rank == 2, f"{x.shape} is not a batch of rows")
    count, leaves = nodes_splits.size, leaf_weights.size
    branches = (nodes_falsenodeids, nodes_falseleafs), (nodes_truenodeids, nodes_trueleafs)
    missing = nodes_missing_value_tracks_true or [0] * count
    lengths = nodes_modes.size, *map(len, (*branches[0], *branches[1], nodes_featureids, missing))
    expect({*lengths} == {count} and len(leaf_targetids) == leaves, "its lists differ in length")
    # Leaves are numbered after the nodes.
    children = np.array([np.add(ids, np.not_equal(ends, 0) * count) for ids, ends in branches]).T
    limits: list[tuple[ArrayLike, int]] = [(children, count + leaves), (tree_roots, count)]
    limits += [(nodes_featureids, x.shape[1]), (nodes_modes, len(_BRANCHES))]
    for ids, limit in [*limits, (leaf_targetids, n_targets)]:
        expect(0 <= np.min(ids) <= np.max(ids) < limit, f"an id is outside 0 to {limit - 1}")
    values, outcomes = _tests(nodes_modes, nodes_splits, membership_values, missing)
    links = constant(children, INT32), constant(nodes_featureids, INT32)
    tables = *links, constant(values, x.dtype), constant(outcomes)
    places = expand(constant(tree_roots, INT32), (x.shape[0], len(tree_roots)))
    for _ in range(_depth(children, tree_roots)):
        places = _descend(x, places, *tables)
    weights, targets = constant(leaf_weights.ravel(), x.dtype), constant(leaf_targetids, INT32)

    def leaf(i: Index, r: Index) -> Expr:
        return expr.cast(places[i[0], r[0]], INDEX) - count

    def votes(i: Index, r: Index) -> Expr:
        return op("eq", targets[leaf(i, r)], expr.cast(i[1], INT32))

    kind = one_of(aggregate_function, "aggregate_function", 0, 1, 2, 3)
    shape, trees = (x.shape[0], n_targets), [len(tree_roots)]
    y = reduce(
        ("add", "add", "min", "max")[kind], shape, trees, lambda i, r: weights[leaf(i, r)], votes
    )
    y = where(reduce("max", shape, trees, votes), y, 0) if kind > 1 else y
    y = y / len(tree_roots) if kind == 0 else y
    return (y, softmax(y, opset=13), sigmoid(y))[one_of(post_transform, "post_transform", 0, 1, 2)]


def _tests(
    modes: Array, splits: Array, members: Array | None, missing: Sequence[int]
) -> tuple[Array, Array]:
    """For each node, the values to compare with, and its branch for less, equal, more and NaN."""
    sets = [[split] for split in splits.ravel()]
    listed = np.array([] if members is None else members)
    groups = [x[~np.isnan(x)] for x in np.split(listed, np.flatnonzero(np.isnan(listed)))]
    nodes = np.flatnonzero(modes == _MEMBER)
    expect(len(nodes) <= len(groups), "a node has no members")
    for node, group in zip(nodes, groups, strict=False):
        sets[node] = list(group)
    values = np.full((len(sets), max(1, *map(len, sets))), np.nan)
    for row, own in zip(values, sets, strict=True):
        row[: len(own)] = own
    outcomes = np.array(_BRANCHES)[modes]
    return values, np.column_stack([outcomes, missing]).astype(bool)


def _depth(children: Array, roots: Sequence[int]) -> int:
    level = np.array(roots)
    for depth in range(1, len(children) + 1):
        level = np.unique(children[level])
        level = level[level < len(children)]
        if not level.size:
            return depth
    raise ModelError("a tree has a cycle")


def _descend(
    x: Tensor, places: Tensor, children: Tensor, features: Tensor, values: Tensor, outcomes: Tensor
) -> Tensor:
    count = children.shape[0]

    def child(i: Index) -> Expr:
        node = op("min", expr.cast(places[i], INDEX), count - 1)
        value = x[i[0], expr.cast(features[node], INDEX)]
        matches = (op("eq", value, values[node, n]) for n in range(values.shape[1]))
        order = op(
            "select",
            functools.reduce(operator.or_, matches),
            1,
            op("select", value < values[node, 0], 0, 2),
        )
        branch = outcomes[node, op("select", op("ne", value, value), 3, order)]
        return op("select", places[i] < count, children[node, expr.cast(branch, INDEX)], places[i])

    return compute(places.shape, child)
