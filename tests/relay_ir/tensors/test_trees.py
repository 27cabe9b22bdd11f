"""Random forests of every kind of node, on values at the edges of their tests."""

import numpy as np
import pytest
from onnx import helper, numpy_helper

import mlfc
from tests.models import assert_same, check, reference

TINY = np.finfo(np.float32).smallest_subnormal
VALUES = [-np.inf, -2, -1, -TINY, -0.0, 0.0, TINY, 0.5, 1, np.nextafter(np.float32(1), 2), np.inf]
MODES = ["LEQ", "LT", "GTE", "GT", "EQ", "NEQ"]
FEATURES = 7
ON_GPUS = [pytest.param(x, marks=pytest.mark.requires_gpu(x)) for x in ("cuda", "opencl")]


def rows(count, dtype=np.float32):
    return np.random.default_rng(count).choice([*VALUES, np.nan], (count, FEATURES)).astype(dtype)


def ml_model(op, opset, dtype, attributes):
    element = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    node = helper.make_node(op, ["x"], ["y"], domain="ai.onnx.ml", **attributes)
    x = helper.make_tensor_value_info("x", element, ["rows", FEATURES])
    graph = helper.make_graph([node], "forest", [x], [helper.ValueInfoProto(name="y")])
    opsets = [helper.make_opsetid("", 17), helper.make_opsetid("ai.onnx.ml", opset)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=9)


def regressor(trees, targets, voted, dtype=np.float32, **options):
    """Trees of uneven depth, some of them a lone leaf. Each leaf votes for `voted` targets."""
    rng, nodes, votes = np.random.default_rng(trees), [], []

    def grow(tree, first, depth):
        at = len(nodes)
        nodes.append((tree, at - first, "LEAF", 0, 0.0, 0, 0, 0))
        if rng.random() < depth / 7 + 0.1:
            chosen = rng.choice(targets, voted, replace=False)
            votes.extend((tree, at - first, int(x), rng.normal()) for x in chosen)
        else:
            mode = rng.choice(MODES)
            # onnxruntime takes NaN to differ from everything, whatever the node says.
            missing = int(mode == "NEQ" or rng.integers(2))
            test = f"BRANCH_{mode}", int(rng.integers(1, FEATURES)), float(rng.choice(VALUES))
            children = [grow(tree, first, depth + 1) for _ in range(2)]
            nodes[at] = (tree, at - first, *test, missing, *children)
        return at - first

    for tree in range(trees):
        grow(tree, len(nodes), 0)
    names = "treeids nodeids modes featureids values missing_value_tracks_true"
    names = [f"nodes_{x}" for x in (*names.split(), "truenodeids", "falsenodeids")]
    names += [f"target_{x}" for x in ("treeids", "nodeids", "ids", "weights")]
    lists = [*zip(*nodes, strict=True), *zip(*votes, strict=True)]
    options |= dict(zip(names, lists, strict=True), n_targets=targets)
    return ml_model("TreeEnsembleRegressor", 3, dtype, options)


@pytest.mark.parametrize("target", ["llvm", "c", *ON_GPUS])
def test_every_kind_of_node(target):
    model, options = regressor(40, 3, 2), {"target": target, "dims": {"rows": 200}}
    check(model, {"x": rows(200)}, tolerance=1e-6, **options)
    if target == "llvm":
        check(model, {"x": rows(200)}, tolerance=1e-6, executor="graph", **options)


@pytest.mark.parametrize(
    ("trees", "targets", "voted", "aggregate", "dtype"),
    [
        (31, 1, 1, "SUM", np.float32),
        (13, 20, 1, "MAX", np.float32),
        (8, 19, 19, "MIN", np.float32),
        (31, 3, 1, "AVERAGE", np.float64),
        (2, 200, 1, "SUM", np.float32),
    ],
)
def test_any_number_of_rows_on_threads(trees, targets, voted, aggregate, dtype):
    model = regressor(trees, targets, voted, dtype, aggregate_function=aggregate)
    loaded = mlfc.load(mlfc.build(model, dims={"rows": range(1201)}, threads=2), threads=2)
    for count in (1, 7, 301, 1200):
        feeds = {"x": rows(count, dtype)}
        assert_same(loaded.run(feeds), reference(model, feeds), 1e-6)
    assert loaded.run({"x": rows(0, dtype)})["y"].shape == (0, targets)


@pytest.mark.parametrize("target", ["llvm", "c"])
def test_sets_and_shared_nodes(target):
    """The first two roots both lead to the last node, and NaN is in the first set."""
    attributes = {
        "tree_roots": [0, 1, 2],
        "nodes_featureids": [0, 1, 2],
        "nodes_modes": numpy_helper.from_array(np.uint8([6, 6, 0])),
        "nodes_splits": numpy_helper.from_array(np.float32([0, 0, 0.5])),
        "membership_values": numpy_helper.from_array(np.float32([-2, 0, 1, np.nan, 0.5, np.nan])),
        "nodes_missing_value_tracks_true": [1, 0, 0],
        "nodes_truenodeids": [0, 2, 2],
        "nodes_trueleafs": [1, 0, 1],
        "nodes_falsenodeids": [2, 1, 3],
        "nodes_falseleafs": [0, 1, 1],
        "leaf_targetids": [0, 0, 0, 0],
        "leaf_weights": numpy_helper.from_array(np.float32([1, 10, 100, 1000])),
        "n_targets": 1,
    }
    model, x = ml_model("TreeEnsemble", 5, np.float32, attributes), rows(300)
    last = np.where(x[:, 2] <= 0.5, 100, 1000)
    first = np.where(np.isin(x[:, 0], [-2, 0, 1]) | np.isnan(x[:, 0]), 1, last)
    expected = first + np.where(x[:, 1] == 0.5, last, 10) + last
    loaded = mlfc.load(mlfc.build(model, target=target, dims={"rows": 300}))
    assert np.array_equal(loaded.run({"x": x})["y"].ravel(), expected)


@pytest.mark.parametrize(("target", "executor"), [("llvm", "graph"), ("c", "aot")])
def test_a_forest_of_one_leaf(target, executor):
    nodes = {f"nodes_{x}ids": [0] for x in ("tree", "node", "feature", "truenode", "falsenode")}
    votes = {f"target_{x}ids": [0] for x in ("tree", "node", "")}
    rest = {"nodes_modes": ["LEAF"], "nodes_values": [0.0], "target_weights": [2.5], "n_targets": 1}
    model = ml_model("TreeEnsembleRegressor", 3, np.float32, nodes | votes | rest)
    check(model, {"x": rows(3)}, dims={"rows": 3}, target=target, executor=executor)
