"""Reads the ensembles of decision trees of `ai.onnx.ml`."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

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
from mlfc.relay_ir.tensors.operations import cast, concatenate, where
from mlfc.relay_ir.tensors.tensor import Tensor, constant, expect, primitive
from mlfc.relay_ir.tensors.trees.forest import LEQ, MEMBER, NO_VOTE, Splits, Votes, as_forest
from mlfc.relay_ir.tensors.trees.walks import scores
from mlfc.tir.dtype import FLOAT32, FLOAT64, Array

_MODES = {f"BRANCH_{x}": n for n, x in enumerate(("LEQ", "LT", "GTE", "GT", "EQ", "NEQ"), LEQ)}
_AGGREGATES = {"AVERAGE": "add", "SUM": "add", "MIN": "min", "MAX": "max"}


class _Ensemble(NamedTuple):
    roots: Array
    splits: Splits
    votes: Votes


def _expect_below(ids: ArrayLike, limit: int) -> None:
    inside = np.min(ids, initial=0) >= 0 and np.max(ids, initial=-1) < limit
    expect(bool(inside), f"an id is outside 0 to {limit - 1}")


def _scores(x: Tensor, ensemble: _Ensemble, targets: int, aggregate: str) -> Tensor:
    roots, splits, votes = ensemble
    expect(len(roots) > 0 and len(votes.leaves) > 0, "it has no tree, or no leaf with a weight")
    _expect_below(splits.features, x.shape[1])
    _expect_below(votes.targets, targets)
    reducer = _AGGREGATES[one_of(aggregate, "aggregate_function", *_AGGREGATES)]
    wide = x if x.dtype == FLOAT64 else cast(x, FLOAT32)
    with np.errstate(over="ignore"):
        values = splits.values.astype(x.dtype.numpy).astype(wide.dtype.numpy)
    y = scores(wide, as_forest(roots, splits._replace(values=values)), votes, targets, reducer)
    y = y if reducer == "add" else where(primitive("eq", y, NO_VOTE[reducer]), 0, y)
    return cast(y / len(roots) if aggregate == "AVERAGE" else y, x.dtype)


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
    ids, ends = (np.array(x, np.int64).T for x in zip(*branches, strict=True))
    modes = nodes_modes.ravel()
    _expect_below(np.append(ids[ends == 0], tree_roots), count)
    _expect_below(ids[ends != 0], leaves)
    _expect_below(modes.astype(np.int64), MEMBER + 1)
    listed = np.array([] if membership_values is None else membership_values).ravel()
    members = np.split(listed, np.flatnonzero(np.isnan(listed)))
    expect(np.sum(modes == MEMBER) <= len(members), "a node has no members")
    children, features = np.where(ends, ~ids, ids), np.array(nodes_featureids, np.int64)
    splits = Splits(
        children, features, modes, nodes_splits.ravel(), np.array(missing, bool), members
    )
    votes = Votes(np.arange(leaves), np.array(leaf_targetids), leaf_weights.ravel())
    forest = _Ensemble(np.array(tree_roots), splits, votes)
    aggregate = [*_AGGREGATES][one_of(aggregate_function, "aggregate_function", 0, 1, 2, 3)]
    transform = TRANSFORMS[one_of(post_transform, "post_transform", *range(len(TRANSFORMS)))]
    return transformed(_scores(as_rows(x), forest, n_targets, aggregate), transform)


def _listed(attributes: dict[str, Any], name: str) -> Any:
    """Numbers that need more than a float32 come as a tensor."""
    precise = attributes.get(f"{name}_as_tensor")
    return attributes.get(name, []) if precise is None else precise.ravel().tolist()


def _older_forest(attributes: dict[str, Any], prefix: str) -> _Ensemble:
    """There a leaf is one of the nodes, and a node is known by its tree and an id within that."""
    names = "treeids", "nodeids", "falsenodeids", "truenodeids", "featureids", "modes", "values"
    lists = [_listed(attributes, f"nodes_{name}") for name in names]
    trees, ids, falses, trues, features, modes, splits = lists
    missing = attributes.get("nodes_missing_value_tracks_true") or [0] * len(ids)
    votes = [_listed(attributes, f"{prefix}_{x}") for x in ("treeids", "nodeids", "ids", "weights")]
    for group in ([*lists, missing], votes):
        expect(len({*map(len, group)}) == 1, "its lists differ in length")

    keys, is_leaf = list(zip(trees, ids, strict=True)), np.array([x == "LEAF" for x in modes], bool)
    numbers = np.where(is_leaf, -np.cumsum(is_leaf), np.cumsum(~is_leaf) - 1)
    places = dict(zip(keys, range(len(keys)), strict=True))

    def found(wanted: Iterable[tuple[int, int]]) -> Array:
        at = np.array([places.get(key, -1) for key in wanted], np.int64)
        _expect_below(at, len(keys))
        return np.asarray(numbers[at])

    nodes = np.flatnonzero(~is_leaf).tolist()
    children = [found((trees[n], side[n]) for n in nodes) for side in (falses, trues)]
    for mode in sorted({*modes} - {"LEAF"}):
        one_of(mode, "a mode", *_MODES)
    tests = Splits(
        np.column_stack(children),
        np.array(features, np.int64)[nodes],
        np.array([_MODES[modes[n]] for n in nodes], np.int64),
        np.array(splits)[nodes],
        np.array(missing, bool)[nodes],
    )
    voters = ~found(zip(*votes[:2], strict=True))
    _expect_below(voters, int(is_leaf.sum()))
    roots = numbers[np.sort(np.unique(trees, return_index=True)[1])]
    return _Ensemble(roots, tests, Votes(voters, np.array(votes[2]), np.array(votes[3])))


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
    if len(labels) != 2 or voted.any():
        y = _based(_scores(as_rows(x), forest, len(labels), "SUM"), base)
        return classified(y, labels, post_transform)
    # Of two classes, converters score only the second: by its probability, or else by a margin.
    y = _based(_scores(as_rows(x), forest, 1, "SUM"), base[:1])
    is_probability = post_transform == "NONE" and bool(weights.min() >= 0)
    return classified(concatenate([1 - y if is_probability else -y, y], 1), labels, post_transform)
