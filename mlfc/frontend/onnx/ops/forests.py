"""Ensembles of decision trees. Every row descends every tree, one level in each stage."""

import functools
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from mlfc.errors import ModelError
from mlfc.frontend.common.arguments import fitting, one_of
from mlfc.frontend.onnx.ops.classical import (
    TRANSFORMS,
    as_rows,
    classified,
    integer_labels,
    transformed,
)
from mlfc.frontend.onnx.registry import onnx_op
from mlfc.frontend.onnx.schemas import ML
from mlfc.relay_ir.tensors.operations import cast, concatenate, expand, where
from mlfc.relay_ir.tensors.tensor import Index, Tensor, compute, constant, expect, primitive, reduce
from mlfc.tir import expr
from mlfc.tir.dtype import FLOAT32, INDEX, INT32, Array
from mlfc.tir.expr import Expr, op

_BRANCHES = (1, 1, 0), (1, 0, 0), (0, 1, 1), (0, 0, 1), (0, 1, 0), (1, 0, 1), (0, 1, 0)
"""For each mode of a node, whether it holds of a value below, at and above the split."""
_MODES = tuple(f"BRANCH_{x}" for x in ("LEQ", "LT", "GTE", "GT", "EQ", "NEQ"))
_MEMBER = 6
_AGGREGATES = {"AVERAGE": "add", "SUM": "add", "MIN": "min", "MAX": "max"}


@dataclass(frozen=True)
class _Forest:
    """Leaves are numbered after the nodes."""

    roots: Sequence[int]
    children: Array
    """For each node, where a row goes if its test fails, and where if it holds."""
    features: Sequence[int]
    tests: tuple[Array, Array]
    votes: tuple[Sequence[int], Sequence[int], Array]
    """The leaf, the target and the weight of each."""
    leaves: int


def _expect_below(ids: ArrayLike, limit: int) -> None:
    inside = np.size(ids) > 0 and 0 <= np.min(ids) <= np.max(ids) < limit
    expect(bool(inside), f"an id is outside 0 to {limit - 1}")


def _scores(x: Tensor, forest: _Forest, targets: int, aggregate: str) -> Tensor:
    count, (voters, voted, weights) = len(forest.children), forest.votes
    _expect_below(forest.children, count + forest.leaves)
    _expect_below(forest.roots, count)
    _expect_below(forest.features, x.shape[1])
    _expect_below(voted, targets)
    values, outcomes = forest.tests
    links = constant(forest.children, INT32), constant(forest.features, INT32)
    tables = *links, constant(values, x.dtype), constant(outcomes)
    places = expand(constant(forest.roots, INT32), (x.shape[0], len(forest.roots)))
    for _ in range(_depth(forest.children, forest.roots)):
        places = _descend(x, places, *tables)

    reducer = _AGGREGATES[one_of(aggregate, "aggregate_function", *_AGGREGATES)]
    combine, no_vote = {"min": (np.minimum, np.inf), "max": (np.maximum, -np.inf)}.get(
        reducer, (np.add, 0.0)
    )
    table = np.full((forest.leaves, targets), no_vote)
    combine.at(table, (np.array(voters), np.array(voted)), weights)
    shares = constant(table, x.dtype)

    def share(i: Index, r: Index) -> Expr:
        return shares[expr.cast(places[i[0], r[0]], INDEX) - count, i[1]]

    y = reduce(reducer, (x.shape[0], targets), [len(forest.roots)], share)
    y = where(primitive("eq", y, no_vote), 0, y) if no_vote else y
    return y / len(forest.roots) if aggregate == "AVERAGE" else y


@onnx_op("TreeEnsemble", domain=ML)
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
    """`nodes_hitrates` is only a hint."""
    count, leaves = nodes_splits.size, leaf_weights.size
    branches = (nodes_falsenodeids, nodes_falseleafs), (nodes_truenodeids, nodes_trueleafs)
    missing = nodes_missing_value_tracks_true or [0] * count
    lengths = nodes_modes.size, *map(len, (*branches[0], *branches[1], nodes_featureids, missing))
    expect({*lengths} == {count} and len(leaf_targetids) == leaves, "its lists differ in length")
    children = np.array([np.add(ids, np.not_equal(ends, 0) * count) for ids, ends in branches]).T
    tests = _tests(nodes_modes, nodes_splits, membership_values, missing)
    votes = range(leaves), leaf_targetids, leaf_weights.ravel()
    forest = _Forest(tree_roots, children, nodes_featureids, tests, votes, leaves)
    aggregate = [*_AGGREGATES][one_of(aggregate_function, "aggregate_function", 0, 1, 2, 3)]
    transform = TRANSFORMS[one_of(post_transform, "post_transform", *range(len(TRANSFORMS)))]
    return transformed(_scores(as_rows(x), forest, n_targets, aggregate), transform)


def _listed(attributes: dict[str, Any], name: str) -> Any:
    """Numbers that need more than a float32 come as a tensor."""
    precise = attributes.get(f"{name}_as_tensor")
    return attributes.get(name, []) if precise is None else precise.ravel().tolist()


def _older_forest(attributes: dict[str, Any], prefix: str) -> _Forest:
    """There a leaf is one of the nodes, and a node is known by its tree and an id within that."""
    names = "treeids", "nodeids", "falsenodeids", "truenodeids", "featureids", "modes", "values"
    lists = [_listed(attributes, f"nodes_{name}") for name in names]
    trees, ids, falses, trues, features, modes, splits = lists
    missing = attributes.get("nodes_missing_value_tracks_true") or [0] * len(ids)
    votes = [_listed(attributes, f"{prefix}_{x}") for x in ("treeids", "nodeids", "ids", "weights")]
    for group in ([*lists, missing], votes):
        expect(len({*map(len, group)}) == 1, "its lists differ in length")

    keys = list(zip(trees, ids, strict=True))
    ends = [key for key, mode in zip(keys, modes, strict=True) if mode == "LEAF"]
    leaves = {key: n for n, key in enumerate(ends)}
    numbers = {key: n for n, key in enumerate(keys)} | {k: len(keys) + n for k, n in leaves.items()}
    # A leaf also keeps its place among the nodes, leading to itself, in case it is a root.
    children = [
        [numbers.get(key if key in leaves else (key[0], child), -1) for child in pair]
        for key, *pair in zip(keys, falses, trues, strict=True)
    ]
    roots = sorted({tree: n for n, tree in reversed(list(enumerate(trees)))}.values())
    codes = [0 if x == "LEAF" else _MODES.index(one_of(x, "a mode", *_MODES)) for x in modes]
    features = [0 if key in leaves else n for key, n in zip(keys, features, strict=True)]
    voters = [leaves.get(key, -1) for key in zip(*votes[:2], strict=True)]
    _expect_below(voters, len(ends))
    tests = _tests(np.array(codes), np.array(splits), None, missing)
    cast_votes = voters, votes[2], np.array(votes[3])
    return _Forest(roots, np.array(children), features, tests, cast_votes, len(ends))


def _based(y: Tensor, base: Sequence[float]) -> Tensor:
    return cast(y + fitting(constant(base, y.dtype), y) if base else y, FLOAT32)


@onnx_op("TreeEnsembleRegressor", domain=ML)
def tree_regressor(
    x: Tensor,
    *,
    n_targets: int,
    aggregate_function: str = "SUM",
    post_transform: str = "NONE",
    **attributes: Any,
) -> Tensor:
    y = _scores(as_rows(x), _older_forest(attributes, "target"), n_targets, aggregate_function)
    return transformed(_based(y, _listed(attributes, "base_values")), post_transform)


@onnx_op("TreeEnsembleClassifier", domain=ML)
def tree_classifier(
    x: Tensor, *, post_transform: str = "NONE", **attributes: Any
) -> tuple[Tensor, Tensor]:
    labels = integer_labels(attributes.get("classlabels_int64s", ()))
    forest, base = _older_forest(attributes, "class"), _listed(attributes, "base_values")
    _, voted, weights = forest.votes
    if len(labels) != 2 or any(voted):
        y = _based(_scores(as_rows(x), forest, len(labels), "SUM"), base)
        return classified(y, labels, post_transform)
    # Of two classes, converters score only the second: by its probability, or else by a margin.
    y = _based(_scores(as_rows(x), forest, 1, "SUM"), base[:1])
    is_probability = post_transform == "NONE" and weights.min() >= 0
    return classified(concatenate([1 - y if is_probability else -y, y], 1), labels, post_transform)


def _tests(
    modes: Array, splits: Array, members: Array | None, missing: Sequence[int]
) -> tuple[Array, Array]:
    """For each node, the values to compare with, and its branch for less, equal, more and NaN."""
    _expect_below(modes, len(_BRANCHES))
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
